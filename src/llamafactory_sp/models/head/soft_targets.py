"""What a teacher's pass leaves for the student's head: enough to form the teacher's logits a chunk at a time."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from llamafactory_sp.attention.kernels.interface import accumulator_dtype, matmul_dtype
from llamafactory_sp.models.anatomy import is_plain_head
from llamafactory_sp.models.head.divergence import Divergence, Scored, score_chunk
from llamafactory_sp.models.head.rule import LossRule, TokenScores


class SoftTargets:
    """A teacher's distributions for the targets of one shard, held as its last hidden states and its head.

    The teacher's pass calls `record`, and the student's `losses`. It is no dataclass, because FSDP2 copies those.
    """

    scored: Scored
    """Both parts of each target's loss, once the student's pass has run."""

    def __init__(self, divergence: Divergence, *, is_teacher_sharded: bool = False) -> None:
        self.divergence = divergence
        self._is_teacher_sharded = is_teacher_sharded

    def record(self, head: nn.Module, to_logits: Callable[[Tensor], Tensor], hidden: Tensor, rule: LossRule) -> None:
        """Keep the teacher's `hidden` [N, D] and its head. Call this while the head's weights are gathered."""
        weight, bias = (head.weight, head.bias) if is_plain_head(head) else _as_linear(to_logits, hidden)
        dtype = matmul_dtype(weight.device, weight.dtype)
        # ZeRO-3 and FSDP2 free a gathered weight as soon as its module returns.
        copies = self._is_teacher_sharded and is_plain_head(head)
        self._weight = weight.detach().to(dtype, copy=copies)
        self._bias = None if bias is None else bias.detach().to(dtype, copy=copies)
        self._hidden = hidden.to(dtype)
        self._rule = rule
        self.scored = Scored(*hidden.new_zeros(2, len(hidden), dtype=accumulator_dtype(dtype)))

    def losses(
        self,
        logits: Tensor,
        tokens: slice,
        targets: Tensor,
        rule: LossRule,
        wants_gradient: bool,
        scores: TokenScores | None = None,
    ) -> Tensor:
        """Return the losses of the student's `logits` for these of the shard's targets. The gradient overwrites them.

        `scores` gets both parts of the loss, and is for passes without gradients.
        """
        teacher_logits = functional.linear(self._hidden[tokens], self._weight, self._bias)  # [N, the teacher's V]
        scored = score_chunk(
            logits, teacher_logits, targets[:, None], rule, self._rule, self.divergence, wants_gradient
        )
        self.scored.divergences[tokens] = scored.divergences
        self.scored.cross_entropies[tokens] = scored.cross_entropies
        if scores:
            scores.note(logits, targets, scored.cross_entropies)
            scores.divergences.append(scored.divergences)
        return scored.divergences.lerp(scored.cross_entropies, self.divergence.cross_entropy_share)


def _as_linear(to_logits: Callable[[Tensor], Tensor], hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias of a head inside an adapter's wrapper, from its logits for the unit vectors."""
    width = hidden.shape[1]
    unit_vectors_and_zero = torch.eye(width + 1, width, dtype=hidden.dtype, device=hidden.device)
    logits = to_logits(unit_vectors_and_zero)  # [D + 1, V]
    bias = logits[-1]
    return logits[:-1].sub_(bias).T, bias
