"""Passes keys and values, or their gradients, round the ring in two buffers that take turns."""

import torch
from torch import Tensor

from llamafactory_sp.attention.transport import Transport
from llamafactory_sp.distributed.peers import Wait


class RingBuffers:
    """The memory that a micro-batch's layers send from and receive into.

    Memory that NCCL has sent or received stays unusable after it is freed, until the device has caught up with the
    host. A new buffer for each hop would pile up, while one that is kept can be used again as soon as its hop ends.
    """

    def __init__(self) -> None:
        self._pairs: dict[tuple[str, torch.dtype], Tensor] = {}

    def pair(self, purpose: str, size: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return two flat buffers of `size` elements. They overlap those given earlier for the same purpose."""
        kept = self._pairs.get((purpose, dtype))
        if kept is None or kept.shape[1] < size:
            kept = torch.empty(2, size, dtype=dtype, device=device)
            self._pairs[purpose, dtype] = kept
        return kept[0, :size], kept[1, :size]


class Relay:
    """One buffer holds a shard's keys and values while the other receives the next shard's.

    Keys [ring_length, K, D] and values lie one after the other in a flat buffer, so a hop is a single transfer.
    """

    def __init__(self, transport: Transport, buffers: tuple[Tensor, Tensor], key_shape: torch.Size) -> None:
        self._transport = transport
        self._held, self._incoming = buffers
        self._key_shape = key_shape
        self._wait: Wait | None = None

    def receive(self) -> tuple[Tensor, Tensor]:
        """Wait for any hop under way, and return the keys and values now held. They last until the next call."""
        if self._wait is not None:
            self._wait()
            self._wait = None
            self._held, self._incoming = self._incoming, self._held
        key_elements = self._key_shape.numel()
        key = self._held[:key_elements].view(self._key_shape)
        value = self._held[key_elements:].view(*self._key_shape[:-1], -1)  # its head_dim may differ from the keys'
        return key, value

    def send(self, hop: int) -> None:
        """Start passing what is held to the rank `hop` ahead. It may be read meanwhile, but not written."""
        assert self._wait is None, "the last hop has not been received"
        self._wait = self._transport.shift(self._held, self._incoming, hop)
