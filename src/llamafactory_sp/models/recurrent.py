"""Layers that mix tokens through a state. Each rank runs the whole of every split sample for a share of the heads.

Another kind of layer needs an entry in `_FORWARDS`: project locally, and hand `along_samples` its recurrence.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from llamafactory_sp.attention.exchange import HeadShares, pick_heads
from llamafactory_sp.attention.micro_batch import MicroBatchAttention

Recurrence = Callable[..., Tensor]
"""Takes the head shares, which of them this is, and one sample's tensors [T, heads, ...]."""


def connect_recurrent_layers(model: Any) -> None:
    for module in model.modules():
        if forward := _FORWARDS.get(type(module).__name__):
            module.forward = MethodType(forward, module)
            module.register_forward_pre_hook(_check_still_ours)


def _check_still_ours(module: Any, inputs: Any) -> None:
    """The stock forward would take the same arguments, and be wrong without a word."""
    assert getattr(module.forward, "__func__", None) is _FORWARDS[type(module).__name__], "the forward was replaced"


def along_samples(
    recurrence: Recurrence, inputs: Sequence[Tensor], heads: int, attention: MicroBatchAttention
) -> Tensor:
    plan, group = attention.plan, attention.group
    assert not plan.branches
    whole_lengths = [len(rows) for rows in plan.whole_rows(group.rank)]
    split, *whole = zip(*(tensor.split([plan.ring_length, *whole_lengths]) for tensor in inputs), strict=True)
    outputs = [recurrence(HeadShares(heads, 1), 0, *sample) for sample in whole]
    if plan.ring_length:
        exchange, shares = attention.exchange_over_group(inputs[0].device), HeadShares(heads, group.size)
        mine = exchange.scatter_differentiably(split, shares)  # [T/P, H, ...] -> [T, H/P, ...]
        lengths = [len(rows) * group.size for rows in plan.split_rows]
        samples = zip(*(tensor.split(lengths) for tensor in mine), strict=True)
        output = torch.cat([recurrence(shares, group.rank, *sample) for sample in samples])
        outputs.insert(0, exchange.gather_differentiably(output, shares))
    return torch.cat(outputs)


def _gated_delta_net(
    layer: Any, hidden_states: Tensor, *, shard_attention: MicroBatchAttention, **unused: Any
) -> Tensor:
    widths = [layer.key_dim, layer.key_dim, layer.value_dim]
    heads = [layer.num_k_heads, layer.num_k_heads, layer.num_v_heads]
    if hasattr(layer, "in_proj_qkvz"):  # Qwen3-Next
        *qkv, gate, write, decay = layer.fix_query_key_value_ordering(
            layer.in_proj_qkvz(hidden_states), layer.in_proj_ba(hidden_states)
        )
    else:
        qkv = [
            part.unflatten(-1, (count, -1))
            for part, count in zip(layer.in_proj_qkv(hidden_states).split(widths, -1), heads, strict=True)
        ]
        gate, write, decay = (project(hidden_states) for project in (layer.in_proj_z, layer.in_proj_b, layer.in_proj_a))
    log_decay = -layer.A_log.float().exp() * functional.softplus(decay.float() + layer.dt_bias)
    assert layer.conv1d.bias is None
    filters = [
        part.unflatten(0, (count, -1))
        for part, count in zip(layer.conv1d.weight[:, 0].split(widths), heads, strict=True)
    ]
    inputs = [tensor[0] for tensor in (*qkv, write.sigmoid(), log_decay)]
    output = along_samples(partial(_delta_rule, layer, filters), inputs, layer.num_v_heads, shard_attention)
    output = layer.norm(output.flatten(0, 1), gate.reshape(-1, layer.head_v_dim))
    return layer.out_proj(output.view(*hidden_states.shape[:2], -1))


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
    if keys := shares.key_of_each_head(rank, layer.num_k_heads):
        query, key = pick_heads(query, keys), pick_heads(key, keys)
    output, _ = kernels.torch_chunk_gated_delta_rule(
        query, key, value, g=log_decay[None], beta=write[None], use_qk_l2norm_in_kernel=True
    )
    return output[0]


_FORWARDS = dict.fromkeys(
    ("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet"), _gated_delta_net
)
