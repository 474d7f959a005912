"""An input of several projections, which add its gradient up inside their products.

Autograd would give each projection's part a tensor of its own, and add those in passes of their own.
"""

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from llamafactory_sp.models.fused.matching import Context


class GradientSum:
    """A sum of matrix products, [tokens, width]."""

    def __init__(self) -> None:
        self._total: Tensor | None = None

    def add_product(self, left: Tensor, right: Tensor) -> None:
        if self._total is None:
            self._total = left @ right
        else:
            self._total.addmm_(left, right)

    def take(self, shape: tuple[int, ...]) -> Tensor | None:
        """Return the sum, if anything was added, and release it."""
        total = self._total
        self._total = None
        return None if total is None else total.view(shape)


def shared_input(x: Tensor) -> Tensor:
    """Return `x`, marked for the projections. Other code may use it as well."""
    return _SharedInput.apply(x) if x.requires_grad else x


def gradient_sum_of(x: Tensor) -> GradientSum | None:
    """Return where a projection adds its part of the gradient, if `x` comes straight from `shared_input`."""
    return getattr(x.grad_fn, "shared_gradient", None)


class _SharedInput(torch.autograd.Function):
    """Autograd runs this after all users of the result, also after those that hand it no gradient."""

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.shared_gradient = GradientSum()
        ctx.shape = x.shape
        return x.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad_from_other_code: Tensor | None) -> Tensor | None:
        total = ctx.shared_gradient.take(ctx.shape)
        if total is None:
            return grad_from_other_code
        return total if grad_from_other_code is None else total.add_(grad_from_other_code)
