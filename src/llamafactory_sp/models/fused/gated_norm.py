"""The RMS norm with a SiLU or sigmoid gate, which stands between a recurrence and its output projection."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from llamafactory_sp.attention.kernels.interface import HeadSpec, accumulator_dtype, matmul_dtype
from llamafactory_sp.attention.recurrent.selection import Mixing, RecurrentSpec
from llamafactory_sp.devices.compiling import compiled
from llamafactory_sp.devices.self_check import require_agreement_with_gradients
from llamafactory_sp.models.fused.matching import Context, is_same, stand_in


class GatedNormForm(NamedTuple):
    """How the families' gated norms differ."""

    epsilon: float
    gates_first: bool
    """Mamba-2 normalises the gated values. A delta net gates the normalised ones."""
    is_silu: bool
    """Whether the gate goes through SiLU. If not, it goes through a sigmoid."""
    groups: tuple[int, int] = (1, -1)
    """The number and the width of the groups of channels that are normalised together. -1 follows from the other."""


def fused_gated_norm_forward(norm: nn.Module) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Return a `forward` for the module, or None unless the module computes what we do."""
    epsilon = getattr(norm, "variance_epsilon", None)
    if not type(norm).__name__.endswith("RMSNormGated") or not isinstance(epsilon, float):
        return None
    group_width = getattr(norm, "group_size", None)
    num_groups = getattr(norm, "n_groups", 1)
    groups = (-1, group_width) if group_width else (num_groups, -1)
    width = 2 * (group_width or 12 * num_groups)
    weight = torch.randn(width)
    hidden = torch.randn(3, width) * epsilon**0.5  # so small that the place of epsilon shows
    gate = torch.randn(3, width)
    stock = stand_in(norm, weight=nn.Parameter(weight))
    for gates_first, is_silu in product((False, True), repeat=2):
        form = GatedNormForm(epsilon, gates_first, is_silu, groups)
        if is_same(lambda: stock(hidden, gate), _gated_norm(hidden, gate, weight, form, hidden.dtype)):
            return partial(_forward, norm, form)
    return None


def _forward(norm: nn.Module, form: GatedNormForm, hidden_states: Tensor, gate: Tensor) -> Tensor:
    """Only the output projection reads the result, so it gets the type that the projection multiplies in."""
    if hidden_states.ndim > 2:  # in an ordinary forward pass
        rows = _forward(norm, form, hidden_states.flatten(0, -2), gate.flatten(0, -2))
        return rows.view(hidden_states.shape)
    return _GatedNorm.apply(hidden_states, gate, norm.weight, form, matmul_dtype(gate.device, hidden_states.dtype))


class _GatedNorm(torch.autograd.Function):
    """The values and the gate are [rows, channels]."""

    @staticmethod
    def forward(
        ctx: Context, hidden: Tensor, gate: Tensor, weight: Tensor, form: GatedNormForm, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(hidden, gate, weight)
        ctx.form = form
        return _fused_gated_norm(hidden, gate, weight, form, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, gate, weight = ctx.saved_tensors
        is_trained = ctx.needs_input_grad[2]
        grad_hidden, grad_gate, terms = _fused_gated_norm_gradients(grad, hidden, gate, weight, ctx.form, is_trained)
        # A compiled sum over the tokens would be compiled again for some of their counts.
        grad_weight = None if terms is None else terms.sum(0, dtype=weight.dtype)
        return grad_hidden, grad_gate, grad_weight, None, None


def _by_group(tensor: Tensor, form: GatedNormForm) -> Tensor:
    """Upcast to at least float32, and reshape: [..., channels] -> [..., groups, group width]."""
    upcast = tensor.to(accumulator_dtype(tensor.dtype))
    return upcast.unflatten(-1, form.groups)


def _inverse_rms(groups: Tensor, form: GatedNormForm) -> Tensor:
    return (groups.square().mean(-1, keepdim=True) + form.epsilon).rsqrt()


def _activated(logits: Tensor, form: GatedNormForm) -> Tensor:
    return functional.silu(logits) if form.is_silu else logits.sigmoid()


def _gated_norm(hidden: Tensor, gate: Tensor, weight: Tensor, form: GatedNormForm, dtype: torch.dtype) -> Tensor:
    values = _by_group(hidden, form)
    gated = values * _activated(_by_group(gate, form), form)
    factor = _inverse_rms(gated if form.gates_first else values, form)
    return (gated * factor * _by_group(weight, form)).to(dtype).flatten(1)


def _gated_norm_gradients(
    grad: Tensor, hidden: Tensor, gate: Tensor, weight: Tensor, form: GatedNormForm, is_trained: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the gradients of the values and of the gate, and each row's term of the weight's."""
    grad, values, logits, scale = (_by_group(tensor, form) for tensor in (grad, hidden, gate, weight))
    sigmoid = logits.sigmoid()
    if form.is_silu:
        activated = logits * sigmoid
        slope = sigmoid * (1 + logits * (1 - sigmoid))
    else:
        activated = sigmoid
        slope = sigmoid * (1 - sigmoid)
    gated = values * activated
    factor = _inverse_rms(gated if form.gates_first else values, form)

    # The result is gated x factor x scale. The factor depends on whichever tensor was normalised.
    grad_gated = grad * scale * factor
    through_factor = factor.square() * (grad_gated * gated).mean(-1, keepdim=True)
    if form.gates_first:
        grad_gated = grad_gated - gated * through_factor
        grad_values = grad_gated * activated
    else:
        grad_values = grad_gated * activated - values * through_factor
    grad_logits = grad_gated * values * slope
    terms = (grad * gated * factor).to(weight.dtype).flatten(1) if is_trained else None
    return grad_values.to(hidden.dtype).flatten(1), grad_logits.to(gate.dtype).flatten(1), terms


_fused_gated_norm = compiled(_gated_norm)
_fused_gated_norm_gradients = compiled(_gated_norm_gradients)


def check_gated_norm(spec: RecurrentSpec | None, heads: HeadSpec, tokens: int) -> None:
    """Raise if these recurrent layers have a gated norm, and the fused one differs from plain torch."""
    if spec is None or spec.rule is None:
        return
    channels = spec.heads * spec.value_width
    if spec.rule is Mixing.MAMBA2:
        form = GatedNormForm(1e-5, gates_first=True, is_silu=True, groups=(-1, channels // spec.groups))
        shape = (tokens, channels)
    else:
        form = GatedNormForm(1e-6, gates_first=False, is_silu=spec.rule is Mixing.DELTA_RULE)
        shape = (tokens * spec.heads, spec.value_width)
    random = partial(torch.randn, device=heads.device, dtype=heads.dtype, requires_grad=True)
    hidden = random(shape)
    gate = random(shape)
    weight = random(shape[1])
    ours = _GatedNorm.apply(hidden, gate, weight, form, heads.dtype)

    def normalised(values: Tensor) -> Tensor:
        groups = _by_group(values, form)
        return functional.rms_norm(groups, groups.shape[-1:], eps=form.epsilon).flatten(1)

    activated = _activated(gate.float(), form)
    plain = normalised(hidden * activated) if form.gates_first else normalised(hidden) * activated
    require_agreement_with_gradients(ours, plain * weight, [hidden, gate, weight], heads.dtype)
