"""What we know about model families, and what a config says about its model."""

from typing import Any

from transformers import PreTrainedModel

from llamafactory_sp.data.media.family import VisionFamily
from llamafactory_sp.data.media.idefics import IdeficsVision
from llamafactory_sp.data.media.qwen import QwenVision
from llamafactory_sp.models.head import LossRule

TEXT_FAMILIES = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "gemma2", "gemma3_text", "phi3"),
    *("granite", "olmo2", "gpt_oss", "deepseek_v3", "gpt2", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
)
"""Tests compare each of these, and each vision family, with stock transformers."""
VISION_FAMILIES: dict[str, type[VisionFamily]] = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), QwenVision),
    **dict.fromkeys(("idefics3", "smolvlm"), IdeficsVision),
}


def is_tested(config: Any) -> bool:
    return config.model_type in TEXT_FAMILIES or config.model_type in VISION_FAMILIES


def has_tested_decoder(model: PreTrainedModel) -> bool:
    """A vision family may hold any decoder, and a repository's own code may take a known name."""
    decoder = model.config.get_text_config().model_type
    is_listed = decoder in TEXT_FAMILIES or decoder.removesuffix("_text") in VISION_FAMILIES
    return is_listed and type(model).__module__.startswith("transformers.")


def layer_kinds(config: Any) -> set[str]:
    text = config.get_text_config()
    return set(getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ())


def loss_rule(config: Any, smoothing: float) -> LossRule:
    text = config.get_text_config()
    scale = (getattr(text, "logit_scale", None) or 1) / (getattr(text, "logits_scaling", None) or 1)
    return LossRule(scale=scale, softcap=getattr(text, "final_logit_softcapping", None), smoothing=smoothing)
