"""Qwen3-Next and Qwen3.5, most of whose layers are gated delta nets."""

from typing import TYPE_CHECKING, ClassVar, NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from llamafactory_sp.attention.micro_batch import MicroBatchAttention
from llamafactory_sp.attention.recurrent.delta_rule import DeltaInputs
from llamafactory_sp.attention.recurrent.selection import Mixing, RecurrentSpec
from llamafactory_sp.families.convolution import convolve
from llamafactory_sp.families.family import Family

if TYPE_CHECKING:
    from transformers.models.olmo_hybrid.modeling_olmo_hybrid import OlmoHybridGatedDeltaNet
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet


class Projections(NamedTuple):
    """What a layer's input projections give. Each is [1, T/P, channels]."""

    query: Tensor
    key: Tensor
    value: Tensor
    gate: Tensor
    write: Tensor
    decay: Tensor


def _qwen3_next_forward(
    layer: "Qwen3NextGatedDeltaNet", hidden_states: Tensor, *, shard_attention: MicroBatchAttention, **unused: object
) -> Tensor:
    """Replace the forward of a Qwen3-Next layer, whose two projections interleave their parts by head."""
    parts = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden_states), layer.in_proj_ba(hidden_states))
    projected = Projections(*(part.flatten(2) for part in parts))
    return layer.out_proj(mix(layer, projected, layer.norm, shard_attention))


def gated_delta_net_forward(
    layer: "Qwen3_5GatedDeltaNet", hidden_states: Tensor, *, shard_attention: MicroBatchAttention, **unused: object
) -> Tensor:
    """Replace the forward of a layer that has the parts of Qwen3.5's, for one shard."""
    query, key, value = layer.in_proj_qkv(hidden_states).split([layer.key_dim, layer.key_dim, layer.value_dim], 2)
    gate = layer.in_proj_z(hidden_states)
    write = layer.in_proj_b(hidden_states)
    decay = layer.in_proj_a(hidden_states)
    projected = Projections(query, key, value, gate, write, decay)
    return layer.out_proj(mix(layer, projected, layer.norm, shard_attention))


def mix(
    layer: "Qwen3NextGatedDeltaNet | Qwen3_5GatedDeltaNet | OlmoHybridGatedDeltaNet",
    projected: Projections,
    norm: nn.Module,
    attention: MicroBatchAttention,
    *,
    doubles_writes: bool = False,
) -> Tensor:
    """Run all that lies between the layer's input projections and its output projection: -> [1, T/P, H x V]."""
    projected = Projections(*(part.squeeze(0) for part in projected))
    recurrence = attention.recurrence(projected.value.device)
    parts = (projected.query, projected.key, projected.value)
    query, key, value = convolve(parts, layer.conv1d, layer.activation, recurrence)
    write = projected.write.sigmoid()
    inputs = DeltaInputs(
        query=query.unflatten(1, (-1, layer.head_k_dim)),
        key=key.unflatten(1, (-1, layer.head_k_dim)),
        value=value.unflatten(1, (-1, layer.head_v_dim)),
        write=2 * write if doubles_writes else write,
        log_decay=-layer.A_log.float().exp() * functional.softplus(projected.decay.float() + layer.dt_bias),
    )
    output = norm(recurrence.delta_rule(inputs).flatten(0, 1), projected.gate.reshape(-1, inputs.value.shape[2]))
    return output.reshape(1, len(value), -1)


class GatedDeltaNet(Family):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
    is_tested = True
    recurrent_forwards: ClassVar = {
        "Qwen3_5GatedDeltaNet": gated_delta_net_forward,
        "Qwen3_5MoeGatedDeltaNet": gated_delta_net_forward,
        "Qwen3NextGatedDeltaNet": _qwen3_next_forward,
    }

    @property
    def recurrence(self) -> RecurrentSpec:
        text = self.text
        return RecurrentSpec(
            convolution_width=text.linear_conv_kernel_dim,
            rule=Mixing.DELTA_RULE,
            heads=text.linear_num_value_heads,
            groups=text.linear_num_key_heads,
            key_width=text.linear_key_head_dim,
            value_width=text.linear_value_head_dim,
        )
