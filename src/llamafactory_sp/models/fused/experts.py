"""Routed experts as two grouped products in the compute type.

T counts tokens, k the experts that each token picks, and E the experts. A row is one pick of one token.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from llamafactory_sp.attention.kernels.interface import accumulator_dtype, matmul_dtype
from llamafactory_sp.devices.compiling import compiled
from llamafactory_sp.devices.self_check import require_agreement_with_gradients
from llamafactory_sp.models.fused.expert_activation import Activation, Gate, weighted_activation
from llamafactory_sp.models.fused.matching import Context
from llamafactory_sp.models.memory.kept_products import keepable, placeholder_for

ExpertsForward = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes the tokens [T, H], and the experts that they pick and the weights of those, both [T, k]."""


class StockExperts(Protocol):
    """A module that transformers' `use_experts_implementation` has decorated."""

    has_gate: bool
    has_bias: bool
    has_post_expert_norm: bool
    is_transposed: bool
    gate_up_proj: Tensor
    up_proj: Tensor
    down_proj: Tensor
    gate_up_proj_bias: Tensor
    up_proj_bias: Tensor
    down_proj_bias: Tensor

    def act_fn(self, rows: Tensor) -> Tensor: ...

    def _apply_gate(self, rows: Tensor) -> Tensor: ...


def is_stock_experts(module: nn.Module) -> bool:
    return {"has_gate", "has_bias", "has_post_expert_norm", "is_transposed"} <= vars(module).keys()


class Routing(NamedTuple):
    """The rows in the order of their experts."""

    order: Tensor  # [T x k], each row's place among the picks as they lie token by token
    places: Tensor  # [T, k], each pick's row
    experts: Tensor  # [T x k], each row's expert
    ends: Tensor  # [E], where each expert's rows end

    @classmethod
    def of(cls, picks: Tensor, num_experts: int) -> Self:
        experts, order = picks.flatten().sort(stable=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        ends = torch.searchsorted(experts, torch.arange(num_experts, device=order.device), right=True, out_int32=True)
        return cls(order, places.view(picks.shape), experts, ends)

    def spread(self, tokens: Tensor) -> Tensor:
        """Copy each token to its rows: [T, width] -> [T x k, width]."""
        return tokens.index_select(0, self.order // self.places.shape[1])

    def add_up(self, rows: Tensor) -> Tensor:
        """Add up each token's rows: [T x k, width] -> [T, width]."""
        return _add_up_rows(self.places, rows)


def fused_experts_forward(experts: StockExperts) -> ExpertsForward | None:
    """Return a `forward` for transformers' experts, unless they normalise their own results."""
    if not isinstance(experts, nn.Module) or not is_stock_experts(experts) or experts.has_post_expert_norm:
        return None
    stock = experts._apply_gate if experts.has_gate else experts.act_fn
    return partial(_forward, experts, weighted_activation(stock))


def _forward(
    experts: StockExperts, activate: Activation, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    first = experts.gate_up_proj if experts.has_gate else experts.up_proj
    second = experts.down_proj
    biases = None
    if experts.has_bias:
        first_bias = experts.gate_up_proj_bias if experts.has_gate else experts.up_proj_bias
        biases = (first_bias, experts.down_proj_bias)
    matrices = Matrices(first, second, experts.is_transposed)
    return run_experts(hidden_states, top_k_index, top_k_weights, matrices, activate, biases)


class Matrices(NamedTuple):
    """The stacked weights of the experts' two products."""

    first: Tensor
    second: Tensor
    is_transposed: bool
    """Whether they are [E, inputs, outputs]. Otherwise they are [E, outputs, inputs], like a linear layer's."""


def run_experts(
    hidden: Tensor,
    picks: Tensor,
    weights: Tensor,
    matrices: Matrices,
    activate: Activation,
    biases: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Return each token's weighted sum over its experts.

    The routing weights multiply the activations between the two products. So their gradient needs no result of the
    second product, and a recomputation stops before that.
    """
    x = hidden.to(matmul_dtype(hidden.device, matrices.first.dtype))
    # Kept rows lie in the order of the forward pass, so its picks are kept with them.
    routing = Routing.of(keepable(lambda: picks, depth=torch.inf), len(matrices.first))
    rows = _grouped_product(x, matrices.first, routing, matrices.is_transposed, is_first=True)
    if biases:
        rows = rows + biases[0].index_select(0, routing.experts).to(x.dtype)
    activations = activate(rows, weights.reshape(-1, 1).index_select(0, routing.order))
    output_bias = None
    if biases:
        weight_by_expert = weights.new_zeros(len(x), len(biases[1])).scatter_add(1, picks, weights)
        output_bias = weight_by_expert.to(x.dtype) @ biases[1].to(x.dtype)
    output = _grouped_product(activations, matrices.second, routing, matrices.is_transposed, is_first=False)
    if output_bias is None:
        return output.to(hidden.dtype)
    return (output + output_bias).to(hidden.dtype)


def _grouped_product(x: Tensor, weight: Tensor, routing: Routing, is_transposed: bool, *, is_first: bool) -> Tensor:
    """Multiply each row by its expert's matrix. The first product takes tokens, and the second returns tokens."""

    def multiply() -> Tensor:
        matrices = weight.to(x.dtype) if is_transposed else weight.to(x.dtype).mT
        if is_first:
            return functional.grouped_mm(routing.spread(x), matrices, offs=routing.ends)
        return routing.add_up(functional.grouped_mm(x, matrices, offs=routing.ends))

    placeholder = _GroupedProduct.apply(x, weight, is_transposed, is_first, *routing)
    depth = x.shape[1] if is_first else x.shape[1] * routing.places.shape[1]
    return keepable(multiply, depth, placeholder)


class _GroupedProduct(torch.autograd.Function):
    """The graph of `_grouped_product`, without its values."""

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, weight: Tensor, is_transposed: bool, is_first: bool, *routing: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, *routing)
        ctx.is_transposed = is_transposed
        ctx.is_first = is_first
        places = Routing(*routing).places
        length = places.numel() if is_first else len(places)
        width = weight.shape[2] if is_transposed else weight.shape[1]
        return placeholder_for((length, width), x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *indices = ctx.saved_tensors
        routing = Routing(*indices)
        grad_rows = grad.contiguous() if ctx.is_first else routing.spread(grad)
        grad_x = None
        grad_weight = None
        if ctx.needs_input_grad[0]:
            matrices = weight.to(grad.dtype).mT if ctx.is_transposed else weight.to(grad.dtype)
            grad_x = functional.grouped_mm(grad_rows, matrices, offs=routing.ends)
            del matrices
            if ctx.is_first:
                grad_x = routing.add_up(grad_x)
        if ctx.needs_input_grad[1]:
            rows = routing.spread(x) if ctx.is_first else x
            if ctx.is_transposed:
                grad_weight = functional.grouped_mm(rows.T, grad_rows, offs=routing.ends)
            else:
                grad_weight = functional.grouped_mm(grad_rows.T, rows, offs=routing.ends)
        grad_routing = [None] * len(routing)
        return grad_x, grad_weight, None, None, *grad_routing


@compiled
def _add_up_rows(places: Tensor, rows: Tensor) -> Tensor:
    """Each token gathers its rows, where a scatter would add in 16 bits and in no fixed order."""
    total = rows[places[:, 0]].to(accumulator_dtype(rows.dtype))
    for pick in range(1, places.shape[1]):
        total = total + rows[places[:, pick]]
    return total.to(rows.dtype)


def check_experts(hidden: Tensor, form: Gate) -> None:
    """Raise if the fused experts or their gradients differ from plain torch."""

    def forward(tokens: Tensor, picks: Tensor, weights: Tensor, first: Tensor, second: Tensor) -> Tensor:
        return run_experts(tokens, picks, weights, Matrices(first, second, is_transposed=False), form.fused())

    compare_with_dense_experts(forward, hidden, form)


def compare_with_dense_experts(forward: Callable[..., Tensor], hidden: Tensor, form: Gate) -> None:
    """Raise unless `forward` agrees with running every expert on every token. One expert gets no token."""
    num_experts = 8
    top_k = 2
    width = 128
    first = hidden.new_empty(num_experts, 2 * width, hidden.shape[1]).normal_(std=hidden.shape[1] ** -0.5)
    second = hidden.new_empty(num_experts, hidden.shape[1], width).normal_(std=width**-0.5)
    weights, picks = torch.rand(len(hidden), num_experts - 1, device=hidden.device).topk(top_k)
    inputs = [tensor.requires_grad_() for tensor in (hidden, weights, first, second)]
    ours = forward(hidden, picks, weights, first, second)

    activations = form.plain(torch.einsum("th,eih->tei", hidden.float(), first.float()))
    weight_by_expert = weights.new_zeros(len(hidden), num_experts).scatter(1, picks, weights)
    plain = torch.einsum("tei,ehi->th", activations * weight_by_expert[..., None], second.float())
    require_agreement_with_gradients(ours, plain, inputs, hidden.dtype)
