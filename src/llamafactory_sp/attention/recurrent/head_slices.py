"""Running a recurrence for a few heads at a time, where all of them at once would be too large."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from llamafactory_sp.attention.recurrent.runs import TILE_TOKENS

PLAIN_ELEMENTS = 2**24
"""Plain torch holds about twenty tensors of this size."""

ByHead = Callable[..., tuple[Tensor, ...]]
"""Its arguments and results have heads, or groups of heads, as their second dimension."""


def in_head_slices(function: ByHead, tensors: Sequence[Tensor], most_heads: int) -> tuple[Tensor, ...]:
    counts = [tensor.shape[1] for tensor in tensors]
    if max(counts) <= max(most_heads, 1):
        return function(*tensors)
    # Between groups while there are several. After that, both halves get the one group's queries and keys.
    units = min(count for count in counts if count > 1)
    halves = (
        tensor.split([count // units * share for share in (units // 2, units - units // 2)], 1)
        if count > 1
        else (tensor, tensor)
        for tensor, count in zip(tensors, counts, strict=True)
    )
    results = [in_head_slices(function, half, most_heads) for half in zip(*halves, strict=True)]
    return tuple(torch.cat(pair, 1) for pair in zip(*results, strict=True))


def in_bounded_memory(function: ByHead, tensors: Sequence[Tensor], key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    """For plain torch, whose tiles and their states far outweigh its inputs. Each slice computes them again."""
    tokens, heads, value_width = value.shape
    widest = max(key.shape[2], value_width, TILE_TOKENS)
    most_heads = PLAIN_ELEMENTS // (tokens * max(widest, key.shape[2] * value_width // TILE_TOKENS))
    if heads <= most_heads:
        return function(*tensors)
    return in_head_slices(partial(checkpoint, function, use_reentrant=False), tensors, most_heads)
