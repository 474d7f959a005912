"""How far a student's distribution is from its teacher's, for one chunk of logits.

As in cross_entropy.py, the gradient is written over the student's logits, and lacks the factor `rule.scale`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llamafactory_sp.attention.kernels.interface import accumulator_dtype
from llamafactory_sp.devices.compiling import compiled
from llamafactory_sp.devices.self_check import require_agreement
from llamafactory_sp.models.head.rule import FUSED_CHUNK_TOKENS, LossRule

PLAIN_BLOCK_TOKENS = 32
"""Plain torch makes several float32 copies of the logits, so it takes this few tokens at a time."""
_NO_TOKEN = -1e30
"""The logit of a row that only pads the vocabulary. It is finite, so that differences between two of them are."""


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """The settings of the distillation loss."""

    num_tokens: int
    """The first rows of both heads that stand for tokens. Both distributions are over these alone."""
    beta: float = 0.0
    """0 is KL(teacher || student), 1 is the reverse, and between them lies the generalised Jensen-Shannon."""
    temperature: float = 1.0
    cross_entropy_share: float = 0.0
    is_fused: bool = False


class Scored(NamedTuple):
    """The two parts of each token's loss, each [N]."""

    divergences: Tensor
    cross_entropies: Tensor


def score_chunk(
    logits: Tensor,
    teacher_logits: Tensor,
    targets: Tensor,
    rule: LossRule,
    teacher_rule: LossRule,
    divergence: Divergence,
    wants_gradient: bool,
) -> Scored:
    """Compare `logits` [N, V] with the teacher's, whose V may differ. `targets` [N, 1] are for the cross-entropy."""
    settings = (rule, teacher_rule, divergence, wants_gradient)
    target_logits = logits.gather(1, targets)
    if divergence.is_fused:
        return Scored(*_compare_in_one_kernel(logits, teacher_logits, targets, target_logits, *settings))
    by_block = []
    for start in range(0, max(len(logits), 1), PLAIN_BLOCK_TOKENS):
        block = slice(start, start + PLAIN_BLOCK_TOKENS)
        by_block.append(
            _compare_in_place(logits[block], teacher_logits[block], targets[block], target_logits[block], *settings)
        )
    return Scored(*map(torch.cat, zip(*by_block, strict=True)))


def _compare_in_place(
    logits: Tensor,
    teacher_logits: Tensor,
    targets: Tensor,
    target_logits: Tensor,
    rule: LossRule,
    teacher_rule: LossRule,
    divergence: Divergence,
    wants_gradient: bool,
) -> tuple[Tensor, Tensor]:
    dtype = accumulator_dtype(logits.dtype)
    width = logits.shape[-1]
    if teacher_logits.shape[-1] != width:  # negative padding cuts
        teacher_logits = functional.pad(teacher_logits, (0, width - teacher_logits.shape[-1]))
    capped = rule.scale_and_cap(logits.to(dtype))
    teacher = _softened_log_probs(teacher_rule.scale_and_cap(teacher_logits.to(dtype)), divergence)
    student = _softened_log_probs(capped, divergence)
    divergences, gradient = _divergences_and_gradient(student, teacher, divergence.beta)

    # The cross-entropy is that of plain fine-tuning: over the whole head, and without the temperature.
    maximum = capped.amax(-1, keepdim=True)
    log_total = (capped - maximum).exp().sum(-1, keepdim=True).log()
    cross_entropies = log_total + (maximum - rule.scale_and_cap(target_logits.to(dtype)))

    if wants_gradient:
        share = divergence.cross_entropy_share
        if share or divergence.temperature != 1:
            gradient = gradient * ((1 - share) / divergence.temperature)
        if share:
            is_target = torch.arange(width, device=logits.device) == targets
            gradient = gradient + share * ((capped - maximum - log_total).exp() - is_target.to(dtype))
        if rule.softcap is not None:
            gradient = gradient * (1 - (capped / rule.softcap).square())
        logits.copy_(gradient)
    return divergences, cross_entropies[:, 0]


_compare_in_one_kernel = compiled(_compare_in_place)


def _softened_log_probs(logits: Tensor, divergence: Divergence) -> Tensor:
    """Return the log-probabilities of the tokens at the temperature."""
    width = logits.shape[-1]
    if divergence.temperature != 1:
        logits = logits / divergence.temperature
    if divergence.num_tokens < width:
        is_token = torch.arange(width, device=logits.device) < divergence.num_tokens
        logits = logits.where(is_token, _NO_TOKEN)
    return logits.log_softmax(-1)


def _divergences_and_gradient(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Take log-probabilities [N, V], and return the divergences [N] and their gradient for the student's logits."""
    if beta == 0:
        teacher_probs = teacher.exp()
        divergences = (teacher_probs * (teacher - student)).sum(-1)
        # This is 1. It makes the kernel finish its sums before it writes, and so need no copy of the gradient.
        total = teacher_probs.sum(-1, keepdim=True)
        return divergences, student.exp() * total - teacher_probs
    if beta == 1:
        return _kl_from_student(student, teacher)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    from_teacher = (teacher.exp() * (teacher - mixture)).sum(-1)
    # The mixture minimises this sum, so its own dependence on the student adds nothing to the gradient.
    from_student, gradient = _kl_from_student(student, mixture)
    return beta * from_teacher + (1 - beta) * from_student, (1 - beta) * gradient


def _kl_from_student(student: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Return KL(student || other), and its gradient with `other` held constant."""
    probs = student.exp()
    log_ratios = student - other
    divergences = (probs * log_ratios).sum(-1)
    return divergences, probs * (log_ratios - divergences[:, None])


def check_fused_divergence(
    divergence: Divergence, rules: Sequence[LossRule], widths: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    """Raise if the fused form differs from the plain one. `rules` and `widths` are the student's and the teacher's."""
    rule, teacher_rule = rules
    count = FUSED_CHUNK_TOKENS if device.type == "cuda" else 24  # a GPU's code is tuned for the first count it meets
    logits, teacher_logits = (3 * torch.randn(count, width, dtype=dtype, device=device) for width in widths)
    targets = torch.randint(divergence.num_tokens, (count, 1), device=device)

    def results(*, is_fused: bool) -> list[Tensor]:
        gradient = logits.clone()
        settings = replace(divergence, is_fused=is_fused)
        return [*score_chunk(gradient, teacher_logits, targets, rule, teacher_rule, settings, True), gradient]

    require_agreement(results(is_fused=True), results(is_fused=False), dtype)
