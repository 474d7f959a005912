"""DeepSeek-V3.2, and the models that took over its indexer with another rotary layout."""

from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from llamafactory_sp.attention.indexed.shard import Index
from llamafactory_sp.families.indexers import (
    LatentIndexed,
    Rotation,
    head_weights,
    rotate_halves,
    rotate_neighbours,
    rotated,
)


def _index(
    indexer: Any,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    *,
    rotation: Rotation,
    rotates_end: bool = False,
    **unused: object,
) -> Index:
    """Return the index of a layer whose indexer starts from the low-rank queries of its attention."""
    query = indexer.wq_b(q_resid).view(-1, indexer.n_heads, indexer.head_dim)
    key = indexer.k_norm(indexer.wk(hidden_states).to(indexer.k_norm.weight.dtype))
    key = key.to(query.dtype).view(-1, 1, indexer.head_dim)
    cos, sin = (table.squeeze(0) for table in position_embeddings)
    start = indexer.head_dim - indexer.qk_rope_head_dim if rotates_end else 0
    return Index(
        query=rotated(query, cos, sin, rotation, start),
        weights=head_weights(indexer, hidden_states),
        key=rotated(key, cos, sin, rotation, start).squeeze(1),
    )


class DeepseekV32(LatentIndexed):
    model_types = ("deepseek_v32", "axk2", "glm_moe_dsa", "dots3_note_text", "dots3_note")
    indexers: ClassVar = {
        "DeepseekV32Indexer": partial(_index, rotation=rotate_halves),
        "AXK2Indexer": partial(_index, rotation=rotate_halves),
        "GlmMoeDsaIndexer": partial(_index, rotation=rotate_neighbours),
        "Dots3NoteTextIndexer": partial(_index, rotation=rotate_neighbours),
    }


class Hy4(LatentIndexed):
    """Hy4, whose indexed attention has sinks."""

    model_types = ("hy_v4", "hy_v4_vl")
    has_exact_sdpa = False  # SDPA has no sinks
    indexers: ClassVar = {
        "HYV4VLIndexer": partial(_index, rotation=rotate_neighbours, rotates_end=True),
        "HYV4Indexer": partial(_index, rotation=rotate_neighbours, rotates_end=True),
    }
