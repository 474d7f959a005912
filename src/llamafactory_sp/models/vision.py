"""Running the vision tower on this rank's share of the media, and sending each feature to the shard that needs it."""

from types import SimpleNamespace

import torch
from transformers import PreTrainedModel

from llamafactory_sp.attention.transport import all_to_all
from llamafactory_sp.data.shards import Shard
from llamafactory_sp.distributed.world import CpGroup
from llamafactory_sp.models.parts import Part, Parts


def media_arguments(model: PreTrainedModel, shard: Shard, group: CpGroup) -> dict[str, object]:
    """For the forward pass of a vision model's body."""
    if (route := shard.media) is None:
        return {}
    part_of = Parts(model).of
    is_trained = torch.is_grad_enabled() and any(
        weight.requires_grad for name, weight in model.named_parameters() if part_of(name) != Part.LANGUAGE
    )
    if not is_trained and not shard.largest.media:
        return {}
    with torch.set_grad_enabled(is_trained):
        encoded = model.base_model.get_image_features(**route.pixels, return_dict=True)  # type: ignore[operator]
        # Qwen3-VL feeds features into its first few layers too. They all travel side by side.
        levels = [encoded.pooler_output, *(getattr(encoded, "deepstack_features", None) or ())]
        features = torch.cat([torch.cat(tuple(level)) for level in levels], dim=-1)[route.outgoing]
        if group.size > 1 and route.sent:
            features = all_to_all(features, route.sent, route.received, group.process_group)
        first, *deeper = features[route.arrangement].chunk(len(levels), dim=-1)
    # Even with no feature they go in, so that a dummy image's zero gradient reaches the tower.
    return {
        "mm_encoder_outputs": {
            "image": SimpleNamespace(pooler_output=[first], deepstack_features=[[level] for level in deeper])
        }
    }
