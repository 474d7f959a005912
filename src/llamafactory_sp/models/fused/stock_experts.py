"""transformers' own kernels for routed experts, made to multiply in the compute type."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import cast

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from llamafactory_sp.attention.kernels.interface import matmul_dtype
from llamafactory_sp.models.expert_stacks import is_stock_experts
from llamafactory_sp.models.fused.expert_activation import Gate, gate_of
from llamafactory_sp.models.fused.experts import (
    ExpertsForward,
    StockExperts,
    compare_with_dense_experts,
)

_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj", "gate_up_proj_bias", "up_proj_bias", "down_proj_bias")


def follow_autocast(model: nn.Module) -> None:
    """Cast the weights of unfused experts. A grouped product ignores autocast, and is slow in float32."""
    for module in model.modules():
        if is_stock_experts(module) and "forward" not in vars(module):
            module.forward = partial(_in_compute_type, type(module).forward, module)


def sonic_moe_forward(experts: nn.Module) -> ExpertsForward | None:
    """Return a `forward` on the SonicMoE kernels, if the experts are plain SwiGLU."""
    if not is_stock_experts(experts) or not experts.has_gate or experts.has_post_expert_norm:
        return None
    if gate_of(cast(StockExperts, experts)._apply_gate) is not Gate.SILU:
        return None
    return partial(_in_compute_type, ALL_EXPERTS_FUNCTIONS["sonicmoe"], experts)


def check_sonic_moe(hidden: Tensor) -> None:
    """Raise if the SonicMoE kernels or their gradients differ from plain torch."""

    def forward(tokens: Tensor, picks: Tensor, weights: Tensor, first: Tensor, second: Tensor) -> Tensor:
        experts = SimpleNamespace(
            gate_up_proj=first,
            down_proj=second,
            num_experts=len(first),
            config=SimpleNamespace(hidden_act="silu"),
            has_gate=True,
            has_bias=False,
            has_post_expert_norm=False,
            is_transposed=False,
            is_concatenated=True,
        )
        return ALL_EXPERTS_FUNCTIONS["sonicmoe"](experts, tokens, picks, weights)

    compare_with_dense_experts(forward, hidden, Gate.SILU)


def _in_compute_type(
    forward: Callable[..., Tensor], experts: nn.Module, hidden_states: Tensor, *routing: Tensor, **named: Tensor
) -> Tensor:
    dtype = matmul_dtype(hidden_states.device, next(experts.parameters()).dtype)
    return forward(_CastExperts(experts, dtype), hidden_states.to(dtype), *routing, **named).to(hidden_states.dtype)


class _CastExperts:
    """Stands for a module of experts, with its weights in another type."""

    def __init__(self, experts: nn.Module, dtype: torch.dtype) -> None:
        self._experts = experts
        for name in _WEIGHTS:
            weight = getattr(experts, name, None)
            if isinstance(weight, Tensor):
                setattr(self, name, weight.to(dtype))

    def __getattr__(self, name: str) -> object:
        return getattr(self._experts, name)
