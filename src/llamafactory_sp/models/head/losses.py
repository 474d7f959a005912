"""Running the head and the loss a chunk of tokens at a time, so that the logits of all tokens never exist at once."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from llamafactory_sp.attention.kernels.interface import accumulator_dtype, matmul_dtype
from llamafactory_sp.devices.self_check import require_agreement_with_gradients
from llamafactory_sp.models.chunking import split_evenly
from llamafactory_sp.models.head.cross_entropy import fused_cross_entropy, plain_cross_entropy
from llamafactory_sp.models.head.rule import CHUNK_TOKENS, FUSED_CHUNK_TOKENS, LossRule, TokenScores, plain_losses
from llamafactory_sp.models.head.soft_targets import SoftTargets

_NO_GRADIENTS = (False, False, False)


def summed_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    rule: LossRule,
    counts: Tensor | None = None,
    scores: TokenScores | None = None,
    soft_targets: SoftTargets | None = None,
) -> Tensor:
    """Return the sum of -log p(target) for `hidden` [N, D] under a linear head.

    Each target enters `counts` [N] times, or once. N may be 0, and the graph then stays connected. `scores` is for
    passes without gradients. With `soft_targets`, the distillation loss takes the place of -log p(target).
    """
    return _SummedLoss.apply(hidden, weight, bias, targets, rule, counts, scores, soft_targets, torch.is_grad_enabled())


def token_losses(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    rule: LossRule,
    scores: TokenScores | None = None,
) -> Tensor:
    """Return -log p(target) for each token, [N]. The backward pass computes the logits a second time."""
    return _TokenLosses.apply(hidden, weight, bias, targets, rule, scores)


def token_losses_through(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    targets: Tensor,
    rule: LossRule,
    most_tokens: int,
    scores: TokenScores | None = None,
    soft_targets: SoftTargets | None = None,
) -> Tensor:
    """Return each token's loss under any head, such as one with an adapter.

    `most_tokens` is the largest N of any rank, so that all ranks call the head equally often.
    """

    def chunk_losses(hidden: Tensor, start: int) -> Tensor:
        tokens = slice(start, start + len(hidden))
        logits = head(hidden)
        if soft_targets:
            return _DistilledLosses.apply(logits, tokens, targets[tokens], rule, scores, soft_targets)
        return plain_losses(logits, targets[tokens], rule, scores)

    chunks = split_evenly(hidden, max(math.ceil(most_tokens / CHUNK_TOKENS), 1))
    starts = accumulate(map(len, chunks[:-1]), initial=0)
    return torch.cat(
        [checkpoint(chunk_losses, *chunk, use_reentrant=False) for chunk in zip(chunks, starts, strict=True)]
    )


class _DistilledLosses(torch.autograd.Function):
    """Gives autograd the gradient of the distillation loss, for logits that came from any head."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        tokens: slice,
        targets: Tensor,
        rule: LossRule,
        scores: TokenScores | None,
        soft_targets: SoftTargets,
    ) -> Tensor:
        gradient = logits.clone()
        losses = soft_targets.losses(gradient, tokens, targets, rule, ctx.needs_input_grad[0], scores)
        ctx.save_for_backward(gradient)
        ctx.scale = rule.scale
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        return gradient * (ctx.scale * grad_losses[:, None]), None, None, None, None, None


class _SummedLoss(torch.autograd.Function):
    """Each token's weight in the loss is known, so a chunk's gradients are formed while its logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        rule: LossRule,
        counts: Tensor | None,
        scores: TokenScores | None,
        soft_targets: SoftTargets | None,
        is_grad_enabled: bool,
    ) -> Tensor:
        wanted = ctx.needs_input_grad[:3] if is_grad_enabled else _NO_GRADIENTS
        dtype = matmul_dtype(weight.device, weight.dtype)
        token_weights = counts
        ctx.largest_weight = None
        if counts is not None and dtype == torch.float16:
            # A large weight would overflow in these products, which no loss scale reaches.
            ctx.largest_weight = functional.pad(counts.abs(), (0, 1), value=1).max()
            token_weights = counts / ctx.largest_weight
        losses, ctx.grads = _run_chunks(
            hidden, weight, bias, targets, rule, dtype, wanted, token_weights, scores, soft_targets
        )
        if counts is None:
            return losses.sum()
        return (losses * counts).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        # They are scaled in place and released, since the weight's gradient is as large as the embedding.
        grads = ctx.grads
        del ctx.grads
        if ctx.largest_weight is not None:
            grad_loss = grad_loss * ctx.largest_weight
        for grad in grads:
            if grad is not None:
                grad.mul_(grad_loss)
        return *grads, None, None, None, None, None, None


class _TokenLosses(torch.autograd.Function):
    """Each token's weight is known only in the backward pass, so that pass goes over the chunks again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        rule: LossRule,
        scores: TokenScores | None,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.rule = rule
        ctx.dtype = matmul_dtype(weight.device, weight.dtype)
        losses, _ = _run_chunks(hidden, weight, bias, targets, rule, ctx.dtype, _NO_GRADIENTS, scores=scores)
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:3]
        _, grads = _run_chunks(hidden, weight, bias, targets, ctx.rule, ctx.dtype, wanted, grad_losses)
        return *grads, None, None, None


def _run_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    rule: LossRule,
    dtype: torch.dtype,
    wanted: tuple[bool, ...],
    token_weights: Tensor | None = None,
    scores: TokenScores | None = None,
    soft_targets: SoftTargets | None = None,
) -> tuple[Tensor, list[Tensor | None]]:
    """Return each token's loss, and the gradients of the losses' weighted sum for `hidden`, `weight` and `bias`.

    `wanted` says which of those three gradients to compute. Products run in `dtype`, and sums in at least float32.
    """
    sum_dtype = accumulator_dtype(dtype)
    wants_hidden, wants_weight, wants_bias = wanted
    grad_hidden = torch.zeros_like(hidden, dtype=sum_dtype) if wants_hidden else None
    grad_weight = torch.zeros_like(weight, dtype=sum_dtype) if wants_weight else None
    grad_bias = torch.zeros_like(bias, dtype=sum_dtype) if wants_bias and bias is not None else None
    hidden = hidden.to(dtype)
    weight = weight.to(dtype)
    if bias is not None:
        bias = bias.to(dtype)
    losses = hidden.new_zeros(len(hidden), dtype=sum_dtype)
    cross_entropy = fused_cross_entropy if rule.is_fused else plain_cross_entropy
    chunk_size = FUSED_CHUNK_TOKENS if rule.is_fused and dtype != sum_dtype else CHUNK_TOKENS

    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(hidden), chunk_size):
            tokens = slice(start, start + chunk_size)
            logits = functional.linear(hidden[tokens], weight, bias)  # [chunk_size, V]
            if soft_targets:
                unweighted = soft_targets.losses(logits, tokens, targets[tokens], rule, any(wanted), scores)
            else:
                unweighted = cross_entropy(logits, targets[tokens, None], rule, any(wanted))
                if scores:
                    scores.note(logits, targets[tokens], unweighted)
            rule_weights = rule.weights(unweighted, is_evaluation=scores is not None)
            losses[tokens] = unweighted * rule_weights

            grad_logits = logits  # the loss has overwritten them
            # Each token's factor multiplies a [chunk_size, D] tensor, which saves a pass over the logits.
            factors = torch.full_like(unweighted, rule.scale) * rule_weights
            if token_weights is not None:
                factors *= token_weights[tokens]
            if grad_hidden is not None:
                grad_hidden[tokens] = (grad_logits @ weight) * factors[:, None]
            if grad_weight is not None:
                _add_product(grad_weight, grad_logits.T, (hidden[tokens] * factors[:, None]).to(dtype), rule.is_fused)
            if grad_bias is not None:
                grad_bias += factors @ grad_logits.to(sum_dtype)
            del logits, grad_logits  # before the next chunk's are allocated
    return losses, [grad_hidden, grad_weight, grad_bias]


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_fused: bool) -> None:
    """Add `left @ right` to `total` in place."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif is_fused and total.is_cuda:  # only CUDA can add a 16-bit product straight into float32
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


def check_fused_head(hidden: Tensor, vocabulary_size: int, rule: LossRule) -> None:
    """Raise if the fused loss or its gradients differ from the plain ones."""
    hidden = (hidden[:, :64] / 8).requires_grad_()  # the compiled code never sees this width
    weight = hidden.new_empty(vocabulary_size, hidden.shape[1]).normal_().requires_grad_()
    targets = torch.randint(vocabulary_size, (len(hidden),), device=hidden.device)
    ours = summed_loss(hidden, weight, None, targets, replace(rule, is_fused=True))
    plain = summed_loss(hidden, weight, None, targets, replace(rule, is_fused=False))
    require_agreement_with_gradients(ours, plain, (hidden, weight), hidden.dtype)
