"""Qwen4, which has gated delta nets, and an indexer that picks pools of tokens."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from llamafactory_sp.attention.indexed.interface import IndexedSpec, PickRule, SparseHeads
from llamafactory_sp.attention.indexed.shard import Index
from llamafactory_sp.families.gated_delta_net import GatedDeltaNet, gated_delta_net_forward
from llamafactory_sp.families.indexers import TINY_INDEX_HEADS, rotate_halves, rotated, tiny_rule
from llamafactory_sp.families.ngram_embeddings import connect_ngram_embeddings

_CLASS_PREFIXES = ("Qwen4Text", "Qwen4MoeText", "Qwen4ExpText")


def _index(indexer: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **unused: object) -> Index:
    index_dim = indexer.index_head_dim

    def pool(members: Tensor) -> Tensor:
        """Average the pool's keys, and rotate the result to the position of its first token."""
        mean = members[..., :index_dim].float().mean(dim=1).to(key.dtype)
        first_cos, first_sin = members[:, 0, index_dim:].chunk(2, dim=-1)
        return rotated(indexer.k_layernorm(mean)[:, None], first_cos, first_sin, rotate_halves).squeeze(1)

    heads = indexer.index_qk_proj(hidden_states).view(hidden_states.shape[1], -1, index_dim)
    query = indexer.q_layernorm(heads[:, :-1])
    key = heads[:, -1]
    cos, sin = (table.squeeze(0) for table in position_embeddings)
    return Index(
        query=rotated(query, cos, sin, rotate_halves),
        weights=query.new_ones(query.shape[:2]),
        key=torch.cat([key, cos, sin], dim=-1),
        pool=pool,
    )


class Qwen4(GatedDeltaNet):
    model_types = ("qwen4_text", "qwen4_moe_text", "qwen4_exp_text")
    indexers: ClassVar = {f"{prefix}QSAIndexer": _index for prefix in _CLASS_PREFIXES}
    recurrent_forwards: ClassVar = {f"{prefix}GatedDeltaNet": gated_delta_net_forward for prefix in _CLASS_PREFIXES}

    @property
    def inexact_features(self) -> list[str]:
        # transformers checks these settings itself, unless all of them are missing.
        if self.indexed_layers and self.text.indexer_budget is None:
            return ["indexed layers without an indexer_budget"]
        return []

    def indexed_spec(self, number: int) -> IndexedSpec:
        text = self.text
        return IndexedSpec(
            heads=SparseHeads(self.head_shapes[number], is_latent=False),
            rule=PickRule(text.indexer_budget, text.indexer_compress_ratio),
            num_index_heads=text.indexer_n_heads,
            index_dim=text.indexer_head_dim,
        )

    def shrink(self) -> None:
        text = self.text
        if getattr(text, "ple_layer_ids", None):
            # Their gate is a square root, which near zero magnifies the rounding of all layers before it.
            text.ple_layer_ids = [text.layer_types.index("linear_attention") + 1]
        if text.indexer_budget is None:
            return
        rule = tiny_rule(text.indexer_compress_ratio)
        text.indexer_budget = rule.budget
        text.indexer_compress_ratio = rule.pool_size
        text.indexer_n_heads = TINY_INDEX_HEADS

    def adapt(self, layers: nn.ModuleList) -> None:
        for layer in layers:
            if getattr(layer, "ple", None) is not None:
                connect_ngram_embeddings(layer.ple)
