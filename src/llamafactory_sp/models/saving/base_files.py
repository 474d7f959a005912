"""What the base model's files hold that the loaded model does not show."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.modeling_utils import load_state_dict

from llamafactory_sp.config.options import ModelOptions
from llamafactory_sp.errors import counted
from llamafactory_sp.models.loading.dequantising import dequantised, dequantised_format, format_of_tensors
from llamafactory_sp.models.loading.weight_files import weight_files

logger = logging.getLogger(__name__)

# Old checkpoints store these, which follow from the config and would be stale after `rope_scaling`.
_COMPUTED = ("inv_freq", "position_ids", ".attn.bias", ".attention.bias", ".masked_bias")


class BaseFiles(NamedTuple):
    shapes: dict[str, torch.Size]
    unloaded: dict[str, Tensor]
    """Those that transformers has no place for, such as the layers that predict several tokens."""
    kept_in_float32: frozenset[str] = frozenset()
    """The model's names for the tensors that a 16-bit base stores in float32, such as a delta net's `A_log`."""


def read_base_files(model: PreTrainedModel, config: PreTrainedConfig, options: ModelOptions) -> BaseFiles:
    """`config` is the base's own. The files are read at the start, as they may be gone or overwritten by the end."""
    files = {
        path: load_state_dict(path, "meta") for path in ([] if options.train_from_scratch else weight_files(options))
    }
    headers = {name: tensor for tensors in files.values() for name, tensor in tensors.items()}
    is_quantised = dequantised_format(config) or format_of_tensors(headers)

    def plain(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return dict(dequantised(tensors, config)) if is_quantised else tensors

    stored = plain(headers)
    places = _places_in_model(model, stored)
    names = tuple(name for name, place in places.items() if place is None and not name.endswith(_COMPUTED))
    # The name of a scale starts with that of its weight.
    paths = [path for path, tensors in files.items() if any(name.startswith(names) for name in tensors)]
    read = plain({name: one for path in paths for name, one in load_state_dict(path).items() if name.startswith(names)})
    if unloaded := {name: read[name].clone() for name in names}:
        count = counted(len(unloaded), "tensor")
        logger.info("Not trained, and saved as they are: %s that are never loaded, such as %s.", count, names[0])
    shapes = {name: tensor.shape for name, tensor in stored.items()}
    return BaseFiles(shapes, unloaded, _kept_in_float32(stored, places))


def _places_in_model(model: PreTrainedModel, names: Iterable[str]) -> dict[str, str | None]:
    """Map each stored name to the model's tensor that it is loaded into, or to None if there is none."""
    conversions = get_model_conversion_mapping(model)
    renamings = [one for one in conversions if isinstance(one, WeightRenaming)]
    converters = [one for one in conversions if isinstance(one, WeightConverter)]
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
