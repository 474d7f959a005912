"""Olmo Hybrid, most of whose layers are gated delta nets."""

from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from llamafactory_sp.attention.micro_batch import MicroBatchAttention
from llamafactory_sp.families.gated_delta_net import GatedDeltaNet, Projections, mix

if TYPE_CHECKING:
    from transformers.models.olmo_hybrid.modeling_olmo_hybrid import OlmoHybridGatedDeltaNet


def _forward(
    layer: "OlmoHybridGatedDeltaNet", hidden_states: Tensor, *, shard_attention: MicroBatchAttention, **unused: object
) -> Tensor:
    """Replace the layer's forward, for one shard: [1, T/P, hidden] -> [1, T/P, hidden]."""
    projected = Projections(
        query=layer.q_proj(hidden_states),
        key=layer.k_proj(hidden_states),
        value=layer.v_proj(hidden_states),
        gate=layer.g_proj(hidden_states),
        write=layer.b_proj(hidden_states),
        decay=layer.a_proj(hidden_states),
    )
    return layer.o_proj(mix(layer, projected, layer.o_norm, shard_attention, doubles_writes=layer.allow_neg_eigval))


class OlmoHybrid(GatedDeltaNet):
    model_types = ("olmo_hybrid",)
    recurrent_forwards: ClassVar = {"OlmoHybridGatedDeltaNet": _forward}
