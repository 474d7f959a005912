"""Reading what a layer's mask means, where transformers would build it. Some families tell nothing else their rules."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers import masking_utils as stock

from llamafactory_sp.families import decoder_of
from llamafactory_sp.models.forward.reach import Unshardable
from llamafactory_sp.sharding.mask import CAUSAL, Mask

Rule = Callable[..., object]

_NOTHING = torch.empty(0)
# transformers builds a mask from closures, and all that one function makes share their code.
_ALL_OF, _ANY_OF = stock.and_masks().__code__, stock.or_masks().__code__
_WINDOW, _PERIOD = stock.sliding_window_overlay(1).__code__, stock.chunked_overlay(1, _NOTHING).__code__
_BLOCKS, _PACKED = stock.blockwise_overlay(_NOTHING).__code__, stock.packed_sequence_mask_function(_NOTHING).__code__
_BY_POSITION = stock.remap_positions_for_packed_sequence(stock.causal_mask_function, _NOTHING).__code__


class StockMask:
    """Reaches the layers in the place of a tensor."""

    def __init__(self, *, mask_function: Rule, config: PreTrainedConfig | None = None, **settings: object) -> None:
        self.meaning, self._block_ids = _read(mask_function)
        if config is not None and decoder_of(config).two_way_blocks_are_images:
            self._block_ids = None  # the plan knows them all, so no layer need wait to look for others

    @cached_property
    def has_blocks(self) -> bool:
        """Whether any token of this shard lies in a two-way block. Asking makes the host wait."""
        return self._block_ids is not None and bool((self._block_ids >= 0).any())

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """Gemma 4 takes the rows whose logits are wanted, which are all of them."""
        if not all(part in (slice(None), slice(0, None)) for part in index):
            raise _unknown_rule()
        return self


def _read(rule: Rule) -> tuple[Mask, Tensor | None]:
    """One order of tokens, and at most one limit on how far it reaches. With each token's block, if it has those."""
    conditions = list(dict.fromkeys(_conditions(rule)))
    limits = [one for one in conditions if one.__code__ in (_WINDOW, _PERIOD)]
    if len(limits) > 1 or len(orders := [one for one in conditions if one not in limits]) != 1:
        raise _unknown_rule()
    mask, block_ids = (CAUSAL, None) if orders[0] is stock.causal_mask_function else _or_in_a_block(orders[0])
    for limit in limits:
        if limit.__code__ is _WINDOW and not mask.window:
            mask = mask._replace(window=_captured(limit, "sliding_window"))
        elif mask == CAUSAL:
            mask = Mask(period=_captured(limit, "chunk_size"))
        else:
            raise _unknown_rule()
    return mask, block_ids


def _or_in_a_block(rule: Rule) -> tuple[Mask, Tensor]:
    parts: Sequence[Rule] = _captured(rule, "mask_functions") if rule.__code__ is _ANY_OF else ()
    if [getattr(part, "__code__", None) for part in parts[1:]] != [_BLOCKS]:
        raise _unknown_rule()
    outside, _ = _read(parts[0])
    if outside != Mask(outside.window):
        raise _unknown_rule()
    mask = outside._replace(sees_whole_images=True, window_spares_images=bool(outside.window))
    return mask, _captured(parts[1], "block_sequence_ids")


def _captured(rule: Rule, name: str) -> Any:
    return inspect.getclosurevars(rule).nonlocals[name]


def _conditions(rule: Rule) -> Iterator[Rule]:
    """Those that must all hold. The plan keeps packed samples apart, so that one is left out."""
    if not inspect.isfunction(rule):
        raise _unknown_rule()
    if rule.__code__ is _ALL_OF:
        for part in _captured(rule, "mask_functions"):
            yield from _conditions(part)
    elif rule.__code__ is _BY_POSITION:
        yield from _conditions(_captured(rule, "mask_function"))
    elif rule.__code__ is not _PACKED:
        yield rule


def _unknown_rule() -> Unshardable:
    return Unshardable("a mask that is neither causal nor a sliding window nor chunked")
