"""Moving tensors among the ranks of a group: along the ring in the background, or tokens to any rank."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

Wait = Callable[[], None]
"""Waits for a transfer. Both of its tensors may be used again afterwards."""


class Transport(Protocol):
    def shift(self, outgoing: Tensor, incoming: Tensor, hop: int) -> Wait:
        """Start sending `outgoing` to the rank `hop` ahead, and receiving `incoming` from as far behind."""
        ...


class DistributedTransport:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group

    def shift(self, outgoing: Tensor, incoming: Tensor, hop: int) -> Wait:
        rank = dist.get_rank(self._group)
        size = dist.get_world_size(self._group)
        # Batched and untagged: NCCL can deadlock on separate calls, and matches transfers by their order alone.
        requests = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, outgoing, group=self._group, group_peer=(rank + hop) % size),
                dist.P2POp(dist.irecv, incoming, group=self._group, group_peer=(rank - hop) % size),
            ]
        )

        def wait() -> None:
            for request in requests:
                request.wait()

        return wait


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
