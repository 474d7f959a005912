"""Parking a forward pass's tensors in host memory, with the copies running beside the computation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

SLAB_BYTES = 2**28  # torch rounds each pinned block up to a power of two, so tensors are laid across such slabs

Ticket = Callable[[], Tensor]
"""Gives a tensor back."""


@dataclass
class _Parked:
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
        self._layers: list[list[_Parked]] = []
        self._on_its_way: int | None = None

    def clear(self) -> None:
        """Before a forward pass, which uses the slabs again."""
        self._wait_for_copies()
        self._used, self._layers, self._on_its_way = 0, [], None

    @contextmanager
    def layer(self) -> Iterator[None]:
        """What autograd saves or `park` gets in here leaves together, and returns while the next layer runs back."""
        self._layers.append([])
        with saved_tensors_hooks(self.park, lambda ticket: ticket()):
            yield
        self._wait_for_copies()
        for parked in self._layers[-1]:
            parked.on_device = None

    def forget_layer(self) -> None:
        """The last one, which no backward pass will reach."""
        self._used -= sum(len(piece) for parked in self._layers.pop() for piece in parked.pieces)

    def park(self, tensor: Tensor) -> Ticket:
        tensor = tensor.detach()
        if tensor.device != self._device or not tensor.numel():
            return lambda: tensor
        parked = _Parked(tensor.shape, tensor.dtype, self._reserve(tensor.nbytes), tensor.contiguous())
        self._layers[-1].append(parked)
        self._copy(parked, to_host=True)
        return partial(self._fetch, self._layers, len(self._layers) - 1, parked)

    def _fetch(self, layers: list[list[_Parked]], layer: int, parked: _Parked) -> Tensor:
        assert layers is self._layers, "a later forward pass has written over this tensor"
        if parked.on_device is None:
            self._load(layer)
        if self._on_its_way == layer:
            self._wait_for_copies()
            self._load(layer - 1)
        tensor, parked.on_device = parked.on_device, None
        assert tensor is not None
        return tensor

    def _load(self, layer: int) -> None:
        self._on_its_way = layer
        for parked in self._layers[layer] if layer >= 0 else ():
            if parked.on_device is None:
                parked.on_device = torch.empty(parked.shape, dtype=parked.dtype, device=self._device)
                self._copy(parked, to_host=False)

    def _copy(self, parked: _Parked, *, to_host: bool) -> None:
        assert parked.on_device is not None
        parts = parked.on_device.view(-1).view(torch.uint8).split([len(piece) for piece in parked.pieces])
        # Queued work has yet to produce the tensor, or to finish with the memory that a new one was given.
        self._side.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._side):
            for piece, part in zip(parked.pieces, parts, strict=True):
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
