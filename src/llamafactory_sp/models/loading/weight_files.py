"""The files that hold a model's weights."""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME
from transformers.utils.hub import cached_files

from llamafactory_sp.config.options import ModelOptions
from llamafactory_sp.models.loading.boxes import Box
from llamafactory_sp.models.loading.lazy import LazyTensor


def weight_files(options: ModelOptions, *, downloads: bool = False) -> list[Path]:
    """Return the files that `from_pretrained` reads."""

    def fetch(names: list[str]) -> list[Path]:
        paths = cached_files(
            options.model_name_or_path,
            names,
            revision=options.model_revision,
            cache_dir=options.cache_dir,
            local_files_only=not downloads,
        )
        return [Path(path) for path in paths or names]

    failures: list[OSError] = []

    def find(name: str) -> Path | None:
        try:
            return fetch([name])[0]
        except OSError as error:
            failures.append(error)
            return None

    for name in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME):
        if whole := find(name):
            return [whole]
        if index := find(f"{name}.index.json"):
            parts = json.loads(index.read_bytes())["weight_map"].values()
            return fetch(sorted(set(parts)))
    raise failures[0]  # its message tells a missing file from a failed download


def has_weight_files(options: ModelOptions) -> bool:
    """Return whether the weights come from files that this machine has already."""
    if options.train_from_scratch:
        return False
    try:
        weight_files(options)
    except OSError:
        return False
    return True


def stored_headers(options: ModelOptions) -> dict[str, Tensor]:
    """Return the tensors that the files hold, on the meta device."""
    tensors: dict[str, Tensor] = {}
    for path in weight_files(options, downloads=True):
        tensors |= load_state_dict(path, "meta")
    return tensors


def lazy_tensors(paths: Iterable[Path]) -> dict[str, Tensor]:
    """Return the tensors of these files as lazy ones."""
    tensors: dict[str, Tensor] = {}
    for path in paths:
        if path.suffix == ".safetensors":
            tensors |= _lazy_safetensors(path)
            continue
        # torch maps such a file into memory, and reads a page when it is used.
        for name, mapped in load_state_dict(path).items():
            tensors[name] = LazyTensor(mapped.shape, mapped.dtype, mapped.__getitem__)
    return tensors


def _lazy_safetensors(path: Path) -> dict[str, Tensor]:
    """To give a slice, safetensors itself reads the whole tensor, or maps the file and leaves its pages resident."""
    described = load_state_dict(path, "meta")  # which checks the header
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
    tensors: dict[str, Tensor] = {}
    for name, tensor in described.items():
        start = 8 + header_size + header[name]["data_offsets"][0]
        flat = LazyTensor([tensor.numel()], tensor.dtype, partial(_read_values, path, start, tensor.dtype))
        tensors[name] = flat.view(tensor.shape)
    return tensors


def _read_values(path: Path, start: int, dtype: torch.dtype, box: Box) -> Tensor:
    """Read a part of the flat tensor that begins at byte `start` of the file."""
    (span,) = box
    raw = torch.empty((span.stop - span.start) * dtype.itemsize, dtype=torch.uint8)
    with path.open("rb") as file:
        file.seek(start + span.start * dtype.itemsize)
        if file.readinto(raw.numpy().data) < len(raw):
            raise OSError(f"{path} is cut short.")
    return raw.view(dtype)
