"""A small model of the same architecture: a few narrow layers of each kind."""

import copy
import math

from transformers import PreTrainedConfig

from llamafactory_sp.families import decoder_of
from llamafactory_sp.models.loading.dequantising import forget_quantisation

_AT_MOST = {
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 128),
    **dict.fromkeys(("shared_intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "word_embed_proj_dim"), 128),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 8),
    **{"num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "q_lora_rank": 64, "kv_lora_rank": 64},
    **{"intermediate_size_mlp": 128, "top_k_experts": 2, "moe_k": 2, "hidden_size_per_layer_input": 32},
}
_NOT_BY_LAYER = ("architectures", "moe_layers")


def shrunk(
    config: PreTrainedConfig, vocabulary_size: int, *, keeps_depth: bool = False, keeps_width: bool = False
) -> PreTrainedConfig:
    """Heads keep their width, and with it their rotary settings."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    by_layer, text.per_layer_config = text.to_dict().get("per_layer_config"), None
    if not keeps_depth:
        _shrink_depth(text)
    if not keeps_width:
        _shrink_width(text)
    for name, most in _AT_MOST.items():
        if isinstance(size := getattr(text, name, None), int):
            setattr(text, name, min(size, most))
        elif isinstance(size, list):
            setattr(text, name, [min(one, most) for one in size])
    decoder_of(config).shrink()
    for part in (config, text):
        for name in ("pad_token_id", "bos_token_id", "eos_token_id", "vocab_size", "vocab_size_per_layer_input"):
            if getattr(part, name, None) is not None:
                setattr(part, name, vocabulary_size if name.startswith("vocab") else 0)
    forget_quantisation(config)
    text.initializer_range = text.hidden_size**-0.5  # large enough for attention to matter
    for name in ("vision_config", "audio_config"):
        if (tower := getattr(config, name, None)) and not keeps_width:
            _shrink_tower(tower, text.hidden_size)
    if by_layer is not None:
        kept = {number: own for number, own in by_layer.items() if int(number) < text.num_hidden_layers}
        text.per_layer_config = {number: _fitted(own, text) for number, own in kept.items()}
    return config


def narrow_windows(config: PreTrainedConfig, window: int) -> None:
    """So that short samples reach past them."""
    text = config.get_text_config()
    for name in ("sliding_window", "attention_chunk_size", "floor_scale"):
        if name not in (text.per_layer_attributes or ()) and getattr(text, name, None):
            setattr(text, name, min(getattr(text, name), window))


def _fitted(own: dict[str, int], text: PreTrainedConfig) -> dict[str, int]:
    """One layer's own settings."""
    fitted = {name: min(value, _AT_MOST[name]) if name in _AT_MOST else value for name, value in own.items()}
    if "num_key_value_heads" in own:
        fitted["num_key_value_heads"] = math.gcd(own["num_key_value_heads"], text.num_key_value_heads)
    if "num_attention_heads" in own:
        fitted["num_attention_heads"] = text.num_attention_heads
    return fitted


def _shrink_depth(text: PreTrainedConfig) -> None:
    depth = text.num_hidden_layers
    per_layer = {
        name: value
        for name, value in vars(text).items()
        if isinstance(value, list) and len(value) == depth and "token" not in name and name not in _NOT_BY_LAYER
    }
    # The first layers are kept, as many rules go by a layer's number.
    firsts = [value.index(kind) + 1 for value in per_layer.values() for kind in value]
    firsts += [2, getattr(text, "first_k_dense_replace", 0) + 1, getattr(text, "decoder_sparse_step", 1)]
    kept = min(max(firsts), depth)
    if getattr(text, "num_kv_shared_layers", 0):  # the same kinds again, which reuse those layers' keys
        text.num_kv_shared_layers = kept if 2 * kept <= depth else 0
        kept += text.num_kv_shared_layers
    text.num_hidden_layers = kept
    for name, value in per_layer.items():
        setattr(text, name, value[:kept])


def _shrink_width(text: PreTrainedConfig) -> None:
    if not (heads := getattr(text, "num_attention_heads", None)):
        return
    width, num_kv_heads = text.hidden_size // heads, getattr(text, "num_key_value_heads", None)
    text.num_attention_heads = min(num_kv_heads or heads, 2) * min(heads // (num_kv_heads or heads), 4)
    if num_kv_heads:
        text.num_key_value_heads = min(num_kv_heads, 2)
    text.hidden_size = text.num_attention_heads * width if text.hidden_size % heads == width % 8 == 0 else 128
    if key_heads := getattr(text, "linear_num_key_heads", None):
        text.linear_num_key_heads = min(key_heads, 2)
        text.linear_num_value_heads = text.linear_num_value_heads // key_heads * text.linear_num_key_heads


def _shrink_tower(vision: PreTrainedConfig, text_width: int) -> None:
    settings = {"depth": 2, "num_hidden_layers": 2, "fullatt_block_indexes": [1], "deepstack_visual_indexes": [0]}
    settings |= {
        "intermediate_size": 128,
        "hidden_size" if hasattr(vision, "embed_dim") else "out_hidden_size": text_width,
    }
    for name, value in settings.items():
        if type(getattr(vision, name, None)) is type(value):
            setattr(vision, name, value)
