"""What the base model's files hold that the loaded model does not show."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from llamafactory_sp.config.options import ModelOptions
from llamafactory_sp.errors import counted
from llamafactory_sp.models.loading.dequantising import dequantised, dequantised_format, format_of_tensors
from llamafactory_sp.models.loading.lazy import read_whole
from llamafactory_sp.models.loading.weight_files import lazy_tensors, weight_files

logger = logging.getLogger(__name__)

# Old checkpoints store these, which follow from the config and would be stale after `rope_scaling`.
_COMPUTED = ("inv_freq", "position_ids", ".attn.bias", ".attention.bias", ".masked_bias")


class BaseFiles(NamedTuple):
    shapes: dict[str, torch.Size]
    unloaded: dict[str, Tensor]
    """The tensors that transformers has no place for, such as the layers that predict several tokens."""
    kept_in_float32: frozenset[str] = frozenset()
    """The model's names for the tensors that a 16-bit base stores in float32, such as a delta net's `A_log`."""


def read_base_files(model: PreTrainedModel, config: PreTrainedConfig, options: ModelOptions) -> BaseFiles:
    """Read what saving needs from the base's files. `config` is the base's own.

    Call this at the start of a run, as the files may be gone or overwritten by its end.
    """
    paths = [] if options.train_from_scratch else weight_files(options)
    stored = lazy_tensors(paths)
    if dequantised_format(config) or format_of_tensors(stored):
        stored = dict(dequantised(stored, config))
    places = _places_in_model(model, stored)
    unloaded_names = tuple(name for name, place in places.items() if place is None and not name.endswith(_COMPUTED))
    unloaded = {name: read_whole(stored[name]).clone() for name in unloaded_names}
    if unloaded:
        logger.info(
            "Not trained, and saved as they are: %s that are never loaded, such as %s.",
            counted(len(unloaded), "tensor"),
            unloaded_names[0],
        )
    shapes = {name: tensor.shape for name, tensor in stored.items()}
    return BaseFiles(shapes, unloaded, _kept_in_float32(stored, places))


def _places_in_model(model: PreTrainedModel, names: Iterable[str]) -> dict[str, str | None]:
    """Map each stored name to the model's tensor that it is loaded into, or to None if there is none."""
    conversions = get_model_conversion_mapping(model)
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
    held = dict.fromkeys(model.state_dict(), True)
    places = {}
    for name in sorted(names, key=dot_natural_key):
        renamed = rename_source_key(name, renamings, converters, model.base_model_prefix, held)[0]
        places[name] = next((place for place in (renamed, name) if place in held), None)
    return places


def _kept_in_float32(stored: dict[str, Tensor], places: dict[str, str | None]) -> frozenset[str]:
    in_float32 = [name for name, tensor in stored.items() if tensor.dtype == torch.float32]
    float32_values = sum(stored[name].numel() for name in in_float32)
    all_values = sum(tensor.numel() for tensor in stored.values())
    if 2 * float32_values > all_values:  # a float32 base singles nothing out
        return frozenset()
    return frozenset(filter(None, map(places.get, in_float32)))
