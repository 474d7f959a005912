"""Running the vision tower on this rank's share of the media, and sending each feature to the shard that needs it."""

from types import SimpleNamespace

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from llamafactory_sp.attention.micro_batch import AttentionSettings
from llamafactory_sp.attention.transport import all_to_all
from llamafactory_sp.data.shards import Shard
from llamafactory_sp.distributed.world import CpGroup
from llamafactory_sp.families import family_of
from llamafactory_sp.models.parts import Part, Parts


def media_arguments(
    model: PreTrainedModel, shard: Shard, group: CpGroup, settings: AttentionSettings
) -> dict[str, object]:
    """For the forward pass of a vision model's body."""
    if (route := shard.media) is None:
        return {}
    part_of = Parts(model).of
    is_trained = torch.is_grad_enabled() and any(
        weight.requires_grad for name, weight in model.named_parameters() if part_of(name) != Part.LANGUAGE
    )
    if not (calls := max(shard.largest.tower_calls, is_trained)):
        return {}
    with torch.set_grad_enabled(is_trained):
        by_call = []
        for inputs in (*route.batches, *[route.dummy] * (calls - len(route.batches))):
            encoded = family_of(model.config).encode_images(model.base_model, inputs, settings)
            levels = _levels(encoded)
            by_call.append(torch.cat(levels, dim=-1))  # they travel side by side
        features = torch.cat(by_call)[route.outgoing]
        if group.size > 1 and route.sent:
            features = all_to_all(features, route.sent, route.received, group.process_group)
        first, *deeper = features[route.arrangement].chunk(len(levels), dim=-1)
    # Even with no feature they go in, so that a dummy image's zero gradient reaches the tower.
    pooled = first[None] if isinstance(encoded.pooler_output, Tensor) else [first]
    image = SimpleNamespace(pooler_output=pooled, deepstack_features=[[level] for level in deeper])
    return {"mm_encoder_outputs": {"image": image}, **_two_way_flags(model, shard)}


def _levels(encoded: BaseModelOutputWithPooling) -> list[Tensor]:
    """Each is [features, width]. Qwen3-VL feeds features into its first few layers too."""
    assert encoded.pooler_output is not None
    deeper = getattr(encoded, "deepstack_features", None) or ()
    return [torch.cat(tuple(level)) for level in (encoded.pooler_output, *deeper)]


def _two_way_flags(model: PreTrainedModel, shard: Shard) -> dict[str, Tensor]:
    """From these the model tells which layers attend both ways. Where each image lies, attention reads in the plan."""
    media = family_of(model.config).media
    if not (media and media.two_way_flags and shard.plan.longest_image):
        return {}
    return {media.two_way_flags: (shard.input_ids == model.config.image_token_id).long()}
