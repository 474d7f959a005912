"""Parking a forward pass's tensors in host memory, with the copies running beside the computation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

SLAB_BYTES = 2**28  # torch rounds each pinned block up to a power of two, so tensors are laid across such slabs

Handle = Callable[[], Tensor]
"""Gives a tensor back."""


@dataclass
class _Stashed:
    shape: torch.Size
    dtype: torch.dtype
    pieces: list[Tensor]
    on_device: Tensor | None


class HostStore:
    """A device tensor is allocated and freed on the compute stream, and held here for as long as a copy may use it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._streams = device, torch.get_device_module(device)
        self._side = self._streams.Stream()
        self._slabs: list[Tensor] = []
        self._used = 0
        self._layers: list[list[_Stashed]] = []
        self._on_its_way: int | None = None

    def clear(self) -> None:
        """Before a forward pass, which uses the slabs again."""
        self._wait_for_copies()
        self._used, self._layers, self._on_its_way = 0, [], None

    @contextmanager
    def layer(self) -> Iterator[None]:
        """What autograd saves or `stash` gets in here leaves together, and returns while the next layer runs back."""
        self._layers.append([])
        with saved_tensors_hooks(self.stash, lambda handle: handle()):
            yield
        self._wait_for_copies()
        for stashed in self._layers[-1]:
            stashed.on_device = None

    def forget_layer(self) -> None:
        """The last one, which no backward pass will reach."""
        self._used -= sum(len(piece) for stashed in self._layers.pop() for piece in stashed.pieces)

    def stash(self, tensor: Tensor) -> Handle:
        tensor = tensor.detach()
        if tensor.device != self._device or not tensor.numel():
            return lambda: tensor
        stashed = _Stashed(tensor.shape, tensor.dtype, self._reserve(tensor.nbytes), tensor.contiguous())
        self._layers[-1].append(stashed)
        self._copy(stashed, to_host=True)
        return partial(self._fetch, self._layers, len(self._layers) - 1, stashed)

    def _fetch(self, layers: list[list[_Stashed]], layer: int, stashed: _Stashed) -> Tensor:
        assert layers is self._layers, "a later forward pass has written over this tensor"
        if stashed.on_device is None:
            self._load(layer)
        if self._on_its_way == layer:
            self._wait_for_copies()
            self._load(layer - 1)
        tensor, stashed.on_device = stashed.on_device, None
        assert tensor is not None
        return tensor

    def _load(self, layer: int) -> None:
        self._on_its_way = layer
        for stashed in self._layers[layer] if layer >= 0 else ():
            if stashed.on_device is None:
                stashed.on_device = torch.empty(stashed.shape, dtype=stashed.dtype, device=self._device)
                self._copy(stashed, to_host=False)

    def _copy(self, stashed: _Stashed, *, to_host: bool) -> None:
        assert stashed.on_device is not None
        parts = stashed.on_device.view(-1).view(torch.uint8).split([len(piece) for piece in stashed.pieces])
        # Queued work has yet to produce the tensor, or to finish with the memory that a new one was given.
        self._side.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._side):
            for piece, part in zip(stashed.pieces, parts, strict=True):
                target, source = (piece, part) if to_host else (part, piece)
                target.copy_(source, non_blocking=True)

    def _wait_for_copies(self) -> None:
        """The device waits, and not the host."""
        self._streams.current_stream().wait_stream(self._side)

    def _reserve(self, count: int) -> list[Tensor]:
        pieces = []
        while count:
            slab, start = divmod(self._used, SLAB_BYTES)
            if slab == len(self._slabs):
                self._slabs.append(torch.empty(SLAB_BYTES, dtype=torch.uint8, pin_memory=self._device.type == "cuda"))
            pieces.append(self._slabs[slab][start : start + count])
            self._used, count = self._used + len(pieces[-1]), count - len(pieces[-1])
        return pieces
