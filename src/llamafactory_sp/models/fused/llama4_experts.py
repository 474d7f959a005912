"""Llama 4's experts on their own tokens only. Its stock code runs every expert on every token, mostly on zeros."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from llamafactory_sp.models.fused.expert_activation import Activation, weighted_activation
from llamafactory_sp.models.fused.experts import Matrices, run_experts

if TYPE_CHECKING:
    from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe


def fused_llama4_forward(module: nn.Module) -> Callable[..., object] | None:
    """Return a `forward` for Llama 4's block of experts, or for the experts inside it. They only work together."""
    if type(module).__name__ == "Llama4TextMoe":
        return partial(_block_forward, cast("Llama4TextMoe", module))
    if type(module).__name__ == "Llama4TextExperts":
        experts = cast("Llama4TextExperts", module)
        return partial(_experts_forward, experts, weighted_activation(partial(_gated, experts)))
    return None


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


def _experts_forward(experts: "Llama4TextExperts", activate: Activation, tokens: Tensor, picks: Tensor) -> Tensor:
    matrices = Matrices(experts.gate_up_proj, experts.down_proj, is_transposed=True)
    return run_experts(tokens, picks, torch.ones_like(picks, dtype=torch.float32), matrices, activate)
