"""Compare a step's loss and gradients with those of the reference step."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

FLOAT32_TOLERANCE = 1e-5


class Step(NamedTuple):
    """The loss of one step, and its gradients by parameter name."""

    loss: float
    gradients: dict[str, Tensor]
    loss_size: float = 0.0
    """What the loss would be if the losses of samples with weights of opposite signs did not cancel out."""


class Difference(NamedTuple):
    """An error and its allowed maximum, both relative to the size of the reference value."""

    found: float
    allowed: float

    def __str__(self) -> str:
        return f"{self.found:.1e} (up to {self.allowed:.1e} is rounding)"


class Comparison(NamedTuple):
    """The result of `verify`."""

    sharded_loss: float
    stock_loss: float
    loss: Difference
    worst_parameter: str
    gradient: Difference

    @property
    def matches(self) -> bool:
        return all(difference.found <= difference.allowed for difference in (self.loss, self.gradient))

    def lines(self) -> Iterator[str]:
        yield f"Loss: {self.sharded_loss:.7f} sharded, {self.stock_loss:.7f} in stock transformers."
        yield f"Loss difference: {self.loss}."
        yield f"Worst gradient difference: {self.gradient}, in {self.worst_parameter}."
        yield f"Verdict: {'MATCH' if self.matches else 'MISMATCH'}"


def compare(ours: Step, exact: Step, unsharded: Step, dtype: torch.dtype) -> Comparison:
    """Compare our step with `exact`, the step of stock eager attention in float32.

    `unsharded` is the stock step in the run's dtype. Its distance from `exact` shows how much error rounding explains.
    """
    tolerance = max(FLOAT32_TOLERANCE, torch.finfo(dtype).eps)

    def relative(error: float, stock_error: float, size: float) -> Difference:
        size = size or 1.0
        return Difference(found=error / size, allowed=tolerance + 3 * stock_error / size)

    norms = [gradient.norm() for gradient in exact.gradients.values()]
    total_norm = float(torch.stack(norms).norm())
    differences = {}
    for name, gradient in exact.gradients.items():
        error = (ours.gradients[name] - gradient).norm().nan_to_num(torch.inf)
        stock_error = (unsharded.gradients[name] - gradient).norm()
        # Some gradients are zero in theory and noise in practice, so part of the total norm counts as their size too.
        size = float(gradient.norm()) + 0.1 * total_norm
        differences[name] = relative(float(error), float(stock_error), size)
    worst = max(differences, key=lambda name: differences[name].found / differences[name].allowed)

    loss = relative(abs(ours.loss - exact.loss), abs(unsharded.loss - exact.loss), exact.loss_size)
    return Comparison(ours.loss, exact.loss, loss, worst, differences[worst])
