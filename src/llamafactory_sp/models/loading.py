"""Loading a model's config, tokenizer and weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    BitsAndBytesConfig,
)

from llamafactory_sp.config.options import LoraOptions, ModelOptions, Options
from llamafactory_sp.data.media.family import VisionFamily
from llamafactory_sp.data.templates.setup import Tokenisation
from llamafactory_sp.errors import UserError, first_line
from llamafactory_sp.models.adapters import apply_base_changes, read_base_changes
from llamafactory_sp.models.families import VISION_FAMILIES
from llamafactory_sp.models.rope import scale_rope


def load_config(options: Options) -> Any:
    if not options.model.model_name_or_path:
        raise UserError("model_name_or_path is missing. Name a model on the Hugging Face Hub, or a folder.")
    with _explained("config", options.model):
        config = AutoConfig.from_pretrained(options.model.model_name_or_path, **_hub_settings(options.model))
    apply_base_changes(config, options.lora.adapter_name_or_path)
    if options.model.rope_scaling:
        scale_rope(config.get_text_config(), options.model.rope_scaling, options.data.cutoff_len)
    return config


def load_tokenizer(all_options: Options) -> Any:
    """An adapter's own if it has one, since it may have learned added tokens."""
    options = all_options.model
    saved = [name for name in all_options.lora.adapter_name_or_path if Path(name, "tokenizer.json").is_file()]
    with _explained("tokenizer", options):
        tokenizer = AutoTokenizer.from_pretrained([options.model_name_or_path, *saved][-1], **_hub_settings(options))
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.vocab_size <= len(tokenizer.all_special_tokens):
        raise UserError(f"{options.model_name_or_path} has no usable tokenizer. Add its tokenizer.json to the folder.")
    tokenizer.add_tokens(list(options.add_tokens))
    tokenizer.add_tokens(list(options.add_special_tokens), special_tokens=True)
    return tokenizer


def load_vision(config: Any, tokenizer: Any, options: ModelOptions) -> VisionFamily | None:
    if config.model_type not in VISION_FAMILIES:
        if getattr(config, "vision_config", None):
            raise UserError(
                f"{options.model_name_or_path} ({config.model_type}) is of a vision family that is not supported. "
                f"Use one of {', '.join(VISION_FAMILIES)}."
            )
        return None
    with _explained("processor", options):
        processor = AutoProcessor.from_pretrained(options.model_name_or_path, **_hub_settings(options))
    if not hasattr(processor, "image_processor"):
        raise UserError(f"{options.model_name_or_path} has no image processor. Add its preprocessor_config.json.")
    if tokenizer.name_or_path == options.model_name_or_path:  # and not an adapter's
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    processor.tokenizer = tokenizer
    return VISION_FAMILIES[config.model_type](config, processor)


def model_class(config: Any) -> Any:
    return AutoModelForImageTextToText if config.model_type in VISION_FAMILIES else AutoModelForCausalLM


def load_weights(
    config: Any, options: ModelOptions, dtype: torch.dtype | str, *, hollow: bool = False, **placement: Any
) -> Any:
    """A hollow model has its buffers but no weights, for a rank that will be sent its shards."""
    config = copy.deepcopy(config)  # the model adopts it
    # With hub kernels on, every switch between training and evaluation would undo the forwards that we replace.
    placement["use_kernels"] = False
    with _explained("weights", options):
        if not (hollow or options.train_from_scratch):
            return model_class(config).from_pretrained(
                options.model_name_or_path, config=config, dtype=dtype, **placement, **_hub_settings(options)
            )
        with init_empty_weights(include_buffers=False) if hollow else nullcontext():
            model = model_class(config).from_config(config, dtype=dtype, trust_remote_code=options.trust_remote_code)
        model.tie_weights()
        return model


def quantisation(options: LoraOptions, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """The `placement` that loads a QLoRA base model."""
    if options.quantization_bit is None:
        return {}
    settings = BitsAndBytesConfig(
        load_in_8bit=options.quantization_bit == 8,
        load_in_4bit=options.quantization_bit == 4,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_type=options.quantization_type,
        bnb_4bit_use_double_quant=options.double_quantization,
    )
    return {"quantization_config": settings, "device_map": {"": device}}


def needed_vocabulary(config: Any, tokenizer: Any, options: Options) -> int:
    """Some tokenizers, such as Gemma 3's, come with a token that the model has no row for. That needs none."""
    of_adapters = read_base_changes(options.lora.adapter_name_or_path).get("vocab_size", 0)
    held = max(config.get_text_config().vocab_size, of_adapters)
    if len(tokenizer) <= held:
        return held
    if options.model.adds_tokens:
        return len(tokenizer)
    with _explained("tokenizer", options.model):
        as_published = AutoTokenizer.from_pretrained(options.model.model_name_or_path, **_hub_settings(options.model))
    return held if len(as_published) == len(tokenizer) else len(tokenizer)


def grow_vocabulary(model: Any, size: int) -> bool:
    if size <= model.config.get_text_config().vocab_size:
        return False
    has_weights = not model.get_input_embeddings().weight.is_meta
    model.resize_token_embeddings(size, pad_to_multiple_of=64, mean_resizing=has_weights)
    return True


def add_stop_tokens(model: Any, tokenisation: Tokenisation) -> None:
    tokenizer, chat_format = tokenisation.tokenizer, tokenisation.chat_format
    known = model.generation_config.eos_token_id
    stop_ids = [known] if isinstance(known, int) else list(known or ())
    trained = tokenizer.convert_tokens_to_ids(list(chat_format.stop_tokens)) if chat_format else []
    if new := [token for token in trained if token not in stop_ids]:
        model.generation_config.eos_token_id = new + stop_ids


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
