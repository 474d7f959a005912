"""Moves tensors among the ranks of a group: along the ring in the background, or from every rank to every other."""

from typing import Any, Protocol

import torch
from torch import Tensor

from llamafactory_sp.distributed.peers import Peers, Wait


class Transport(Protocol):
    """What the ring needs of the network. `Peers` is one, and tests put threads behind it."""

    def shift(self, outgoing: Tensor, incoming: Tensor, hop: int) -> Wait:
        """Start sending `outgoing` to the rank `hop` ahead, and receiving `incoming` from as far behind."""
        ...


def all_to_all(tokens: Tensor, sent: list[int], received: list[int], peers: Peers) -> Tensor:
    """Exchange tokens differentiably. `sent` counts the tokens for each peer, and `received` those from each."""
    return _AllToAll.apply(tokens, sent, received, peers)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sent: list[int], received: list[int], peers: Peers) -> Tensor:
        ctx.sent = sent
        ctx.received = received
        ctx.peers = peers
        return peers.all_to_all(tokens, sent, received)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_tokens = all_to_all(grad, sent=ctx.received, received=ctx.sent, peers=ctx.peers)
        return grad_tokens, None, None, None
