"""Moving tensors among the ranks of a group: along the ring in the background, or tokens to any rank."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

Arrival = Callable[[], Tensor]
"""Waits for a transfer, and returns what came."""


class Transport(Protocol):
    def shift(self, tensor: Tensor, hop: int) -> Arrival:
        """Start sending `tensor` to the rank `hop` ahead, and receiving one like it from as far behind."""
        ...


class DistributedTransport:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group

    def shift(self, tensor: Tensor, hop: int) -> Arrival:
        rank, size = dist.get_rank(self._group), dist.get_world_size(self._group)
        incoming = torch.empty_like(tensor)
        # Batched and untagged: NCCL can deadlock on separate calls, and matches transfers by their order alone.
        requests = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, tensor, group=self._group, group_peer=(rank + hop) % size),
                dist.P2POp(dist.irecv, incoming, group=self._group, group_peer=(rank - hop) % size),
            ]
        )

        def arrival() -> Tensor:
            for request in requests:
                request.wait()
            return incoming

        return arrival


def circulate(transport: Transport, tensor: Tensor, hops: Sequence[int]) -> Iterator[Tensor]:
    """The tensors of earlier ranks, one for each hop.

    The first transfer starts with this call, and each later one before its predecessor is handed out.
    """

    def visitors(arrival: Arrival) -> Iterator[Tensor]:
        for hop in hops[1:]:
            visitor = arrival()
            arrival = transport.shift(visitor, hop)
            yield visitor
        yield arrival()

    return visitors(transport.shift(tensor, hops[0])) if hops else iter(())


def all_to_all(tokens: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup | None) -> Tensor:
    """A differentiable all-to-all. The lists count the tokens for, and from, each rank."""
    return _AllToAll.apply(tokens, sent, received, group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        arrived = tokens.new_empty((sum(received), *tokens.shape[1:]))
        dist.all_to_all_single(arrived, tokens.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(grad, *ctx.way_back), None, None, None
