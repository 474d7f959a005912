"""Writing a safetensors file a piece at a time. safetensors itself needs all of a file's tensors in memory at once."""

import json
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

from llamafactory_sp.models.loading.boxes import pieces
from llamafactory_sp.models.loading.lazy import read_box
from llamafactory_sp.models.saving.form import State

_DTYPE_NAMES = {dtype: name for name, dtype in str_to_torch_dtype.items()}


def write_tensors(path: Path, tensors: State) -> None:
    """Write tensors, which may be lazy."""
    write_file(path, file_header(tensors), file_pieces(dict(tensors)))


def file_header(tensors: State) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name in _in_file_order(tensors):
        tensor = tensors[name]
        stop = start + tensor.nbytes
        entries[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)  # so that the values are aligned
    return len(text).to_bytes(8, "little") + text


def file_pieces(tensors: State) -> Iterator[Tensor]:
    """Yield what follows the header. Each tensor is taken out of `tensors`, so that what it holds can be freed."""
    for name in _in_file_order(tensors):
        tensor = tensors.pop(name)
        for box in pieces(tensor):
            yield read_box(tensor, box)


def write_file(path: Path, header: bytes, values: Iterable[Tensor]) -> None:
    """Write the file from start to end. It takes the place of an earlier one only when it is whole."""
    draft = path.with_name(f".tmp{secrets.token_hex(3)}")  # as safetensors names its own
    try:
        with draft.open("xb") as file:
            file.write(header)
            for piece in values:
                file.write(piece.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        draft.replace(path)
    except OSError as error:
        raise OSError(f"file write failed: {error}") from error
    finally:
        draft.unlink(missing_ok=True)


def _in_file_order(tensors: State) -> list[str]:
    """Return the names as safetensors orders them. The widest types come first, which keeps every tensor aligned."""
    dtypes = list(_DTYPE_NAMES)

    def place(name: str) -> tuple[int, int, str]:
        dtype = tensors[name].dtype
        return -dtype.itemsize, -dtypes.index(dtype), name

    return sorted(tensors, key=place)
