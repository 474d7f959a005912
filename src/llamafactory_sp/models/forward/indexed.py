"""Running a stock layer with indexed attention on a shard.

Its own `forward` still projects, rotates and gates. Three things in it are replaced, since they would grow as length x
length or with the expanded keys: the indexer's `forward`, the mask that is built from its picks, and `expand_kv`.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from llamafactory_sp.attention.indexed.interface import PickRule
from llamafactory_sp.attention.indexed.shard import Index
from llamafactory_sp.attention.kernels.interface import Qkv
from llamafactory_sp.attention.micro_batch import MicroBatchAttention
from llamafactory_sp.families import index_function
from llamafactory_sp.models.forward.reach import Unshardable
from llamafactory_sp.models.internals import global_used_by, with_global_replaced
from llamafactory_sp.models.memory.kept_products import keeping_nothing

_MASK_BUILDER = "build_attention_mask_from_topk"

IsOnShard = Callable[[], bool]
"""Tells whether the model is running on a shard, and not in its ordinary `forward`."""


def connect_indexed_layer(layer: nn.Module, rule: PickRule, is_on_shard: IsOnShard) -> None:
    """Give the attention module of a decoder layer our indexer, and keep it from building what we do not need."""
    # Of a module that PEFT trains in full there are two copies, in a wrapper that passes their attributes on.
    for attention in [module for module in layer.modules() if "indexer" in dir(module)]:
        _replace_mask_builder(attention, is_on_shard)
        _replace_expansion(attention, is_on_shard)
        _replace_indexer(attention, rule, is_on_shard)


def attend_to_picks(
    attention: Any,
    inputs: Qkv,
    picks: Tensor,
    shard_attention: MicroBatchAttention,
    *,
    scale: float,
    sinks: Tensor | None,
) -> Tensor:
    """Return the attention of an indexed layer. If it has latent keys and values, `inputs` holds them unexpanded."""
    query, key, value = inputs
    shard_attention.callers.add(attention)
    indexing = shard_attention.indexing(query.device)
    if not hasattr(attention, "expand_kv"):
        return indexing.attend(query, torch.cat([key.to(value.dtype), value], dim=-1), picks, scale, sinks=sinks)
    # The projection of the identity is the matrix itself, whatever adapter, quantisation or sharding the module has.
    identity = torch.eye(value.shape[-1], dtype=value.dtype, device=value.device)
    with keeping_nothing():
        expansion = attention.kv_b_proj(identity).T.unflatten(0, (query.shape[1], -1))
    return indexing.attend(query, key, picks, scale, expansion=expansion, sinks=sinks)


def _either(
    is_on_shard: IsOnShard, ours: Callable[..., object], stock: Callable[..., object], /, *args: Any, **kwargs: Any
) -> object:
    chosen = ours if is_on_shard() else stock
    return chosen(*args, **kwargs)


def _replace_indexer(attention: Any, rule: PickRule, is_on_shard: IsOnShard) -> None:
    if attention.indexer is None:  # the layer takes the picks of an earlier one
        return
    copies = {module: index for module in attention.indexer.modules() if (index := index_function(module))}
    if not copies:
        raise Unshardable("an indexer of its own")
    for indexer, index in copies.items():
        ours = partial(_pick, attention, partial(index, indexer), rule)
        indexer.forward = partial(_either, is_on_shard, ours, indexer.forward)


def _replace_mask_builder(attention: nn.Module, is_on_shard: IsOnShard) -> None:
    """Give the module a copy of its code that builds no mask on a shard. It may have a copy with fused RoPE already."""
    forward: Any = attention.forward
    code = inspect.unwrap(forward.__func__)  # the wrappers only accept old names of arguments
    builder = partial(_either, is_on_shard, _no_mask, global_used_by(code, _MASK_BUILDER))
    attention.forward = MethodType(with_global_replaced(code, _MASK_BUILDER, builder), attention)


def _no_mask(*unused: object, **more_unused: object) -> None:
    """Stand in for the mask, as our attention reads the picks themselves."""


def _replace_expansion(attention: Any, is_on_shard: IsOnShard) -> None:
    if not hasattr(attention, "expand_kv"):
        return
    if any(name.endswith("bias") for name, _ in attention.kv_b_proj.named_parameters()):
        raise Unshardable("a bias in kv_b_proj, such as that of lora_bias")
    attention.expand_kv = partial(_either, is_on_shard, _unexpanded, attention.expand_kv)


def _unexpanded(latent: Tensor, rotated_key: Tensor) -> tuple[Tensor, Tensor]:
    """Return the one latent head [1, 1, T/P, D] as the key and the value."""
    return torch.cat([latent, rotated_key.to(latent.dtype)], dim=-1), latent


def _pick(
    attention: nn.Module,
    index: Callable[..., Index],
    rule: PickRule,
    *,
    hidden_states: Tensor,
    shard_attention: MicroBatchAttention,
    **kwargs: object,
) -> Tensor:
    """Replace an indexer's forward. The picks [T/P, S] are rows of our table, so only our attention can read them."""

    def compute() -> Tensor:
        # A recomputation skips these products, which would put the layer's other products out of count.
        with torch.no_grad(), keeping_nothing():
            return shard_attention.indexing(hidden_states.device).pick(index(hidden_states, **kwargs), rule)

    has_backward = hidden_states.requires_grad or any(weight.requires_grad for weight in attention.parameters())
    return shard_attention.picks(attention, compute, has_backward=has_backward)
