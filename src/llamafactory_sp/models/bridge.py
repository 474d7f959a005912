"""Connecting one model instance to our attention and our loss. Other models in the process are left alone."""

from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from llamafactory_sp.attention.micro_batch import MicroBatchAttention
from llamafactory_sp.models.head import summed_cross_entropy

_ATTENTION_NAME = "llamafactory_sp"


class ShardTask:
    """What one forward pass computes. A plain class, so that FSDP2 hands it on as it is."""

    def __init__(self, attention: MicroBatchAttention, rows: Tensor, targets: Tensor, smoothing: float) -> None:
        self.attention = attention
        self.rows, self.targets, self.smoothing = rows, targets, smoothing


def connect(model: Any) -> None:
    """Afterwards `model(input_ids=, position_ids=, shard_task=)` gives the shard's summed loss."""
    # No mask function is registered under this name, so transformers builds no mask.
    AttentionInterface.register(_ATTENTION_NAME, _attend)
    model.set_attn_implementation(_ATTENTION_NAME)
    # Both replace `forward` rather than wrap the module, so that the hooks of ZeRO-3 and FSDP2 still surround them.
    model.forward = MethodType(_shard_loss, model)
    head = model.get_output_embeddings()
    head.forward = MethodType(_head_loss, head)


def _shard_loss(model: Any, input_ids: Tensor, position_ids: Tensor, shard_task: ShardTask, **unused: Any) -> Tensor:
    hidden = model.base_model(
        input_ids=input_ids, position_ids=position_ids, use_cache=False, shard_attention=shard_task.attention
    ).last_hidden_state  # [1, T/P, D]
    shard_task.attention.finish_forward()
    return model.get_output_embeddings()(hidden[0].index_select(0, shard_task.rows), shard_task)


def _head_loss(head: nn.Linear, hidden: Tensor, task: ShardTask) -> Tensor:
    return summed_cross_entropy(hidden, head.weight, head.bias, task.targets, task.smoothing)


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
