"""Reading what a layer's mask means, where transformers would build it. Some families tell nothing else their rules."""

import inspect
from collections.abc import Callable, Iterator
from typing import Self

import torch
from transformers import masking_utils as stock

from llamafactory_sp.models.reach import Unshardable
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

    def __init__(self, *, mask_function: Rule, **settings: object) -> None:
        mask, is_ordered = CAUSAL, False
        for rule in _conditions(mask_function):
            if rule is stock.causal_mask_function:
                is_ordered = True
            elif _is_causal_or_in_a_block(rule):
                is_ordered, mask = True, mask._replace(sees_whole_images=True)
            elif rule.__code__ is _WINDOW and mask.reach is None:
                mask = mask._replace(window=inspect.getclosurevars(rule).nonlocals["sliding_window"])
            elif rule.__code__ is _PERIOD and mask == CAUSAL:
                mask = mask._replace(period=inspect.getclosurevars(rule).nonlocals["chunk_size"])
            else:
                raise _unknown_rule()
        if not is_ordered or (mask.period and mask.sees_whole_images):
            raise _unknown_rule()
        self.meaning: Mask = mask

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """Gemma 4 takes the rows whose logits are wanted, which are all of them."""
        if not all(part in (slice(None), slice(0, None)) for part in index):
            raise _unknown_rule()
        return self


def _conditions(rule: Rule) -> Iterator[Rule]:
    """Those that must all hold. The plan keeps packed samples apart, so that one is left out."""
    if not inspect.isfunction(rule):
        raise _unknown_rule()
    if rule.__code__ is _ALL_OF:
        for part in inspect.getclosurevars(rule).nonlocals["mask_functions"]:
            yield from _conditions(part)
    elif rule.__code__ is _BY_POSITION:
        yield from _conditions(inspect.getclosurevars(rule).nonlocals["mask_function"])
    elif rule.__code__ is not _PACKED:
        yield rule


def _is_causal_or_in_a_block(rule: Rule) -> bool:
    if rule.__code__ is not _ANY_OF:
        return False
    first, *others = inspect.getclosurevars(rule).nonlocals["mask_functions"]
    is_blocks = [getattr(other, "__code__", None) for other in others] == [_BLOCKS]
    return is_blocks and list(_conditions(first)) == [stock.causal_mask_function]


def _unknown_rule() -> Unshardable:
    return Unshardable("a mask that is neither causal nor a sliding window nor chunked")
