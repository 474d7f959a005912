"""Judging a step's loss and gradients against the reference."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

FLOAT32_TOLERANCE = 1e-5


class Step(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]


class Difference(NamedTuple):
    """Relative to the size of the reference."""

    found: float
    allowed: float

    def __str__(self) -> str:
        return f"{self.found:.1e} (up to {self.allowed:.1e} is rounding)"


class Comparison(NamedTuple):
    losses: tuple[float, float]
    loss: Difference
    worst_parameter: str
    gradient: Difference

    @property
    def matches(self) -> bool:
        return all(difference.found <= difference.allowed for difference in (self.loss, self.gradient))

    def lines(self) -> Iterator[str]:
        yield "Loss: {:.7f} sharded, {:.7f} in stock transformers.".format(*self.losses)
        yield f"Loss difference: {self.loss}."
        yield f"Worst gradient difference: {self.gradient}, in {self.worst_parameter}."
        yield f"Verdict: {'MATCH' if self.matches else 'MISMATCH'}"


def compare(ours: Step, exact: Step, unsharded: Step, dtype: torch.dtype) -> Comparison:
    """`exact` is eager attention in float32. `unsharded` is the stock kernel in the run's type, whose error is fair."""
    tolerance = max(FLOAT32_TOLERANCE, torch.finfo(dtype).eps)

    def difference(error: float, stock_error: float, size: float) -> Difference:
        size = size or 1.0
        return Difference(error / size, tolerance + 3 * stock_error / size)

    whole = float(torch.stack([gradient.norm() for gradient in exact.gradients.values()]).norm())
    # Some gradients are zero in theory and noise in practice, so each is measured against part of the whole too.
    differences = {
        name: difference(
            float((ours.gradients[name] - gradient).norm().nan_to_num(torch.inf)),
            float((unsharded.gradients[name] - gradient).norm()),
            float(gradient.norm()) + 0.1 * whole,
        )
        for name, gradient in exact.gradients.items()
    }
    worst = max(differences, key=lambda name: differences[name].found / differences[name].allowed)
    loss = difference(abs(ours.loss - exact.loss), abs(unsharded.loss - exact.loss), abs(exact.loss))
    return Comparison((ours.loss, exact.loss), loss, worst, differences[worst])
