"""The language-model head and its cross-entropy in one, a chunk of tokens at a time. V is the vocabulary's size."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from llamafactory_sp.attention.kernels.interface import accumulator_dtype

CHUNK_TOKENS = 512


@dataclass(frozen=True, kw_only=True)
class LossRule:
    """What happens between the head and a token's loss."""

    scale: float = 1.0
    softcap: float | None = None
    smoothing: float = 0.0

    def shape(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap

    def losses(self, log_probs: Tensor, targets: Tensor) -> Tensor:
        losses = functional.nll_loss(log_probs, targets, reduction="none")
        return losses.lerp(-log_probs.mean(-1), self.smoothing) if self.smoothing else losses


def summed_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, rule: LossRule) -> Tensor:
    """The sum of -log p(target) for `hidden` [N, D] under a linear head. N may be 0, and the graph stays connected."""
    return _SummedLoss.apply(hidden, weight, bias, targets, rule, torch.is_grad_enabled())


def token_losses(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, rule: LossRule) -> Tensor:
    """The same for each token, [N], at the price of computing the logits again in the backward pass."""
    return _TokenLosses.apply(hidden, weight, bias, targets, rule)


def token_losses_through(
    head: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor, rule: LossRule, most_tokens: int
) -> Tensor:
    """For any head, such as one with an adapter. `most_tokens` is the largest N of any rank, so all call it alike."""

    def chunk_losses(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = rule.shape(head(hidden))
        return rule.losses(logits.log_softmax(-1, dtype=accumulator_dtype(logits.dtype)), targets)

    count = max(-(-most_tokens // CHUNK_TOKENS), 1)
    chunks = zip(hidden.tensor_split(count), targets.tensor_split(count), strict=True)
    return torch.cat([checkpoint(chunk_losses, *chunk, use_reentrant=False) for chunk in chunks])


class _SummedLoss(torch.autograd.Function):
    """Every token has the same weight in the loss, so a chunk's gradients are formed while its logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, rule: LossRule, training: bool
    ) -> Tensor:
        wanted = ctx.needs_input_grad[:3] if training else _NO_GRADIENTS
        losses, ctx.grads = _sweep(hidden, weight, bias, targets, rule, _matmul_dtype(weight), wanted)
        return losses.sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in place and let go, since the weight's gradient is as large as the embedding.
        grads = ctx.grads
        del ctx.grads
        return *(None if grad is None else grad.mul_(grad_loss) for grad in grads), None, None, None


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, rule: LossRule
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.rule, ctx.dtype = rule, _matmul_dtype(weight)
        return _sweep(hidden, weight, bias, targets, rule, ctx.dtype, _NO_GRADIENTS)[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        _, grads = _sweep(hidden, weight, bias, targets, ctx.rule, ctx.dtype, ctx.needs_input_grad[:3], grad_losses)
        return *grads, None, None


_NO_GRADIENTS = (False, False, False)


def _matmul_dtype(weight: Tensor) -> torch.dtype:
    device_type = weight.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else weight.dtype


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    rule: LossRule,
    dtype: torch.dtype,
    wanted: tuple[bool, ...],
    token_weights: Tensor | None = None,
) -> tuple[Tensor, list[Tensor | None]]:
    """Each token's loss, and the `wanted` gradients of their weighted sum, accumulated in float32 or wider."""
    wide = accumulator_dtype(dtype)
    grads = grad_hidden, grad_weight, grad_bias = [
        torch.zeros_like(tensor, dtype=wide) if needed and tensor is not None else None
        for tensor, needed in zip((hidden, weight, bias), wanted, strict=True)
    ]
    hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    losses = hidden.new_zeros(len(hidden), dtype=wide)
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(hidden), CHUNK_TOKENS):
            rows = slice(start, start + CHUNK_TOKENS)
            logits = rule.shape(functional.linear(hidden[rows], weight, bias))  # [chunk, V]
            slope = None if rule.softcap is None else 1 - (logits.to(wide) / rule.softcap).square_()
            logits = logits.to(wide)
            log_probs = torch.log_softmax(logits, -1, out=logits)
            losses[rows] = rule.losses(log_probs, targets[rows])
            if not any(wanted):
                continue
            grad_logits = _logit_gradient(log_probs, targets[rows], rule.smoothing)
            grad_logits = (grad_logits if slope is None else grad_logits.mul_(slope)).to(dtype)
            # The factors of whole rows go onto the narrow side, which saves a pass over the logits.
            factors = rule.scale * (torch.ones_like(losses[rows]) if token_weights is None else token_weights[rows])
            if grad_hidden is not None:
                grad_hidden[rows] = (grad_logits @ weight) * factors[:, None]
            if grad_weight is not None:
                weighted = (hidden[rows] * factors[:, None]).to(dtype)
                if dtype == wide:
                    grad_weight.addmm_(grad_logits.T, weighted)
                else:
                    grad_weight += grad_logits.T @ weighted
            if grad_bias is not None:
                grad_bias += factors @ grad_logits.to(wide)
            del logits, log_probs, grad_logits, slope  # before the next chunk's are made
    return losses, grads


def _logit_gradient(log_probs: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Predicted minus wanted probabilities, written over `log_probs`."""
    gradient = log_probs.exp_()
    if smoothing:
        gradient -= smoothing / gradient.shape[-1]
    return gradient.scatter_add_(1, targets[:, None], gradient.new_full((len(targets), 1), smoothing - 1))
