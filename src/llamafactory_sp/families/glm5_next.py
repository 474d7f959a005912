"""GLM-5.3, which has Kimi delta attention, and an indexer that picks pools of tokens."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from llamafactory_sp.attention.indexed.shard import Index
from llamafactory_sp.families.indexers import LatentIndexed, head_weights
from llamafactory_sp.families.kimi_delta import KimiDelta, kimi_delta_forward


def _index(indexer: Any, hidden_states: Tensor, q_resid: Tensor, **unused: object) -> Index:
    def pool(members: Tensor) -> Tensor:
        """Average each channel over the pool's tokens, with weights from their gates and their places."""
        keys, gates = members.chunk(2, dim=-1)
        shares = (gates.float() + indexer.index_kpool_compress_ape.float()).softmax(dim=1)
        return (shares.to(keys.dtype) * keys).sum(dim=1)

    key = indexer.k_norm(indexer.wk(hidden_states))
    gate = functional.linear(hidden_states, indexer.index_kpool_compress_gate)
    return Index(
        query=indexer.wq_b(q_resid).view(-1, indexer.n_heads, indexer.head_dim),
        weights=head_weights(indexer, hidden_states),
        key=torch.cat([key, gate], dim=-1).squeeze(0),
        pool=pool,
    )


class Glm5Next(LatentIndexed, KimiDelta):
    model_types = ("glm5_next",)
    indexers: ClassVar = {"Glm5NextTextIndexer": _index}
    recurrent_forwards: ClassVar = {"Glm5NextTextLinearAttention": kimi_delta_forward}

    @property
    def inexact_features(self) -> list[str]:
        features = super().inexact_features
        if self.indexed_layers and self.pool_size > 1 and not self.text.index_kpool_always_select_tail:
            # Stock's softmax over no picks spreads evenly over all tokens, and so over later ones too.
            features.append("first tokens that attend to later ones (index_kpool_always_select_tail is false)")
        return features
