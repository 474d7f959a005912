"""Connecting one model instance to our attention and our loss. Other models in the process are left alone."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import MethodType

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from llamafactory_sp.attention.kernels.interface import Qkv, Softmax
from llamafactory_sp.attention.micro_batch import MicroBatchAttention
from llamafactory_sp.attention.transport import all_to_all
from llamafactory_sp.data.batching.shards import Shard
from llamafactory_sp.devices.phases import phase
from llamafactory_sp.families import decoder_of, family_of, recurrent_forward
from llamafactory_sp.models.anatomy import (
    Model,
    decoder_layers,
    is_plain_head,
    is_transformers_code,
    whole_body,
    without_adapter,
)
from llamafactory_sp.models.forward.balancing_loss import balancing_loss
from llamafactory_sp.models.forward.masks import StockMask
from llamafactory_sp.models.forward.reach import Reach, Unshardable
from llamafactory_sp.models.forward.rope import stretched_by_sample
from llamafactory_sp.models.forward.vision import media_features, placing_features
from llamafactory_sp.models.head import (
    LossRule,
    TokenScores,
    plain_losses,
    summed_loss,
    token_losses,
    token_losses_through,
)
from llamafactory_sp.models.memory.tiled_mlp import MlpTiling
from llamafactory_sp.sharding.mask import Mask

ATTENTION_NAME = "llamafactory_sp"
CROSS_ENTROPY = LossRule()


class ShardTask:
    """What one forward pass computes. A plain class, so that FSDP2 hands it on as it is."""

    def __init__(
        self,
        shard: Shard,
        attention: MicroBatchAttention,
        *,
        per_token: bool = False,
        scores: TokenScores | None = None,
    ) -> None:
        self.shard, self.attention, self.per_token, self.scores = shard, attention, per_token, scores


def connect(
    model: Model, rule: LossRule = CROSS_ENTROPY, *, aux_loss_coef: float = 0.0, tiles_mlp: bool = False
) -> None:
    """Afterwards `model(input_ids=, shard_task=)` gives the loss of the shard's labelled tokens."""
    model, decoder = without_adapter(model), decoder_of(model.config)
    AttentionInterface.register(ATTENTION_NAME, _attend)
    AttentionMaskInterface.register(ATTENTION_NAME, StockMask)
    model.set_attn_implementation(_for_text_alone(model.config, model.config.get_text_config()))
    decoder.adapt(decoder_layers(model))
    # These replace `forward` rather than wrap the module, so that the hooks of ZeRO-3 and FSDP2 still surround them.
    for module in model.modules():
        if forward := recurrent_forward(module):
            module.forward = MethodType(forward, module)
            module.register_forward_pre_hook(partial(_check_still_ours, forward))
    tiling = MlpTiling(model) if tiles_mlp else None
    model.forward = partial(_shard_loss, model, whole_body(model), Reach(model), aux_loss_coef, tiling)
    head = model.get_output_embeddings()
    head.forward = partial(_head_loss, head, head.forward, rule.for_decoder(decoder))


def connect_one_sample_at_a_time(model: Model, rule: LossRule = CROSS_ENTROPY) -> None:
    """The same promise for a model that keeps its own attention and head, on one rank."""
    model = without_adapter(model)
    model.forward = partial(_stock_loss, model.forward, rule)


def _for_text_alone(config: PreTrainedConfig, text: PreTrainedConfig) -> str | dict:
    """Our attention's name, nested as deep as the text's config is. The towers keep their own."""
    parts = {name: part for name in config.sub_configs if (part := getattr(config, name))}
    nested = {name: _for_text_alone(part, text) for name, part in parts.items()}
    if config is text:
        return nested | {"": ATTENTION_NAME} if nested else ATTENTION_NAME
    return nested


def _check_still_ours(forward: Callable[..., Tensor], module: nn.Module, inputs: object) -> None:
    """The stock forward would take the same arguments, and be wrong without a word."""
    assert getattr(module.forward, "__func__", None) is forward, "the forward was replaced"


def _shard_loss(
    model: PreTrainedModel,
    body: nn.Module,
    reach: Reach,
    aux_loss_coef: float,
    tiling: MlpTiling | None,
    input_ids: Tensor,
    shard_task: ShardTask,
    **unused: object,
) -> Tensor:
    shard = shard_task.shard
    attention = shard_task.attention
    group = attention.group
    text = model.config.get_text_config()
    with _without_autocast_cache(input_ids.device), phase("vision tower") if shard.media else nullcontext():
        features = media_features(model, shard, group, attention.settings)
    extras: dict[str, object] = {}
    if hasattr(text, "output_router_logits"):
        extras["output_router_logits"] = bool(aux_loss_coef)
    if tiling:
        tiling.prepare(shard.largest.tokens, input_ids.device)
    if family_of(model.config).is_tested and is_transformers_code(model):
        # Without a mask, transformers looks for packed samples in the positions, and makes the host wait for that.
        extras["attention_mask"] = torch.ones_like(input_ids, dtype=torch.bool)
    extras |= {"shard_attention": attention, "shard_positions": shard.position_ids}
    with (
        _without_autocast_cache(input_ids.device),
        stretched_by_sample(model, shard.spans),
        placing_features(model, shard, features) as image_flags,
    ):
        outputs = body(input_ids=input_ids, position_ids=shard.position_ids, use_cache=False, **extras, **image_flags)
    reach.check(attention.callers)
    attention.finish_forward()
    with phase("head"):
        hidden = outputs.last_hidden_state.squeeze(0).index_select(0, shard.labelled)
        if shard.head_route:
            sent, received = shard.head_route
            hidden = all_to_all(hidden, sent, received, group.process_group)
        loss = model.get_output_embeddings()(hidden, shard_task)
    if aux_loss_coef:
        loss = loss + aux_loss_coef * balancing_loss(outputs.router_logits, text.num_experts_per_tok, shard, group)
    return loss


def _without_autocast_cache(device: torch.device) -> torch.autocast:
    """Autocast would hold its 16-bit copy of every trained weight until the forward pass ends."""
    return torch.autocast(device.type, enabled=torch.is_autocast_enabled(device.type), cache_enabled=False)


def _head_loss(
    head: nn.Module, to_logits: Callable[[Tensor], Tensor], rule: LossRule, hidden: Tensor, task: ShardTask
) -> Tensor:
    targets, counts = task.shard.targets, task.shard.target_weights
    if is_plain_head(head):
        arguments = hidden, head.weight, head.bias, targets, rule
        return token_losses(*arguments, task.scores) if task.per_token else summed_loss(*arguments, counts, task.scores)
    losses = token_losses_through(to_logits, hidden, targets, rule, task.shard.largest.targets, task.scores)
    return losses if task.per_token else (losses * counts).sum()


def _stock_loss(
    forward: Callable[..., ModelOutput], rule: LossRule, input_ids: Tensor, shard_task: ShardTask, **unused: object
) -> Tensor:
    shard = shard_task.shard
    samples, parts = shard.plan.whole_ranges(0), []
    for number in range(max(shard.largest.samples, 1)):  # as often as any rank
        tokens = samples[number] if number < len(samples) else range(0)
        inside = (shard.labelled >= tokens.start) & (shard.labelled < tokens.stop)
        with _without_autocast_cache(input_ids.device):
            logits = forward(input_ids=input_ids[:, tokens.start : tokens.stop or 1], use_cache=False)["logits"][0]
        logits = logits[shard.labelled[inside] - tokens.start]
        parts.append(plain_losses(logits, shard.targets[inside], rule, shard_task.scores))
    return torch.cat(parts) if shard_task.per_token else torch.cat(parts).sum()


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: StockMask | Tensor | None,
    *,
    shard_attention: MicroBatchAttention,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    query_scales: Tensor | None = None,
    **unused: object,
) -> tuple[Tensor, None]:
    if isinstance(attention_mask, Tensor):
        raise Unshardable("a mask that it builds itself")
    mask = Mask(sliding_window) if attention_mask is None else attention_mask.meaning
    if attention_mask is not None and not shard_attention.plan.longest_image and attention_mask.has_blocks:
        raise Unshardable("a mask with blocks of two-way attention that are not images")
    if query_scales is not None:
        query = (query * query_scales[..., None]).to(query.dtype)
    inputs = Qkv(*(one.squeeze(0).transpose(0, 1) for one in (query, key, value)))  # [1, H, T/P, D] -> [T/P, H, D]
    softmax = Softmax(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap)
    return shard_attention(module, inputs, softmax, mask, s_aux)[None], None
