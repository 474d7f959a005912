"""What the base model's files hold that the loaded model does not show."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME, cached_file

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.config.options import ModelOptions
from llamafactory_sp.errors import counted

logger = logging.getLogger(__name__)

_COMPUTED = ("inv_freq", "position_ids")  # old checkpoints store these


class BaseFiles(NamedTuple):
    shapes: dict[str, torch.Size]
    unloaded: dict[str, Tensor]
    """Of parts that transformers has no module for, such as the layers that predict several tokens."""


def read_base_files(model: PreTrainedModel, options: ModelOptions) -> BaseFiles:
    """They are read at the start, as they may be gone or overwritten by the end."""
    files = {} if options.train_from_scratch else {path: load_state_dict(path, "meta") for path in _paths(options)}
    stored = {name: tensor for tensors in files.values() for name, tensor in tensors.items()}
    names = set(_without_module(model, sorted(stored, key=dot_natural_key)))
    if names and any(
        tensor.element_size() == 1 and tensor.dim() > 1 and name.endswith("weight") for name, tensor in stored.items()
    ):
        patterns = model._keys_to_ignore_on_load_unexpected or ()
        if lost := sorted(name for name in names if any(re.search(pattern, name) for pattern in patterns)):
            logger.warning(
                "The quantised base has parts that are never loaded, such as %s. They are not saved.", lost[0]
            )
        names = set()
    unloaded = {
        name: tensor.clone()
        for path, tensors in files.items()
        if names & tensors.keys()
        for name, tensor in load_state_dict(path).items()
        if name in names
    }
    if unloaded:
        count = counted(len(unloaded), "tensor")
        logger.info("Not trained, and saved as they are: %s that are never loaded, such as %s.", count, min(unloaded))
    return BaseFiles({name: tensor.shape for name, tensor in stored.items()}, unloaded)


def _paths(options: ModelOptions) -> list[Path]:
    def find(name: str) -> Path | None:
        try:
            settings = {"revision": options.model_revision, "cache_dir": options.cache_dir, "local_files_only": True}
            path = cached_file(options.model_name_or_path, name, **settings)
        except OSError:
            return None
        return Path(path) if path else None

    for name in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME):  # in the order of from_pretrained
        if whole := find(name):
            return [whole]
        if index := find(f"{name}.index.json"):
            return [index.parent / part for part in sorted(set(read_json_object(index)["weight_map"].values()))]
    return []


def _without_module(model: PreTrainedModel, names: list[str]) -> Iterator[str]:
    conversions, prefix = get_model_conversion_mapping(model), model.base_model_prefix
    renamings = [one for one in conversions if isinstance(one, WeightRenaming)]
    converters = [one for one in conversions if isinstance(one, WeightConverter)]
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
    held = dict.fromkeys(model.state_dict(), True)
    for name in names:
        renamed = rename_source_key(name, renamings, converters, prefix, held)[0]
        owners = {start + one.rpartition(".")[0] for one in (name, renamed) for start in ("", f"{prefix}.")}
        if renamed not in held and name not in held and not (owners - {""}) & modules and not name.endswith(_COMPUTED):
            yield name
