"""Qwen3-Next and Qwen3.5, most of whose layers are gated delta nets."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from llamafactory_sp.attention.exchange import HeadShares, pick_heads
from llamafactory_sp.attention.micro_batch import MicroBatchAttention
from llamafactory_sp.attention.recurrent import along_samples
from llamafactory_sp.families.family import Family


def _gated_delta_net(
    layer: Any, hidden_states: Tensor, *, shard_attention: MicroBatchAttention, **unused: object
) -> Tensor:
    widths = [layer.key_dim, layer.key_dim, layer.value_dim]
    heads = [layer.num_k_heads, layer.num_k_heads, layer.num_v_heads]
    if hasattr(layer, "in_proj_qkvz"):  # Qwen3-Next
        *qkv, gate, write, decay = layer.fix_query_key_value_ordering(
            layer.in_proj_qkvz(hidden_states), layer.in_proj_ba(hidden_states)
        )
    else:
        qkv = _by_head(layer.in_proj_qkv(hidden_states), -1, widths, heads)
        gate, write, decay = (project(hidden_states) for project in (layer.in_proj_z, layer.in_proj_b, layer.in_proj_a))
    log_decay = -layer.A_log.float().exp() * functional.softplus(decay.float() + layer.dt_bias)
    assert layer.conv1d.bias is None
    filters = _by_head(layer.conv1d.weight[:, 0], 0, widths, heads)
    inputs = [tensor[0] for tensor in (*qkv, write.sigmoid(), log_decay)]
    output = along_samples(partial(_delta_rule, layer, filters), inputs, layer.num_v_heads, shard_attention)
    output = layer.norm(output.flatten(0, 1), gate.reshape(-1, layer.head_v_dim))
    return layer.out_proj(output.view(*hidden_states.shape[:2], -1))


def _by_head(qkv: Tensor, dim: int, widths: list[int], heads: list[int]) -> list[Tensor]:
    return [part.unflatten(dim, (count, -1)) for part, count in zip(qkv.split(widths, dim), heads, strict=True)]


def _delta_rule(layer: Any, filters: list[Tensor], shares: HeadShares, rank: int, *inputs: Tensor) -> Tensor:
    *qkv, write, log_decay = inputs
    weight = torch.cat([of_heads[shares.of(rank, len(of_heads))].flatten(0, 1) for of_heads in filters])
    if not write.shape[1]:  # fewer heads than ranks; the graph must still reach everything
        return qkv[2] + weight.sum().to(qkv[2].dtype)
    # The model's own module has chosen between flash-linear-attention, causal-conv1d and plain torch.
    kernels = sys.modules[type(layer).__module__]
    channels = [part.flatten(1) for part in qkv]
    mixed = kernels.causal_conv1d_fn(torch.cat(channels, 1).T[None], weight, None, activation=layer.activation)
    parts = mixed.transpose(1, 2).split([part.shape[1] for part in channels], -1)
    query, key, value = (part.reshape(1, *like.shape) for part, like in zip(parts, qkv, strict=True))
    if keys := shares.kv_head_of_each_head(rank, layer.num_k_heads):
        query, key = pick_heads(query, keys), pick_heads(key, keys)
    output, _ = kernels.torch_chunk_gated_delta_rule(
        query, key, value, g=log_decay[None], beta=write[None], use_qk_l2norm_in_kernel=True
    )
    return output[0]


class GatedDeltaNet(Family):
    model_types = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
    is_tested = True
    recurrent_forwards = dict.fromkeys(
        ("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet"), _gated_delta_net
    )
