"""Loading a model's config and weights."""

import copy
import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, cast

import torch
import transformers
from accelerate import init_empty_weights
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.integrations import is_deepspeed_zero3_enabled

from llamafactory_sp.config.options import LoraOptions, ModelOptions
from llamafactory_sp.errors import UserError, counted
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
from llamafactory_sp.models.loading.hub import explaining_failure, hub_settings
from llamafactory_sp.models.loading.rope_settings import extend_context
from llamafactory_sp.models.loading.weight_files import stored_tensors
from llamafactory_sp.models.tuning.adapters import apply_base_changes

logger = logging.getLogger(__name__)

LoadingReport = dict[str, set[str]]


def load_config(options: ModelOptions, adapters: Sequence[str], cutoff_len: int) -> PreTrainedConfig:
    """Return the model's config, with the rotary settings that the adapters and the options ask for."""
    if not options.model_name_or_path:
        raise UserError("model_name_or_path is missing. Name a model on the Hugging Face Hub, or a folder.")
    with explaining_failure("config", options):
        config = transformers.AutoConfig.from_pretrained(options.model_name_or_path, **hub_settings(options))
    if not _predicts_tokens(config):
        raise UserError(
            f"{options.model_name_or_path} ({config.model_type}) has no one language model. Choose a model that does."
        )
    apply_base_changes(config, adapters)
    extend_context(config.get_text_config(), options, cutoff_len)
    return config


def _predicts_tokens(config: PreTrainedConfig) -> bool:
    with suppress(ValueError):  # the config holds several language models
        return hasattr(config.get_text_config(), "vocab_size")
    return False


def model_class(config: PreTrainedConfig) -> Any:
    """Return the Auto class for this config. For a multimodal model it holds the towers too, so that they are saved."""
    if not family_of(config).is_multimodal and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    with_towers = (
        transformers.AutoModelForImageTextToText,
        transformers.AutoModelForMultimodalLM,
        transformers.AutoModelForSeq2SeqLM,
    )
    for auto_class in with_towers:
        if type(config) in auto_class._model_mapping:
            return auto_class
    return transformers.AutoModelForCausalLM


def has_foreign_code(config: PreTrainedConfig, trust_remote_code: bool) -> bool:
    """Return whether any code but transformers' own would run, whatever `model_type` says."""
    if _repository_class(config, trust_remote_code):
        return True
    registered = model_class(config)._model_mapping.get(type(config), None)
    return registered is None or not registered.__module__.startswith("transformers.")


def _repository_class(config: PreTrainedConfig, trust_remote_code: bool) -> str | None:
    """Return the reference to the model's class in its repository's code, if there is one and we may run it."""
    if not trust_remote_code:
        return None
    auto_map = getattr(config, "auto_map", None) or {}
    return auto_map.get(model_class(config).__name__)


def load_weights(
    config: PreTrainedConfig,
    options: ModelOptions,
    dtype: torch.dtype | str,
    *,
    on_meta: bool = False,
    **placement: object,
) -> PreTrainedModel:
    """Return the model with its weights. `placement` holds further arguments for `from_pretrained`.

    With `on_meta` the model has its buffers but no weights, for a rank that will be sent its shards.
    """
    config = copy.deepcopy(config)  # the model adopts it
    with explaining_failure("weights", options), converting_by_whole_shapes():
        if on_meta or options.train_from_scratch:
            model = _from_config(config, options, dtype, on_meta=on_meta)
        else:
            model = _from_files(config, options, dtype, placement)
        return with_head_exposed(model)


def _from_config(
    config: PreTrainedConfig, options: ModelOptions, dtype: torch.dtype | str, *, on_meta: bool
) -> PreTrainedModel:
    forget_quantisation(config)
    with init_empty_weights(include_buffers=False) if on_meta else nullcontext():
        model = model_class(config).from_config(config, dtype=dtype, trust_remote_code=options.trust_remote_code)
    model.tie_weights()
    return model


def _from_files(
    config: PreTrainedConfig, options: ModelOptions, dtype: torch.dtype | str, placement: dict[str, object]
) -> PreTrainedModel:
    if stored_quantisation(config):
        quantised_as = dequantised_format(config)
    else:
        quantised_as = format_of_tensors(stored_tensors(options, "meta"))
    # With hub kernels on, every switch between training and evaluation would undo the forwards that we replace.
    settings = {"output_loading_info": True, **placement, "use_kernels": False}
    name = options.model_name_or_path
    if quantised_as:
        logger.info("%s holds %s weights. They are trained and saved dequantised to bfloat16.", name, quantised_as)
        if dtype == "auto":
            dtype = torch.bfloat16
        model, report = _load_dequantised(config, options, dtype=dtype, **settings)
    else:
        model, report = model_class(config).from_pretrained(
            name, config=config, dtype=dtype, **settings, **hub_settings(options)
        )
    _check_whole(model, report, name)
    forget_unused_conversions(model)
    return model


def _check_whole(model: PreTrainedModel, report: LoadingReport, name: str) -> None:
    """Refuse a checkpoint that lacks some weights. transformers would initialise those at random."""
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
    # Under ZeRO-3 only rank 0 reads the values, and sends the other ranks their shards.
    receives_shards = is_deepspeed_zero3_enabled() and torch.distributed.get_rank() > 0
    stored = stored_tensors(options, "meta" if receives_shards else "cpu")
    format_of_tensors(stored)  # a config that states FP8 may have some layers in another format
    weights = dict(dequantised(stored, config))
    forget_quantisation(config)
    # The Auto classes take no weights in place of a name.
    if reference := _repository_class(config, options.trust_remote_code):
        architecture = cast(
            type[PreTrainedModel], get_class_from_dynamic_module(reference, name, **hub_settings(options))
        )
    else:
        architecture = model_class(config)._model_mapping[type(config)]
    with suppress(OSError):  # without the file, the model's config gives them
        settings["generation_config"] = GenerationConfig.from_pretrained(name, **hub_settings(options))
    load = cast(Callable[..., tuple[PreTrainedModel, LoadingReport]], architecture.from_pretrained)
    model, report = load(None, config=config, state_dict=weights, **settings)
    model.name_or_path = name  # an adapter records it
    model.config.name_or_path = name
    return model, report


def quantisation(options: LoraOptions, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Return the `placement` for `load_weights` that quantises a QLoRA base model, or nothing without QLoRA."""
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
