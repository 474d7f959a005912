"""Connecting one model instance to our attention and our loss. Other models in the process are left alone.

A connected model takes one more argument: `model(input_ids=, shard_task=)` returns the loss of a shard's labelled
tokens. A call without `shard_task` goes to the model's ordinary `forward`.
"""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from llamafactory_sp.attention.micro_batch import MicroBatchAttention
from llamafactory_sp.attention.transport import all_to_all
from llamafactory_sp.data.batching.shards import Shard
from llamafactory_sp.devices.phases import phase
from llamafactory_sp.families import decoder_of, family_of
from llamafactory_sp.models.anatomy import (
    Model,
    decoder_layers,
    is_plain_head,
    is_transformers_code,
    whole_body,
    without_adapter,
)
from llamafactory_sp.models.forward.attention import AttentionSwitch
from llamafactory_sp.models.forward.balancing_loss import balancing_loss
from llamafactory_sp.models.forward.reach import Reach
from llamafactory_sp.models.forward.rope import stretched_by_sample
from llamafactory_sp.models.forward.vision import media_features, placing_features
from llamafactory_sp.models.head import (
    LossRule,
    SoftTargets,
    TokenScores,
    plain_losses,
    summed_loss,
    token_losses,
    token_losses_through,
)
from llamafactory_sp.models.memory.tiled_mlp import MlpTiling

CROSS_ENTROPY = LossRule()


class ShardTask:
    """What one forward pass on a shard computes: the summed loss, or with `per_token` the loss of each target.

    A teacher's pass computes no loss, and fills `records`. The student's pass then gets those as `soft_targets`.
    It is no dataclass, because FSDP2 copies those and casts their floats.
    """

    def __init__(
        self,
        shard: Shard,
        attention: MicroBatchAttention,
        *,
        per_token: bool = False,
        scores: TokenScores | None = None,
        records: SoftTargets | None = None,
        soft_targets: SoftTargets | None = None,
    ) -> None:
        self.shard = shard
        self.attention = attention
        self.per_token = per_token
        self.scores = scores
        self.records = records
        self.soft_targets = soft_targets


def connect(
    model: Model, rule: LossRule = CROSS_ENTROPY, *, aux_loss_coef: float = 0.0, tiles_mlp: bool = False
) -> None:
    """Let the model run on a shard, with our attention and our head."""
    model = without_adapter(model)
    _extend_forward(model, _ShardPass(model, rule, aux_loss_coef, tiles_mlp))


def connect_one_sample_at_a_time(model: Model, rule: LossRule = CROSS_ENTROPY) -> None:
    """Let a model that must keep its own attention and head run on the shard of a group of one rank."""
    model = without_adapter(model)
    _extend_forward(model, partial(_loss_by_stock_forward, model.forward, rule))


def _extend_forward(module: nn.Module, on_shard: Callable[[Tensor, ShardTask], Tensor]) -> None:
    forward = partial(_dispatch, module.forward, on_shard)
    # `generate` reads from the signature which arguments it may pass.
    vars(forward)["__signature__"] = inspect.signature(module.forward)
    module.forward = forward


def _dispatch(
    ordinary: Callable[..., object], on_shard: Callable[[Tensor, ShardTask], Tensor], /, *args: Any, **kwargs: Any
) -> object:
    if "shard_task" not in kwargs:
        return ordinary(*args, **kwargs)
    return on_shard(kwargs["input_ids"], kwargs["shard_task"])


class _ShardPass:
    """One model's forward pass on a shard, from the token ids to the loss."""

    def __init__(self, model: PreTrainedModel, rule: LossRule, aux_loss_coef: float, tiles_mlp: bool) -> None:
        decoder = decoder_of(model.config)
        self._model = model
        self._body = whole_body(model)
        self._rule = rule.for_decoder(decoder)
        self._aux_loss_coef = aux_loss_coef
        self._switch = AttentionSwitch(model)
        decoder.adapt(decoder_layers(model))
        self._tiling = MlpTiling(model) if tiles_mlp else None
        self._reach = Reach(model)
        self._head: nn.Module | None = None
        self._connected_head()

    def __call__(self, input_ids: Tensor, task: ShardTask) -> Tensor:
        shard = task.shard
        peers = task.attention.peers
        outputs = self._run_body(input_ids, task)
        with phase("head"):
            hidden = outputs.last_hidden_state.squeeze(0).index_select(0, shard.labelled)  # [labelled tokens, D]
            if shard.head_route:
                sent, received = shard.head_route
                hidden = all_to_all(hidden, sent, received, peers)
            loss = self._connected_head()(hidden, task)
        if self._aux_loss_coef:
            top_k = self._model.config.get_text_config().num_experts_per_tok
            loss = loss + self._aux_loss_coef * balancing_loss(outputs.router_logits, top_k, shard, peers)
        return loss

    def _run_body(self, input_ids: Tensor, task: ShardTask) -> Any:
        """Return the outputs of everything before the head, for this rank's tokens."""
        model = self._model
        shard = task.shard
        attention = task.attention
        tower_phase = phase("vision tower") if shard.media else nullcontext()
        with _without_autocast_cache(input_ids.device), tower_phase:
            features = media_features(model, shard, attention.peers, attention.settings)
        if self._tiling:
            self._tiling.prepare(shard.largest.tokens, input_ids.device)

        arguments: dict[str, object] = {
            "input_ids": input_ids,
            "position_ids": shard.position_ids,
            "use_cache": False,
            # transformers passes arguments that it does not know down to each layer.
            "shard_attention": attention,
            "shard_positions": shard.position_ids,
        }
        if hasattr(model.config.get_text_config(), "output_router_logits"):
            arguments["output_router_logits"] = bool(self._aux_loss_coef)
        if family_of(model.config).is_tested and is_transformers_code(model):
            # Without a mask, transformers looks for packed samples in the positions, and makes the host wait for that.
            arguments["attention_mask"] = torch.ones_like(input_ids, dtype=torch.bool)
        with (
            self._switch.on(),
            _without_autocast_cache(input_ids.device),
            stretched_by_sample(model, shard.spans),
            placing_features(model, shard, features) as image_flags,
        ):
            outputs = self._body(**arguments, **image_flags)
        self._reach.check(attention.callers)
        attention.finish_forward()
        return outputs

    def _connected_head(self) -> nn.Module:
        """Return the head, which takes a task as its second argument. PEFT or a resized vocabulary may replace it."""
        head = self._model.get_output_embeddings()
        if head is not self._head:
            # The loss is computed inside the head's `forward`, where ZeRO-3 and FSDP2 have gathered its weight.
            head.forward = partial(_head_forward, head, head.forward, self._rule)
            self._head = head
        return head


def _without_autocast_cache(device: torch.device) -> torch.autocast:
    """Turn off autocast's cache, which would hold a 16-bit copy of every trained weight until the pass ends."""
    return torch.autocast(device.type, enabled=torch.is_autocast_enabled(device.type), cache_enabled=False)


def _head_forward(
    head: nn.Module,
    to_logits: Callable[..., Tensor],
    rule: LossRule,
    hidden: Tensor,
    task: ShardTask | None = None,
    **kwargs: object,
) -> Tensor:
    """Return the task's loss, or without a task the logits."""
    if task is None:
        return to_logits(hidden, **kwargs)
    if task.records:
        task.records.record(head, to_logits, hidden, rule)
        return hidden.new_zeros(())
    shard = task.shard
    targets = shard.targets
    soft_targets = task.soft_targets
    if is_plain_head(head):
        if task.per_token:
            assert soft_targets is None, "the distillation loss comes only as a sum"
            return token_losses(hidden, head.weight, head.bias, targets, rule, task.scores)
        weights = shard.target_weights
        return summed_loss(hidden, head.weight, head.bias, targets, rule, weights, task.scores, soft_targets)
    losses = token_losses_through(to_logits, hidden, targets, rule, shard.largest.targets, task.scores, soft_targets)
    if task.per_token:
        return losses
    return (losses * shard.target_weights).sum()


def _loss_by_stock_forward(forward: Callable[..., Any], rule: LossRule, input_ids: Tensor, task: ShardTask) -> Tensor:
    """Run the model's own forward on each sample of the shard in turn."""
    shard = task.shard
    (part,) = shard.plan.parts
    samples = part.plan.whole_ranges(0)
    losses_by_sample = []
    # ZeRO-3 and FSDP2 need every rank to call the model equally often. A spare call runs one token, with no label.
    for number in range(max(shard.largest.strands, 1)):
        tokens = samples[number] if number < len(samples) else range(0)
        sample_ids = input_ids[:, tokens.start : max(tokens.stop, 1)]
        with _without_autocast_cache(input_ids.device):
            logits = forward(input_ids=sample_ids, use_cache=False)["logits"][0]
        is_in_sample = (shard.labelled >= tokens.start) & (shard.labelled < tokens.stop)
        logits = logits[shard.labelled[is_in_sample] - tokens.start]
        losses_by_sample.append(plain_losses(logits, shard.targets[is_in_sample], rule, task.scores))
    losses = torch.cat(losses_by_sample)
    if task.per_token:
        return losses
    return (losses * shard.target_weights).sum()
