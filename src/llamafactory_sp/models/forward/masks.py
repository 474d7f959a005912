"""Reading what a layer's mask means from the rule that transformers would build it from.

Some families state their window or their chunks nowhere else. A rule is a tree of closures, which we take apart.
Evaluating it on sample positions would not do. It could miss a rule that differs elsewhere, which must be refused,
and the closures hold tensors on the device, so the host would wait in every forward pass.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers import masking_utils as stock

from llamafactory_sp.families import decoder_of
from llamafactory_sp.models.forward.reach import Unshardable
from llamafactory_sp.models.internals import captured_variable, has_same_definition
from llamafactory_sp.sharding.mask import CAUSAL, Mask

ATTENTION_NAME = "llamafactory_sp"
"""The name under which transformers finds our attention and our masks."""

Rule = Callable[..., object]
"""Takes the indices of a batch row, a head, a query and a key, and says whether the query sees the key."""

# One example of each kind of rule that we know. Their arguments do not matter.
_ALL_OF = stock.and_masks()
_ANY_OF = stock.or_masks()
_WINDOW = stock.sliding_window_overlay(1)
_CHUNKS = stock.chunked_overlay(1, torch.empty(0))
_BLOCKS = stock.blockwise_overlay(torch.empty(0))
_PACKED = stock.packed_sequence_mask_function(torch.empty(0))
_BY_POSITION = stock.remap_positions_for_packed_sequence(stock.causal_mask_function, torch.empty(0))


class StockMask:
    """Takes the place of the mask tensor that transformers would pass to each layer."""

    def __init__(self, *, mask_function: Rule, config: PreTrainedConfig | None = None, **settings: object) -> None:
        self.meaning, self._block_ids = _read(mask_function)
        if config is not None and decoder_of(config).two_way_blocks_are_images:
            self._block_ids = None  # the plan knows all images, so no layer has to wait to look for other blocks

    @cached_property
    def has_blocks(self) -> bool:
        """Whether any token of this shard lies in a block of two-way attention. Reading it makes the host wait."""
        return self._block_ids is not None and bool((self._block_ids >= 0).any())

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """Allow a slice that takes everything. Gemma 4 takes the rows whose logits are wanted, which are all rows."""
        if not all(part in (slice(None), slice(0, None)) for part in index):
            raise _unknown_rule()
        return self


def _read(rule: Rule) -> tuple[Mask, Tensor | None]:
    """Return the rule's meaning, and each token's block if it has blocks of two-way attention.

    We accept one base rule, which is causal or causal with blocks, and at most one limit on it: a window or chunks.
    """
    base_rules = []
    limits = []
    for condition in dict.fromkeys(_conditions(rule)):  # without repeats
        if has_same_definition(condition, _WINDOW) or has_same_definition(condition, _CHUNKS):
            limits.append(condition)
        else:
            base_rules.append(condition)
    if len(base_rules) != 1 or len(limits) > 1:
        raise _unknown_rule()

    mask = CAUSAL
    block_ids = None
    if base_rules[0] is not stock.causal_mask_function:
        mask, block_ids = _read_causal_or_blocks(base_rules[0])
    if limits:
        mask = _with_limit(mask, limits[0])
    return mask, block_ids


def _with_limit(mask: Mask, limit: Rule) -> Mask:
    if has_same_definition(limit, _WINDOW) and not mask.window:
        return mask._replace(window=captured_variable(limit, "sliding_window"))
    if mask == CAUSAL:
        return Mask(period=captured_variable(limit, "chunk_size"))
    raise _unknown_rule()


def _read_causal_or_blocks(rule: Rule) -> tuple[Mask, Tensor]:
    """Read a rule under which a token sees its own block, and other tokens causally, perhaps within a window."""
    if not has_same_definition(rule, _ANY_OF):
        raise _unknown_rule()
    alternatives = captured_variable(rule, "mask_functions")
    if len(alternatives) != 2 or not has_same_definition(alternatives[1], _BLOCKS):
        raise _unknown_rule()
    outside_rule, block_rule = alternatives
    outside, _ = _read(outside_rule)
    if outside != Mask(window=outside.window):
        raise _unknown_rule()
    mask = outside._replace(sees_whole_images=True, window_spares_images=bool(outside.window))
    return mask, captured_variable(block_rule, "block_sequence_ids")


def _conditions(rule: Rule) -> Iterator[Rule]:
    """Yield the rules that must all hold, except the one that keeps packed samples apart. The plan does that."""
    if not inspect.isfunction(rule):
        raise _unknown_rule()
    if has_same_definition(rule, _ALL_OF):
        for part in captured_variable(rule, "mask_functions"):
            yield from _conditions(part)
    elif has_same_definition(rule, _BY_POSITION):
        yield from _conditions(captured_variable(rule, "mask_function"))
    elif not has_same_definition(rule, _PACKED):
        yield rule


def _unknown_rule() -> Unshardable:
    return Unshardable("a mask that is neither causal nor a sliding window nor chunked")
