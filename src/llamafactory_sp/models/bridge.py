"""Connecting one model instance to our attention and our loss. Other models in the process are left alone."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from llamafactory_sp.attention.micro_batch import MicroBatchAttention
from llamafactory_sp.data.batches import Shard
from llamafactory_sp.models.anatomy import without_adapter
from llamafactory_sp.models.head import LossRule, summed_loss, token_losses, token_losses_through

_ATTENTION_NAME = "llamafactory_sp"


class ShardTask:
    """What one forward pass computes. A plain class, so that FSDP2 hands it on as it is."""

    def __init__(
        self, shard: Shard, attention: MicroBatchAttention, rule: LossRule, *, per_token: bool = False
    ) -> None:
        self.shard, self.attention, self.rule, self.per_token = shard, attention, rule, per_token


def connect(model: Any) -> None:
    """Afterwards `model(input_ids=, shard_task=)` gives the loss of the shard's labelled tokens."""
    model = without_adapter(model)
    # No mask function is registered under this name, so transformers builds no mask.
    AttentionInterface.register(_ATTENTION_NAME, _attend)
    model.set_attn_implementation(_ATTENTION_NAME)
    # Both replace `forward` rather than wrap the module, so that the hooks of ZeRO-3 and FSDP2 still surround them.
    model.forward = MethodType(_shard_loss, model)
    head = model.get_output_embeddings()
    head.forward = partial(_head_loss, head, head.forward)


def _shard_loss(model: Any, input_ids: Tensor, shard_task: ShardTask, **unused: Any) -> Tensor:
    shard, attention = shard_task.shard, shard_task.attention
    hidden = model.base_model(
        input_ids=input_ids, position_ids=shard["position_ids"], use_cache=False, shard_attention=attention
    ).last_hidden_state  # [1, T/P, D]
    attention.finish_forward()
    return model.get_output_embeddings()(hidden[0].index_select(0, shard["labelled_rows"]), shard_task)


def _head_loss(head: nn.Module, to_logits: Callable[[Tensor], Tensor], hidden: Tensor, task: ShardTask) -> Tensor:
    targets = task.shard["targets"]
    if type(head) is nn.Linear:
        return (token_losses if task.per_token else summed_loss)(hidden, head.weight, head.bias, targets, task.rule)
    losses = token_losses_through(to_logits, hidden, targets, task.rule, task.shard["most_labelled"])
    return losses if task.per_token else losses.sum()


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    shard_attention: MicroBatchAttention,
    scaling: float | None = None,
    **settings: Any,
) -> tuple[Tensor, None]:
    assert attention_mask is None
    assert settings.get("softcap") is None
    assert settings.get("s_aux") is None
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))  # [1, H, T/P, D] -> [T/P, H, D]
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return shard_attention(module, query, key, value, scale)[None], None
