"""The language-model head and its loss in one, a chunk of tokens at a time.

In shapes, N counts the labelled tokens, D is the hidden size, and V is the size of the vocabulary.
"""

from llamafactory_sp.models.head.divergence import PLAIN_BLOCK_TOKENS, Divergence, check_fused_divergence
from llamafactory_sp.models.head.losses import check_fused_head, summed_loss, token_losses, token_losses_through
from llamafactory_sp.models.head.rule import CHUNK_TOKENS, FUSED_CHUNK_TOKENS, LossRule, TokenScores, plain_losses
from llamafactory_sp.models.head.soft_targets import SoftTargets

__all__ = [
    "CHUNK_TOKENS",
    "FUSED_CHUNK_TOKENS",
    "PLAIN_BLOCK_TOKENS",
    "Divergence",
    "LossRule",
    "SoftTargets",
    "TokenScores",
    "check_fused_divergence",
    "check_fused_head",
    "plain_losses",
    "summed_loss",
    "token_losses",
    "token_losses_through",
]
