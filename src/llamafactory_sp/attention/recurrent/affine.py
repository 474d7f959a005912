"""What a stretch of tokens does to a linear recurrence's state: S becomes transition S + offset.

A head's state is [K, V]. H counts heads, G the groups of them that share queries and keys, and L a stretch's tokens.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llamafactory_sp.attention.recurrent.runs import Tiles


class Summary(NamedTuple):
    transition: Tensor  # [stretches, H, K, K], or [stretches, H, 1, 1] if it only scales
    offset: Tensor  # [stretches, H, K, V]


def states_after(summary: Summary) -> Tensor:
    """After each stretch, from a zero state. Joining neighbours in pairs takes log n rounds rather than n."""
    transition, offset = summary
    if len(offset) == 1:
        return offset
    paired = len(offset) // 2 * 2
    first, second = (Summary(transition[start:paired:2], offset[start:paired:2]) for start in (0, 1))
    odd = states_after(Summary(_times(second.transition, first.transition), _applied(second, first.offset)))
    states = offset.clone()
    states[1::2] = odd
    states[2::2] = _applied(Summary(transition[2::2], offset[2::2]), odd[: (len(offset) - 1) // 2])
    return states


def states_around(summary: Summary, tiles: Tiles, initial: Tensor | None) -> tuple[Tensor, Tensor]:
    """Before each tile, and after each run. A run starts from its `initial` state, or from zero."""
    transition, offset = summary
    firsts = tiles.firsts
    if initial is not None:
        offset = offset.index_add(0, firsts, _times(transition[firsts], initial))
    after = states_after(Summary(transition.index_fill(0, firsts, 0), offset))
    before = after.roll(1, 0)
    before = before.index_fill_(0, firsts, 0) if initial is None else before.index_copy_(0, firsts, initial)
    return before, after[tiles.lasts]


def read(queries: Tensor, states: Tensor) -> Tensor:
    """[n, L, G, K] and [n, H, K, V] -> [n, L, H, V]"""
    by_group = states.to(queries.dtype).unflatten(1, (queries.shape[2], -1))
    return torch.einsum("nlgk,ngrkv->nlgrv", queries, by_group).flatten(2, 3)


def written(keys: Tensor, values: Tensor) -> Tensor:
    """[n, L, G, K] and [n, L, H, V] -> [n, H, K, V]"""
    return torch.einsum("nlgk,nlgrv->ngrkv", keys, values.unflatten(2, (keys.shape[2], -1))).flatten(1, 2)


class Decay(NamedTuple):
    """Each is summed over its own tokens, as the difference of two long sums would lose the short ones' digits."""

    since_start: Tensor  # [n, L, H, 1], including the token's own
    until_end: Tensor  # [n, L, H, 1]

    @classmethod
    def of(cls, log_decay: Tensor) -> "Decay":
        by_head = log_decay.mT  # a GPU sums only along the last dimension in parallel
        until_end = functional.pad(by_head[..., 1:], (0, 1)).flip(-1).cumsum(-1).flip(-1)
        return cls(by_head.cumsum(-1).exp().mT[..., None], until_end.exp().mT[..., None])

    @property
    def whole(self) -> Tensor:
        return self.since_start[:, -1, ..., None]


def decay_between(log_decay: Tensor) -> Tensor:
    """[n, L, H] -> [n, H, L, L], from the column's token to the row's, and zero above the diagonal."""
    terms = log_decay.mT[..., None].expand(-1, -1, -1, log_decay.shape[1])
    return terms.tril(-1).cumsum(-2).exp().tril()


def _applied(summary: Summary, state: Tensor) -> Tensor:
    return _times(summary.transition, state) + summary.offset


def _times(transition: Tensor, other: Tensor) -> Tensor:
    return transition * other if transition.shape[-1] == 1 else transition @ other
