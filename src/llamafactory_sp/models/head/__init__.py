"""The language-model head and its cross-entropy in one, a chunk of tokens at a time.

In shapes, N counts the labelled tokens, D is the hidden size, and V is the size of the vocabulary.
"""

from llamafactory_sp.models.head.losses import (
    CHUNK_TOKENS,
    FUSED_CHUNK_TOKENS,
    check_fused_head,
    summed_loss,
    token_losses,
    token_losses_through,
)
from llamafactory_sp.models.head.rule import LossRule, TokenScores, plain_losses

__all__ = [
    "CHUNK_TOKENS",
    "FUSED_CHUNK_TOKENS",
    "LossRule",
    "TokenScores",
    "check_fused_head",
    "plain_losses",
    "summed_loss",
    "token_losses",
    "token_losses_through",
]
