"""Turn a mapping of names and values into typed options."""

import logging
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Annotated, Any

from pydantic import Field

from llamafactory_sp.config.limits import CEILINGS
from llamafactory_sp.config.options import SECTIONS, DataOptions, Options
from llamafactory_sp.config.trainer import BOUNDS, TrainerOptions
from llamafactory_sp.config.upstream import BYPASSED, LACKING, RENAMED, TRANSLATED, WITHOUT_EFFECT
from llamafactory_sp.config.values import as_boolean, read_value
from llamafactory_sp.errors import UserError, nearest_hint, refuse

logger = logging.getLogger(__name__)

_LISTED_PROBLEMS = 50
_OPTION_CLASSES: dict[str, type] = {"trainer": TrainerOptions, **SECTIONS}


def _option_types() -> dict[str, object]:
    types: dict[str, object] = {}
    for name, default in (LACKING | WITHOUT_EFFECT).items():
        types[name] = str if default is None else type(default)
    for section in _OPTION_CLASSES.values():
        types |= {field.name: field.type for field in fields(section)}
    for name, bounds in BOUNDS.items():
        types[name] = Annotated[types[name], Field(**bounds)]
    for name, ceiling in CEILINGS.items():
        types[name] = Annotated[types[name], Field(le=ceiling)]
    types |= TRANSLATED
    for old_name, new_name in RENAMED.items():
        types[old_name] = types[new_name]
    return types


TYPES = _option_types()
"""The type of every name that a config may hold."""


def read_options(raw: Mapping[str, object]) -> Options:
    """Return the typed options. Each value is checked on its own here, and `validation` checks how they combine."""
    values: dict[str, Any] = {}
    problems: list[str] = []
    for name, value in raw.items():
        if len(problems) == _LISTED_PROBLEMS:  # the nearest names of thousands would take minutes to find
            refuse([*problems, "The remaining options were not checked."])
        try:
            _add_value(values, str(name), value)
        except UserError as error:
            problems.append(str(error))
    refuse([*problems, *_mistaken_length(raw, values)])

    idle = [name for name, value in raw.items() if name in WITHOUT_EFFECT and value is not None]
    if idle:
        hint = " The length of samples is cutoff_len." if "max_length" in idle else ""
        logger.warning("Without effect on training, as in LLaMA-Factory: %s.%s", ", ".join(idle), hint)

    _translate(values)
    sections: dict[str, Any] = {}
    for name, section in _OPTION_CLASSES.items():
        own_values = {field.name: values[field.name] for field in fields(section) if field.name in values}
        sections[name] = section(**own_values)
    return Options(**sections, given=frozenset(values))


def _mistaken_length(raw: Mapping[str, object], values: Mapping[str, object]) -> Iterator[str]:
    """Other trainers bound their samples with `max_length`. Ignoring it would cut them far shorter than was meant."""
    if "dataset" not in values or "cutoff_len" in values:
        return
    length = str(raw.get("max_length"))
    if length.isdecimal() and int(length) > DataOptions.cutoff_len:
        yield (
            f"max_length={length} is an option of generation, so samples would be cut to "
            f"{DataOptions.cutoff_len} tokens. Set cutoff_len."
        )


def _add_value(values: dict[str, object], written_name: str, value: object) -> None:
    """Check one value, and store it in `values` under the option's current name."""
    name = RENAMED.get(written_name, written_name)
    if name not in TYPES:
        message = f"{name} is not an option.{nearest_hint(name, TYPES)}"
        if not as_boolean(os.environ.get("ALLOW_EXTRA_ARGS")):
            raise UserError(message)
        logger.warning("%s It is ignored, as ALLOW_EXTRA_ARGS is set.", message)
        return
    if value is None and name == "enable_thinking":  # a third value, as in LLaMA-Factory
        values[name] = None
    is_unset = value is None or (value == "" and name != "default_system")
    if is_unset or name in WITHOUT_EFFECT:
        return
    if name == "parallelism_config":  # no type that a config could spell
        raise UserError(f"{name} is not supported: {BYPASSED[name]}. Remove it.")
    if name in ("deepspeed", "fsdp") and as_boolean(value) is not None:
        value = as_boolean(value)
    else:
        value = read_value(written_name, value, TYPES[name])
    if name in LACKING and value != LACKING[name]:
        raise UserError(f"{written_name} is a LLaMA-Factory option that llamafactory-sp does not have. Remove it.")
    if name in BYPASSED and value != getattr(TrainerOptions(), name):
        raise UserError(f"{name} is not supported: {BYPASSED[name]}. Remove it.")
    if values.setdefault(name, value) != value:
        raise UserError(f"{name} is set twice, under an old name too, to different values. Remove one.")


def _translate(values: dict[str, Any]) -> None:
    """Replace the options of other tools by ours, in place."""
    # Launchers also put the local rank in the environment, and we find out for ourselves whether a disk is shared.
    values.pop("local_rank", None)
    values.pop("data_shared_file_system", None)
    if not values.pop("shuffle_for_sequence_parallel", True):
        values["disable_shuffling"] = True
    if values.pop("train_mm_proj_only", False):
        values |= {"freeze_vision_tower": True, "freeze_multi_modal_projector": False, "freeze_language_model": True}
    _translate_deepspeed(values)
    ratio = values.pop("warmup_ratio", 0)
    if ratio:
        if not 0 < ratio <= 1:
            raise UserError(f"warmup_ratio={ratio} must lie between 0 and 1.")
        if values.get("warmup_steps"):
            logger.warning("warmup_steps wins over warmup_ratio, as in LLaMA-Factory.")
        else:
            # transformers reads a warmup_steps below 1 as a ratio.
            values["warmup_steps"] = min(ratio, math.nextafter(1, 0))


def _translate_deepspeed(values: dict[str, object]) -> None:
    given = values.pop("deepspeed", None)
    path = values.pop("deepspeed_config", None)
    if given is True and path is None:
        raise UserError("--deepspeed needs a config: write --deepspeed FILE, or add --deepspeed_config FILE.")
    if path is not None and given not in (True, None, path):
        raise UserError("deepspeed and deepspeed_config disagree. Remove one.")
    if path or given:
        values["deepspeed"] = path or given
