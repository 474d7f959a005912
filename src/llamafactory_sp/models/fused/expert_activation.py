"""The activation between the two products of routed experts, times each row's routing weight."""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from llamafactory_sp.attention.kernels.interface import accumulator_dtype
from llamafactory_sp.devices.compiling import compiled
from llamafactory_sp.models.fused.activation import sigmoid_and_slope
from llamafactory_sp.models.fused.matching import Context, is_same

Activation = Callable[[Tensor, Tensor], Tensor]
"""Takes the first product's rows and their routing weights [rows, 1], and gives the weighted activations."""

_LIMIT = 7.0
_SHARPNESS = 1.702


class Gate(Enum):
    """The forms of activation(gate) x up that are fused."""

    SILU = auto()
    GELU = auto()
    CLAMPED = auto()
    """This is gpt-oss's form: gate and up alternate along a row, both are clamped, and up is raised by 1."""

    def fused(self) -> Activation:
        return partial(_WeightedActivation.apply, self)

    def plain(self, rows: Tensor) -> Tensor:
        """Return the unweighted activation, in plain torch."""
        gate, up = _gate_and_up(rows, self)
        if self is Gate.CLAMPED:
            return functional.silu(_SHARPNESS * gate.clamp(max=_LIMIT)) / _SHARPNESS * (up.clamp(-_LIMIT, _LIMIT) + 1)
        if self is Gate.GELU:
            return functional.gelu(gate, approximate="tanh") * up
        return functional.silu(gate) * up


def gate_of(stock: Callable[[Tensor], Tensor]) -> Gate | None:
    """Return the form that a model's own activation has, if it has one of ours."""
    rows = torch.randn(16, 16).double() * torch.logspace(0, 2, 16)[:, None]  # up to where a clamp would show
    return next((form for form in Gate if is_same(partial(stock, rows), form.plain(rows))), None)


def weighted_activation(stock: Callable[[Tensor], Tensor], *, is_fused: bool) -> Activation:
    """Return the fused form of a model's own activation if that is wanted, or else a function that calls it."""
    form = gate_of(stock) if is_fused else None
    return partial(_weighted_stock, stock) if form is None else form.fused()


def _weighted_stock(stock: Callable[[Tensor], Tensor], rows: Tensor, weights: Tensor) -> Tensor:
    return stock(rows).to(rows.dtype) * weights.to(rows.dtype)


class _WeightedActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, form: Gate, rows: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights)
        ctx.form = form
        return _fused_activate_rows(rows, weights, form)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights = ctx.saved_tensors
        return None, *_fused_row_gradients(grad, rows, weights, ctx.form)


def _gate_and_up(rows: Tensor, form: Gate) -> tuple[Tensor, ...]:
    upcast = rows.to(accumulator_dtype(rows.dtype))
    if form is Gate.CLAMPED:
        return upcast.unflatten(-1, (-1, 2)).unbind(-1)
    return upcast.chunk(2, -1)


def _factors(gate: Tensor, up: Tensor, form: Gate) -> tuple[Tensor, Tensor, Tensor]:
    """Return the activated gate, its derivative, and what it is multiplied with."""
    if form is Gate.CLAMPED:
        gate = gate.clamp(max=_LIMIT)
        up = up.clamp(-_LIMIT, _LIMIT) + 1
        sigmoid = (_SHARPNESS * gate).sigmoid()
        return gate * sigmoid, sigmoid * (1 + gate * (1 - sigmoid) * _SHARPNESS), up
    sigmoid, slope = sigmoid_and_slope(gate, form is Gate.GELU)
    return gate * sigmoid, sigmoid * (1 + gate * (1 - sigmoid) * slope), up


def _activate_rows(rows: Tensor, weights: Tensor, form: Gate) -> Tensor:
    gate, up = _gate_and_up(rows, form)
    activated, _, factor = _factors(gate, up, form)
    return (activated * factor * weights).to(rows.dtype)


def _row_gradients(grad: Tensor, rows: Tensor, weights: Tensor, form: Gate) -> tuple[Tensor, Tensor]:
    """Return the gradients of the rows and of their routing weights.

    Both run over the whole row, so that they compile to one kernel. A `cat` of the halves would make two.
    """
    pair_dim = -1 if form is Gate.CLAMPED else -2  # along which a gate and its up lie
    gate, up = (half.unsqueeze(pair_dim) for half in _gate_and_up(rows, form))
    grad = grad.to(gate.dtype).unsqueeze(pair_dim)
    activated, derivative, factor = _factors(gate, up, form)
    by_gate = derivative * factor
    by_up = activated
    is_gate = torch.arange(2, device=rows.device) == 0
    if form is Gate.CLAMPED:
        by_gate = by_gate * (gate <= _LIMIT)
        by_up = by_up * (up.abs() <= _LIMIT)
    else:
        is_gate = is_gate[:, None]
    grad_rows = (torch.where(is_gate, by_gate, by_up) * grad).flatten(1) * weights
    grad_weights = (activated * factor * grad * is_gate).flatten(1).sum(-1, keepdim=True)
    return grad_rows.to(rows.dtype), grad_weights.to(weights.dtype)


_fused_activate_rows = compiled(_activate_rows)
_fused_row_gradients = compiled(_row_gradients)
