"""What the families with indexed attention have in common."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from llamafactory_sp.attention.indexed.interface import IndexedSpec, PickRule, SparseHeads
from llamafactory_sp.attention.kernels.interface import HeadShape
from llamafactory_sp.families.family import Family

Rotation = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Rotates heads [T, H, R] by the tables cos and sin [T, 1, R / 2]."""
TINY_INDEX_HEADS = 24
"""With fewer heads, the relu leaves scores of exactly zero, and stock transformers breaks ties in no fixed way."""
_TINY_BUDGET = 8
_TINY_POOL_SIZE = 4


def rotate_halves(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each value of the first half together with its counterpart in the second."""
    first, second = heads.chunk(2, dim=-1)
    return _rotate_pairs(first, second, cos, sin)


def rotate_neighbours(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each even value together with the next. That reorders the values, of queries and keys alike."""
    return _rotate_pairs(heads[..., 0::2], heads[..., 1::2], cos, sin)


def _rotate_pairs(first: Tensor, second: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def rotated(heads: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation, start: int = 0) -> Tensor:
    """Return heads [T, H, D] with R values rotated from `start` on, by transformers' tables [T, R]."""
    width = cos.shape[-1]
    before, to_rotate, after = heads.tensor_split([start, start + width], dim=-1)
    middle = rotation(to_rotate, cos[:, None, : width // 2], sin[:, None, : width // 2])
    return torch.cat([before, middle.to(heads.dtype), after], dim=-1)


def head_weights(indexer: Any, hidden_states: Tensor) -> Tensor:
    """Return the weight [T, H] of each head in a token's scores."""
    stored = indexer.weights_proj.weight
    # It may be held in float32. If it is quantised, stock transformers casts its input to the integers of the codes.
    if stored.is_floating_point():
        hidden_states = hidden_states.to(stored.dtype)
    return indexer.weights_proj(hidden_states).squeeze(0)


def tiny_rule(pool_size: int) -> PickRule:
    """Return the rule of a shrunk model, under which even a short sample sees more tokens than it may pick."""
    pool_size = min(pool_size, _TINY_POOL_SIZE)
    return PickRule(_TINY_BUDGET - _TINY_BUDGET % pool_size, pool_size)


class LatentIndexed(Family):
    """A decoder whose indexed layers have DeepSeek's latent attention."""

    model_types: ClassVar[tuple[str, ...]] = ()
    is_tested = True

    @property
    def pool_size(self) -> int:
        return self._setting("index_kpool") or 1

    @property
    def inexact_features(self) -> list[str]:
        if self.indexed_layers and self.text.index_topk < self.pool_size:
            return [f"an indexer that picks nothing (index_topk={self.text.index_topk})"]
        return []

    def indexed_spec(self, number: int) -> IndexedSpec:
        text = self.config_of_layer(number)
        shape = HeadShape(text.num_attention_heads, 1, text.kv_lora_rank + self.rotated_dim(number), text.kv_lora_rank)
        indexer_types = self._setting("indexer_types")
        return IndexedSpec(
            heads=SparseHeads(shape, is_latent=True),
            rule=PickRule(text.index_topk, self.pool_size),
            num_index_heads=text.index_n_heads,
            index_dim=text.index_head_dim,
            has_indexer=not indexer_types or indexer_types[number] != "shared",
        )

    def shrink(self) -> None:
        super().shrink()
        text = self.text
        rule = tiny_rule(self.pool_size)
        text.index_topk = rule.budget
        if rule.pool_size > 1:
            text.index_kpool = rule.pool_size
        text.index_n_heads = TINY_INDEX_HEADS
        text.num_key_value_heads = text.num_attention_heads

    def rotated_dim(self, number: int) -> int:
        """Return how many values of a layer's keys are rotated."""
        return self.config_of_layer(number).qk_rope_head_dim
