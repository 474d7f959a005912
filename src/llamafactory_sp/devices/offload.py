"""Offloads a forward pass's tensors to host memory, with the copies running beside the computation.

In the forward pass, a layer's saved tensors are copied out on a side stream while that layer computes, and are freed at
its end. In the backward pass, the first use of one layer's tensors starts the copy back of the layer before it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

SLAB_BYTES = 2**28  # torch rounds each pinned block up to a power of two, so tensors are laid across such slabs

Handle = Callable[[], Tensor]
"""Returns a stashed tensor, on its device."""


@dataclass
class _Stashed:
    """One offloaded tensor."""

    shape: torch.Size
    dtype: torch.dtype
    pieces: list[Tensor]
    """Its bytes on the host, in consecutive slabs."""
    on_device: Tensor | None
    """The tensor itself, while it is being copied out or has been copied back."""


class HostStore:
    """The pinned host memory for one forward pass at a time.

    A device tensor is allocated and freed on the compute stream, and is held here for as long as a copy may use it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._streams = torch.get_device_module(device)
        self._copy_stream = self._streams.Stream()
        self._slabs: list[Tensor] = []
        self._used_bytes = 0
        self._layers: list[list[_Stashed]] = []
        self._loading_layer: int | None = None

    def clear(self) -> None:
        """Forget all tensors. Call it before a forward pass, which then uses the same slabs again."""
        self._wait_for_copies()
        self._used_bytes = 0
        self._layers = []
        self._loading_layer = None

    @contextmanager
    def layer(self) -> Iterator[None]:
        """Offload, as one layer, all that autograd saves or `stash` gets inside this block."""
        self._layers.append([])
        with saved_tensors_hooks(self.stash, lambda handle: handle()):
            yield
        self._wait_for_copies()
        for stashed in self._layers[-1]:
            stashed.on_device = None

    def forget_layer(self) -> None:
        """Free the host memory of the last layer, which no backward pass will reach."""
        for stashed in self._layers.pop():
            self._used_bytes -= sum(len(piece) for piece in stashed.pieces)

    def stash(self, tensor: Tensor) -> Handle:
        """Start copying a tensor to the host, as part of the current layer, and return the handle that gets it back."""
        tensor = tensor.detach()
        if tensor.device != self._device or not tensor.numel():
            return lambda: tensor
        stashed = _Stashed(tensor.shape, tensor.dtype, self._reserve(tensor.nbytes), tensor.contiguous())
        self._layers[-1].append(stashed)
        self._copy(stashed, to_host=True)
        return partial(self._fetch, self._layers, len(self._layers) - 1, stashed)

    def _fetch(self, layers: list[list[_Stashed]], layer: int, stashed: _Stashed) -> Tensor:
        """Return a tensor of a layer, and prefetch the layer that the backward pass reaches next."""
        assert layers is self._layers, "a later forward pass has written over this tensor"
        if stashed.on_device is None:
            self._load(layer)
        if self._loading_layer == layer:
            self._wait_for_copies()
            self._load(layer - 1)
        tensor = stashed.on_device
        stashed.on_device = None
        assert tensor is not None
        return tensor

    def _load(self, layer: int) -> None:
        """Start copying a layer's tensors back to the device."""
        self._loading_layer = layer
        if layer < 0:
            return
        for stashed in self._layers[layer]:
            if stashed.on_device is None:
                stashed.on_device = torch.empty(stashed.shape, dtype=stashed.dtype, device=self._device)
                self._copy(stashed, to_host=False)

    def _copy(self, stashed: _Stashed, *, to_host: bool) -> None:
        assert stashed.on_device is not None
        device_bytes = stashed.on_device.view(-1).view(torch.uint8)
        device_pieces = device_bytes.split([len(piece) for piece in stashed.pieces])
        # Queued work has yet to produce the tensor, or to finish with the memory that a new one was given.
        self._copy_stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._copy_stream):
            for host_piece, device_piece in zip(stashed.pieces, device_pieces, strict=True):
                if to_host:
                    host_piece.copy_(device_piece, non_blocking=True)
                else:
                    device_piece.copy_(host_piece, non_blocking=True)

    def _wait_for_copies(self) -> None:
        """Make the compute stream wait for the copies. The host does not wait."""
        self._streams.current_stream().wait_stream(self._copy_stream)

    def _reserve(self, num_bytes: int) -> list[Tensor]:
        """Return the next `num_bytes` of host memory, as a piece of each slab that they touch."""
        pieces = []
        while num_bytes:
            slab, start = divmod(self._used_bytes, SLAB_BYTES)
            if slab == len(self._slabs):
                self._slabs.append(torch.empty(SLAB_BYTES, dtype=torch.uint8, pin_memory=self._device.type == "cuda"))
            piece = self._slabs[slab][start : start + num_bytes]
            pieces.append(piece)
            self._used_bytes += len(piece)
            num_bytes -= len(piece)
        return pieces
