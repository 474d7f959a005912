"""Llama 4's experts on their own tokens only. Its stock code runs every expert on every token, mostly on zeros."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from llamafactory_sp.models.expert_stacks import is_llama4_experts
from llamafactory_sp.models.fused.expert_activation import Activation, weighted_activation
from llamafactory_sp.models.fused.experts import NO_ADAPTERS, Adapters, run_experts
from llamafactory_sp.models.fused.grouped_product import Stack

if TYPE_CHECKING:
    from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe


def fused_llama4_forward(module: nn.Module) -> Callable[..., object] | None:
    """Return a `forward` for Llama 4's block of experts, or for the experts inside it."""
    if type(module).__name__ == "Llama4TextMoe":
        return partial(_block_forward, cast("Llama4TextMoe", module))
    if is_llama4_experts(module):
        return llama4_experts_forward(module, is_fused=True)
    return None


def llama4_experts_forward(module: nn.Module, *, is_fused: bool) -> Callable[..., Tensor]:
    """Return a `forward` for Llama 4's experts that also takes `adapters`."""
    experts = cast("Llama4TextExperts", module)
    activate = weighted_activation(partial(_gated, experts), is_fused=is_fused)
    return partial(_experts_forward, experts, activate, is_fused)


def _gated(experts: "Llama4TextExperts", rows: Tensor) -> Tensor:
    gate, up = rows.chunk(2, -1)
    return experts.act_fn(gate) * up


def _block_forward(block: "Llama4TextMoe", hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """The router scales an expert's input, and not its output. So each pick passes as a token of its own."""
    tokens = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(tokens)
    picks = logits.topk(block.top_k).indices
    scaled = tokens[:, None] * scores.gather(1, picks)[..., None]  # [T, k, H]
    routed = block.experts(scaled.flatten(0, 1), picks.reshape(-1, 1))
    return block.shared_expert(tokens) + routed.view(scaled.shape).sum(1, dtype=routed.dtype), logits


def _experts_forward(
    experts: "Llama4TextExperts",
    activate: Activation,
    is_fused: bool,
    tokens: Tensor,
    picks: Tensor | None = None,
    adapters: Adapters = NO_ADAPTERS,
) -> Tensor:
    def stack(name: str) -> Stack:
        adapter = adapters.get(name)
        if adapter and not getattr(experts, "is_transposed", False):  # PEFT took the inputs for the outputs
            adapter = adapter.transposed()
        return Stack(getattr(experts, name), is_transposed=True, adapter=adapter)

    if picks is None:  # the stock block passes a copy of all tokens for each expert in turn
        tokens_per_expert = len(tokens) // experts.num_experts
        picks = torch.arange(len(tokens), device=tokens.device)[:, None] // tokens_per_expert
    weights = torch.ones_like(picks, dtype=torch.float32)
    return run_experts(tokens, picks, weights, stack("gate_up_proj"), stack("down_proj"), activate, is_fused=is_fused)
