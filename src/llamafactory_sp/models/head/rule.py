"""How a token's logits become its loss, in plain torch."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor
from torch.nn import functional

from llamafactory_sp.attention.kernels.interface import accumulator_dtype
from llamafactory_sp.families import Family

CHUNK_TOKENS = 512
FUSED_CHUNK_TOKENS = 1536
"""Fused 16-bit logits are never upcast, so this many tokens take the memory of a plain chunk."""


@dataclass(frozen=True, kw_only=True)
class LossRule:
    """The settings that act between the head and a token's loss."""

    scale: float = 1.0
    softcap: float | None = None
    smoothing: float = 0.0
    is_dft: bool = False
    """Dynamic fine-tuning weighs each token's loss by the token's probability."""
    is_fused: bool = False

    def for_decoder(self, decoder: Family) -> Self:
        return replace(self, scale=decoder.logit_scale, softcap=decoder.logit_softcap)

    def scale_and_cap(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        if self.softcap is None:
            return logits
        return (logits / self.softcap).tanh() * self.softcap

    def losses(self, log_probs: Tensor, targets: Tensor) -> Tensor:
        """Return each token's cross-entropy, with label smoothing: [N, V] -> [N]."""
        losses = functional.nll_loss(log_probs, targets, reduction="none")
        if not self.smoothing:
            return losses
        return losses.lerp(-log_probs.mean(-1), self.smoothing)

    def weights(self, losses: Tensor, *, is_evaluation: bool) -> Tensor | int:
        """Return each token's weight: 1, or under dynamic fine-tuning its probability, taken as a constant.

        Evaluation does not weigh. The product also nears 0 as the probability does, so the worst model would look best.
        """
        if self.is_dft and not is_evaluation:
            return losses.detach().neg().exp()
        return 1


class TokenScores:
    """Collects for evaluation each target's cross-entropy, and whether the target was the most likely token."""

    def __init__(self) -> None:
        self.losses: list[Tensor] = []
        self.hits: list[Tensor] = []
        self.divergences: list[Tensor] = []
        """Under distillation, each target's divergence from the teacher."""

    def note(self, logits: Tensor, targets: Tensor, losses: Tensor) -> None:
        """Append the scores of the next chunk of tokens."""
        self.losses.append(losses)
        self.hits.append(logits.argmax(-1) == targets)


def plain_losses(logits: Tensor, targets: Tensor, rule: LossRule, scores: TokenScores | None = None) -> Tensor:
    """Return each token's loss, and leave the gradient to autograd: [N, V] -> [N]."""
    dtype = accumulator_dtype(logits.dtype)
    losses = rule.losses(rule.scale_and_cap(logits).log_softmax(-1, dtype=dtype), targets)
    if scores:
        scores.note(logits, targets, losses)
    return losses * rule.weights(losses, is_evaluation=scores is not None)
