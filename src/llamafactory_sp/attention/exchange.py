"""Trading heads for tokens: each of U ranks gets all of their tokens, in position order, for its share of the heads."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod

import torch
import torch.distributed as dist
from torch import Tensor

from llamafactory_sp.attention.kernels.interface import accumulator_dtype
from llamafactory_sp.devices.upload import upload
from llamafactory_sp.sharding.plan import ShardingPlan


class HeadShares:
    """Of `heads` heads, and of the fewer KV heads that they share. Shares may be uneven, empty or overlapping."""

    def __init__(self, heads: int, ranks: int) -> None:
        self.heads = heads
        self._bounds = list(pairwise(heads * rank // ranks for rank in range(ranks + 1)))

    def of(self, rank: int, count: int) -> slice:
        """Among `count` heads, those that serve the share of `rank`."""
        (start, stop), sharing = self._bounds[rank], self.heads // count
        return slice(start // sharing, -(-stop // sharing)) if start < stop else slice(0, 0)

    def kv_head_of_each_head(self, rank: int, num_kv_heads: int) -> list[int] | None:
        """None if the share's heads fall into equal runs by KV head, as kernels assume."""
        sharing, first = self.heads // num_kv_heads, self.of(rank, num_kv_heads).start
        keys = [head // sharing - first for head in range(*self._bounds[rank])]
        return None if len({keys.count(key) for key in keys}) <= 1 else keys


def pick_heads(tensor: Tensor, heads: Sequence[int]) -> Tensor:
    """Of [..., H, D]. Indexing by a list would upload it, and so make the host wait."""
    return torch.stack([tensor[..., head, :] for head in heads], -2)


class HeadExchange:
    """For the tokens of split samples: [R, H, ...] on each rank <-> [U x R, share of H, ...]."""

    def __init__(self, plan: ShardingPlan, size: int, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.size, self.rank, self._group = size, dist.get_rank(group), group
        by_rank = torch.arange(size * plan.ring_length).view(size, -1)
        halves = [by_rank[:, tokens.start : tokens.stop].chunk(2, dim=1) for tokens in plan.split_ranges]
        order = torch.cat([half.flatten() for early, late in halves for half in (early, late.flip(0))])
        self._order, self._inverse = upload(order, device), upload(order.argsort(), device)

    def scatter(self, tensor: Tensor, shares: HeadShares) -> Tensor:
        parts = [tensor[:, shares.of(rank, tensor.shape[1])] for rank in range(self.size)]
        return torch.cat(self._all_to_all(parts, [parts[self.rank].shape] * self.size))[self._order]

    def gather(self, tensor: Tensor, shares: HeadShares, count: int) -> Tensor:
        """The transpose of `scatter`: where shares of the `count` heads overlap, they add up."""
        parts = tensor[self._inverse].tensor_split(self.size)
        heads = [shares.of(rank, count) for rank in range(self.size)]
        tokens, _, *rest = parts[0].shape
        arrived = self._all_to_all(parts, [(tokens, share.stop - share.start, *rest) for share in heads])
        if sum(part.shape[1] for part in arrived) == count:
            return torch.cat(arrived, dim=1)
        total = tensor.new_zeros((tokens, count, *rest), dtype=accumulator_dtype(tensor.dtype))
        for share, part in zip(heads, arrived, strict=True):
            total[:, share] += part
        return total.to(tensor.dtype)

    def _all_to_all(self, parts: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        outgoing, sizes = torch.cat([part.flatten() for part in parts]), [prod(shape) for shape in shapes]
        incoming = outgoing.new_empty(sum(sizes))
        dist.all_to_all_single(incoming, outgoing, sizes, [part.numel() for part in parts], group=self._group)
        return [part.view(shape) for part, shape in zip(incoming.split(sizes), shapes, strict=True)]
