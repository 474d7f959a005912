"""Runs a recurrence for a few heads at a time, where all of them at once would be too large."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from llamafactory_sp.attention.recurrent.runs import TILE_TOKENS

PLAIN_ELEMENTS = 2**24
"""The most elements of one intermediate tensor in plain torch, which holds twenty to forty such tensors."""

ByHead = Callable[..., tuple[Tensor, ...]]
"""A function whose arguments and results have heads, or groups of heads, as their second dimension."""


def in_head_slices(function: ByHead, tensors: Sequence[Tensor], max_heads: int) -> tuple[Tensor, ...]:
    """Return `function(*tensors)`, halving the heads until each call has at most `max_heads`, or one."""
    head_counts = [tensor.shape[1] for tensor in tensors]
    if max(head_counts) <= max(max_heads, 1):
        return function(*tensors)

    # The cut goes between groups while there are several, and then between the heads of the one group.
    num_units = min(count for count in head_counts if count > 1)
    first_halves, second_halves = zip(*(_halve(tensor, num_units) for tensor in tensors), strict=True)
    first_results = in_head_slices(function, first_halves, max_heads)
    second_results = in_head_slices(function, second_halves, max_heads)
    return tuple(torch.cat(pair, 1) for pair in zip(first_results, second_results, strict=True))


def in_bounded_memory(function: ByHead, tensors: Sequence[Tensor], key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    """Return `function(*tensors)` for a kernel in plain torch, whose intermediates far outweigh its inputs.

    If they exceed `PLAIN_ELEMENTS`, it runs in slices of heads, and the backward pass computes each slice again.
    """
    num_tokens, num_heads, value_dim = value.shape
    key_dim = key.shape[2]
    # For each token and head, the largest tensor holds a key, a value, a row of scores, or a share of a tile's state.
    elements_per_token = max(key_dim, value_dim, TILE_TOKENS, key_dim * value_dim // TILE_TOKENS)
    max_heads = PLAIN_ELEMENTS // (num_tokens * elements_per_token)
    if num_heads <= max_heads:
        return function(*tensors)
    return in_head_slices(partial(checkpoint, function, use_reentrant=False), tensors, max_heads)


def _halve(tensor: Tensor, num_units: int) -> Sequence[Tensor]:
    """Cut the heads in two, between two of `num_units` equal units. Both halves get a tensor that has one head."""
    num_heads = tensor.shape[1]
    if num_heads == 1:
        return tensor, tensor
    first_heads = num_heads // num_units * (num_units // 2)
    return tensor.split([first_heads, num_heads - first_heads], 1)
