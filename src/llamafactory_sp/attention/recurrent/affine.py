"""What a stretch of tokens does to a linear recurrence's state: S becomes transition @ S + offset.

Two such maps in a row are again one. So stretches can be computed side by side, and chained afterwards. That serves
twice: for the tiles of a kernel in plain torch, and for the runs of a split sample or a tree.

In shapes, n counts stretches, and L a stretch's tokens.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llamafactory_sp.attention.recurrent.runs import Tiles


class Summary(NamedTuple):
    """The map of each of n stretches."""

    transition: Tensor  # [n, H, K, K], or [n, H, 1, 1] if it only scales
    offset: Tensor  # [n, H, K, V]


def states_after(summary: Summary) -> Tensor:
    """Return the state [n, H, K, V] after each of some consecutive stretches, if the first starts from zero.

    It is a parallel scan: joining neighbours in pairs takes log n rounds rather than n.
    """
    transition, offset = summary
    if len(offset) == 1:
        return offset
    paired = len(offset) // 2 * 2
    even = Summary(transition[0:paired:2], offset[0:paired:2])
    odd = Summary(transition[1:paired:2], offset[1:paired:2])
    after_odd = states_after(composed(even, odd))

    states = offset.clone()  # which is already right for the first stretch
    states[1::2] = after_odd
    later_even = Summary(transition[2::2], offset[2::2])
    states[2::2] = applied(later_even, after_odd[: len(later_even.offset)])
    return states


def states_around(summary: Summary, tiles: Tiles, initial: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the state before each tile, and that after each run. A run starts from its `initial` one, or zero."""
    transition, offset = summary
    firsts = tiles.firsts
    if initial is not None:
        offset = offset.index_add(0, firsts, _times(transition[firsts], initial))
    # A transition of zero at the start of a run keeps the run before it out, so one scan serves all runs.
    after = states_after(Summary(transition.index_fill(0, firsts, 0), offset))
    before = after.roll(1, 0)
    if initial is None:
        before.index_fill_(0, firsts, 0)
    else:
        before.index_copy_(0, firsts, initial)
    return before, after[tiles.lasts]


def read_states(queries: Tensor, states: Tensor) -> Tensor:
    """Multiply each query with its stretch's state: [n, L, G, K] and [n, H, K, V] -> [n, L, H, V]."""
    by_group = states.to(queries.dtype).unflatten(1, (queries.shape[2], -1))
    return torch.einsum("nlgk,ngrkv->nlgrv", queries, by_group).flatten(2, 3)


def sum_of_writes(keys: Tensor, values: Tensor) -> Tensor:
    """Add up the outer products of each stretch's keys and values: [n, L, G, K] and [n, L, H, V] -> [n, H, K, V]."""
    return torch.einsum("nlgk,nlgrv->ngrkv", keys, values.unflatten(2, (keys.shape[2], -1))).flatten(1, 2)


class Decay(NamedTuple):
    """The factors by which a state decays from a stretch's start to each token, and from each token to its end.

    Each is summed over its own tokens, as the difference of two long sums would lose the short ones' digits.
    """

    since_start: Tensor  # [n, L, H, 1] or [n, L, H, K], including the token's own
    until_end: Tensor  # likewise, but without the token's own

    @classmethod
    def of(cls, log_decay: Tensor) -> "Decay":
        """Accumulate the tokens' own decays, which are given as logarithms: [n, L, H], or [n, L, H, K] by channel."""
        by_channel = log_decay if log_decay.ndim == 4 else log_decay[..., None]
        terms = by_channel.movedim(1, -1)  # a GPU sums only along the last dimension in parallel
        since_start = terms.cumsum(-1)
        until_end = functional.pad(terms[..., 1:], (0, 1)).flip(-1).cumsum(-1).flip(-1)
        return cls(since_start.exp().movedim(-1, 1), until_end.exp().movedim(-1, 1))

    @property
    def whole(self) -> Tensor:
        """The decay [n, H, 1, 1] or [n, H, K, 1] over each whole stretch."""
        return self.since_start[:, -1, ..., None]


def decay_between(log_decay: Tensor) -> Tensor:
    """Return the decay from each column's token to each row's, and zero above the diagonal.

    The shapes are [n, L, H] -> [n, H, L, L].
    """
    terms = log_decay.mT[..., None].expand(-1, -1, -1, log_decay.shape[1])
    return terms.tril(-1).cumsum(-2).exp().tril()


def decayed_scores(readers: Tensor, keys: Tensor, log_decay: Tensor) -> Tensor:
    """Multiply each token's reader with the keys of the tokens up to itself, as they have decayed since.

    `readers` stacks R kinds, such as queries. The shapes are [R, n, L, H, K] and [n, L, H, K] -> [R, n, H, L, L].

    A decay for each channel does not factor out of the product. Spelling it out would take L x L x K terms, and
    dividing the keys by their decay would overflow. So the stretch is halved. From the first half to the second, the
    decay is that until the middle times that since the middle, and neither exceeds 1. Each half is then halved again.
    """
    if log_decay.ndim == 3:
        return torch.einsum("rnlhk,nshk->rnhls", readers, keys) * decay_between(log_decay)
    length = keys.shape[1]
    if length == 1:
        return (readers * keys).sum(-1).mT[..., None]
    if length % 2:
        padded = [functional.pad(tensor, (0, 0, 0, 0, 0, 1)) for tensor in (readers, keys, log_decay)]
        return decayed_scores(*padded)[..., :length, :length]

    half = length // 2
    late_readers = readers[:, :, half:] * Decay.of(log_decay[:, half:]).since_start
    early_keys = keys[:, :half] * Decay.of(log_decay[:, :half]).until_end
    across = torch.einsum("rnlhk,nshk->rnhls", late_readers, early_keys)

    halves = [tensor.unflatten(-3, (2, half)).flatten(-5, -4) for tensor in (readers, keys, log_decay)]
    early, late = decayed_scores(*halves).unflatten(1, (-1, 2)).unbind(2)
    return torch.cat([functional.pad(early, (0, half)), torch.cat([across, late], -1)], -2)


def composed(first: Summary, second: Summary) -> Summary:
    """Return the map of `first` followed by `second`."""
    return Summary(_times(second.transition, first.transition), applied(second, first.offset))


def applied(summary: Summary, state: Tensor) -> Tensor:
    """Return the state after each stretch, given the one before it."""
    return _times(summary.transition, state) + summary.offset


def _times(transition: Tensor, other: Tensor) -> Tensor:
    return transition * other if transition.shape[-1] == 1 else transition @ other
