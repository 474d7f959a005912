"""A tiny random checkpoint of any model type, with every kind of layer that the type offers."""

import copy
from contextlib import suppress
from functools import partial

import torch
import transformers
from transformers import AutoConfig
from transformers.models.auto import modeling_auto

from llamafactory_sp.families import VISION_FAMILIES
from llamafactory_sp.models.checks.shrinking import narrow_windows, shrunk
from tests.models.every_type.kinds import kinds_in, settings_for_every_kind, with_every_kind
from tests.support.models import FAMILY_SETTINGS, VOCABULARY_SIZE, byte_tokenizer, tiny_config, with_lasting_states
from tests.support.training import stock_loss
from tests.support.vision import save_tiny_vision_model

MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
ANY_INPUT = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
MODEL_TYPES = sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MULTIMODAL, *ANY_INPUT})

_MOST_WEIGHTS = 150_000_000
_NARROW = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
# Stock recurrences are slow at their usual sizes.
_NARROW |= dict.fromkeys(("state_size", "mamba_d_state", "chunk_size", "mamba_chunk_size", "linear_head_dim"), 16)
_NARROW |= dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16) | {"linear_num_heads": 4}
_DEPTHS = ("num_hidden_layers", "depth", "num_layers", "encoder_layers", "layers")
_RANDOM = ("dropout", "pdrop", "layerdrop", "jitter", "drop_path", "drop_prob")
# With fewer heads, relu's zeros give tied scores. Each budget is well below the samples' lengths.
_INDEXER = {"index_n_heads": 16, "indexer_n_heads": 16, "index_topk": 8, "indexer_budget": 8, "index_kpool": 4}
_INDEXER |= {"index_block_size": 4, "index_topk_blocks": 3}
_INDEXER |= {"index_pool_size": 16, "index_compression": 4, "index_num_local_tokens": 2, "index_num_sink_tokens": 1}
# Their defaults leave out what every checkpoint sets.
_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 8, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
_QWEN_INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_QWEN_INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
_HALF_ROTARY = {"text_config": {"partial_rotary_factor": 0.5}}
SETTINGS = {
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
    "bamba": {"hidden_size": 64, "mamba_n_heads": 8, "attn_layer_indices": [1]},
    "mamba2": {"hidden_size": 64, "num_heads": 8, "head_dim": 16, "n_groups": 2},
    "nemotron": {"num_key_value_heads": 8},
    "chameleon": {"vocabulary_map": {"<image>": 1}},
    "emu3": {"vocabulary_map": {"<image>": 1, "<|extra_200|>": 2}},
    "glm5_next": {"text_config": {"index_head_dim": 16}},
    "qwen4_exp": {"text_config": _QWEN_INDEXER},
    "qwen4_exp_text": _QWEN_INDEXER,
    # Its default takes 25 layers to show that a layer may choose a pool or reuse one, and own its keys or reuse some.
    "kolibri1_1": {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 2 + ["indexed_attention"] * 4}
    | {"index_layers": [2, 4], "kv_source_layers": [0, 1, 2, 2, 2, 5], "mlp_only_layers": [0]},
    "dbrx": {"attn_config": {"rope_theta": 5e5, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 64}, "d_model": 64},
    # At its usual depth, stock float32 is seven tolerances away from stock float64.
    "gemma3n_text": {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.95, 0.0] * 2}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "hunyuan_vl": {"text_config": {"head_dim": 128}},
    **dict.fromkeys(("deepseek_v2", "dots1"), _EXPERTS),
    **dict.fromkeys(("glm46v", "glm4v", "glmga"), _HALF_ROTARY),
    **{name: {"head_dim": 128} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
}


class NotBuilt(Exception):
    pass


def full_size_config(model_type):
    return with_every_kind(AutoConfig.for_model(model_type, **copy.deepcopy(SETTINGS.get(model_type, {}))))


def stock_class(config):
    if config.model_type in MULTIMODAL:
        return transformers.AutoModelForImageTextToText
    return (
        transformers.AutoModelForMultimodalLM if config.model_type in ANY_INPUT else transformers.AutoModelForCausalLM
    )


def load(folder, config_from=None):
    config = AutoConfig.from_pretrained(config_from or folder)
    settings = {"config": config, "attn_implementation": "eager", "dtype": torch.float32}
    return stock_class(config).from_pretrained(folder, **settings).train()


def save_tiny(model_type, folder, rows):
    """The first of a few shapes that has every kind of layer, and at which stock transformers runs."""
    offered = kinds_in(full_size_config(model_type))
    if model_type in VISION_FAMILIES:
        usual = AutoConfig.from_pretrained(save_tiny_vision_model(folder, model_type, weights=False))
        save_tiny_vision_model(folder, model_type, text=settings_for_every_kind(usual.get_text_config()))
        return _assert_has_kinds(AutoConfig.from_pretrained(folder), offered)
    for make in (_as_in_tests, _narrowed, partial(_narrowed, spares_text=True), _only_shrunk, _of_full_width):
        try:
            model = _random_model(make(model_type))
            _assert_has_kinds(model.config, offered)
            loss = stock_loss(model, rows)
            model.save_pretrained(folder)
            assert stock_loss(load(folder), rows).isclose(loss), "stock transformers does not load what it saved"
        except Exception as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:150]}"
        else:
            return byte_tokenizer().save_pretrained(folder)
    raise NotBuilt(cause)


def _assert_has_kinds(config, offered):
    missing = offered - kinds_in(config)
    assert not missing, f"the tiny model lacks {sorted(missing)}"


def _as_in_tests(model_type):
    return _without_chance(with_every_kind(tiny_config(model_type, **FAMILY_SETTINGS[model_type])))


def _narrowed(model_type, spares_text=False):
    config = full_size_config(model_type)
    for part in _towers(config) if spares_text else _parts(config):
        for name, value in _NARROW.items():
            with suppress(Exception):  # some are computed, or differ by layer
                if getattr(part, name) is not None:
                    setattr(part, name, value)
    return _shrunk(config)


def _only_shrunk(model_type):
    return _shrunk(full_size_config(model_type))


def _of_full_width(model_type):
    return _shrunk(full_size_config(model_type), keeps_width=True)


def _shrunk(config, **kept):
    config = shrunk(config, VOCABULARY_SIZE, **kept)
    narrow_windows(config, 8)
    _narrow_indexer(config.get_text_config())
    for settings in map(vars, _towers(config)):
        for depth in [settings[name] for name in _DEPTHS if isinstance(settings.get(name), int)]:
            settings |= {name: 2 for name in _DEPTHS if settings.get(name) == depth > 2}
            settings |= {name: one[:2] for name, one in settings.items() if name.endswith("types") and one}
    return _without_chance(config)


def _narrow_indexer(text):
    settings = vars(text)
    settings |= {name: value for name, value in _INDEXER.items() if settings.get(name)}
    if "index_block_size" in settings:  # MiniMax's has one head for each key head, and no relu
        settings["index_n_heads"] = text.num_key_value_heads
    if "index_num_heads" in settings:  # Kolibri's heads are the query heads of the first key head
        settings |= {"index_num_heads": 16, "num_attention_heads": 32, "num_key_value_heads": 2}


def _towers(config):
    return (part for part in _parts(config) if part is not config and part is not config.get_text_config())


def _without_chance(config):
    for part in _parts(config):
        for name, value in vars(part).items():
            if isinstance(value, float) and any(word in name for word in _RANDOM):
                setattr(part, name, 0.0)
    return config


def _parts(config):
    yield config
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            yield from _parts(part)


def _random_model(config):
    config = type(config).from_dict(config.to_dict())
    with torch.device("meta"):
        count = stock_class(config).from_config(config, attn_implementation="eager").num_parameters()
    assert count <= _MOST_WEIGHTS, "it stays too large"
    torch.manual_seed(0)
    model = stock_class(config).from_config(config, attn_implementation="eager", dtype=torch.float32)
    for weight in model.parameters():
        if weight.numel() and weight.min() == weight.max():  # a start at 0 or 1 could hide a part
            weight.data += 0.1 * torch.randn_like(weight)
    return with_lasting_states(model)
