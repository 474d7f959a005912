"""Moves tensors among the ranks of a group: along the ring in the background, or from every rank to every other."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

Wait = Callable[[], None]
"""Waits for a transfer. Both of its tensors may be used again afterwards."""


class Transport(Protocol):
    """What the ring needs of the network. Tests put threads behind it."""

    def shift(self, outgoing: Tensor, incoming: Tensor, hop: int) -> Wait:
        """Start sending `outgoing` to the rank `hop` ahead, and receiving `incoming` from as far behind."""
        ...


class DistributedTransport:
    """A transport over a process group of torch.distributed."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group

    def shift(self, outgoing: Tensor, incoming: Tensor, hop: int) -> Wait:
        rank = dist.get_rank(self._group)
        size = dist.get_world_size(self._group)
        # NCCL can deadlock on a separate send and receive. It ignores tags, and matches transfers by their order.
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
    """Exchange tokens differentiably. `sent` counts the tokens for each rank, and `received` those from each."""
    return _AllToAll.apply(tokens, sent, received, group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.sent = sent
        ctx.received = received
        ctx.group = group
        arrived = tokens.new_empty((sum(received), *tokens.shape[1:]))
        dist.all_to_all_single(arrived, tokens.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_tokens = all_to_all(grad, sent=ctx.received, received=ctx.sent, group=ctx.group)
        return grad_tokens, None, None, None
