"""Keeping the results of chosen matrix products, so that a layer's recomputation does not multiply again.

A fused projection makes its graph first, on a placeholder, and gets its values afterwards from `keepable`. Torch ends a
recomputation at the last saved tensor, so a layer's last product is never repeated.
"""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from llamafactory_sp.models.internals import write_count


class Product(NamedTuple):
    """What keeping one product's result costs, and what it saves."""

    bytes: int
    depth: float
    """The multiplications behind each value of the result. So it measures the time that a kept byte saves."""


class LayerProducts:
    """The products of one call of a checkpointed layer. They are numbered in the order in which it computes them."""

    def __init__(self, wanted: Container[int]) -> None:
        self.computed: list[Product] = []
        """The products that the forward pass has finished."""
        self.is_recomputing = False
        self._wanted = wanted
        self._kept: dict[int, tuple[Tensor, int]] = {}
        self._next_number = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surround the layer's forward pass with this, and then its recomputation."""
        self._next_number = 0
        try:
            with _in_layer(self):
                yield
        finally:
            self.is_recomputing = True

    def recall(self) -> Tensor | None:
        """Return the next product's result if it was kept, unless the layer has since written to it."""
        kept = self._kept.pop(self._next_number, None)
        self._next_number += 1
        if kept is None:
            return None
        result, writes_when_kept = kept
        if write_count(result) != writes_when_kept:
            return None
        return result

    def offer(self, result: Tensor, depth: float) -> None:
        """Note a product that has just been computed, and keep its result if it is wanted."""
        if self.is_recomputing:
            return
        number = len(self.computed)
        self.computed.append(Product(result.nbytes, depth))
        if number in self._wanted:
            self._kept[number] = (result.detach(), write_count(result))


# The model's own code stands between the layer and its products, so they cannot be handed this as an argument.
_current_layer: ContextVar[LayerProducts | None] = ContextVar("current_layer", default=None)


def keepable(compute: Callable[[], Tensor], depth: float, placeholder: Tensor | None = None) -> Tensor:
    """Return a product's result, which `compute` gives unless it was kept.

    A differentiable product first makes a `placeholder` that carries its graph, and which gets the values here.
    Its inputs are then saved before it multiplies, so a recomputation that needs nothing later stops in time.
    """
    layer = _current_layer.get()
    result = layer.recall() if layer else None
    if result is None:
        with torch.no_grad():
            result = compute()
    if placeholder is not None:
        placeholder.data = result
        result = placeholder
    if layer:
        layer.offer(result, depth)
    return result


def placeholder_for(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Return a tensor of this shape that takes no memory."""
    return like.new_empty_strided(shape, (0,) * len(shape))


def is_recomputing() -> bool:
    """Return whether a checkpointed layer is running for the second time."""
    layer = _current_layer.get()
    return layer is not None and layer.is_recomputing


@contextmanager
def _in_layer(layer: LayerProducts | None) -> Iterator[None]:
    token = _current_layer.set(layer)
    try:
        yield
    finally:
        _current_layer.reset(token)


@contextmanager
def keeping_nothing() -> Iterator[None]:
    """Neither count nor keep the products that are computed inside this block."""
    with _in_layer(None):
        yield
