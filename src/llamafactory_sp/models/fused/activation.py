"""The gated activation of an MLP: activation(gate) x up."""

import math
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

_GELU_SCALE = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715
# The names that an MLP's gate, up and down projections may have. Some join the first two, and LFM2 numbers them.
_LAYOUTS = (("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj"), ("w1", "w3", "w2"))


class _Multipliers(NamedTuple):
    gate: float
    output: float


def fused_mlp_forward(mlp: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """Return a `forward` for an MLP that computes down(activation(gate(x)) x up(x)), or None for any other module.

    The activation must be SiLU or the tanh form of GELU. The gate and the result may have multipliers, as in Falcon-H1.
    """
    parts = dict(mlp.named_children())
    activation = parts.pop("act_fn", None) or parts.pop("activation_fn", None)
    if activation is not None and any(True for _ in activation.parameters()):
        return None
    layout = next((names for names in _LAYOUTS if parts.keys() == set(names)), None)
    if layout is None:
        return None
    small = {name: nn.Linear(8, 16 if name == "gate_up_proj" else 8) for name in parts}
    activations = {} if activation is None else {"act_fn": activation, "activation_fn": activation}
    stock = stand_in(mlp, **activations, **small)
    hidden = torch.randn(1, 16, 8).double() * torch.logspace(0, 2, 16)[:, None]  # up to where a clamp would show
    twin = nn.ModuleDict(small).double()
    multipliers = _Multipliers(getattr(mlp, "gate_multiplier", 1), getattr(mlp, "down_multiplier", 1))
    for is_gelu in (False, True):
        if is_same(lambda: stock(hidden), _forward(twin, layout, multipliers, _activate, is_gelu, hidden)):
            return partial(_forward, mlp, layout, multipliers, _Activation.apply, is_gelu)
    return None


def _forward(
    mlp: nn.Module,
    layout: tuple[str, ...],
    multipliers: _Multipliers,
    activate: Callable[[Tensor, Tensor, bool], Tensor],
    is_gelu: bool,
    x: Tensor,
) -> Tensor:
    x = shared_input(x.to(matmul_dtype(x.device, x.dtype)))  # cast once, where each projection would keep a copy
    projections = [mlp.get_submodule(name) for name in layout]
    if len(projections) == 3:
        gate = projections[0](x)
        up = projections[1](x)
    else:
        gate, up = projections[0](x).chunk(2, -1)
    down_projection = projections[-1]
    gate = _multiplied(gate, multipliers.gate)
    return _multiplied(down_projection(activate(gate, up, is_gelu)), multipliers.output)


def _multiplied(tensor: Tensor, multiplier: float) -> Tensor:
    return tensor if multiplier == 1 else tensor * multiplier


class _Activation(torch.autograd.Function):
    """Tensors are flattened, so that MLPs of all widths share the compiled code."""

    @staticmethod
    def forward(ctx: Context, gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.is_gelu = is_gelu
        return _fused_activate(gate.reshape(-1, 1), up.reshape(-1, 1), is_gelu).view(gate.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        grad_gate, grad_up = _fused_gradients(grad.reshape(-1, 1), gate.reshape(-1, 1), up.reshape(-1, 1), ctx.is_gelu)
        return grad_gate.view(gate.shape), grad_up.view(gate.shape), None


def sigmoid_and_slope(gate: Tensor, is_gelu: bool) -> tuple[Tensor, Tensor | float]:
    """Return sigmoid(f(gate)) and the slope of f. Both SiLU and GELU have the form x sigmoid(f(x))."""
    if not is_gelu:
        return gate.sigmoid(), 1.0
    sigmoid = (_GELU_SCALE * (gate + _GELU_CUBIC * gate**3)).sigmoid()
    slope = _GELU_SCALE * (1 + 3 * _GELU_CUBIC * gate**2)
    return sigmoid, slope


def _activate(gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
    upcast = gate.to(accumulator_dtype(gate.dtype))
    sigmoid, _ = sigmoid_and_slope(upcast, is_gelu)
    return (upcast * sigmoid * up).to(gate.dtype)


def _gradients(grad: Tensor, gate: Tensor, up: Tensor, is_gelu: bool) -> tuple[Tensor, Tensor]:
    upcast = gate.to(accumulator_dtype(gate.dtype))
    sigmoid, slope = sigmoid_and_slope(upcast, is_gelu)
    grad_gate = (sigmoid * (1 + upcast * (1 - sigmoid) * slope) * up * grad).to(gate.dtype)
    grad_up = (upcast * sigmoid * grad).to(up.dtype)
    return grad_gate, grad_up


_fused_activate = compiled(_activate)
_fused_gradients = compiled(_gradients)


def check_activation(hidden: Tensor, is_gelu: bool) -> None:
    """Raise if the fused activation or its gradients differ from plain torch."""
    gate = torch.randn_like(hidden, requires_grad=True)
    up = torch.randn_like(hidden, requires_grad=True)
    ours = _Activation.apply(gate, up, is_gelu)
    activation = partial(functional.gelu, approximate="tanh") if is_gelu else functional.silu
    require_agreement_with_gradients(ours, activation(gate.float()) * up, [gate, up], hidden.dtype)
