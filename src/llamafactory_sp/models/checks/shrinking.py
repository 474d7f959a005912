"""Making a small model of the same architecture, with a few small layers of each kind."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

from transformers import PreTrainedConfig

from llamafactory_sp.families import decoder_of
from llamafactory_sp.models.loading.dequantising import forget_quantisation

_MLP_WIDTHS = (
    "intermediate_size",
    "intermediate_size_mlp",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "shared_experts_intermediate_size",
    "shared_intermediate_size",
    "dense_intermediate_size",
    "prefix_dense_intermediate_size",
    "mlp_only_intermediate_size",
    "ffn_dim",
    "ffn_hidden_size",
    "n_inner",
)
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_k")
_AT_MOST = {
    **dict.fromkeys(_MLP_WIDTHS, 128),
    **dict.fromkeys(_EXPERT_COUNTS, 8),
    **dict.fromkeys(_EXPERTS_PER_TOKEN, 2),
    "n_group": 2,
    "topk_group": 1,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "word_embed_proj_dim": 128,
    "hidden_size_per_layer_input": 32,
    "ngram_vocab_size_base": 1024,
    "index_num_heads": 4,  # they are among the query heads of one key head
}
_LISTS_OF_LAYERS = ("_layers", "_layer_ids", "_layer_indices", "_attn_idxs")
"""The endings of the settings that list layers by their numbers."""
_FIRST_EXPERT_LAYER = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
_EXPERT_LAYER_PERIOD = ("decoder_sparse_step", "moe_layer_interval", "expert_layer_period")


def shrunk(
    config: PreTrainedConfig, vocabulary_size: int, *, keeps_depth: bool = False, keeps_width: bool = False
) -> PreTrainedConfig:
    """Return a small copy of the config. Attention heads keep their size, and with it their rotary settings."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    overrides_by_layer = text.to_dict().get("per_layer_config")
    text.per_layer_config = None
    if not keeps_depth:
        _shrink_depth(text, overrides_by_layer or {})
    if not keeps_width:
        _shrink_width(text)
    _cap_sizes(text)
    decoder_of(config).shrink()
    _shrink_vocabulary(config, vocabulary_size)
    _shrink_vocabulary(text, vocabulary_size)
    forget_quantisation(config)
    text.initializer_range = text.hidden_size**-0.5  # large enough for attention to matter
    for name in ("vision_config", "audio_config"):
        tower = getattr(config, name, None)
        if tower and not keeps_width:
            _shrink_tower(tower, text.hidden_size)
    if overrides_by_layer is not None:
        text.per_layer_config = {
            number: _fitted(overrides, text)
            for number, overrides in overrides_by_layer.items()
            if int(number) < text.num_hidden_layers
        }
    return config


def fit_experts(small: PreTrainedConfig, original: PreTrainedConfig, expert_parallel_size: int) -> None:
    """Give a shrunk config a number of experts that the ranks can share, if they can share the original's."""
    text = small.get_text_config()
    for name in _EXPERT_COUNTS:
        count = getattr(original.get_text_config(), name, None)
        if not isinstance(count, int):
            continue
        if count % expert_parallel_size == 0:
            count = math.lcm(getattr(text, name), expert_parallel_size)
        setattr(text, name, count)


def narrow_windows(config: PreTrainedConfig, window: int) -> None:
    """Shorten the model's sliding windows and attention chunks, so that short samples reach past them."""
    text = config.get_text_config()
    for name in ("sliding_window", "attention_chunk_size", "floor_scale"):
        if name not in (text.per_layer_attributes or ()) and getattr(text, name, None):
            setattr(text, name, min(getattr(text, name), window))


def _fitted(own: dict[str, int], text: PreTrainedConfig) -> dict[str, int]:
    """Return one layer's own settings, cut down to fit the shrunk config."""
    fitted = dict(own)
    for name in own.keys() & _AT_MOST.keys():
        fitted[name] = min(own[name], _AT_MOST[name])
    if "num_key_value_heads" in own:
        fitted["num_key_value_heads"] = math.gcd(own["num_key_value_heads"], text.num_key_value_heads)
    if "num_attention_heads" in own:
        fitted["num_attention_heads"] = text.num_attention_heads
    return fitted


def _shrink_depth(text: PreTrainedConfig, overrides_by_layer: dict[str, Any]) -> None:
    """Keep the fewest layers that show every kind. They are the first ones, as many rules go by a layer's number."""
    depth = text.num_hidden_layers
    overrides = {int(number): own for number, own in overrides_by_layer.items()}
    kinds = list(zip([overrides.get(number) for number in range(depth)], *_traits_by_layer(text), strict=True))
    kept = max(2, *(kinds.index(kind) + 1 for kind in kinds))
    if kept >= depth:
        return
    if getattr(text, "num_kv_shared_layers", 0):  # the same kinds follow again, and reuse those layers' keys
        if 2 * kept > depth:
            return
        text.num_kv_shared_layers = kept
        kept *= 2
    for name, value in list(vars(text).items()):
        if _lists_layers(name, value):
            setattr(text, name, [number for number in value if number < kept])
        elif _is_by_layer(name, value, depth):
            setattr(text, name, value[:kept])
    text.num_hidden_layers = kept


def _traits_by_layer(text: PreTrainedConfig) -> Iterator[Sequence[object]]:
    """Yield each way in which the config tells its layers apart, as one value for each layer."""
    depth = text.num_hidden_layers
    numbers = range(depth)
    layer_types = decoder_of(text).layer_types  # some configs compute it, and do not store it
    if len(layer_types) == depth:
        yield layer_types
    for name, value in vars(text).items():
        if name == "kv_source_layers":
            yield [source == number for number, source in enumerate(value)]
        elif _lists_layers(name, value):
            yield [number in value for number in numbers]
        elif _is_by_layer(name, value, depth):
            yield value
        elif name in _FIRST_EXPERT_LAYER and value:
            yield [number < value for number in numbers]
        elif name in _EXPERT_LAYER_PERIOD and value:
            yield [number % value for number in numbers]


def _lists_layers(name: str, value: Any) -> bool:
    """Return whether the setting lists some layers by their numbers. One with a value for each layer has repeats."""
    if not name.endswith(_LISTS_OF_LAYERS) or not isinstance(value, list):
        return False
    return all(isinstance(entry, int) for entry in value) and len(set(value)) == len(value)


def _is_by_layer(name: str, value: object, depth: int) -> bool:
    """Return whether the setting has a value for each layer. A list of tokens or classes is that long by chance."""
    return isinstance(value, list) and len(value) == depth and "token" not in name and name != "architectures"


def _shrink_width(text: PreTrainedConfig) -> None:
    """Keep at most two key heads, with at most four query heads for each."""
    num_heads = getattr(text, "num_attention_heads", None)
    if not num_heads:
        return
    width_per_head = text.hidden_size // num_heads
    is_regular = text.hidden_size % num_heads == 0 and width_per_head % 8 == 0
    stated_kv_heads = getattr(text, "num_key_value_heads", None)
    num_kv_heads = stated_kv_heads or num_heads
    text.num_attention_heads = min(num_kv_heads, 2) * min(num_heads // num_kv_heads, 4)
    if stated_kv_heads:
        text.num_key_value_heads = min(num_kv_heads, 2)
    text.hidden_size = text.num_attention_heads * width_per_head if is_regular else 128

    linear_key_heads = getattr(text, "linear_num_key_heads", None)
    if linear_key_heads:
        value_heads_per_key_head = text.linear_num_value_heads // linear_key_heads
        text.linear_num_key_heads = min(linear_key_heads, 2)
        text.linear_num_value_heads = value_heads_per_key_head * text.linear_num_key_heads


def _cap_sizes(text: PreTrainedConfig) -> None:
    for name, limit in _AT_MOST.items():
        value = getattr(text, name, None)
        if isinstance(value, int):
            setattr(text, name, min(value, limit))
        elif isinstance(value, list):
            setattr(text, name, [min(size, limit) for size in value])


def _shrink_vocabulary(config: PreTrainedConfig, size: int) -> None:
    for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
        if getattr(config, name, None) is not None:
            setattr(config, name, 0)
    for name in ("vocab_size", "vocab_size_per_layer_input"):
        if getattr(config, name, None) is not None:
            setattr(config, name, size)


def _shrink_tower(tower: PreTrainedConfig, text_width: int) -> None:
    tower.per_layer_config = None  # it would name layers that are cut
    output_width_name = "hidden_size" if hasattr(tower, "embed_dim") else "out_hidden_size"
    settings = {
        "depth": 2,
        "num_hidden_layers": 2,
        "fullatt_block_indexes": [1],
        "deepstack_visual_indexes": [0],
        "intermediate_size": 128,
        output_width_name: text_width,
        "adapter_out_dim": text_width,
    }
    for name, value in settings.items():
        if type(getattr(tower, name, None)) is type(value):  # each family has only some of them
            setattr(tower, name, value)
    if getattr(tower, "layer_types", None) and hasattr(tower, "num_hidden_layers"):
        tower.layer_types = tower.layer_types[: tower.num_hidden_layers]
