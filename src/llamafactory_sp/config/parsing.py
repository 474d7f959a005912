"""From a mapping of names and values to typed, checked options."""

import logging
import math
import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from llamafactory_sp.config.names import declared_types, trainer_defaults
from llamafactory_sp.config.options import SECTIONS, Options
from llamafactory_sp.config.upstream import BYPASSED, LACKING, RENAMED
from llamafactory_sp.config.validation import idle_options, option_problems
from llamafactory_sp.config.values import BOOLEAN_WORDS, read_value
from llamafactory_sp.errors import UserError, nearest_hint, refuse

logger = logging.getLogger(__name__)


def parse_options(raw: Mapping[str, Any]) -> Options:
    values: dict[str, Any] = {}
    problems = []
    for name, value in raw.items():
        try:
            _add_value(values, str(name), value)
        except UserError as error:
            problems.append(str(error))
    refuse(problems)
    _translate(values)

    sections = {
        name: section(**{field.name: values[field.name] for field in fields(section) if field.name in values})
        for name, section in SECTIONS.items()
    }
    trainer = {name: values.get(name, default) for name, default in trainer_defaults().items()}
    options = Options(**sections, trainer=trainer, given=frozenset(values))
    refuse(option_problems(options))
    for notice in idle_options(options):
        logger.warning("%s", notice)
    return options


def _add_value(values: dict[str, Any], written_name: str, value: Any) -> None:
    name = RENAMED.get(written_name, written_name)
    if name not in declared_types():
        message = f"{name} is not an option.{nearest_hint(name, declared_types())}"
        if not BOOLEAN_WORDS.get(os.environ.get("ALLOW_EXTRA_ARGS", "").lower()):
            raise UserError(message)
        logger.warning("%s It is passed over, as ALLOW_EXTRA_ARGS is set.", message)
        return
    if value is None or (value == "" and name != "default_system"):
        return
    if name == "parallelism_config":  # no type that a config could spell
        raise UserError(f"{name} is not supported: {BYPASSED[name]}. Remove it.")
    if name in ("deepspeed", "fsdp") and str(value).lower() in BOOLEAN_WORDS:
        value = BOOLEAN_WORDS[str(value).lower()]
    else:
        value = read_value(written_name, value, declared_types()[name])
    if name in LACKING and value != LACKING[name]:
        raise UserError(f"{written_name} is a LLaMA-Factory option that llamafactory-sp does not have. Remove it.")
    if name in BYPASSED and value != trainer_defaults()[name]:
        raise UserError(f"{name} is not supported: {BYPASSED[name]}. Remove it.")
    if values.setdefault(name, value) != value:
        raise UserError(f"{name} is set twice, under an old name too, to different values. Remove one.")


def _translate(values: dict[str, Any]) -> None:
    # Launchers also put the local rank in the environment, and we find out for ourselves whether a disk is shared.
    values.pop("local_rank", None)
    values.pop("data_shared_file_system", None)
    if not values.pop("shuffle_for_sequence_parallel", True):
        values["disable_shuffling"] = True
    if values.pop("train_mm_proj_only", False):
        values |= {"freeze_vision_tower": True, "freeze_multi_modal_projector": False, "freeze_language_model": True}
    _translate_deepspeed(values)
    if ratio := values.pop("warmup_ratio", 0):
        if not 0 < ratio <= 1:
            raise UserError(f"warmup_ratio={ratio} must lie between 0 and 1.")
        if values.get("warmup_steps"):
            logger.warning("warmup_steps wins over warmup_ratio, as in LLaMA-Factory.")
        else:
            # transformers reads a warmup_steps below 1 as a ratio.
            values["warmup_steps"] = min(ratio, math.nextafter(1, 0))


def _translate_deepspeed(values: dict[str, Any]) -> None:
    given, path = values.pop("deepspeed", None), values.pop("deepspeed_config", None)
    if given is True and path is None:
        raise UserError("--deepspeed needs a config: write --deepspeed FILE, or add --deepspeed_config FILE.")
    if path is not None and given not in (True, None, path):
        raise UserError("deepspeed and deepspeed_config disagree. Remove one.")
    if path or given:
        values["deepspeed"] = path or given
