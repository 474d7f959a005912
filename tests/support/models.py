"""Tiny random models with a tokenizer of single bytes, and rows for them."""

import copy

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCABULARY_SIZE = 256 + len(SPECIAL_TOKENS)


def byte_tokenizer():
    symbols = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")


_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "partial_rotary_factor": 0.5,
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 8, "linear_value_head_dim": 4},
}
_MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 16}
_MINISTRAL_ROPE |= {"llama_4_scaling_beta": 0.5}
_SHORT_CONVOLUTION = {"layer_types": ["conv", "full_attention"], "conv_bias": True}
_LATENT = _EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_key_value_heads": 4}
_LATENT |= {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
# With fewer heads, the relu leaves ties at zero, which stock transformers breaks in no fixed way.
_INDEXED = _LATENT | {"index_topk": 8, "index_n_heads": 24, "index_head_dim": 16, "v_head_dim": 12}
_INDEXED |= {"kv_lora_rank": 24, "mlp_layer_types": ["dense", "sparse"]}
_POOLED = {"layer_types": ["linear_attention", "indexed_attention"], "indexer_n_heads": 24, "indexer_head_dim": 8}
_POOLED |= {"indexer_budget": 9, "indexer_compress_ratio": 3, "indexer_kv_heads": 1, "hc_lowrank": 8}
# EOS is a token that the rows hold, since n-grams end at it.
_NGRAMS = {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "heads_per_ngram": 2, "eos_token_id": 9}
_NGRAMS |= {"split_ngram_parts": 2}
_SHARED_PICKS = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
_SHARED_PICKS |= {"mlp_layer_types": ["dense", "sparse", "dense"]}
_KIMI = (
    {"layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense", "sparse"]}
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
    | {"num_key_value_heads": 4, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
)
# Two rotary layers are sources, so that a recomputation could take one's keys for the other's.
_SHARED_KEYS = {"num_hidden_layers": 6, "kv_source_layers": [0, 0, 2, 3, 3, 2], "no_rope_layers": [1, 1, 0, 1, 1, 0]}
_SHARED_KEYS |= {"indexer_types": ["full", "shared", "full", "shared", "full", "shared"]}
_SHARED_KEYS |= {"mlp_layer_types": ["dense"] * 5 + ["sparse"]}
_KIMI_AND_POOLS = {"layer_types": ["indexed_attention", "indexed_attention", "linear_attention"], "index_kpool": 4}
_KIMI_AND_POOLS |= {"qk_rope_head_dim": 0, "linear_num_heads": 3, "linear_head_dim": 8, "hc_sinkhorn_iters": 2}
_KIMI_AND_POOLS |= {"swiglu_limit": 1.0}
# Each family with everything turned on that sharding could lose.
FAMILY_SETTINGS = {
    "mistral": {"sliding_window": 8},
    "mixtral": {"num_local_experts": 4, "sliding_window": 40},
    "qwen2": _ALTERNATING | {"use_sliding_window": True},
    "qwen2_moe": _EXPERTS | _ALTERNATING | {"num_experts": 4, "use_sliding_window": True},
    "qwen3_moe": _EXPERTS | {"num_experts": 32},
    "gemma2": _ALTERNATING
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 5},
    "gemma3_text": _ALTERNATING | {"query_pre_attn_scalar": 5},
    "phi3": {"sliding_window": 8},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5},
    "gpt_oss": _ALTERNATING | {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    "deepseek_v3": _LATENT | {"first_k_dense_replace": 1},
    "deepseek_v32": _INDEXED,
    "axk2": _INDEXED,
    "glm_moe_dsa": _INDEXED | _SHARED_PICKS,
    "hy_v4": _INDEXED | _SHARED_PICKS,
    "dots3_note_text": _INDEXED
    | {"layer_types": ["sliding_attention", "indexed_attention"], "sliding_window": 8}
    | {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_q_lora_rank": 16, "swa_kv_lora_rank": 16}
    | {"swa_head_dim": 16, "swa_qk_nope_head_dim": 12, "swa_v_head_dim": 8, "shared_experts_intermediate_size": 16},
    "hy_v4_vl_text": _INDEXED | _SHARED_PICKS | {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "mistral_large4_text": _INDEXED | _SHARED_KEYS | {"final_logit_softcapping": 3.0},
    "glm5_next_text": _INDEXED | _SHARED_PICKS | _KIMI_AND_POOLS,
    "glm": {"partial_rotary_factor": 0.5},
    "glm4": {"partial_rotary_factor": 0.5},
    "glm4_moe": _EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1, "use_qk_norm": True},
    "smollm3": _ALTERNATING | {"use_sliding_window": True, "no_rope_layers": [0, 1]},
    "olmo3": _ALTERNATING,
    "seed_oss": {"attention_out_bias": True},
    "ministral3": {"rope_parameters": _MINISTRAL_ROPE},
    "llama4_text": {"attention_chunk_size": 11, "no_rope_layers": [1, 0], "floor_scale": 7, "attn_scale": 0.5}
    | {"num_local_experts": 4, "intermediate_size_mlp": 48, "interleave_moe_layer_step": 2},
    "gemma4_text": {"num_hidden_layers": 4, "layer_types": _ALTERNATING["layer_types"] * 2, "sliding_window": 8}
    | {"num_kv_shared_layers": 2, "global_head_dim": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    # Normed over fewer values, the per-layer inputs magnify stock's own rounding past the tolerance.
    | {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 16, "final_logit_softcapping": 3.0}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16, "pad_token_id": 0},
    "gemma4_unified_text": _ALTERNATING | {"global_head_dim": 16, "final_logit_softcapping": 3.0, "pad_token_id": 0},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True},
    "qwen3_next": _DELTA_NET | _EXPERTS | {"num_experts": 4},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"], "position_embedding_type": "rope"}
    | {"mamba_n_heads": 2, "mamba_d_state": 8, "mamba_chunk_size": 16, "time_step_limit": (0.1, 2.0)}
    | {"num_local_experts": 4, "shared_intermediate_size": 16, "logits_scaling": 4.0, "attention_multiplier": 0.2},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"], "num_hidden_layers": 4}
    | {"mamba_num_heads": 4, "n_groups": 2, "mamba_head_dim": 4, "ssm_state_size": 8, "chunk_size": 16}
    | {"n_routed_experts": 4, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16},
    "lfm2": _SHORT_CONVOLUTION | {"block_multiple_of": 16},
    "lfm2_moe": _SHORT_CONVOLUTION | _EXPERTS | {"num_experts": 4, "num_dense_layers": 1, "conv_L_cache": 5},
    "lfm3": {"layer_types": ["conv", "sliding_attention", "full_attention"], "num_hidden_layers": 3}
    | {"conv_bias": True, "attention_bias": True, "sliding_window": 8},
    "kimi_linear": _KIMI | {"linear_num_heads": 3, "linear_head_dim": 8, "q_lora_rank": 16},
    "bailing_hybrid": _KIMI | {"expert_swiglu_limit_list": [0, 1.0], "share_expert_swiglu_limit_list": [0, 1.0]},
    "olmo_hybrid": _DELTA_NET | {"partial_rotary_factor": 1.0, "linear_num_value_heads": 2, "attention_bias": True},
    "falcon_h1": {"mamba_d_ssm": 16, "mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 8}
    | {"mamba_chunk_size": 16, "mamba_rms_norm": True, "mamba_norm_before_gate": False, "time_step_limit": (0.1, 2.0)}
    | dict.fromkeys(("mamba_proj_bias", "projectors_bias", "attention_bias", "mlp_bias"), True)
    | {"embedding_multiplier": 2.0, "lm_head_multiplier": 0.5, "mlp_multipliers": [0.7, 1.2], "key_multiplier": 0.6}
    | {"attention_in_multiplier": 1.1, "attention_out_multiplier": 0.8, "ssm_in_multiplier": 0.9}
    | {"ssm_out_multiplier": 1.3, "ssm_multipliers": [0.5, 0.7, 1.2, 1.4, 0.8]},
    "muse_glimmer_text": _ALTERNATING
    | {"final_logit_softcapping": 3.0, "output_multiplier": 0.6, "qk_scale_factor": 1.5},
    "qwen3_5_text": _DELTA_NET,
    "qwen4_text": _DELTA_NET | _POOLED,
    "qwen4_moe_text": _DELTA_NET | _POOLED | _EXPERTS | _NGRAMS | {"num_experts": 4},
    "qwen4_exp_text": _DELTA_NET | _POOLED | _EXPERTS | _NGRAMS | {"num_experts": 4, "ngram_size": 2},
    "qwen3_5_moe_text": _DELTA_NET | _EXPERTS | {"num_experts": 4},
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_DOTS_TOWER = _TOWER | {"adapter_out_dim": 32}
# The tested families that hold towers, and train on text alone.
IDLE_TOWERS = {
    "mistral_large4": {"vision_config": _TOWER | {"model_type": "pixtral", "image_size": 28, "head_dim": 8}},
    "glm5_next": {"vision_config": _TOWER | {"out_hidden_size": 32, "projection_intermediate_size": 16}},
    "hy_v4_vl": {"vision_config": _TOWER | {"out_hidden_size": 32, "max_image_size": 32}},
    "dots3_note": {
        "vision_config": _DOTS_TOWER | {"adapter_in_dim": 16, "mlp_layer_types": ["dense"]},
        "audio_config": _DOTS_TOWER | {"adapter_input_size": 16, "downsample_hidden_size": 4, "feature_size": 8},
    },
}


def tiny_config(model_type, **settings):
    if model_type in IDLE_TOWERS:
        text_config = tiny_config(f"{model_type}_text", **settings).to_dict()
        return AutoConfig.for_model(model_type, text_config=text_config, **copy.deepcopy(IDLE_TOWERS[model_type]))
    shape = {
        "vocab_size": VOCABULARY_SIZE,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,  # large enough for attention to matter
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": None,
    }
    if model_type not in ("gpt2", "falcon", "bloom"):
        shape |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    config = AutoConfig.for_model(model_type, **shape | FAMILY_SETTINGS.get(model_type, {}) | settings)
    config.update({name: 0.0 for name in vars(config) if name.endswith("_dropout") and name not in settings})
    return config


def with_lasting_states(model):
    """A new DeltaNet or Mamba-2 forgets within a token, which would hide a lost state and magnifies rounding."""
    has_sigmoid_gate = model.config.model_type in ("bailing_hybrid", "glm5_next")
    for name, weight in model.named_parameters():
        if name.endswith("forget_gate.dt_bias") and has_sigmoid_gate:
            weight.data.uniform_(-8, -2)  # its gate is a sigmoid, which a low rate would hold at one half
        elif name.endswith("A_log") and has_sigmoid_gate:
            weight.data.uniform_(-0.2, 0.2)
        elif name.endswith("A_log"):
            weight.data -= 4
        elif name.endswith(("ple.conv1d.weight", "softmax_scaling.scale", "index_kpool_compress_ape")):
            weight.data.normal_(std=0.2)  # these may start as constants, which would hide them
        elif name.endswith("q_norm.weight") and model.config.model_type.startswith(("gemma4_", "gemma3n")):
            weight.data /= len(weight) ** 0.5  # its scores have no other scale, and sharp ones magnify rounding too
    return model


def random_model(config, **settings):
    auto_class = AutoModelForImageTextToText if config.model_type in IDLE_TOWERS else AutoModelForCausalLM
    return auto_class.from_config(config, **settings)


def save_tiny_model(folder, model_type, *, weights=True, **settings):
    config = tiny_config(model_type, **settings)
    torch.manual_seed(0)
    (with_lasting_states(random_model(config)) if weights else config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def token_rows(*shapes):
    """Each shape is a row's length and how many of its last tokens are labelled."""
    random = np.random.default_rng(0)
    rows = []
    for length, labelled in shapes:
        ids = random.integers(len(SPECIAL_TOKENS), VOCABULARY_SIZE, length).tolist()
        rows.append({"input_ids": ids, "labels": [-100] * (length - labelled) + ids[length - labelled :]})
    return rows
