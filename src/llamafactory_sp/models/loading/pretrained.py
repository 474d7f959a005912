"""Loading a model's config and weights."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from llamafactory_sp.config.options import LoraOptions, ModelOptions
from llamafactory_sp.errors import UserError, counted
from llamafactory_sp.families import decoder_of, family_of
from llamafactory_sp.models.anatomy import with_head_exposed
from llamafactory_sp.models.internals import patched
from llamafactory_sp.models.loading.conversions import converting_by_whole_shapes, forget_unused_conversions
from llamafactory_sp.models.loading.dequantising import (
    dequantised,
    dequantised_format,
    forget_quantisation,
    format_of_tensors,
    stored_quantisation,
)
from llamafactory_sp.models.loading.hub import explaining_failure, hub_settings
from llamafactory_sp.models.loading.lazy import LazyTensor, read_in_pieces
from llamafactory_sp.models.loading.quantised_experts import quantise_experts_too
from llamafactory_sp.models.loading.rope_settings import extend_context
from llamafactory_sp.models.loading.weight_files import lazy_tensors, stored_headers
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
    lazily: bool = False,
    **placement: object,
) -> PreTrainedModel:
    """Return the model with its weights. `placement` holds further arguments for `from_pretrained`.

    With `on_meta` the model has its buffers but no weights, for a rank that will be sent its shards. With `lazily`
    its parameters are lazy tensors, of which a rank can read its own shards.
    """
    config = copy.deepcopy(config)  # the model adopts it
    with explaining_failure("weights", options), converting_by_whole_shapes():
        if on_meta or options.train_from_scratch:
            model = _from_config(config, options, dtype, on_meta=on_meta)
        else:
            model = _from_files(config, options, dtype, placement, lazily=lazily)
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
    config: PreTrainedConfig,
    options: ModelOptions,
    dtype: torch.dtype | str,
    placement: dict[str, object],
    *,
    lazily: bool,
) -> PreTrainedModel:
    if stored_quantisation(config):
        quantised_as = dequantised_format(config)
    else:
        quantised_as = format_of_tensors(stored_headers(options))
    name = options.model_name_or_path
    reading: AbstractContextManager[object] = nullcontext()
    if quantised_as:
        logger.info("%s holds %s weights. They are dequantised to bfloat16, also for any save.", name, quantised_as)
        if dtype == "auto":
            dtype = torch.bfloat16
        quantises = "quantization_config" in placement
        read = partial(_read_dequantised, config=copy.deepcopy(config), lazily=lazily, quantises=quantises)
        reading = _reading_with(read)
        forget_quantisation(config)
    elif lazily:
        reading = _reading_with(lazy_tensors)
    # With hub kernels on, every switch between training and evaluation would undo the forwards that we replace.
    settings = {"output_loading_info": True, **placement, "use_kernels": False}
    with reading:
        model, report = model_class(config).from_pretrained(
            name, config=config, dtype=dtype, **settings, **hub_settings(options)
        )
    _check_whole(model, report, name)
    forget_unused_conversions(model)
    for buffer in model.buffers():
        if isinstance(buffer, LazyTensor):  # every rank needs all of it
            buffer.data = read_in_pieces(buffer)
    return model


def _reading_with(read: Callable[[list[Path]], Mapping[str, object]]) -> AbstractContextManager[object]:
    """Make `from_pretrained` take its tensors from `read`, which gets the files that it has found.

    Its own argument `state_dict` rules out a model's name, and so the code and the settings that come with that.
    """
    stock: Callable[..., object] = PreTrainedModel._load_pretrained_model

    def load(model: PreTrainedModel, _: object, files: list[str], *args: object, **kwargs: object) -> object:
        return stock(model, read([Path(file) for file in files]), files, *args, **kwargs)

    return patched(PreTrainedModel, "_load_pretrained_model", staticmethod(load))


class _ReadOnIndexing:
    """Stands for a tensor as a slice of safetensors does, which transformers indexes when its turn has come."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __getitem__(self, index: Any) -> Tensor:
        return read_in_pieces(self._tensor)[index]


def _read_dequantised(
    paths: list[Path], config: PreTrainedConfig, *, lazily: bool, quantises: bool
) -> Mapping[str, object]:
    stored = lazy_tensors(paths)
    format_of_tensors(stored)  # a config that states FP8 may have some layers in another format
    weights = dict(dequantised(stored, config))
    if lazily:
        return weights
    if quantises:  # or every rank would hold the whole model in bfloat16, four times what QLoRA makes of it
        return {name: _ReadOnIndexing(weight) for name, weight in weights.items()}
    # Under ZeRO-3 only rank 0 reads the values, and sends the other ranks their shards.
    if is_deepspeed_zero3_enabled() and torch.distributed.get_rank() > 0:
        return {name: weight.to("meta") for name, weight in weights.items()}
    return {name: read_in_pieces(weight) for name, weight in weights.items()}


def _check_whole(model: PreTrainedModel, report: LoadingReport, name: str) -> None:
    """Refuse a checkpoint that lacks some weights. transformers would initialise those at random."""
    missing = [key for key, _ in model.named_parameters() if key in report["missing_keys"]]
    if missing:
        raise UserError(
            f"{name} holds no {missing[0]}, so {counted(len(missing), 'weight')} of the model would be random. "
            "Use a whole 16-bit checkpoint of the model that its config.json describes."
        )


def quantisation(
    config: PreTrainedConfig, options: LoraOptions, dtype: torch.dtype, device: torch.device
) -> dict[str, Any]:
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
    if decoder_of(config).indexed_layers:
        # Some types forget to leave out the indexer's layer, whose stock code needs floats. A list replaces the
        # default, which is the head.
        settings.llm_int8_skip_modules = ["lm_head", "indexer.weights_proj"]
    if options.quantize_experts:
        quantise_experts_too(settings)
    return {"quantization_config": settings, "device_map": {"": device}}
