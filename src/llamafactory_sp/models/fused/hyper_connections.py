"""Hyper-connections, which make several residual streams of one, and mix them into the input of each mixer and MLP.

Nothing here saves a float32 copy of the wide streams. The few weights for each token, and Sinkhorn's rounds on them,
stay plain torch. The decoder layer itself writes back to the streams.
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from transformers import PreTrainedConfig

from llamafactory_sp.attention.kernels.interface import accumulator_dtype, matmul_dtype
from llamafactory_sp.devices.compiling import compiled
from llamafactory_sp.devices.self_check import require_agreement_with_gradients
from llamafactory_sp.models.fused.matching import Context, is_same, stand_in
from llamafactory_sp.models.fused.shared_input import shared_input

_Results = Tensor | tuple[Tensor, ...]
_TRIAL_TOKENS = 1
"""So few that a trial compiles nothing."""


class StreamSpec(NamedTuple):
    """The residual streams of a model with hyper-connections."""

    size: int
    """How many there are."""
    gates_values: bool
    """Whether each of their values has a gate of its own, as in Qwen4. If not, each stream has one."""

    @classmethod
    def of(cls, text: PreTrainedConfig) -> Self | None:
        if getattr(text, "hc_count", None):
            return cls(text.hc_count, gates_values=True)
        if getattr(text, "hc_mult", None):
            return cls(text.hc_mult, gates_values=False)
        return None


class ConnectionKind(Enum):
    GATED = auto()
    """Qwen4's, in which a low-rank projection gives each value of the streams a gate."""
    INDEPENDENT = auto()
    """Each stream has one gate, as in HY4."""
    EXCHANGING = auto()
    """The streams also feed each other through a doubly stochastic matrix, as in GLM-5.3."""

    @classmethod
    def of(cls, module: nn.Module) -> "ConnectionKind | None":
        """Return the kind that a module seems to be of, or None if it is no hyper-connection."""
        name = type(module).__name__
        if name.endswith("GatedResidual") and hasattr(module, "hc_count"):
            return cls.GATED
        if name.endswith(("HyperConnection", "HyperHead")) and hasattr(module, "hc_mult"):
            return cls.EXCHANGING if hasattr(module, "hc_sinkhorn_iters") else cls.INDEPENDENT
        return None


class ManifoldForm(NamedTuple):
    """How the connections with one gate for each stream differ. Their papers call them manifold-constrained."""

    is_head: bool
    """Whether it only mixes the streams, after the last layer."""
    exchanges: bool
    ignores_autocast: bool


def fused_connection_forward(module: nn.Module) -> Callable[[Tensor], _Results] | None:
    """Return a `forward` for the module, or None unless the module computes what we do."""
    kind = ConnectionKind.of(module)
    if kind is None:
        return None
    if kind is ConnectionKind.GATED:
        return partial(_gated_residual, module) if _matches_gated_residual(module) else None
    form = _manifold_form(module, exchanges=kind is ConnectionKind.EXCHANGING)
    return partial(_manifold_constrained, module, form) if form else None


def _matches_gated_residual(module: Any) -> bool:
    width = module.hc_count * module.hidden_size
    parts: dict[str, nn.Module] = {
        "hc_norm": nn.RMSNorm(width),
        "input_mix_weight_down": nn.Linear(width, 3),
        "input_mix_weight_up": nn.Linear(3, width),
    }
    if module.block_inject_weight is not None:
        parts["block_inject_weight"] = nn.Linear(width, module.hc_count)
    stock: Any = stand_in(module, **parts)
    streams = torch.randn(1, _TRIAL_TOKENS, width)
    return is_same(lambda: stock(streams), _gated_residual(stock.__self__, streams))


def _manifold_form(module: Any, *, exchanges: bool) -> ManifoldForm | None:
    """Return the form of a manifold-constrained connection, or None unless it computes what we do."""
    count = module.hc_mult
    is_head = hasattr(module, "hc_fn")
    sizes = [count] if is_head else [count, count]
    if exchanges:
        sizes.append(count * count)
    deviation = module.input_norm.variance_epsilon**0.5  # so small that the place of epsilon shows
    streams = torch.randn(1, _TRIAL_TOKENS, count, 6) * deviation
    shapes = {"fn": (sum(sizes), count * 6), "base": (sum(sizes),), "scale": (len(sizes),)}
    prefix = "hc_" if is_head else ""
    weights = {prefix + name: nn.Parameter(torch.randn(shape) / 2) for name, shape in shapes.items()}
    stock: Any = stand_in(module, input_norm=module.input_norm, **weights)

    form = ManifoldForm(is_head, exchanges, ignores_autocast=False)
    expected = _manifold_constrained(stock.__self__, form, streams)
    if not is_same(lambda: stock(streams), expected):
        return None
    with torch.autocast("cpu", torch.bfloat16):
        return form._replace(ignores_autocast=is_same(lambda: stock(streams), expected))


def _gated_residual(module: Any, streams: Tensor) -> _Results:
    """Return the mix of [1, T, streams x H]. Within a layer, add the streams and the weights to write back with."""
    count = module.hc_count
    normed = module.hc_norm(streams)
    downcast = shared_input(normed.to(matmul_dtype(normed.device, normed.dtype)))  # once, for both projections
    logits = module.input_mix_weight_up(functional.silu(module.input_mix_weight_down(downcast) / count))
    mixed = _Mix.apply(normed.unflatten(-1, (count, -1)), logits.unflatten(-1, (count, -1)), 1 / count, 0.0)
    if module.block_inject_weight is None:
        return mixed
    return mixed, streams, 2 * (module.block_inject_weight(downcast) / count).sigmoid()


def _manifold_constrained(module: Any, form: ManifoldForm, streams: Tensor) -> _Results:
    """Return the mix of [1, T, streams, H]. Within a layer, the weights to write back with come before it."""
    count = module.hc_mult
    prefix = "hc_" if form.is_head else ""
    projection, bias, scale = (getattr(module, prefix + name) for name in ("fn", "base", "scale"))
    epsilon = module.eps if form.is_head else module.hc_eps
    dtype = torch.promote_types(streams.dtype, projection.dtype)
    if not form.ignores_autocast:
        dtype = matmul_dtype(streams.device, dtype)
    rows = streams.flatten(-2).flatten(0, -2)
    projected = _NormedProjection.apply(rows, projection, module.input_norm.variance_epsilon, dtype)
    projected = projected.unflatten(0, streams.shape[:-2])

    def logits(part: int, size: int) -> Tensor:
        columns = slice(part * count, part * count + size)
        return projected[..., columns] * scale[part] + bias[columns]

    mixed = _Mix.apply(streams, logits(0, count)[..., None], 1.0, epsilon)
    if form.is_head:
        return mixed
    write = logits(1, count).sigmoid()
    if not form.exchanges:
        return module.hc_post_magnitude * write + epsilon, mixed
    exchange = logits(2, count * count).unflatten(-1, (count, count)).softmax(-1) + epsilon
    # Sinkhorn's rounds normalise the rows and then the columns. The softmax has done the first half of one.
    for dim in [-2, *[-1, -2] * (module.hc_sinkhorn_iters - 1)]:
        exchange = exchange / (exchange.sum(dim, keepdim=True) + epsilon)
    return 2 * write, exchange, mixed


class _NormedProjection(torch.autograd.Function):
    """linear(rms_norm(rows), weight), with a result in at least float32. The factors are multiplied in `dtype`.

    The norm's factor comes after the product. So if both are stored in 16 bits, nothing is rounded before the result.
    """

    @staticmethod
    def forward(ctx: Context, rows: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        sum_dtype = accumulator_dtype(dtype)
        lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=sum_dtype)
        inverse_rms = (lengths.square() / rows.shape[1] + epsilon).rsqrt()
        with torch.autocast(rows.device.type, enabled=False):
            if rows.is_cuda and dtype != sum_dtype:
                product = torch.mm(rows.to(dtype), weight.to(dtype).T, out_dtype=sum_dtype)
            else:
                product = rows.to(dtype).to(sum_dtype) @ weight.to(dtype).to(sum_dtype).T
        result = product * inverse_rms
        ctx.save_for_backward(rows, weight, inverse_rms, result)
        ctx.dtype = dtype
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, inverse_rms, result = ctx.saved_tensors
        with torch.autocast(rows.device.type, enabled=False):
            grad_product = (grad * inverse_rms).to(ctx.dtype)
            grad_weight = grad_product.T @ rows.to(ctx.dtype) if ctx.needs_input_grad[1] else None
            grad_rows = (grad_product @ weight.to(ctx.dtype)).to(rows.dtype)
        through_norm = (grad * result).sum(1, keepdim=True) * inverse_rms.square() / rows.shape[1]
        return grad_rows.addcmul_(rows, through_norm, value=-1), grad_weight, None, None


class _Mix(torch.autograd.Function):
    """The sum of the streams [..., streams, H], each times scale x sigmoid(logits) + floor. The logits broadcast."""

    @staticmethod
    def forward(ctx: Context, streams: Tensor, logits: Tensor, scale: float, floor: float) -> Tensor:
        ctx.save_for_backward(streams, logits)
        ctx.gate = scale, floor
        mixed = _fused_mix(streams.flatten(0, -3), logits.flatten(0, -3), scale, floor)
        return mixed.view(*streams.shape[:-2], -1).detach()  # a view could not be written to

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        streams, logits = ctx.saved_tensors
        grad_streams, grad_logits = _fused_mix_gradients(
            grad.flatten(0, -2), streams.flatten(0, -3), logits.flatten(0, -3), *ctx.gate
        )
        return grad_streams.view(streams.shape), grad_logits.view(logits.shape), None, None


def _mix(streams: Tensor, logits: Tensor, scale: float, floor: float) -> Tensor:
    gates = scale * logits.to(accumulator_dtype(streams.dtype)).sigmoid() + floor
    return (gates * streams).sum(1).to(streams.dtype)


def _mix_gradients(grad: Tensor, streams: Tensor, logits: Tensor, scale: float, floor: float) -> tuple[Tensor, Tensor]:
    """Return the gradients of the streams and of the logits."""
    dtype = accumulator_dtype(streams.dtype)
    grad = grad[:, None].to(dtype)
    sigmoid = logits.to(dtype).sigmoid()
    grad_streams = grad * (scale * sigmoid + floor)
    grad_gates = (grad * streams).sum_to_size(logits.shape)
    grad_logits = grad_gates * scale * sigmoid * (1 - sigmoid)
    return grad_streams.to(streams.dtype), grad_logits.to(logits.dtype)


_fused_mix = compiled(_mix)
_fused_mix_gradients = compiled(_mix_gradients)


def check_connections(hidden: Tensor, spec: StreamSpec) -> None:
    """Raise if the mix or the projection of these streams differs from plain torch, gradients included."""
    tokens, width = hidden.shape
    count, gates_values = spec
    random = partial(torch.randn, device=hidden.device, dtype=hidden.dtype, requires_grad=True)
    streams = random(tokens, count, width)
    logits = random(tokens, count, width if gates_values else 1)
    scale = 1 / count if gates_values else 1.0
    floor = 0.0 if gates_values else 1e-6
    ours = _Mix.apply(streams, logits, scale, floor)
    plain = ((scale * logits.float().sigmoid() + floor) * streams.float()).sum(1)
    require_agreement_with_gradients(ours, plain, [streams, logits], hidden.dtype)
    if gates_values:
        return
    rows = random(tokens, count * width)
    weight = random(2 * count, count * width)
    ours = _NormedProjection.apply(rows, weight, 1e-6, hidden.dtype)
    plain = functional.rms_norm(rows.float(), rows.shape[1:], eps=1e-6) @ weight.float().T
    require_agreement_with_gradients(ours, plain, [rows, weight], hidden.dtype)
