"""Running the vision tower on this rank's share of the media, and putting each feature where a shard needs it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from llamafactory_sp.attention.micro_batch import AttentionSettings
from llamafactory_sp.attention.transport import all_to_all
from llamafactory_sp.data.batching.shards import Shard
from llamafactory_sp.distributed.peers import Peers
from llamafactory_sp.families import family_of
from llamafactory_sp.models.anatomy import language_body
from llamafactory_sp.models.parts import Parts


def media_features(model: PreTrainedModel, shard: Shard, peers: Peers, settings: AttentionSettings) -> list[Tensor]:
    """Return the features of the shard's image tokens, each [tokens, width], or nothing if no rank runs its tower.

    The first take the place of embeddings. Qwen3-VL has more, which it adds after its first few layers.
    """
    route = shard.media
    if route is None:
        return []
    part_of = Parts(model).of
    is_trained = torch.is_grad_enabled() and any(
        weight.requires_grad for name, weight in model.named_parameters() if not part_of(name).serves_text
    )
    calls = shard.largest.tower_calls
    if is_trained:  # even without an image, as every trained weight needs a gradient
        calls = max(calls, 1)
    if not calls:
        return []
    with torch.set_grad_enabled(is_trained):
        dummies = [route.dummy] * (calls - len(route.batches))  # all ranks call the tower equally often
        by_call = []
        for inputs in (*route.batches, *dummies):
            levels = _levels(family_of(model.config).encode_images(model.base_model, inputs, settings))
            by_call.append(torch.cat(levels, dim=-1))  # they travel side by side
        features = torch.cat(by_call)[route.outgoing]
        if peers.size > 1 and route.sent:
            features = all_to_all(features, route.sent, route.received, peers)
        return list(features[route.arrangement].chunk(len(levels), dim=-1))


@contextmanager
def placing_features(model: PreTrainedModel, shard: Shard, features: list[Tensor]) -> Iterator[dict[str, Tensor]]:
    """Put the features into a forward pass of the model's body, and yield the further arguments that it needs.

    The body could place them itself, but would wait for the device, and build indices of tokens x width.
    """
    if not features:
        yield {}
        return
    # Even a shard without images takes its zero features, so that a dummy image's zero gradient reaches the tower.
    first, *deeper = features
    is_image = shard.input_ids == model.config.image_token_id
    media = family_of(model.config).media
    if media and "video" in media.kinds:  # the slices of a video pass as images
        is_image |= shard.input_ids == model.config.video_token_id
    torch._assert_async(is_image.sum() == len(first), "the shard's image tokens and features differ in number")
    places = torch.nonzero_static(is_image[0], size=len(first))[:, 0]
    placed = []

    def replace_embeddings(module: nn.Module, inputs: object, embeddings: Tensor) -> Tensor:
        placed.append(module)
        return embeddings.index_copy(1, places, first[None].to(embeddings.dtype))

    with ExitStack() as hooks:
        hooks.enter_context(model.get_input_embeddings().register_forward_hook(replace_embeddings))
        if deeper:
            give_deeper = partial(_with_deep_features, is_image, deeper)
            hooks.enter_context(language_body(model).register_forward_pre_hook(give_deeper, with_kwargs=True))
        yield _two_way_flags(model, shard, is_image)
    assert len(placed) == 1, "the body did not embed its tokens once"


def _levels(encoded: BaseModelOutputWithPooling) -> list[Tensor]:
    """Return the features for each depth of the language model, as [features, width]."""
    assert encoded.pooler_output is not None
    deeper = getattr(encoded, "deepstack_features", None) or ()
    return [torch.cat(tuple(level)) for level in (encoded.pooler_output, *deeper)]


def _with_deep_features(
    is_image: Tensor, deeper: list[Tensor], body: nn.Module, inputs: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """Add the deeper features to the language model's arguments. This is a forward pre-hook."""
    features = {"visual_pos_masks": is_image, "deepstack_visual_embeds": deeper}
    assert features.keys() <= kwargs.keys(), "the language model takes its deep features under other names"
    return inputs, kwargs | features


def _two_way_flags(model: PreTrainedModel, shard: Shard, is_image: Tensor) -> dict[str, Tensor]:
    """Return the argument from which the model tells which layers attend both ways, if it needs one.

    Our attention does not read it, but finds each image's place in the plan.
    """
    media = family_of(model.config).media
    if not (media and media.two_way_flags and shard.plan.longest_image):
        return {}
    return {media.two_way_flags: is_image.long()}
