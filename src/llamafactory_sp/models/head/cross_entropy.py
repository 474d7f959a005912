"""The cross-entropy of one chunk of logits, with its gradient written over them to save memory.

Both forms take logits [N, V] and targets [N, 1], and return losses [N]. The gradient lacks the factor `rule.scale`.
"""

import torch
from torch import Tensor

from llamafactory_sp.attention.kernels.interface import accumulator_dtype
from llamafactory_sp.devices.compiling import compiled
from llamafactory_sp.models.head.rule import LossRule


def plain_cross_entropy(logits: Tensor, targets: Tensor, rule: LossRule, wants_gradient: bool) -> Tensor:
    """Compute the losses in plain torch. One float32 buffer holds the logits, then their log-softmax and gradient."""
    buffer = rule.scale_and_cap(logits).to(accumulator_dtype(logits.dtype))
    softcap_slope = None
    if rule.softcap is not None:
        softcap_slope = 1 - (buffer / rule.softcap).square_()
    log_probs = torch.log_softmax(buffer, -1, out=buffer)
    losses = rule.losses(log_probs, targets[:, 0])
    if not wants_gradient:
        return losses

    # The gradient is the softmax minus the smoothed one-hot target.
    gradient = log_probs.exp_()
    if rule.smoothing:
        gradient -= rule.smoothing / gradient.shape[-1]
    gradient.scatter_add_(1, targets, gradient.new_full(targets.shape, rule.smoothing - 1))
    if softcap_slope is not None:
        gradient.mul_(softcap_slope)
    logits.copy_(gradient)
    return losses


def fused_cross_entropy(logits: Tensor, targets: Tensor, rule: LossRule, wants_gradient: bool) -> Tensor:
    """Compute the losses in one compiled kernel, which makes no float32 copy of the logits."""
    return _score_in_place(logits, targets, logits.gather(1, targets), rule, wants_gradient)


@compiled
def _score_in_place(
    logits: Tensor, targets: Tensor, target_logits: Tensor, rule: LossRule, wants_gradient: bool
) -> Tensor:
    """The kernel reads a token's logits twice: once for their log-sum-exp, and once to write the gradient."""
    dtype = accumulator_dtype(logits.dtype)
    vocabulary_size = logits.shape[-1]
    capped = rule.scale_and_cap(logits.to(dtype))
    # In this form the compiler finds the maximum and the sum in one pass.
    maximum = capped.amax(-1, keepdim=True)
    log_total = (capped - maximum).exp().sum(-1, keepdim=True).log()
    expected_logit = rule.scale_and_cap(target_logits.to(dtype))
    if rule.smoothing:
        expected_logit = expected_logit.lerp(capped.mean(-1, keepdim=True), rule.smoothing)
    losses = log_total + (maximum - expected_logit)
    if wants_gradient:
        is_target = torch.arange(vocabulary_size, device=logits.device) == targets
        target_probs = is_target.to(dtype) * (1 - rule.smoothing) + rule.smoothing / vocabulary_size
        softcap_slope = 1 if rule.softcap is None else 1 - (capped / rule.softcap).square()
        logits.copy_(((capped - maximum - log_total).exp() - target_probs) * softcap_slope)
    return losses[:, 0]
