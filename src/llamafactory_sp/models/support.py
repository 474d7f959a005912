"""Telling from its config, before any weight loads, whether a model trains exactly."""

import logging
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from llamafactory_sp.config.options import Options
from llamafactory_sp.errors import UserError, refuse
from llamafactory_sp.models.adapters import check_adapter
from llamafactory_sp.models.tuning import adapters_to_merge

logger = logging.getLogger(__name__)

TESTED_MODEL_TYPES = ("gpt2", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3")
_LEARNED_POSITIONS = ("gpt2",)
_ATTENTION_DROPOUT = ("attention_dropout", "attn_pdrop")
_FEATURE_OF_SETTING = {
    "vision_config": "a vision tower",
    "is_encoder_decoder": "an encoder",
    "add_cross_attention": "cross-attention",
    "use_bidirectional_attention": "two-way attention",
    "attn_logit_softcapping": "attention softcap",
    "final_logit_softcapping": "logit softcap",
    "logits_scaling": "logit scaling",
    "logit_scale": "logit scaling",
    "alibi": "ALiBi positions",
    "attention_chunk_size": "chunked attention",
    "num_local_experts": "a mixture of experts",
    "num_experts": "a mixture of experts",
    "n_routed_experts": "a mixture of experts",
}


def check_model(config: Any, options: Options, vocabulary_size: int) -> None:
    name, cutoff_len = options.model.model_name_or_path, options.data.cutoff_len
    features = list(dict.fromkeys(_inexact_features(config, cutoff_len)))
    if features or config.model_type not in TESTED_MODEL_TYPES:
        cause = f"it has {', '.join(features)}" if features else "its type has not been tested"
        raise UserError(
            f"{name} ({config.model_type}) cannot be trained exactly under sharding and packing: {cause}. "
            f"Use a model of type {', '.join(TESTED_MODEL_TYPES)} without such features."
        )
    refuse([*_size_problems(config, options, vocabulary_size), *_quantisation_problems(config, options)])
    for adapter in options.lora.adapter_name_or_path:
        check_adapter(adapter)
    if cutoff_len > config.max_position_embeddings:
        logger.warning(
            "cutoff_len=%d exceeds the %d positions that %s was trained on. Consider rope_scaling.",
            *(cutoff_len, config.max_position_embeddings, name),
        )
    for setting in _ATTENTION_DROPOUT:
        if getattr(config, setting, 0):
            logger.warning("Attention dropout (%s=%g) is 0 during training.", setting, getattr(config, setting))


def _inexact_features(config: Any, cutoff_len: int) -> Iterator[str]:
    text = config.get_text_config()
    for setting, feature in _FEATURE_OF_SETTING.items():
        if getattr(config, setting, None) or getattr(text, setting, None):
            yield feature
    if not getattr(text, "is_causal", True):
        yield "two-way attention"
    if config.model_type == "gpt_oss":
        yield "attention sinks"
    layer_types = set(getattr(text, "layer_types", None) or ())
    yield from (f"{kind} layers" for kind in sorted(layer_types - {"full_attention", "sliding_attention"}))
    # A window that covers every sample hides nothing.
    window = getattr(text, "sliding_window", None)
    if window and window < cutoff_len and (not layer_types or "sliding_attention" in layer_types):
        yield f"a sliding window of {window} tokens (exact only with a cutoff_len of at most {window})"
    rope_type = (getattr(text, "rope_parameters", None) or {}).get("rope_type")
    if rope_type in ("dynamic", "longrope"):
        yield f"{rope_type} RoPE, which depends on each sample's length"


def _size_problems(config: Any, options: Options, vocabulary_size: int) -> Iterator[str]:
    model, positions = options.model, config.max_position_embeddings
    if config.model_type in _LEARNED_POSITIONS and options.data.cutoff_len > positions:
        yield (
            f"cutoff_len={options.data.cutoff_len} is past the {positions} learned positions of "
            f"{model.model_name_or_path}. Set cutoff_len: {positions} or less."
        )
    may_grow = model.resize_vocab or model.add_tokens or model.add_special_tokens or options.lora.adapter_name_or_path
    if vocabulary_size > config.vocab_size and not may_grow:
        yield (
            f"With the template's special tokens the tokenizer has {vocabulary_size} tokens, but the model only "
            f"{config.vocab_size}. Choose the model's own template, or set resize_vocab: true."
        )


def is_quantised(config: Any, options: Options) -> bool:
    return bool(options.lora.quantization_bit or getattr(config, "quantization_config", None))


def _quantisation_problems(config: Any, options: Options) -> Iterator[str]:
    if not is_quantised(config, options):
        return
    name, stored = options.model.model_name_or_path, getattr(config, "quantization_config", None)
    if stored and (stored.get("quant_method") != "bitsandbytes" or options.run.finetuning_type != "lora"):
        yield (
            f"{name} holds weights quantised by {stored.get('quant_method')}, and only bitsandbytes weights can be "
            "trained, with LoRA. Use a 16-bit copy of the model."
        )
    elif stored and options.lora.quantization_bit:
        yield f"{name} is quantised already. Remove quantization_bit."
    elif find_spec("bitsandbytes") is None:
        yield "Quantised weights need bitsandbytes. Install the qlora extra."
    if adapters_to_merge(options):
        yield "Adapters cannot be merged into quantised weights. Merge them with `export` first."
