"""What the base model's files hold that the loaded model does not show."""

import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.modeling_utils import load_state_dict

from llamafactory_sp.config.options import ModelOptions
from llamafactory_sp.errors import counted
from llamafactory_sp.models.dequantising import dequantised, dequantised_format
from llamafactory_sp.models.weight_files import weight_files

logger = logging.getLogger(__name__)

# Old checkpoints store these, which follow from the config and would be stale after `rope_scaling`.
_COMPUTED = ("inv_freq", "position_ids", ".attn.bias", ".attention.bias", ".masked_bias")


class BaseFiles(NamedTuple):
    shapes: dict[str, torch.Size]
    unloaded: dict[str, Tensor]
    """Those that transformers has no place for, such as the layers that predict several tokens."""


def read_base_files(model: PreTrainedModel, config: PreTrainedConfig, options: ModelOptions) -> BaseFiles:
    """`config` is the base's own. The files are read at the start, as they may be gone or overwritten by the end."""

    def plain(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return dict(dequantised(tensors, config)) if dequantised_format(config) else tensors

    files = {
        path: load_state_dict(path, "meta") for path in ([] if options.train_from_scratch else weight_files(options))
    }
    stored = plain({name: tensor for tensors in files.values() for name, tensor in tensors.items()})
    names = tuple(_without_place(model, stored))
    # The name of a scale starts with that of its weight.
    paths = [path for path, tensors in files.items() if any(name.startswith(names) for name in tensors)]
    read = plain({name: one for path in paths for name, one in load_state_dict(path).items() if name.startswith(names)})
    if unloaded := {name: read[name].clone() for name in names}:
        count = counted(len(unloaded), "tensor")
        logger.info("Not trained, and saved as they are: %s that are never loaded, such as %s.", count, names[0])
    return BaseFiles({name: tensor.shape for name, tensor in stored.items()}, unloaded)


def _without_place(model: PreTrainedModel, names: Iterable[str]) -> Iterator[str]:
    conversions, held = get_model_conversion_mapping(model), dict.fromkeys(model.state_dict(), True)
    renamings = [one for one in conversions if isinstance(one, WeightRenaming)]
    converters = [one for one in conversions if isinstance(one, WeightConverter)]
    for name in sorted(names, key=dot_natural_key):
        renamed = rename_source_key(name, renamings, converters, model.base_model_prefix, held)[0]
        if renamed not in held and name not in held and not name.endswith(_COMPUTED):
            yield name
