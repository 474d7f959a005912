"""Models at their real widths, as folders without weights, and rows for them."""

import copy
from itertools import cycle, islice

import numpy as np

_SLIDING = ["sliding_attention", "full_attention"]
_LINEAR = ["linear_attention", "full_attention"]
_INDEXED = ["linear_attention", "indexed_attention"]
_CONVOLVING = ["conv", "full_attention"]
_QWEN3_8B = {"intermediate_size": 12288, "num_key_value_heads": 8}
_QWEN25_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
_GEMMA3_12B = {"hidden_size": 3840, "intermediate_size": 15360, "num_attention_heads": 16, "num_key_value_heads": 8}
_GEMMA4_31B = {"hidden_size": 5376, "intermediate_size": 21504, "num_attention_heads": 32, "num_key_value_heads": 16}
_GEMMA4_31B |= {"global_head_dim": 512, "num_global_key_value_heads": 4, "attention_k_eq_v": True}
_GEMMA4_31B |= {"sliding_window": 1024, "final_logit_softcapping": 30.0, "layer_types": _SLIDING}
_FALCON_H1_34B = {"hidden_size": 5120, "intermediate_size": 21504, "vocab_size": 261120, "head_dim": 128}
_FALCON_H1_34B |= {"num_attention_heads": 20, "num_key_value_heads": 4, "mlp_multipliers": [0.18, 0.011]}
_FALCON_H1_34B |= {"mamba_d_ssm": 4096, "mamba_n_heads": 32, "mamba_n_groups": 2}
_FALCON_H1_34B |= {"mamba_rms_norm": True, "mamba_norm_before_gate": False}
_GLM_EXPERTS = {"head_dim": 128}
_M_ROPE = {"rope_type": "default", "rope_theta": 1e6}

# Where transformers' default config is not that of a published model, or would leave a kind of layer out.
_DECODERS = {
    "llama": {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256},
    "qwen2": _QWEN25_7B,
    "qwen3": _QWEN3_8B,
    "qwen3_moe": {"head_dim": 128},
    "gemma3_text": _GEMMA3_12B | {"sliding_window": 1024, "layer_types": _SLIDING},
    "gemma4_text": _GEMMA4_31B | {"hidden_size_per_layer_input": 0},
    "gemma4_unified_text": {"layer_types": _SLIDING},
    "gpt_oss": {"num_local_experts": 32},
    "olmo3": {"layer_types": _SLIDING},
    "seed_oss": {"hidden_size": 5120},
    "smollm3": {"no_rope_layers": [1, 0]},
    "deepseek_v3": {"first_k_dense_replace": 1},
    "deepseek_v32": {"first_k_dense_replace": 1},
    "qwen4_text": {"layer_types": _INDEXED},
    "qwen4_moe_text": {"layer_types": _INDEXED, "ple_layer_ids": [1], "eos_token_id": 0, "num_experts": 64}
    | {"ngram_vocab_size_base": 200_000},
    "hy_v4": {"n_routed_experts": 16},
    "glm5_next_text": {"layer_types": _INDEXED},
    "glm4_moe": _GLM_EXPERTS,
    "llama4_text": {"no_rope_layers": [1, 0]},
    "gpt2": {"hidden_size": 1600, "num_attention_heads": 25},
    **{name: {"layer_types": _LINEAR} for name in ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")},
    "granitemoehybrid": {"layer_types": _LINEAR, "num_key_value_heads": 8, "mamba_d_state": 128}
    | {"num_local_experts": 72, "num_experts_per_tok": 10, "intermediate_size": 768, "shared_intermediate_size": 1536},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"], "num_hidden_layers": 4}
    | {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
    | {"moe_shared_expert_intermediate_size": 3712, "hidden_size": 2688},
    "lfm2": {"layer_types": _CONVOLVING},
    "lfm3": {"layer_types": _CONVOLVING},
    "olmo_hybrid": {"layer_types": _LINEAR},
    "kimi_linear": {"layer_types": _LINEAR},
    # Half of its experts. With all, its own float32 router is over the share of a step that we allow for float32.
    "bailing_hybrid": {"layer_types": _LINEAR, "first_k_dense_replace": 1, "num_local_experts": 256},
    "falcon_h1": _FALCON_H1_34B,
    "lfm2_moe": {"layer_types": _CONVOLVING, "num_dense_layers": 1},
    "qwen2_vl_text": _QWEN25_7B | {"rope_parameters": _M_ROPE | {"mrope_section": [16, 24, 24]}},
    "qwen2_5_vl_text": _QWEN25_7B | {"rope_parameters": _M_ROPE | {"mrope_section": [16, 24, 24]}},
    "qwen3_vl_text": _QWEN3_8B,
    "qwen3_vl_moe_text": {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "tie_word_embeddings": False},
    "glm4v_text": {"rope_parameters": _M_ROPE | {"mrope_section": [8, 12, 12], "partial_rotary_factor": 0.5}},
    "glm4v_moe_text": _GLM_EXPERTS | {"rope_parameters": _M_ROPE | {"mrope_section": [8, 12, 12]}},
}
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 2}
_QWEN3_TOWER = {"depth": 2, "deepstack_visual_indexes": [0]}
_IDEFICS = "llama", _SIGLIP | {"image_size": 364, "patch_size": 14}, {"pad_token_id": 0}
# The decoder, and the settings of the tower and of the whole.
_TOWERS = {
    "qwen2_vl": ("qwen2_vl_text", {"depth": 2}, {}),
    "qwen2_5_vl": ("qwen2_5_vl_text", {"depth": 2, "hidden_size": 1280, "fullatt_block_indexes": [1]}, {}),
    "qwen3_vl": ("qwen3_vl_text", _QWEN3_TOWER | {"out_hidden_size": 4096}, {}),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", _QWEN3_TOWER | {"out_hidden_size": 2048}, {}),
    "qwen3_5": ("qwen3_5_text", {"depth": 2, "out_hidden_size": 4096}, {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"depth": 2, "out_hidden_size": 2048}, {}),
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "gemma3": ("gemma3_text", _SIGLIP | {"image_size": 896, "patch_size": 14, "vision_use_head": False}, {}),
    "gemma4": ("gemma4_text", _SIGLIP | {"num_key_value_heads": 16, "head_dim": 72}, {}),
    "gemma4_unified": ("gemma4_unified_text", {}, {}),
    "mistral3": ("ministral3", {"num_hidden_layers": 2, "image_size": 1540, "patch_size": 14}, {}),
    "glm4v": ("glm4v_text", {"depth": 2}, {}),
    "glm4v_moe": ("glm4v_moe_text", {"depth": 2}, {}),
    "internvl": ("qwen3", {"num_hidden_layers": 2}, {}),
}


def decoder_config(model_type, **settings):
    """Two layers, unless the settings say otherwise. Its kinds of layers then repeat."""
    from transformers import AutoConfig

    sizes = {"num_hidden_layers": 2, "max_position_embeddings": 2**20, "dtype": "bfloat16", "pad_token_id": 0}
    settings = sizes | copy.deepcopy(_DECODERS.get(model_type, {})) | settings
    if model_type in ("gpt2", "gpt_oss", "ministral3"):  # their positions are learned, or stretched to a length
        del settings["max_position_embeddings"]
    for name in settings.keys() & {"layer_types", "layers_block_type", "no_rope_layers"}:
        settings[name] = list(islice(cycle(settings[name]), settings["num_hidden_layers"]))
    return AutoConfig.for_model(model_type, **settings)


def save_model(folder, model_type, *, tower=(), **settings):
    """Returns the folder's name. `settings` change the decoder's config, and `tower` the tower's."""
    from transformers import AutoConfig

    from tests.support.models import IDLE_TOWERS, byte_tokenizer

    if model_type in IDLE_TOWERS:  # they stay tiny
        parts = {"text_config": decoder_config(f"{model_type}_text", **settings).to_dict()}
        parts |= copy.deepcopy(IDLE_TOWERS[model_type])
        AutoConfig.for_model(model_type, **parts, dtype="bfloat16").save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        return str(folder)
    if model_type not in _TOWERS:
        decoder_config(model_type, **settings).save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        return str(folder)
    decoder, vision, whole = _TOWERS[model_type]
    if model_type == "gemma4":
        settings = {"use_bidirectional_attention": "vision"} | settings
    processor, token_ids = _processor(model_type)
    parts = {"text_config": decoder_config(decoder, **settings).to_dict(), "vision_config": vision | dict(tower)}
    AutoConfig.for_model(model_type, **parts, **whole, **token_ids, dtype="bfloat16").save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def _processor(model_type):
    """The tests' own, with the sizes of the published one."""
    from tests.support.processors import tiny_processor

    processor, token_ids = tiny_processor(model_type)
    sizes = {}
    if model_type.startswith(("qwen", "glm")):
        sizes = {"size": {"shortest_edge": 3136, "longest_edge": 12845056}}
    elif model_type in ("idefics3", "smolvlm"):
        sizes = {"size": {"longest_edge": 728}, "max_image_size": {"longest_edge": 364}}
        processor.image_seq_len = 169
    elif model_type == "gemma3":
        sizes = {"size": {"height": 896, "width": 896}}
        processor.image_seq_length = 256
    elif model_type == "internvl":
        sizes = {"size": {"height": 448, "width": 448}}
        processor.image_seq_length = 256
    elif model_type == "mistral3":
        sizes = {"patch_size": 14, "size": {"longest_edge": 1540}}
    if model_type.startswith("qwen3"):
        sizes["patch_size"] = 16
    processor.image_processor = type(processor.image_processor)(**sizes)
    return processor, token_ids


def text_rows(lengths):
    """Fully labelled rows, which start differently and so share nothing."""
    random = np.random.default_rng(0)
    rows = [{"input_ids": random.integers(5, 200, length).tolist()} for length in lengths]
    for number, row in enumerate(rows):
        row["input_ids"][0] = 5 + number % 195
    return rows


def image_rows(folder, shapes):
    """Conversations for the model's own template. A shape is the images' side, their count and the text's length."""
    from PIL import Image

    rows = []
    for number, (side, count, length) in enumerate(shapes):
        paths = [f"{folder}/image-{number}-{index}.png" for index in range(count)]
        for index, path in enumerate(paths):
            Image.new("RGB", (side, side), (number, index % 256, 99)).save(path)
        messages = [{"role": "user", "content": "<image>" * count}, {"role": "assistant", "content": "a" * length}]
        rows.append({"messages": messages, "images": paths})
    return rows
