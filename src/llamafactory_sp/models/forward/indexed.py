"""Running a stock layer with indexed attention on a shard.

Its own `forward` still projects, rotates and gates. Three things in it are replaced, since they would grow as length x
length or with the expanded keys: the indexer's `forward`, the mask that is built from its picks, and `expand_kv`.
"""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from llamafactory_sp.attention.indexed.interface import PickRule
from llamafactory_sp.attention.indexed.shard import Index
from llamafactory_sp.attention.kernels.interface import Qkv
from llamafactory_sp.attention.micro_batch import MicroBatchAttention
from llamafactory_sp.errors import UserError
from llamafactory_sp.families import decoder_of, index_function
from llamafactory_sp.models.anatomy import decoder_layers
from llamafactory_sp.models.forward.masks import ATTENTION_NAME
from llamafactory_sp.models.forward.reach import Unshardable
from llamafactory_sp.models.internals import with_global_replaced
from llamafactory_sp.models.memory.kept_products import keeping_nothing

_MASK_BUILDER = "build_attention_mask_from_topk"


def connect_indexed_layers(model: PreTrainedModel) -> None:
    """Give the attention of each indexed layer our indexer, and keep it from building what we do not need."""
    specs = decoder_of(model.config).indexed_layers
    sources_of_shared_picks = {number for number, later in pairwise(specs) if not specs[later].has_indexer}
    for number, spec in specs.items():
        # Of a module that PEFT trains in full there are two copies, in a wrapper that passes their attributes on.
        attentions = [module for module in decoder_layers(model)[number].modules() if "indexer" in dir(module)]
        for attention in attentions:
            _connect_attention(attention, spec.rule)
            if number not in sources_of_shared_picks:
                attention.register_forward_hook(_without_picks)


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
    expansion = _expansion_matrix(attention.kv_b_proj, value).unflatten(0, (query.shape[1], -1))
    return indexing.attend(query, key, picks, scale, expansion=expansion, sinks=sinks)


def _is_on_shard(config: PreTrainedConfig) -> bool:
    """Return whether the model is running on a shard, and not in its ordinary `forward`."""
    return config._attn_implementation == ATTENTION_NAME


def _either(
    attention: Any, ours: Callable[..., object], stock: Callable[..., object], /, *args: Any, **kwargs: Any
) -> object:
    chosen = ours if _is_on_shard(attention.config) else stock
    return chosen(*args, **kwargs)


def _connect_attention(attention: Any, rule: PickRule) -> None:
    attention.forward = partial(_either, attention, partial(_without_mask, attention.forward), attention.forward)
    if hasattr(attention, "expand_kv"):
        attention.expand_kv = partial(_either, attention, _unexpanded, attention.expand_kv)
    if attention.indexer is None:  # the layer takes the picks of an earlier one
        return
    copies = {module: index for module in attention.indexer.modules() if (index := index_function(module))}
    if not copies:
        raise Unshardable("an indexer of its own")
    for indexer, index in copies.items():
        ours = partial(_pick, attention, partial(index, indexer), rule)
        indexer.forward = partial(_either, attention, ours, indexer.forward)


def _without_picks(attention: Any, inputs: object, outputs: tuple[object, ...]) -> tuple[object, ...]:
    """Drop the picks that some types return as a third value, whether or not the next layer takes them.

    That layer's checkpoint would hold them on the device, even if checkpoints are offloaded. This is a forward hook.
    """
    if _is_on_shard(attention.config) and len(outputs) == 3:
        return (*outputs[:2], None)
    return outputs


def _without_mask(forward: Any, /, *args: object, **kwargs: object) -> object:
    """Run a copy of an attention module's `forward` that builds no mask. Our attention reads the picks themselves.

    The copy is made for each call, in microseconds, since one that was kept would not survive pickling.
    """
    code = inspect.unwrap(forward.__func__)  # the wrappers only accept old names of arguments
    copy = with_global_replaced(code, _MASK_BUILDER, lambda *_, **__: None)
    return copy(forward.__self__, *args, **kwargs)


def _expansion_matrix(projection: nn.Module, latent: Tensor) -> Tensor:
    """Return the matrix [outputs, C] of `kv_b_proj`, whatever adapter, quantisation or sharding the module has."""
    # A program may add an adapter at any time, so this is checked on every call.
    if any(name.endswith("bias") for name, _ in projection.named_parameters()):
        raise UserError(
            "The adapter gives kv_b_proj a bias, which indexed attention cannot fold into its queries. "
            "Make the adapter without lora_bias, or leave kv_b_proj out of its targets."
        )
    identity = torch.eye(latent.shape[-1], dtype=latent.dtype, device=latent.device)
    with keeping_nothing():
        return projection(identity).T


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
