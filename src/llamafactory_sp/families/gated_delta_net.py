"""Qwen3-Next and Qwen3.5, most of whose layers are gated delta nets."""

from typing import TYPE_CHECKING, ClassVar, NamedTuple

from torch import Tensor
from torch.nn import functional

from llamafactory_sp.attention.micro_batch import MicroBatchAttention
from llamafactory_sp.attention.recurrent.delta_rule import DeltaInputs
from llamafactory_sp.attention.recurrent.selection import Mixing, RecurrentSpec
from llamafactory_sp.families.convolution import convolve
from llamafactory_sp.families.family import Family

if TYPE_CHECKING:
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet


class _Projections(NamedTuple):
    """What a layer's input projections give. Each is [T/P, channels]."""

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
    return _mix(layer, _Projections(*(part.squeeze(0).flatten(1) for part in parts)), shard_attention)


def _qwen3_5_forward(
    layer: "Qwen3_5GatedDeltaNet", hidden_states: Tensor, *, shard_attention: MicroBatchAttention, **unused: object
) -> Tensor:
    """Replace the forward of a Qwen3.5 layer."""
    query, key, value = layer.in_proj_qkv(hidden_states).split([layer.key_dim, layer.key_dim, layer.value_dim], 2)
    gate = layer.in_proj_z(hidden_states)
    write = layer.in_proj_b(hidden_states)
    decay = layer.in_proj_a(hidden_states)
    parts = (query, key, value, gate, write, decay)
    return _mix(layer, _Projections(*(part.squeeze(0) for part in parts)), shard_attention)


def _mix(
    layer: "Qwen3NextGatedDeltaNet | Qwen3_5GatedDeltaNet", projected: _Projections, attention: MicroBatchAttention
) -> Tensor:
    """Run all of the layer that follows its input projections, and return [1, T/P, hidden]."""
    recurrence = attention.recurrence(projected.value.device)
    parts = (projected.query, projected.key, projected.value)
    query, key, value = convolve(parts, layer.conv1d, layer.activation, recurrence)
    inputs = DeltaInputs(
        query=query.unflatten(1, (-1, layer.head_k_dim)),
        key=key.unflatten(1, (-1, layer.head_k_dim)),
        value=value.unflatten(1, (-1, layer.head_v_dim)),
        write=projected.write.sigmoid(),
        log_decay=-layer.A_log.float().exp() * functional.softplus(projected.decay.float() + layer.dt_bias),
    )
    output = layer.norm(recurrence.delta_rule(inputs).flatten(0, 1), projected.gate.reshape(-1, layer.head_v_dim))
    return layer.out_proj(output.reshape(1, len(value), -1))


class GatedDeltaNet(Family):
    model_types = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
    is_tested = True
    recurrent_forwards: ClassVar = {
        "Qwen3_5GatedDeltaNet": _qwen3_5_forward,
        "Qwen3_5MoeGatedDeltaNet": _qwen3_5_forward,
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
