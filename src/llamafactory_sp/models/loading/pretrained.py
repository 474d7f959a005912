"""Loading a model's config, tokenizer and weights."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from accelerate import init_empty_weights
from safetensors import SafetensorError
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast, ProcessorMixin
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.integrations import is_deepspeed_zero3_enabled

from llamafactory_sp.config.options import LoraOptions, ModelOptions
from llamafactory_sp.data.media.processor import MediaProcessor
from llamafactory_sp.data.templates.setup import Tokenisation
from llamafactory_sp.errors import UserError, counted, first_line
from llamafactory_sp.families import family_of
from llamafactory_sp.models.anatomy import with_head_exposed
from llamafactory_sp.models.loading.conversions import converting_by_whole_shapes, forget_unused_conversions
from llamafactory_sp.models.loading.dequantising import (
    dequantised,
    dequantised_format,
    forget_quantisation,
    format_of_tensors,
    stored_quantisation,
)
from llamafactory_sp.models.loading.rope_settings import extend_context
from llamafactory_sp.models.loading.weight_files import stored_tensors
from llamafactory_sp.models.tuning.adapter_files import adapter_file
from llamafactory_sp.models.tuning.adapters import apply_base_changes, read_base_changes

logger = logging.getLogger(__name__)

LoadingReport = dict[str, set[str]]


def load_config(options: ModelOptions, adapters: Sequence[str], cutoff_len: int) -> PreTrainedConfig:
    if not options.model_name_or_path:
        raise UserError("model_name_or_path is missing. Name a model on the Hugging Face Hub, or a folder.")
    with _explained("config", options):
        config = transformers.AutoConfig.from_pretrained(options.model_name_or_path, **_hub_settings(options))
    if not _predicts_tokens(config):
        raise UserError(
            f"{options.model_name_or_path} ({config.model_type}) has no one language model. Choose a model that does."
        )
    apply_base_changes(config, adapters)
    extend_context(config.get_text_config(), options, cutoff_len)
    return config


def _predicts_tokens(config: PreTrainedConfig) -> bool:
    with suppress(ValueError):  # it holds several
        return hasattr(config.get_text_config(), "vocab_size")
    return False


def load_tokenizer(options: ModelOptions, adapters: Sequence[str]) -> PreTrainedTokenizerFast:
    """An adapter's own if it has one, since it may have learned added tokens."""
    saved = [name for name in adapters if adapter_file(name, "tokenizer.json")]
    if saved:
        options = replace(options, model_name_or_path=saved[-1], model_revision="main")
    tokenizer = published_tokenizer(options)
    if not isinstance(tokenizer, PreTrainedTokenizerFast) or tokenizer.vocab_size <= len(tokenizer.all_special_tokens):
        raise UserError(f"{options.model_name_or_path} has no usable tokenizer. Add its tokenizer.json to the folder.")
    tokenizer.add_tokens(list(options.add_tokens))
    tokenizer.add_tokens(list(options.add_special_tokens), special_tokens=True)
    return tokenizer


def published_tokenizer(options: ModelOptions) -> PreTrainedTokenizerFast:
    """Return the model's tokenizer, without anything that the options add."""
    name = options.model_name_or_path
    with _explained("tokenizer", options):
        # With mistral-common installed, transformers would pick its tokenizer, which takes no template and no tokens.
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, mistral_format=False, **_hub_settings(options))
        vocabulary = str(tokenizer.init_kwargs.get("vocab_file"))
        if Path(vocabulary).name == "tekken.json" and tokenizer.eos_token is None:
            from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer  # imports mistral-common

            # Without a tokenizer_config.json, only this conversion says which tokens start and end a text.
            tokenizer = convert_tekken_tokenizer(vocabulary, tokenizer.chat_template)
            tokenizer.name_or_path = name
            tokenizer.add_bos_token = True  # type: ignore[misc]  # mypy misses the setter
    return cast(PreTrainedTokenizerFast, tokenizer)


def load_processor(
    config: PreTrainedConfig, tokenizer: PreTrainedTokenizerFast, options: ModelOptions
) -> ProcessorMixin | None:
    """Of a multimodal checkpoint. Text trains without it, but the saved model needs it to take media."""
    if not family_of(config).is_multimodal:
        return None
    try:
        processor = transformers.AutoProcessor.from_pretrained(
            options.model_name_or_path, mistral_format=False, **_hub_settings(options)
        )
        if not isinstance(processor, ProcessorMixin):
            raise OSError("it has no preprocessor_config.json")
    except (OSError, ValueError, ImportError) as error:
        logger.warning(
            "The processor of %s could not be loaded, so rows with media are refused: %s",
            *(options.model_name_or_path, first_line(error)),
        )
        return None
    if tokenizer.name_or_path == options.model_name_or_path:  # and not an adapter's
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    processor.tokenizer = tokenizer
    return processor


def media_of(config: PreTrainedConfig, processor: ProcessorMixin | None) -> MediaProcessor | None:
    media = family_of(config).media
    return media(config, processor) if media and processor and getattr(config, "vision_config", None) else None


def model_class(config: PreTrainedConfig) -> Any:
    """For a multimodal checkpoint, one that holds its towers too, so that they are saved again."""
    with_towers = (
        transformers.AutoModelForImageTextToText,
        transformers.AutoModelForMultimodalLM,
        transformers.AutoModelForSeq2SeqLM,
    )
    autos = (auto for auto in with_towers if type(config) in auto._model_mapping)
    if family_of(config).is_multimodal or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return next(autos, transformers.AutoModelForCausalLM)
    return transformers.AutoModelForCausalLM


def has_foreign_code(config: PreTrainedConfig, trust_remote_code: bool) -> bool:
    """Whether any code but transformers' own would run, whatever `model_type` says."""
    own = model_class(config)._model_mapping.get(type(config), None)
    return (
        bool(_repository_class(config, trust_remote_code))
        or own is None
        or not own.__module__.startswith("transformers.")
    )


def _repository_class(config: PreTrainedConfig, trust_remote_code: bool) -> str | None:
    return (getattr(config, "auto_map", None) or {}).get(model_class(config).__name__) if trust_remote_code else None


def load_weights(
    config: PreTrainedConfig,
    options: ModelOptions,
    dtype: torch.dtype | str,
    *,
    on_meta: bool = False,
    **placement: object,
) -> PreTrainedModel:
    """On the meta device a model has its buffers but no weights, for a rank that will be sent its shards."""
    config = copy.deepcopy(config)  # the model adopts it
    # With hub kernels on, every switch between training and evaluation would undo the forwards that we replace.
    placement["use_kernels"] = False
    with _explained("weights", options), converting_by_whole_shapes():
        if on_meta or options.train_from_scratch:
            forget_quantisation(config)
            with init_empty_weights(include_buffers=False) if on_meta else nullcontext():
                model = model_class(config).from_config(
                    config, dtype=dtype, trust_remote_code=options.trust_remote_code
                )
            model.tie_weights()
            return with_head_exposed(model)
        if stored_quantisation(config):
            quantised_as = dequantised_format(config)
        else:
            quantised_as = format_of_tensors(stored_tensors(options, "meta"))
        settings = {"output_loading_info": True, **placement}
        name = options.model_name_or_path
        if quantised_as:
            logger.info("%s holds %s weights. They are trained and saved dequantised to bfloat16.", name, quantised_as)
            dtype = torch.bfloat16 if dtype == "auto" else dtype
            model, report = _load_dequantised(config, options, dtype=dtype, **settings)
        else:
            model, report = model_class(config).from_pretrained(
                name, config=config, dtype=dtype, **settings, **_hub_settings(options)
            )
        _check_whole(model, report, name)
        forget_unused_conversions(model)
        return with_head_exposed(model)


def _check_whole(model: PreTrainedModel, report: LoadingReport, name: str) -> None:
    """transformers makes up the weights that it does not find."""
    missing = [key for key, _ in model.named_parameters() if key in report["missing_keys"]]
    if missing:
        raise UserError(
            f"{name} holds no {missing[0]}, so {counted(len(missing), 'weight')} of the model would be random. "
            "Use a whole 16-bit checkpoint of the model that its config.json describes."
        )


def _load_dequantised(
    config: PreTrainedConfig, options: ModelOptions, **settings: object
) -> tuple[PreTrainedModel, LoadingReport]:
    name = options.model_name_or_path
    is_sent_its_part = is_deepspeed_zero3_enabled() and torch.distributed.get_rank() > 0
    stored = stored_tensors(options, "meta" if is_sent_its_part else "cpu")
    format_of_tensors(stored)  # a config that states FP8 may have some layers in another format
    weights = dict(dequantised(stored, config))
    forget_quantisation(config)
    # The Auto classes take no weights in place of a name.
    if reference := _repository_class(config, options.trust_remote_code):
        architecture = cast(
            type[PreTrainedModel], get_class_from_dynamic_module(reference, name, **_hub_settings(options))
        )
    else:
        architecture = model_class(config)._model_mapping[type(config)]
    with suppress(OSError):  # without the file, the model's config gives them
        settings["generation_config"] = GenerationConfig.from_pretrained(name, **_hub_settings(options))
    load = cast(Callable[..., tuple[PreTrainedModel, LoadingReport]], architecture.from_pretrained)
    model, report = load(None, config=config, state_dict=weights, **settings)
    model.name_or_path = model.config.name_or_path = name  # an adapter records it
    return model, report


def quantisation(options: LoraOptions, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """The `placement` that loads a QLoRA base model."""
    if options.quantization_bit is None:
        return {}
    settings = transformers.BitsAndBytesConfig(
        load_in_8bit=options.quantization_bit == 8,
        load_in_4bit=options.quantization_bit == 4,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_type=options.quantization_type,
        bnb_4bit_use_double_quant=options.double_quantization,
    )
    return {"quantization_config": settings, "device_map": {"": device}}


def needed_vocabulary(
    config: PreTrainedConfig, tokenizer: PreTrainedTokenizerFast, options: ModelOptions, adapters: Sequence[str]
) -> int:
    """Some tokenizers, such as Gemma 3's, come with a token that the model has no embedding for. That needs none."""
    of_adapters = read_base_changes(adapters).get("vocab_size", 0)
    held = max(config.get_text_config().vocab_size, of_adapters)
    if len(tokenizer) <= held:
        return held
    if options.may_grow_vocabulary:
        return len(tokenizer)
    return held if len(published_tokenizer(options)) == len(tokenizer) else len(tokenizer)


def grow_vocabulary(model: PreTrainedModel, size: int) -> bool:
    if size <= model.config.get_text_config().vocab_size:
        return False
    has_weights = not model.get_input_embeddings().weight.is_meta
    model.resize_token_embeddings(size, pad_to_multiple_of=64, mean_resizing=has_weights)
    return True


def add_stop_tokens(model: PreTrainedModel, tokenisation: Tokenisation) -> None:
    tokenizer, chat_format = tokenisation.tokenizer, tokenisation.chat_format
    known = model.generation_config.eos_token_id
    stop_ids = [known] if isinstance(known, int) else list(known or ())
    trained = map(tokenizer.convert_tokens_to_ids, chat_format.stop_tokens if chat_format else ())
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
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(
            f"The {part} of {options.model_name_or_path} could not be loaded: {first_line(error)}\n"
            "Check model_name_or_path, model_revision and trust_remote_code, and your access to the model."
        ) from None
