"""Extending a model's context: what `rope_scaling` and `rope_theta` change in its config."""

import logging
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field
from transformers import PreTrainedConfig

from llamafactory_sp.config.options import Count, ModelOptions
from llamafactory_sp.config.values import read_value
from llamafactory_sp.errors import UserError, nearest_hint

logger = logging.getLogger(__name__)

Rope = dict[str, Any]
"""The settings that config.json holds under `rope_parameters`."""

_FAR_LOOKING_LAYERS = ("full_attention", "indexed_attention")
"""Where each kind of layer has settings of its own, only these change. Sliding layers never look far."""
_ORIGINAL = "original_max_position_embeddings"
_FACTOR = Annotated[float, Field(ge=1)]
_POSITIVE = Annotated[float, Field(gt=0)]
_SETTINGS_OF_METHOD: dict[str, dict[str, object]] = {
    "default": {},
    "linear": {"factor": _FACTOR},
    "dynamic": {"factor": _FACTOR},
    "yarn": {
        "factor": _FACTOR,
        _ORIGINAL: Count,
        "truncate": bool,
        "mscale": float,
        "mscale_all_dim": float,
        "attention_factor": _POSITIVE,
        "beta_fast": _POSITIVE,
        "beta_slow": _POSITIVE,
    },
    "llama3": {"factor": _FACTOR, _ORIGINAL: Count, "low_freq_factor": _POSITIVE, "high_freq_factor": _POSITIVE},
    "longrope": {
        "factor": _FACTOR,
        _ORIGINAL: Count,
        "attention_factor": _POSITIVE,
        "short_factor": list[float],
        "long_factor": list[float],
    },
}
_OF_ANY_METHOD = {"type", *(name for settings in _SETTINGS_OF_METHOD.values() for name in settings)}
_METHOD = Literal["default", "linear", "dynamic", "yarn", "llama3", "longrope"]
_LLAMA3_DEFAULTS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def extend_context(config: PreTrainedConfig, options: ModelOptions, cutoff_len: int) -> None:
    """Apply `rope_scaling` and `rope_theta` to the language model's config, in place."""
    if not options.rope_scaling and not options.rope_theta:
        return
    settings = getattr(config, "rope_parameters", None) or {}
    kinds = [kind for kind in _FAR_LOOKING_LAYERS if kind in settings]
    if not kinds:  # all layers have the same settings
        config.rope_parameters, config.max_position_embeddings = _extended(config, settings, options, cutoff_len)
        return
    extended = {kind: _extended(config, settings[kind], options, cutoff_len) for kind in kinds}
    config.rope_parameters = settings | {kind: rope for kind, (rope, _) in extended.items()}
    config.max_position_embeddings = min(length for _, length in extended.values())


def _extended(config: PreTrainedConfig, old: Rope, options: ModelOptions, cutoff_len: int) -> tuple[Rope, int]:
    """Return what the options make of one set of rotary settings, and the length that the model reaches with it."""
    scaling = options.rope_scaling
    if "rope_theta" not in old or getattr(config, "position_embedding_type", "rope") not in ("rope", "rotary"):
        option = "rope_scaling" if scaling else "rope_theta"
        raise UserError(f"{option} needs rotary positions, which {config.model_type} lacks. Remove it.")

    given: Rope = {}
    if isinstance(scaling, Mapping):
        given = _read(scaling, old)
    elif scaling:
        given = {"rope_type": scaling}
    theta = given.pop("rope_theta", options.rope_theta)
    if options.rope_theta and theta != options.rope_theta:
        raise UserError(f"rope_theta={options.rope_theta:g}, but rope_scaling sets it to {theta:g}. Remove one.")

    rope = dict(old)
    length = config.max_position_embeddings
    if isinstance(scaling, str) and cutoff_len <= length:
        logger.warning("rope_scaling has no effect, as the model already reaches cutoff_len=%d.", cutoff_len)
    elif given:
        rope, length = _scaled(config, old, given, cutoff_len, keeps_settings=isinstance(scaling, Mapping))
    if theta:
        logger.info("The base of the rotary positions is %.10g, in place of %.10g.", theta, old["rope_theta"])
        rope["rope_theta"] = theta
        if rope["rope_type"] not in ("dynamic", "longrope"):  # these two compute their frequencies from the length
            length = max(length, cutoff_len)  # servers refuse longer prompts
    return rope, length


def _read(mapping: Mapping[str, object], old: Rope) -> Rope:
    """Check a `rope_scaling` block, and return its settings with their proper types."""
    given = {str(name).strip().lower(): value for name, value in mapping.items() if value is not None}
    methods = set()
    for key in ("rope_type", "type"):
        if key in given:
            methods.add(read_value(f"rope_scaling.{key}", given.pop(key), _METHOD))
    if len(methods) != 1:
        raise UserError("rope_scaling needs one rope_type. Write, for example, {rope_type: yarn, factor: 4}.")
    method = methods.pop()
    types = _SETTINGS_OF_METHOD[method] | {"rope_theta": Annotated[float, Field(gt=1)]}
    for name, value in given.items():
        # A block that was copied from config.json repeats settings such as mrope_section, which is harmless.
        if name not in types and value != old.get(name):
            raise UserError(
                f"rope_scaling: {method} has no {name}. It takes {', '.join(types)}.{nearest_hint(name, types)}"
            )
    values = {name: read_value(f"rope_scaling.{name}", given[name], types[name]) for name in types if name in given}
    return values | {"rope_type": method}


def _scaled(
    config: PreTrainedConfig, old: Rope, given: Rope, cutoff_len: int, *, keeps_settings: bool
) -> tuple[Rope, int]:
    """Return the scaled rotary settings, and the length that the model reaches with them."""
    method = given["rope_type"]
    old_method = old.get("rope_type", "default")
    if old_method not in _SETTINGS_OF_METHOD:
        raise UserError(
            f"rope_scaling cannot replace the {old_method} positions of {config.model_type}. Use rope_theta."
        )
    earlier_factor = old["factor"] if old_method == "linear" else 1  # linear scaling stores no original length
    length = int(given.get(_ORIGINAL) or old.get(_ORIGINAL) or config.max_position_embeddings // earlier_factor)
    rope = {name: value for name, value in old.items() if name not in _OF_ANY_METHOD}
    if method == "llama3":
        rope |= _LLAMA3_DEFAULTS
    if keeps_settings and method == old_method:
        rope |= {name: old[name] for name in _SETTINGS_OF_METHOD[method] if name in old and name != "factor"}
    if _ORIGINAL in _SETTINGS_OF_METHOD[method] or "llama_4_scaling_beta" in old:  # Mistral's queries go by it
        rope[_ORIGINAL] = length
    if method == "default":
        logger.info("The rotary positions are not scaled.")
        return rope | given, config.max_position_embeddings
    if "factor" not in given and cutoff_len <= length:
        raise UserError(f"rope_scaling needs a factor, as cutoff_len={cutoff_len} is within {length} tokens. Add one.")
    rope |= {"factor": float(math.ceil(cutoff_len / length))} | given
    _check(rope, config)
    logger.info("Scaling the rotary positions by %g (%s), from %d tokens.", rope["factor"], method, length)
    if method == "dynamic":  # it starts to stretch at this length, so raising it would switch the stretching off
        return rope, length
    return rope, int(length * rope["factor"])


def _check(rope: Rope, config: PreTrainedConfig) -> None:
    """Refuse settings on which transformers would fail later or compute NaN, or which it would ignore."""
    if rope["rope_type"] == "llama3" and rope["high_freq_factor"] <= rope["low_freq_factor"]:
        raise UserError("rope_scaling: high_freq_factor must be above low_freq_factor.")
    if rope["rope_type"] == "longrope":
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        count = int(width * rope.get("partial_rotary_factor", 1)) // 2
        for name in ("short_factor", "long_factor"):
            if len(rope.get(name, ())) != count:
                raise UserError(f"rope_scaling: longrope needs {name}, with {count} numbers for this model.")
    fixed = vars(config).get(_ORIGINAL)
    if fixed and rope.get(_ORIGINAL, fixed) != fixed:
        raise UserError(
            f"rope_scaling: {config.model_type} always scales from {fixed} tokens. Set {_ORIGINAL} to that."
        )
