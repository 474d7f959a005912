"""The all-to-all of Ulysses, which trades heads for tokens among U ranks.

Before it, each rank has all heads of its own R ring tokens. After it, each has its share of the heads for the tokens of
all U ranks:

    [R, H, ...]  -- scatter -->  [U x R, H/U, ...]  -- gather -->  [R, H, ...]

U need not divide H. Shares may be uneven or empty, and under GQA two ranks may need the same KV head.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from math import prod

import torch
from torch import Tensor

from llamafactory_sp.attention.kernels.interface import accumulator_dtype
from llamafactory_sp.devices.upload import upload
from llamafactory_sp.distributed.peers import Peers
from llamafactory_sp.sharding.plan import ShardingPlan


class HeadShares:
    """Says which query heads each rank gets, and which KV heads it needs for them."""

    def __init__(self, num_heads: int, num_ranks: int) -> None:
        self.num_heads = num_heads
        bounds = [num_heads * rank // num_ranks for rank in range(num_ranks + 1)]
        self._query_heads = [range(start, stop) for start, stop in pairwise(bounds)]

    def of(self, rank: int, tensor_heads: int) -> slice:
        """Return the heads that `rank` needs of a tensor that has `tensor_heads`, be they query heads or KV heads."""
        query_heads = self._query_heads[rank]
        if not query_heads:
            return slice(0, 0)
        group_size = self.num_heads // tensor_heads
        return slice(query_heads[0] // group_size, query_heads[-1] // group_size + 1)

    def kv_heads_if_uneven(self, rank: int, num_kv_heads: int) -> list[int] | None:
        """Return, for each query head of `rank`, its KV head among those of that rank.

        Return None if every KV head serves equally many of them, since kernels then work it out themselves.
        """
        group_size = self.num_heads // num_kv_heads
        first_kv_head = self.of(rank, num_kv_heads).start
        kv_heads = [head // group_size - first_kv_head for head in self._query_heads[rank]]
        group_sizes = set(Counter(kv_heads).values())
        return kv_heads if len(group_sizes) > 1 else None


class HeadExchange:
    """Trades heads for the tokens of split samples, among some peers."""

    def __init__(self, plan: ShardingPlan, peers: Peers, device: torch.device) -> None:
        self.size = peers.size
        self.rank = peers.rank
        self._peers = peers
        order = _position_order(plan, peers.size)
        self._order = upload(order, device)
        self._inverse_order = upload(order.argsort(), device)

    def scatter(self, tensor: Tensor, shares: HeadShares) -> Tensor:
        """Return all ranks' tokens for this rank's heads: [R, H, ...] -> [U x R, H/U, ...]."""
        tensor_heads = tensor.shape[1]
        outgoing = [tensor[:, shares.of(rank, tensor_heads)] for rank in range(self.size)]
        incoming_shapes = [outgoing[self.rank].shape] * self.size
        in_rank_order = torch.cat(self._all_to_all(outgoing, incoming_shapes))
        return in_rank_order[self._order]

    def gather(self, tensor: Tensor, shares: HeadShares, tensor_heads: int) -> Tensor:
        """Return all `tensor_heads` heads for this rank's tokens: [U x R, H/U, ...] -> [R, H, ...].

        It is the transpose of `scatter`: where several ranks have the same head, their values add up.
        """
        outgoing = tensor[self._inverse_order].tensor_split(self.size)
        local_tokens, _, *trailing = outgoing[0].shape
        heads_by_rank = [shares.of(rank, tensor_heads) for rank in range(self.size)]
        incoming_shapes = [(local_tokens, heads.stop - heads.start, *trailing) for heads in heads_by_rank]
        incoming = self._all_to_all(outgoing, incoming_shapes)
        if sum(part.shape[1] for part in incoming) == tensor_heads:
            return torch.cat(incoming, dim=1)

        total = tensor.new_zeros((local_tokens, tensor_heads, *trailing), dtype=accumulator_dtype(tensor.dtype))
        for heads, part in zip(heads_by_rank, incoming, strict=True):
            total[:, heads] += part
        return total.to(tensor.dtype)

    def _all_to_all(self, parts: Sequence[Tensor], incoming_shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Send one part to each rank, and return the part that each rank sent here."""
        outgoing = torch.cat([part.flatten() for part in parts])
        outgoing_sizes = [part.numel() for part in parts]
        incoming_sizes = [prod(shape) for shape in incoming_shapes]
        incoming = self._peers.all_to_all(outgoing, outgoing_sizes, incoming_sizes)
        flat_parts = incoming.split(incoming_sizes)
        return [part.view(shape) for part, shape in zip(flat_parts, incoming_shapes, strict=True)]


def _position_order(plan: ShardingPlan, size: int) -> Tensor:
    """Return the index that sorts the ring tokens of `size` consecutive ranks by sample, and then by position."""
    in_rank_order = torch.arange(size * plan.ring_length).view(size, -1)  # [U, R]
    pieces = []
    for tokens in plan.split_ranges:
        early, late = in_rank_order[:, tokens.start : tokens.stop].chunk(2, dim=1)
        pieces.append(early.flatten())
        pieces.append(late.flip(0).flatten())  # in zigzag order, a higher rank has an earlier late chunk
    return torch.cat(pieces)
