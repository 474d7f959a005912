"""The language-model head and its cross-entropy in one, a chunk of tokens at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from llamafactory_sp.attention.kernels.interface import accumulator_dtype

CHUNK_TOKENS = 512


def summed_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float = 0.0
) -> Tensor:
    """The sum of -log p(target) for `hidden` [N, D] under a linear head. N may be 0, and the graph stays connected."""
    return _FusedHead.apply(hidden, weight, bias, targets, smoothing, torch.is_grad_enabled())


class _FusedHead(torch.autograd.Function):
    """Every token has the same weight in the loss, so a chunk's gradients are formed while its logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float, training: bool
    ) -> Tensor:
        device_type, wide = hidden.device.type, accumulator_dtype(weight.dtype)
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else weight.dtype
        grads = grad_hidden, grad_weight, grad_bias = [
            torch.zeros_like(tensor, dtype=wide) if training and needed and tensor is not None else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        loss = hidden.new_zeros((), dtype=wide)
        with torch.autocast(device_type, enabled=False):
            for start in range(0, len(hidden), CHUNK_TOKENS):
                rows = slice(start, start + CHUNK_TOKENS)
                log_probs = functional.linear(hidden[rows], weight, bias).log_softmax(-1, dtype=wide)  # [chunk, V]
                loss += (1 - smoothing) * functional.nll_loss(log_probs, targets[rows], reduction="sum")
                if smoothing:
                    loss -= smoothing * log_probs.mean(-1).sum()
                if all(grad is None for grad in grads):
                    continue
                grad_logits = _logit_gradient(log_probs, targets[rows], smoothing).to(dtype)
                if grad_hidden is not None:
                    grad_hidden[rows] = grad_logits @ weight
                if grad_weight is not None and dtype == wide:
                    grad_weight.addmm_(grad_logits.T, hidden[rows])
                elif grad_weight is not None:
                    grad_weight += grad_logits.T @ hidden[rows]
                if grad_bias is not None:
                    grad_bias += grad_logits.sum(0, dtype=wide)
        ctx.grads = grads
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in place and let go, since the weight's gradient is as large as the embedding.
        grads = ctx.grads
        del ctx.grads
        return *(None if grad is None else grad.mul_(grad_loss) for grad in grads), None, None, None


def _logit_gradient(log_probs: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Predicted minus wanted probabilities, written over `log_probs`."""
    gradient = log_probs.exp_()
    if smoothing:
        gradient -= smoothing / gradient.shape[-1]
    return gradient.scatter_add_(1, targets[:, None], gradient.new_full((len(targets), 1), smoothing - 1))
