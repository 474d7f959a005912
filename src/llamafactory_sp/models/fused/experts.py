"""Routed experts as two grouped products in the compute type.

T counts tokens, k the experts that each token picks, and E the experts. A row is one pick of one token.
"""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from llamafactory_sp.attention.kernels.interface import matmul_dtype
from llamafactory_sp.devices.self_check import require_agreement_with_gradients
from llamafactory_sp.models.expert_stacks import is_stock_experts
from llamafactory_sp.models.fused.expert_activation import Activation, Gate, weighted_activation
from llamafactory_sp.models.fused.grouped_product import LowRank, Routing, Stack, grouped_product
from llamafactory_sp.models.memory.kept_products import keepable
from llamafactory_sp.models.packed_stacks import dtype_of

ExpertsForward = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes the tokens [T, H], and the experts that they pick and the weights of those, both [T, k]."""

Adapters = Mapping[str, LowRank]
"""The adapters on a module of experts, by the names of their stacks."""
NO_ADAPTERS: Adapters = MappingProxyType({})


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

    def _apply_post_expert_norm(self, rows: Tensor, experts: Tensor) -> Tensor: ...


def fused_experts_forward(experts: nn.Module) -> ExpertsForward | None:
    """Return a `forward` for transformers' experts, unless they normalise their own results, which is no faster."""
    if not is_stock_experts(experts) or experts.has_post_expert_norm:
        return None
    return experts_forward(experts, is_fused=True)


def experts_forward(module: nn.Module, *, is_fused: bool) -> ExpertsForward:
    """Return a `forward` for transformers' experts that also takes `adapters`."""
    experts = cast(StockExperts, module)
    stock = experts._apply_gate if experts.has_gate else experts.act_fn
    return partial(_forward, experts, weighted_activation(stock, is_fused=is_fused), is_fused)


def _forward(
    experts: StockExperts,
    activate: Activation,
    is_fused: bool,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Adapters = NO_ADAPTERS,
) -> Tensor:
    def stack(name: str) -> Stack:
        bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        return Stack(getattr(experts, name), experts.is_transposed, bias, adapters.get(name))

    first = stack("gate_up_proj" if experts.has_gate else "up_proj")
    run = partial(run_experts, first=first, second=stack("down_proj"), activate=activate, is_fused=is_fused)
    if not experts.has_post_expert_norm:
        return run(hidden_states, top_k_index, top_k_weights)
    # The norm comes before the routing weights. So each pick passes as a token of its own, with the weight 1.
    picks = top_k_index.reshape(-1, 1)
    tokens = hidden_states.repeat_interleave(top_k_index.shape[1], 0)
    rows = run(tokens, picks, torch.ones_like(picks, dtype=top_k_weights.dtype))
    rows = experts._apply_post_expert_norm(rows, picks.flatten()).unflatten(0, top_k_index.shape)  # [T, k, H]
    return (rows * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def run_experts(
    hidden: Tensor, picks: Tensor, weights: Tensor, first: Stack, second: Stack, activate: Activation, *, is_fused: bool
) -> Tensor:
    """Return each token's weighted sum over its experts.

    The routing weights multiply the activations between the two products. So their gradient needs no result of the
    second product, and a recomputation stops before that.
    """
    x = hidden.to(matmul_dtype(hidden.device, dtype_of(first.weight)))
    # Kept rows lie in the order of the forward pass, so its picks are kept with them.
    routing = Routing.of(keepable(lambda: picks, depth=torch.inf), len(first.weight))
    rows = grouped_product(x, first, routing, is_first=True, is_fused=is_fused)
    if first.bias is not None:
        rows = rows + first.bias.index_select(0, routing.experts).to(x.dtype)
    activations = activate(rows, weights.reshape(-1, 1).index_select(0, routing.order))
    output_bias = None
    if second.bias is not None:
        weight_by_expert = weights.new_zeros(len(x), len(second.bias)).scatter_add(1, picks, weights)
        output_bias = weight_by_expert.to(x.dtype) @ second.bias.to(x.dtype)
    output = grouped_product(activations, second, routing, is_first=False, is_fused=is_fused)
    if output_bias is None:
        return output.to(hidden.dtype)
    return (output + output_bias).to(hidden.dtype)


def check_experts(hidden: Tensor, form: Gate) -> None:
    """Raise if the fused experts or their gradients differ from plain torch."""

    def forward(tokens: Tensor, picks: Tensor, weights: Tensor, first: Tensor, second: Tensor) -> Tensor:
        return run_experts(tokens, picks, weights, Stack(first), Stack(second), form.fused(), is_fused=True)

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
