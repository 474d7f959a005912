"""Loading a model's config, tokenizer and weights."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from llamafactory_sp.config.options import ModelOptions, Options
from llamafactory_sp.errors import UserError, first_line

logger = logging.getLogger(__name__)


def load_config(options: Options) -> Any:
    if not options.model.model_name_or_path:
        raise UserError("model_name_or_path is missing. Name a model on the Hugging Face Hub, or a folder.")
    with _explained("config", options.model):
        config = AutoConfig.from_pretrained(options.model.model_name_or_path, **_hub_settings(options.model))
    if options.model.rope_scaling:
        _scale_rope(config.get_text_config(), options.model.rope_scaling, options.data.cutoff_len)
    return config


def load_tokenizer(options: ModelOptions) -> Any:
    with _explained("tokenizer", options):
        tokenizer = AutoTokenizer.from_pretrained(options.model_name_or_path, **_hub_settings(options))
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.vocab_size <= len(tokenizer.all_special_tokens):
        raise UserError(f"{options.model_name_or_path} has no usable tokenizer. Add its tokenizer.json to the folder.")
    tokenizer.add_tokens(list(options.add_tokens))
    tokenizer.add_tokens(list(options.add_special_tokens), special_tokens=True)
    return tokenizer


def load_weights(config: Any, options: ModelOptions, dtype: torch.dtype, vocabulary_size: int) -> Any:
    with _explained("weights", options):
        if options.train_from_scratch:
            model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=options.trust_remote_code)
        else:
            model = AutoModelForCausalLM.from_pretrained(
                options.model_name_or_path, config=config, dtype=dtype, **_hub_settings(options)
            )
    if vocabulary_size > config.get_text_config().vocab_size:
        model.resize_token_embeddings(vocabulary_size, pad_to_multiple_of=64)
    return model


def _hub_settings(options: ModelOptions) -> dict[str, Any]:
    return {
        "revision": options.model_revision,
        "cache_dir": options.cache_dir,
        "trust_remote_code": options.trust_remote_code,
    }


@contextmanager
def _explained(part: str, options: ModelOptions) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(
            f"The {part} of {options.model_name_or_path} could not be loaded: {first_line(error)}\n"
            "Check model_name_or_path, model_revision and trust_remote_code, and your access to the model."
        ) from None


def _scale_rope(config: Any, kind: str, cutoff_len: int) -> None:
    rope = getattr(config, "rope_parameters", None) or {}
    if "rope_theta" not in rope:
        raise UserError(f"rope_scaling needs one rotary embedding for all layers, which {config.model_type} lacks.")
    if cutoff_len <= config.max_position_embeddings:
        logger.warning("rope_scaling has no effect, as the model already reaches cutoff_len=%d.", cutoff_len)
        return
    length = rope.get("original_max_position_embeddings", config.max_position_embeddings)
    factor = math.ceil(cutoff_len / length)
    scaled = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    scaled |= {"rope_type": kind, "factor": float(factor)}
    if kind in ("yarn", "llama3"):
        scaled["original_max_position_embeddings"] = length
    if kind == "llama3":
        scaled |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config.rope_parameters, config.max_position_embeddings = scaled, length * factor
    logger.info("Scaling the rotary positions by %d (%s), from %d tokens.", factor, kind, length)
