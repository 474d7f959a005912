"""Mistral Large 4, some of whose indexed layers have no rotary positions, or reuse an earlier layer's keys."""

from collections.abc import MutableMapping
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from llamafactory_sp.attention.indexed.shard import Index
from llamafactory_sp.families.indexers import LatentIndexed, head_weights, rotate_neighbours, rotated

_Latents = tuple[Tensor, ...]


def _index(
    indexer: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    position_ids: Tensor,
    **unused: object,
) -> Index:
    query = indexer.wq_b(indexer.q_input_norm(hidden_states)).unflatten(-1, (indexer.n_heads, indexer.head_dim))
    query = indexer.softmax_scaling(query, position_ids, head_dim_first=False).squeeze(0)
    key = indexer.k_norm(indexer.wk(hidden_states)).view(-1, 1, indexer.head_dim)
    if indexer.use_rope:
        cos, sin = (table.squeeze(0) for table in position_embeddings)
        query = rotated(query, cos, sin, rotate_neighbours)
        key = rotated(key, cos, sin, rotate_neighbours)
    return Index(query, head_weights(indexer, hidden_states), key.squeeze(1))


class _SlotOfSource:
    """Files the shared keys under the number of the layer that computes them.

    Stock has one slot for all rotary layers and one for the others, which each source overwrites. A recomputation
    comes after the last of them, and would read that one's keys.
    """

    def __init__(self, shared: MutableMapping[str, _Latents], source: int) -> None:
        self._shared = shared
        self._name = f"layer {source}"

    def __getitem__(self, stock_name: str) -> _Latents:
        return self._shared[self._name]

    def __setitem__(self, stock_name: str, latents: _Latents) -> None:
        self._shared[self._name] = latents


def _with_slot_of(
    source: int, attention: nn.Module, inputs: tuple[object, ...], kwargs: dict[str, Any]
) -> tuple[tuple[object, ...], dict[str, Any]]:
    """Make an attention module share its keys through `_SlotOfSource` on a shard. This is a forward pre-hook."""
    if "shard_attention" not in kwargs:
        return inputs, kwargs
    return inputs, kwargs | {"shared_kv_states": _SlotOfSource(kwargs["shared_kv_states"], source)}


class MistralLarge4(LatentIndexed):
    model_types = ("mistral_large4",)
    keeps_logit_rule = True
    has_learned_frequencies = True
    indexers: ClassVar = {"MistralLarge4TextIndexer": _index}

    def rotated_dim(self, number: int) -> int:
        uses_rope = self.text.no_rope_layers[number]  # despite its name
        return super().rotated_dim(number) if uses_rope else 0

    def adapt(self, layers: nn.ModuleList) -> None:
        latest_sources: dict[bool, int] = {}
        for number, layer in enumerate(layers):
            attention: Any = layer.self_attn
            uses_rope = bool(attention.use_rope)
            if attention.store_full_length_kv:
                latest_sources[uses_rope] = number
            if uses_rope in latest_sources:
                hook = partial(_with_slot_of, latest_sources[uses_rope])
                attention.register_forward_pre_hook(hook, with_kwargs=True)
