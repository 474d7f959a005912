"""Connecting one model instance to our attention and our loss. Other models in the process are left alone."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from llamafactory_sp.attention.kernels.interface import Qkv, Scoring, accumulator_dtype
from llamafactory_sp.attention.micro_batch import MicroBatchAttention
from llamafactory_sp.attention.transport import send_rows
from llamafactory_sp.data.shards import Shard
from llamafactory_sp.errors import UserError
from llamafactory_sp.models.anatomy import without_adapter
from llamafactory_sp.models.experts import balancing_loss
from llamafactory_sp.models.families import VISION_FAMILIES, loss_rule
from llamafactory_sp.models.head import LossRule, summed_loss, token_losses, token_losses_through
from llamafactory_sp.models.recurrent import connect_recurrent_layers
from llamafactory_sp.models.rope import stretched_by_sample
from llamafactory_sp.models.tiled_mlp import MlpTiling
from llamafactory_sp.models.vision import media_arguments
from llamafactory_sp.sharding.plan import Plan

ATTENTION_NAME = "llamafactory_sp"


class ShardTask:
    """What one forward pass computes. A plain class, so that FSDP2 hands it on as it is."""

    def __init__(self, shard: Shard, attention: MicroBatchAttention, *, per_token: bool = False) -> None:
        self.shard, self.attention, self.per_token = shard, attention, per_token


def connect(
    model: Any, *, smoothing: float = 0.0, balancing: float = 0.0, tiles_mlp: bool = False, fuses_head: bool = False
) -> None:
    """Afterwards `model(input_ids=, shard_task=)` gives the loss of the shard's labelled tokens."""
    model = without_adapter(model)
    AttentionInterface.register(ATTENTION_NAME, _attend)
    AttentionMaskInterface.register(ATTENTION_NAME, _Mask)
    is_vision = model.config.model_type in VISION_FAMILIES
    model.set_attn_implementation({"text_config": ATTENTION_NAME} if is_vision else ATTENTION_NAME)
    connect_recurrent_layers(model)
    # Both replace `forward` rather than wrap the module, so that the hooks of ZeRO-3 and FSDP2 still surround them.
    model.forward = partial(_shard_loss, model, balancing, MlpTiling(model) if tiles_mlp else None)
    head = model.get_output_embeddings()
    rule = replace(loss_rule(model.config, smoothing), is_fused=fuses_head)
    head.forward = partial(_head_loss, head, head.forward, rule)


def connect_one_sample_at_a_time(model: Any, *, smoothing: float = 0.0) -> None:
    """The same promise for a model that keeps its own attention and head, on one rank."""
    model = without_adapter(model)
    model.forward = partial(_stock_loss, model.forward, LossRule(smoothing=smoothing))


def _shard_loss(
    model: Any, balancing: float, tiling: MlpTiling | None, input_ids: Tensor, shard_task: ShardTask, **unused: Any
) -> Tensor:
    shard, attention, text = shard_task.shard, shard_task.attention, model.config.get_text_config()
    extras = media_arguments(model, shard, attention.group) if "media" in shard else {}
    if hasattr(text, "output_router_logits"):
        extras["output_router_logits"] = bool(balancing)
    if tiling:
        tiling.prepare(shard["most_tokens"])
    with stretched_by_sample(model, shard["spans"]):
        outputs = model.base_model(
            input_ids=input_ids,
            position_ids=shard["position_ids"],
            use_cache=False,
            shard_attention=attention,
            **extras,
        )
    attention.finish_forward()
    hidden = outputs.last_hidden_state.squeeze(0).index_select(0, shard["labelled_rows"])
    if shard["head_route"]:
        sent, received = shard["head_route"]
        hidden = send_rows(hidden, sent, received, attention.group.process_group)
    loss = model.get_output_embeddings()(hidden, shard_task)
    if balancing:
        loss = loss + balancing * balancing_loss(
            outputs.router_logits, text.num_experts_per_tok, shard, attention.group
        )
    return loss


def _head_loss(
    head: nn.Module, to_logits: Callable[[Tensor], Tensor], rule: LossRule, hidden: Tensor, task: ShardTask
) -> Tensor:
    targets = task.shard["targets"]
    if type(head) is nn.Linear:
        return (token_losses if task.per_token else summed_loss)(hidden, head.weight, head.bias, targets, rule)
    losses = token_losses_through(to_logits, hidden, targets, rule, task.shard["most_labelled"])
    return losses if task.per_token else losses.sum()


def _stock_loss(
    forward: Callable[..., Any], rule: LossRule, input_ids: Tensor, shard_task: ShardTask, **unused: Any
) -> Tensor:
    shard = shard_task.shard
    plan: Plan = shard["plan"]
    samples = plan.whole_rows(0)
    parts = []
    for number in range(max(shard["most_samples"], 1)):  # as often as any rank
        rows = samples[number] if number < len(samples) else range(0)
        inside = (shard["labelled_rows"] >= rows.start) & (shard["labelled_rows"] < rows.stop)
        logits = forward(input_ids=input_ids[:, rows.start : rows.stop or 1], use_cache=False).logits[0]
        log_probs = logits[shard["labelled_rows"][inside] - rows.start].log_softmax(
            -1, dtype=accumulator_dtype(logits.dtype)
        )
        parts.append(rule.losses(log_probs, shard["targets"][inside]))
    return torch.cat(parts) if shard_task.per_token else torch.cat(parts).sum()


class _Mask:
    """Built where transformers would build a mask, since some families tell only the mask about their window."""

    def __init__(self, *, local_size: int | None = None, use_vmap: bool = False, **settings: Any) -> None:
        if use_vmap or "allow_is_bidirectional_skip" in settings:
            raise UserError("a mask that is neither causal nor a sliding window")
        self.window = local_size


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Mask | None,
    *,
    shard_attention: MicroBatchAttention,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    inputs = Qkv(
        *(states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    )  # [1, H, T/P, D] -> [T/P, H, D]
    scoring = Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap)
    window = sliding_window if attention_mask is None else attention_mask.window
    return shard_attention(module, inputs, scoring, window, s_aux)[None], None
