"""The kinds of layer that a model type offers. Its default config may lack some that its checkpoints have.

A kind is a value in one of the config's lists by layer, such as "layer_types=conv", or the name of a switch.
"""

import inspect
import re
from functools import cache
from pathlib import Path

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig
from transformers.configuration_utils import ALLOWED_ATTN_LAYER_TYPES, ALLOWED_MLP_LAYER_TYPES

from llamafactory_sp.models.checks.shrinking import shrunk
from llamafactory_sp.models.loading.pretrained import model_class

_LISTS = ("layer_types", "mlp_layer_types", "indexer_types")
_ONLY_IN_TOWERS = "window_attention"
# What turns each switch on. A type offers those that its config has and its modeling file reads.
_SWITCHES = {
    "sliding_window": lambda text: {"sliding_window": 8} | _if_present(text, use_sliding_window=True),
    "first_k_dense_replace": lambda text: {"first_k_dense_replace": 1},
    "num_dense_layers": lambda text: {"num_dense_layers": 1},
    "mlp_only_layers": lambda text: {"mlp_only_layers": [0]},
    "n_shared_experts": lambda text: {"n_shared_experts": 1},
    "num_shared_experts": lambda text: {"num_shared_experts": 1},
    "moe_num_shared_experts": lambda text: {"moe_num_shared_experts": 1},
    "shared_intermediate_size": lambda text: {"shared_intermediate_size": 16},
    "moe_latent_size": lambda text: {"moe_latent_size": 16},
    "enable_moe_block": lambda text: {"enable_moe_block": True} | _FEW_EXPERTS,
    "attention_k_eq_v": lambda text: {"attention_k_eq_v": True},
    "hidden_size_per_layer_input": lambda text: {"hidden_size_per_layer_input": 16},
    "ple_layer_ids": lambda text: {"ple_layer_ids": [1], "eos_token_id": 0},  # n-grams, in layers counted from 1
    "cross_attention_layers": lambda text: {"cross_attention_layers": [1]},
    "num_kv_shared_layers": lambda text: _layers_again_with_shared_keys(text),
}
_FEW_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
# Kinds that are a pattern within a list: whether the list shows it, and the settings that do.
_PATTERNS = {
    "layer_rope_theta": (lambda text: 0 in text.layer_rope_theta, lambda text: _first_layer_without_rope(text)),
    "moe_layers": (lambda text: len(text.moe_layers) < text.num_hidden_layers, lambda text: _every_other_layer()),
    "kv_source_layers": (lambda text: "reuse" in text.kv_sharing_modes, lambda text: _reusing_keys(text)),
}


def kinds_in(config):
    """Return the names of the kinds of layer that a model of this config has."""
    text = config.get_text_config()
    settings = vars(text)
    kinds = {f"{name}={value}" for name in _LISTS for value in getattr(text, name, None) or ()}
    kinds |= {name for name in _offered_switches(text) if settings[name]}
    return kinds | {name for name, (is_shown, _) in _PATTERNS.items() if name in settings and is_shown(text)}


def with_every_kind(config):
    """Return a config like this one, whose language model has every kind of layer that its type offers."""
    try:
        text = config.get_text_config()
    except ValueError:  # it has several, and is refused for that
        return config
    changes = settings_for_every_kind(text)
    return _replacing(config, text, _changed(text, changes)) if changes else config


def settings_for_every_kind(text):
    """Return the settings that add the missing kinds. A list's value that the config rejects or renames is no kind."""
    changes = {}
    for kind, settings_of in _candidates(text):
        if kind in kinds_in(text):
            continue
        settings = settings_of(text)
        try:
            changed = _changed(text, settings)
        except StrictDataclassError:
            if kind.partition("=")[0] in _LISTS:
                continue
            raise
        if kind in kinds_in(changed):
            text = changed
            changes |= settings
    return changes


def parts_lost_by_shrinking(config):
    """Return what some layer of the model has, and no layer of the shrunk one. It asks the models, not the configs."""
    of_every_layer = _built_parts(shrunk(config, 128, keeps_depth=True, keeps_width=True))
    return sorted(of_every_layer - _built_parts(shrunk(config, 128, keeps_width=True)))


def _built_parts(config):
    """Describe each module by its class, and by each of its attributes that is a flag or a name."""
    with torch.device("meta"):
        model = model_class(config).from_config(config, attn_implementation="eager")
    parts = set()
    for module in model.modules():
        name = type(module).__name__
        parts.add(name)
        parts |= {
            f"{name}.{key}={value}" for key, value in vars(module).items() if isinstance(value, bool | str | None)
        }
    return parts


def _candidates(text):
    """Yield each kind that the type may offer, with a function from a config to the settings that add it."""
    for name in _offered_switches(text):
        yield name, _SWITCHES[name]
    for name, values in _values_by_list(text).items():
        for value in values:
            yield f"{name}={value}", lambda text, name=name, value=value: _with_one_layer_of(text, name, value)
    if "indexer_types" in vars(text):
        yield "indexer_types=shared", _sharing_picks
    for name, (_, settings_of) in _PATTERNS.items():
        if name in vars(text):
            yield name, settings_of


def _offered_switches(text):
    source = _modeling_source(type(text))
    return [name for name in _SWITCHES if name in vars(text) and re.search(rf"\b{name}\b", source)]


def _values_by_list(text):
    source = _modeling_source(type(text)) + Path(inspect.getfile(type(text))).read_text()
    named = [kind for kind in ALLOWED_ATTN_LAYER_TYPES if f'"{kind}"' in source and kind != _ONLY_IN_TOWERS]
    if any(kind.startswith("hybrid") for kind in named):  # the other names are those of a hybrid layer's masks
        named = [kind for kind in named if kind.startswith("hybrid")]
    return _if_present(text, layer_types=named, mlp_layer_types=ALLOWED_MLP_LAYER_TYPES)


@cache
def _modeling_source(config_class):
    return "".join(path.read_text() for path in Path(inspect.getfile(config_class)).parent.glob("modeling_*.py"))


def _with_one_layer_of(text, name, value):
    """Give the value to the first layer that is like an earlier one, so that no other kind is lost."""
    values = list(getattr(text, name) or [value] * text.num_hidden_layers)
    repeats = [number for number, own in enumerate(values) if own in values[:number]]
    if repeats:
        values[repeats[0]] = value
    rope = getattr(text, "rope_parameters", None) or {}
    if values[0] in rope:  # each kind of layer has its own
        return {name: values, "rope_parameters": {value: dict(rope[values[0]])} | rope}
    return {name: values}


def _sharing_picks(text):
    """The layer after the first indexed one reuses its picks. Some models pass them on no further."""
    layer_types = list(text.layer_types)
    indexer_types = list(text.indexer_types)
    number = layer_types.index("indexed_attention") + 1
    layer_types[number] = "indexed_attention"
    indexer_types[number] = "shared"
    return {"layer_types": layer_types, "indexer_types": indexer_types}


def _layers_again_with_shared_keys(text):
    depth = text.num_hidden_layers
    own = text.to_dict().get("per_layer_config") or {}
    return {
        "num_hidden_layers": 2 * depth,
        "num_kv_shared_layers": depth,
        "layer_types": text.layer_types * 2,
        "per_layer_config": {int(number) + shift: own[number] for shift in (0, depth) for number in own},
    }


def _first_layer_without_rope(text):
    return {"layer_rope_theta": [0, *text.layer_rope_theta[1:]]}


def _every_other_layer():
    return {"moe_layers": None, "interleave_moe_layer_step": 2}


def _reusing_keys(text):
    """After a layer that only reuses the first one's picks, one reuses its keys too, and one only its keys.

    The fourth has no rotary positions, so it could not reuse them.
    """
    return {
        "indexer_types": ["full", "shared", "shared", *text.indexer_types[3:]],
        "kv_source_layers": [0, 1, 0, 3, 0, *text.kv_source_layers[5:]],
    }


def _if_present(text, **settings):
    return {name: value for name, value in settings.items() if name in vars(text)}


def _changed(text, settings):
    """Build the config anew, so that it derives and validates what follows from the settings."""
    return type(text).from_dict(text.to_dict() | settings)


def _replacing(config, old, new):
    if config is old:
        return new
    for name in config.sub_configs:
        part = getattr(config, name, None)
        if isinstance(part, PreTrainedConfig):
            setattr(config, name, _replacing(part, old, new))
    return config
