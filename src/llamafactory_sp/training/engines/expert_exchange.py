"""Sending each token to the ranks that hold its experts, and bringing the results back.

T counts a rank's tokens, k the experts that each picks, E all experts, and X the ranks that share them. A row is one
pick of one token, and N rows arrive at a rank.

transformers has such an exchange too. We do not use it, because it waits for the device again in a recomputation, adds
up a token's gradients in 16 bits, and applies the routing weights after the way back. Ours sends them along with the
rows, so the results need not be saved, and a recomputation can stop before they travel.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from llamafactory_sp.attention.transport import all_to_all
from llamafactory_sp.distributed.peers import Peers
from llamafactory_sp.distributed.stopwatch import waiting_for_others
from llamafactory_sp.models.fused.experts import ExpertsForward
from llamafactory_sp.models.fused.grouped_product import Routing
from llamafactory_sp.models.fused.matching import Context
from llamafactory_sp.models.memory.first_pass import once


def run_on_owners(
    local_experts: ExpertsForward,
    tokens: Tensor,
    picks: Tensor,
    weights: Tensor,
    num_experts: int,
    group: dist.ProcessGroup,
) -> Tensor:
    """Return each token's weighted sum over its experts. The ranks of the group call this together.

    `local_experts` runs this rank's E/X experts, which it numbers from 0.
    """
    route = once(partial(Route.agreed, picks, num_experts, group))
    rows, row_weights = _Dispatch.apply(tokens, weights, route)  # [T, H] -> [N, H]
    row_picks = route.arriving_picks()
    if len(rows):
        results = local_experts(rows, row_picks, row_weights)
    else:
        # The other ranks wait for this one in the backward pass. So its experts run all the same, on a row of zeros.
        padded = [functional.pad(tensor, (0, 0, 0, 1)) for tensor in (rows, row_picks, row_weights)]
        results = local_experts(*padded)[:0]
    return _Combine.apply(results, route)  # [N, H] -> [T, H]


@dataclass(frozen=True, kw_only=True)
class Route:
    """Which rows travel between which ranks, in one call of a layer's experts."""

    peers: Peers
    picks: Tensor  # [T, k], in int32
    arriving: Tensor  # [X, E/X], the rows from each rank for each local expert
    sent: list[int]
    """The number of rows for each rank."""
    received: list[int]
    """The number of rows from each rank."""

    @classmethod
    def agreed(cls, picks: Tensor, num_experts: int, group: dist.ProcessGroup) -> Self:
        """Tell each rank how many rows it will get. The host waits here, as an all-to-all takes its sizes from it."""
        ends = Routing.of(picks, num_experts).ends
        leaving = ends.diff(prepend=ends.new_zeros(1)).view(group.size(), -1)
        arriving = torch.empty_like(leaving)
        with waiting_for_others():
            dist.all_to_all_single(arriving, leaving, group=group)
            sent, received = torch.stack([leaving, arriving]).sum(2).tolist()
        return cls(peers=Peers.of(group), picks=picks.int(), arriving=arriving, sent=sent, received=received)

    def routing(self) -> Routing:
        """Sort the rows by expert, and so by rank. Sorting again is cheaper than holding the order for every layer."""
        return Routing.of(self.picks.long(), self.arriving.numel())

    def arriving_picks(self) -> Tensor:
        """Return the local expert of each row that arrives, as [N, 1]."""
        num_ranks, num_local = self.arriving.shape
        experts = torch.arange(num_local, device=self.arriving.device).repeat(num_ranks)
        return experts.repeat_interleave(self.arriving.flatten(), output_size=sum(self.received))[:, None]

    def to_owners(self, rows: Tensor) -> Tensor:
        return all_to_all(rows, self.sent, self.received, self.peers)  # [T x k, width] -> [N, width]

    def from_owners(self, rows: Tensor) -> Tensor:
        return all_to_all(rows, self.received, self.sent, self.peers)  # [N, width] -> [T x k, width]


def _add_up(rows: Tensor, routing: Routing) -> Tensor:
    """Add up each token's rows: [T x k, H] -> [T, H]. This kernel adds in float32, and needs no compiler."""
    return functional.embedding_bag(routing.places, rows, mode="sum")


# Neither function below saves a tensor, which a recomputation would have to run up to.


class _Dispatch(torch.autograd.Function):
    """Turns this rank's tokens and routing weights into the rows for its experts, and the weights of those."""

    @staticmethod
    def forward(ctx: Context, tokens: Tensor, weights: Tensor, route: Route) -> tuple[Tensor, Tensor]:
        ctx.route = route
        routing = route.routing()
        rows = route.to_owners(routing.spread(tokens))
        row_weights = route.to_owners(weights.reshape(-1, 1).index_select(0, routing.order))
        return rows, row_weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad_rows: Tensor, grad_row_weights: Tensor) -> tuple[Tensor | None, ...]:
        route = ctx.route
        routing = route.routing()
        grad_tokens = None
        grad_weights = None
        if ctx.needs_input_grad[0]:
            grad_tokens = _add_up(route.from_owners(grad_rows), routing)
        if ctx.needs_input_grad[1]:
            grad_weights = route.from_owners(grad_row_weights).flatten()[routing.places]
        return grad_tokens, grad_weights, None


class _Combine(torch.autograd.Function):
    """Turns the results of this rank's experts into the sum for each of its own tokens."""

    @staticmethod
    def forward(ctx: Context, results: Tensor, route: Route) -> Tensor:
        ctx.route = route
        return _add_up(route.from_owners(results), route.routing())

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None]:
        route = ctx.route
        return route.to_owners(route.routing().spread(grad)), None
