"""The language-model head and its cross-entropy in one, a chunk of tokens at a time. V is the vocabulary's size."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from llamafactory_sp.attention.kernels.interface import accumulator_dtype, matmul_dtype
from llamafactory_sp.devices.compiling import compiled
from llamafactory_sp.devices.self_check import require_agreement_with_gradients
from llamafactory_sp.families import Family
from llamafactory_sp.models.chunking import split_evenly

CHUNK_TOKENS = 512
FUSED_CHUNK_TOKENS = 1536
"""In 16 bits. Fused logits are never widened, so this many tokens take the memory of a plain chunk."""


@dataclass(frozen=True, kw_only=True)
class LossRule:
    """What happens between the head and a token's loss."""

    scale: float = 1.0
    softcap: float | None = None
    smoothing: float = 0.0
    is_dft: bool = False
    is_fused: bool = False

    def for_decoder(self, decoder: Family) -> Self:
        return replace(self, scale=decoder.logit_scale, softcap=decoder.logit_softcap)

    def shape(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap

    def losses(self, log_probs: Tensor, targets: Tensor) -> Tensor:
        losses = functional.nll_loss(log_probs, targets, reduction="none")
        return losses.lerp(-log_probs.mean(-1), self.smoothing) if self.smoothing else losses

    def weights(self, losses: Tensor, *, is_scored: bool) -> Tensor | int:
        """Dynamic fine-tuning weighs a token by its probability, taken as a constant.

        Not in evaluation: the product also nears 0 as that probability does, so the worst model would look best.
        """
        return losses.detach().neg().exp() if self.is_dft and not is_scored else 1


class TokenScores:
    """Notes for evaluation each target's cross-entropy, and whether it was the most likely token."""

    def __init__(self) -> None:
        self.losses: list[Tensor] = []
        self.hits: list[Tensor] = []

    def note(self, logits: Tensor, targets: Tensor, losses: Tensor) -> None:
        """For one chunk after another."""
        self.losses.append(losses)
        self.hits.append(logits.argmax(-1) == targets)


def plain_losses(logits: Tensor, targets: Tensor, rule: LossRule, scores: TokenScores | None = None) -> Tensor:
    """Each token's, through autograd."""
    losses = rule.losses(rule.shape(logits).log_softmax(-1, dtype=accumulator_dtype(logits.dtype)), targets)
    if scores:
        scores.note(logits, targets, losses)
    return losses * rule.weights(losses, is_scored=bool(scores))


def summed_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    rule: LossRule,
    counts: Tensor | None = None,
    scores: TokenScores | None = None,
) -> Tensor:
    """The sum of -log p(target) for `hidden` [N, D] under a linear head. N may be 0, and the graph stays connected.

    Each target enters `counts` [N] times, or once. `scores` is for passes without gradients.
    """
    return _SummedLoss.apply(hidden, weight, bias, targets, rule, counts, scores, torch.is_grad_enabled())


def token_losses(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    rule: LossRule,
    scores: TokenScores | None = None,
) -> Tensor:
    """The same for each token, [N], at the price of computing the logits again in the backward pass."""
    return _TokenLosses.apply(hidden, weight, bias, targets, rule, scores)


def token_losses_through(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    targets: Tensor,
    rule: LossRule,
    most_tokens: int,
    scores: TokenScores | None = None,
) -> Tensor:
    """For any head, such as one with an adapter. `most_tokens` is the largest N of any rank, so all call it alike."""

    def chunk_losses(hidden: Tensor, targets: Tensor) -> Tensor:
        return plain_losses(head(hidden), targets, rule, scores)

    count = max(-(-most_tokens // CHUNK_TOKENS), 1)
    chunks = zip(split_evenly(hidden, count), split_evenly(targets, count), strict=True)
    return torch.cat([checkpoint(chunk_losses, *chunk, use_reentrant=False) for chunk in chunks])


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
        training: bool,
    ) -> Tensor:
        wanted = ctx.needs_input_grad[:3] if training else _NO_GRADIENTS
        dtype = matmul_dtype(weight.device, weight.dtype)
        losses, ctx.grads = _sweep(hidden, weight, bias, targets, rule, dtype, wanted, counts, scores)
        return (losses if counts is None else losses * counts).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in place and let go, since the weight's gradient is as large as the embedding.
        grads = ctx.grads
        del ctx.grads
        return *(None if grad is None else grad.mul_(grad_loss) for grad in grads), *[None] * 5


class _TokenLosses(torch.autograd.Function):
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
        ctx.rule, ctx.dtype = rule, matmul_dtype(weight.device, weight.dtype)
        return _sweep(hidden, weight, bias, targets, rule, ctx.dtype, _NO_GRADIENTS, scores=scores)[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        _, grads = _sweep(hidden, weight, bias, targets, ctx.rule, ctx.dtype, ctx.needs_input_grad[:3], grad_losses)
        return *grads, None, None, None


_NO_GRADIENTS = (False, False, False)


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    rule: LossRule,
    dtype: torch.dtype,
    wanted: tuple[bool, ...],
    token_weights: Tensor | None = None,
    scores: TokenScores | None = None,
) -> tuple[Tensor, list[Tensor | None]]:
    """Each token's loss, and the `wanted` gradients of their weighted sum, accumulated in float32 or wider."""
    wide = accumulator_dtype(dtype)
    grads = grad_hidden, grad_weight, grad_bias = [
        torch.zeros_like(tensor, dtype=wide) if needed and tensor is not None else None
        for tensor, needed in zip((hidden, weight, bias), wanted, strict=True)
    ]
    hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    losses = hidden.new_zeros(len(hidden), dtype=wide)
    score = _fused_scores if rule.is_fused else _plain_scores
    chunk = FUSED_CHUNK_TOKENS if rule.is_fused and dtype != wide else CHUNK_TOKENS
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(hidden), chunk):
            tokens = slice(start, start + chunk)
            logits = functional.linear(hidden[tokens], weight, bias)  # [chunk, V]
            unweighted = score(logits, targets[tokens, None], rule, any(wanted))
            if scores:
                scores.note(logits, targets[tokens], unweighted)
            losses[tokens] = unweighted * (weights := rule.weights(unweighted, is_scored=bool(scores)))
            # The factors of each token go onto the narrow side, which saves a pass over the logits.
            factors = torch.full_like(unweighted, rule.scale) * weights
            factors *= 1 if token_weights is None else token_weights[tokens]
            if grad_hidden is not None:
                grad_hidden[tokens] = (logits @ weight) * factors[:, None]
            if grad_weight is not None:
                _add_product(grad_weight, logits.T, (hidden[tokens] * factors[:, None]).to(dtype), rule.is_fused)
            if grad_bias is not None:
                grad_bias += factors @ logits.to(wide)
            del logits  # before the next chunk's are made
    return losses, grads


def _plain_scores(logits: Tensor, targets: Tensor, rule: LossRule, wants_gradient: bool) -> Tensor:
    """Each token's loss. The gradient, but for `rule.scale`, is written over `logits`. `targets` is [N, 1]."""
    wide = rule.shape(logits).to(accumulator_dtype(logits.dtype))
    slope = None if rule.softcap is None else 1 - (wide / rule.softcap).square_()
    losses = rule.losses(torch.log_softmax(wide, -1, out=wide), targets[:, 0])
    if wants_gradient:
        gradient = wide.exp_()
        if rule.smoothing:
            gradient -= rule.smoothing / gradient.shape[-1]
        gradient.scatter_add_(1, targets, gradient.new_full(targets.shape, rule.smoothing - 1))
        logits.copy_(gradient if slope is None else gradient.mul_(slope))
    return losses


def _fused_scores(logits: Tensor, targets: Tensor, rule: LossRule, wants_gradient: bool) -> Tensor:
    """The same, with no widened copy of the logits."""
    return _score_in_place(logits, targets, logits.gather(1, targets), rule, wants_gradient)


@compiled
def _score_in_place(
    logits: Tensor, targets: Tensor, target_logits: Tensor, rule: LossRule, wants_gradient: bool
) -> Tensor:
    """One kernel reads a token's logits twice: once for their log-sum-exp, and once to write the gradient."""
    dtype = accumulator_dtype(logits.dtype)
    size = logits.shape[-1]
    wide = rule.shape(logits.to(dtype))
    # In this form the compiler finds the maximum and the sum in one pass.
    maximum = wide.amax(-1, keepdim=True)
    log_total = (wide - maximum).exp().sum(-1, keepdim=True).log()
    expected = rule.shape(target_logits.to(dtype))
    if rule.smoothing:
        expected = expected.lerp(wide.mean(-1, keepdim=True), rule.smoothing)
    losses = log_total + (maximum - expected)
    if wants_gradient:
        is_target = torch.arange(size, device=logits.device) == targets
        wanted = is_target.to(dtype) * (1 - rule.smoothing) + rule.smoothing / size
        slope = 1 if rule.softcap is None else 1 - (wide / rule.softcap).square()
        logits.copy_(((wide - maximum - log_total).exp() - wanted) * slope)
    return losses[:, 0]


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_fused: bool) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif is_fused and total.is_cuda:  # which alone can add a 16-bit product straight into float32
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


def check_fused_head(hidden: Tensor, vocabulary_size: int, rule: LossRule) -> None:
    hidden = (hidden[:, :64] / 8).requires_grad_()  # the compiled code never sees this width
    weight = hidden.new_empty(vocabulary_size, hidden.shape[1]).normal_().requires_grad_()
    targets = torch.randint(vocabulary_size, (len(hidden),), device=hidden.device)
    ours, plain = (summed_loss(hidden, weight, None, targets, replace(rule, is_fused=one)) for one in (True, False))
    require_agreement_with_gradients(ours, plain, (hidden, weight), hidden.dtype)
