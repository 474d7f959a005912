"""Qwen3-Next and Qwen3.5, most of whose layers are gated delta nets."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from llamafactory_sp.attention.micro_batch import MicroBatchAttention
from llamafactory_sp.attention.recurrent.delta_rule import DeltaInputs
from llamafactory_sp.attention.recurrent.selection import Mixing, RecurrentSpec
from llamafactory_sp.families.convolution import convolved
from llamafactory_sp.families.family import Family

if TYPE_CHECKING:
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

_Projections = tuple[Tensor, Tensor, Tensor, Tensor]
"""Queries, keys and values as one, the output's gate, the strength of writing, and the decay."""


def _qwen3_next(
    layer: "Qwen3NextGatedDeltaNet", hidden_states: Tensor, *, shard_attention: MicroBatchAttention, **unused: object
) -> Tensor:
    *qkv, gate, write, decay = layer.fix_query_key_value_ordering(
        layer.in_proj_qkvz(hidden_states), layer.in_proj_ba(hidden_states)
    )
    return _mix(layer, (torch.cat([part.flatten(2) for part in qkv], 2), gate, write, decay), shard_attention)


def _qwen3_5(
    layer: "Qwen3_5GatedDeltaNet", hidden_states: Tensor, *, shard_attention: MicroBatchAttention, **unused: object
) -> Tensor:
    qkv, gate = layer.in_proj_qkv(hidden_states), layer.in_proj_z(hidden_states)
    return _mix(layer, (qkv, gate, layer.in_proj_b(hidden_states), layer.in_proj_a(hidden_states)), shard_attention)


def _mix(
    layer: "Qwen3NextGatedDeltaNet | Qwen3_5GatedDeltaNet", projections: _Projections, attention: MicroBatchAttention
) -> Tensor:
    qkv, gate, write, decay = (tensor.squeeze(0) for tensor in projections)
    recurrence = attention.recurrence(qkv.device)
    mixed = convolved(qkv, layer.conv1d, layer.activation, recurrence)
    query, key, value = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], 1)
    query, key = (part.unflatten(1, (-1, layer.head_k_dim)) for part in (query, key))
    log_decay = -layer.A_log.float().exp() * functional.softplus(decay.float() + layer.dt_bias)
    inputs = DeltaInputs(query, key, value.unflatten(1, (-1, layer.head_v_dim)), write.sigmoid(), log_decay)
    output = layer.norm(recurrence.delta_rule(inputs).flatten(0, 1), gate.reshape(-1, layer.head_v_dim))
    return layer.out_proj(output.reshape(1, len(qkv), -1))


class GatedDeltaNet(Family):
    model_types = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
    is_tested = True
    recurrent_forwards = dict.fromkeys(("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet"), _qwen3_5) | {
        "Qwen3NextGatedDeltaNet": _qwen3_next
    }

    @property
    def recurrence(self) -> RecurrentSpec:
        text = self.text
        heads = text.linear_num_value_heads, text.linear_num_key_heads
        widths = text.linear_key_head_dim, text.linear_value_head_dim
        return RecurrentSpec(text.linear_conv_kernel_dim, Mixing.DELTA_RULE, *heads, *widths)
