"""Moving tensors one rank along the ring, in the background."""

from collections.abc import Callable, Iterator
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

Arrival = Callable[[], Tensor]
"""Waits for a transfer, and returns what came."""


class Transport(Protocol):
    def shift(self, tensor: Tensor) -> Arrival:
        """Start sending `tensor` to the next rank, and receiving one like it from the previous rank."""
        ...


class DistributedTransport:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group

    def shift(self, tensor: Tensor) -> Arrival:
        rank, size = dist.get_rank(self._group), dist.get_world_size(self._group)
        incoming = torch.empty_like(tensor)
        # Batched and untagged: NCCL can deadlock on separate calls, and matches transfers by their order alone.
        requests = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, tensor, group=self._group, group_peer=(rank + 1) % size),
                dist.P2POp(dist.irecv, incoming, group=self._group, group_peer=(rank - 1) % size),
            ]
        )

        def arrival() -> Tensor:
            for request in requests:
                request.wait()
            return incoming

        return arrival


def circulate(transport: Transport, tensor: Tensor, steps: int) -> Iterator[Tensor]:
    """The tensors of the `steps` previous ranks, nearest first.

    The first transfer starts with this call, and each later one before its predecessor is handed out.
    """

    def visitors(arrival: Arrival) -> Iterator[Tensor]:
        for step in range(1, steps + 1):
            visitor = arrival()
            if step < steps:
                arrival = transport.shift(visitor)
            yield visitor

    return visitors(transport.shift(tensor)) if steps else iter(())
