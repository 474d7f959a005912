"""The RMS norm as one fused function, which saves only its input for the backward pass."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from llamafactory_sp.attention.kernels.interface import accumulator_dtype, matmul_dtype
from llamafactory_sp.devices.compiling import compiled
from llamafactory_sp.devices.self_check import require_agreement_with_gradients
from llamafactory_sp.models.fused.matching import Context, is_same, stand_in
from llamafactory_sp.models.fused.shared_input import shared_input


class NormForm(NamedTuple):
    """How the families' norms differ."""

    epsilon: float
    offset: float
    """Added to the weight. Gemma's is 1."""
    keeps_type: bool
    """Whether the result has the input's type even if the weight's has more bits."""
    group_width: int | None = None
    """How many channels are normalised together, if not all."""


def fused_norm_forward(norm: nn.Module, *, feeds_projections: bool) -> Callable[[Tensor], Tensor] | None:
    """Return a `forward` for the module, or None unless the module computes what we do.

    With `feeds_projections` the result is downcast once, where each projection would do that on its own.
    """
    epsilon = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    if not type(norm).__name__.endswith("RMSNorm") or not isinstance(epsilon, float):
        return None
    group_width = getattr(norm, "group_size", None)
    shape = (2, group_width) if group_width else (24,)
    weight = torch.randn(shape).flatten()
    hidden = torch.randn(2, 3, len(weight)) * epsilon**0.5  # so small that the place of epsilon shows
    stock = stand_in(norm, weight=nn.Parameter(weight))
    if not hasattr(norm, "weight"):  # as for Gemma 4's values
        weight = torch.ones_like(weight)
    for offset in (0.0, 1.0):
        expected = _normalise(hidden.unflatten(-1, shape), weight.view(shape), epsilon, offset, hidden.dtype).flatten(2)
        if is_same(lambda: stock(hidden), expected):
            keeps_type = stock(hidden.bfloat16()).dtype == torch.bfloat16
            return partial(_forward, norm, NormForm(epsilon, offset, keeps_type, group_width), feeds_projections)
    return None


def _forward(norm: nn.Module, form: NormForm, feeds_projections: bool, hidden_states: Tensor) -> Tensor:
    weight = getattr(norm, "weight", None)
    if weight is None:
        weight = hidden_states.new_ones(hidden_states.shape[-1])
    dtype = hidden_states.dtype if form.keeps_type else torch.promote_types(hidden_states.dtype, weight.dtype)
    if form.group_width:
        groups = (-1, form.group_width)
        return _Norm.apply(hidden_states.unflatten(-1, groups), weight.view(groups), form, dtype).flatten(-2)
    if feeds_projections:
        return shared_input(_Norm.apply(hidden_states, weight, form, matmul_dtype(weight.device, dtype)))
    return _Norm.apply(hidden_states, weight, form, dtype)


class _Norm(torch.autograd.Function):
    """The weight is [channels] or [groups, channels], and the input ends in the same dimensions."""

    @staticmethod
    def forward(ctx: Context, hidden: Tensor, weight: Tensor, form: NormForm, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.form = form
        tokens = _fused_normalise(hidden.reshape(-1, *weight.shape), weight, form.epsilon, form.offset, dtype)
        return tokens.view(hidden.shape).detach()  # a view could not be written to

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        grad_hidden, terms = _fused_gradients(
            grad.reshape(-1, *weight.shape),
            hidden.reshape(-1, *weight.shape),
            weight,
            ctx.form.epsilon,
            ctx.form.offset,
            ctx.needs_input_grad[1],
        )
        # A compiled sum over the tokens would be compiled again for some of their counts.
        grad_weight = None if terms is None else terms.sum(0, dtype=weight.dtype)
        return grad_hidden.view(hidden.shape), grad_weight, None, None


def _normalise(hidden: Tensor, weight: Tensor, epsilon: float, offset: float, dtype: torch.dtype) -> Tensor:
    upcast = hidden.to(accumulator_dtype(hidden.dtype))
    inverse_rms = (upcast.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (upcast * inverse_rms * (weight.to(upcast) + offset)).to(dtype)


def _gradients(
    grad: Tensor, hidden: Tensor, weight: Tensor, epsilon: float, offset: float, is_trained: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the gradient of the input, and each token's term of the weight's gradient if the weight is trained."""
    upcast = hidden.to(accumulator_dtype(hidden.dtype))
    inverse_rms = (upcast.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    normalised = upcast * inverse_rms
    grad_normalised = grad * (weight.to(upcast) + offset)
    grad_hidden = inverse_rms * (grad_normalised - normalised * (grad_normalised * normalised).mean(-1, keepdim=True))
    if not is_trained:
        return grad_hidden.to(hidden.dtype), None
    return grad_hidden.to(hidden.dtype), (grad * normalised).to(weight.dtype)


_fused_normalise = compiled(_normalise)
_fused_gradients = compiled(_gradients)


def check_norm(hidden: Tensor) -> None:
    """Raise if the fused norm or its gradients differ from plain torch."""
    weight = torch.randn_like(hidden[0])
    inputs = [hidden.requires_grad_(), weight.requires_grad_()]
    ours = _Norm.apply(*inputs, NormForm(1e-6, 0.0, keeps_type=True), hidden.dtype)
    plain = functional.rms_norm(hidden.float(), weight.shape, weight.float(), 1e-6)
    require_agreement_with_gradients(ours, plain, inputs, hidden.dtype)
