"""Gemma 4, whose full layers have wider heads than its sliding ones, and whose last layers may reuse earlier keys.

An image keeps its shape and fills a budget of tokens. In the larger models, those attend both ways.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size

from llamafactory_sp.attention.kernels.interface import HeadShape
from llamafactory_sp.attention.micro_batch import AttentionSettings
from llamafactory_sp.attention.separate import SeparateAttention
from llamafactory_sp.data.conversations.conversation import Markup
from llamafactory_sp.data.media.item import MediaItem
from llamafactory_sp.data.media.processor import (
    BY_PROCESSOR,
    MediaProcessor,
    Piece,
    Pixels,
    Sizing,
    TowerInputs,
    images_of,
    plain_image,
)
from llamafactory_sp.devices.upload import upload
from llamafactory_sp.families.family import Family
from llamafactory_sp.families.towers import TowerAttention, connect_tower

_INPUTS = ("pixel_values", "image_position_ids")


class Gemma4Media(MediaProcessor):
    """An image's grid is (1, rows, columns) of tokens."""

    two_way_flags = "mm_token_type_ids"
    host_inputs = ("image_position_ids",)
    pieces_at_once = 16  # the tower has 9 patches for each token

    @property
    def frame_tokens(self) -> list[str]:
        return [self.processor.boi_token, self.processor.eoi_token]

    def measured(self, item: MediaItem, sizing: Sizing = BY_PROCESSOR) -> MediaItem:
        processor = self.processor.image_processor
        patch_size = processor.patch_size
        pooling = processor.pooling_kernel_size
        max_patches = processor.max_soft_tokens * pooling**2
        width, height = item.size
        height, width = get_aspect_ratio_preserving_size(height, width, patch_size, max_patches, pooling)
        token_side = patch_size * pooling
        return item._replace(grid=(1, height // token_side, width // token_side))

    def tokens_per_slice(self, item: MediaItem) -> int:
        return item.grid[1] * item.grid[2]

    def markup(self, item: MediaItem) -> Markup:
        return self.image_markup({"num_soft_tokens_per_image": [self.tokens_per_slice(item)]})

    def pixels(self, pieces: Sequence[Piece]) -> Pixels:
        inputs = self.processor.image_processor(images_of(pieces), return_tensors="pt")
        return {name: inputs[name] for name in _INPUTS}

    def dummy_pixels(self) -> Pixels:
        processor = self.processor.image_processor
        image = plain_image(processor.patch_size * processor.pooling_kernel_size)
        inputs = processor(image, do_resize=False, return_tensors="pt")
        is_real = inputs["image_position_ids"][0, :, 0] >= 0
        return {name: inputs[name][:, is_real] for name in _INPUTS}


class Gemma4Text(Family):
    model_types = ("gemma4_text", "gemma4_unified_text")
    is_tested = True
    two_way_blocks_are_images = True


class Gemma4(Family):
    """Gemma 4 with its towers."""

    model_types = ("gemma4",)
    is_tested = True
    keeps_logit_rule = True
    media = Gemma4Media
    projectors = ("embed_vision",)

    @property
    def tower_heads(self) -> HeadShape | None:
        vision = self.vision
        if vision is None:
            return None
        return HeadShape(vision.num_attention_heads, vision.num_key_value_heads, vision.head_dim, vision.head_dim)

    def encode_images(self, body: Any, inputs: TowerInputs, settings: AttentionSettings) -> BaseModelOutputWithPooling:
        connect_tower(body.vision_tower)
        pixels = torch.as_tensor(inputs["pixel_values"])
        positions = np.asarray(inputs["image_position_ids"])  # [images, patches, 2], and -1 for the padding at the end
        lengths = []
        total_real_patches = 0
        for is_real in positions[..., 0] >= 0:
            real_patches = int(is_real.sum())
            assert is_real[:real_patches].all(), "there is padding among an image's patches"
            # The padding attends to itself, which keeps the tokens in one run. The pooler drops it.
            lengths += [real_patches, len(is_real) - real_patches]
            total_real_patches += real_patches

        attention = TowerAttention(SeparateAttention(lengths, settings))
        uploaded = upload(torch.from_numpy(positions), pixels.device)
        num_tokens = total_real_patches // self.vision.pooling_kernel_size**2
        with body.vision_tower.pooler.register_forward_hook(partial(_with_indices_for_mask, num_tokens)):
            hidden = body.vision_tower(pixels, uploaded, tower_attention=attention).last_hidden_state
        # `get_image_features` would split these by image, for which it reads their counts back from the device.
        return BaseModelOutputWithPooling(pooler_output=body.embed_vision(inputs_embeds=hidden).split(num_tokens))


class Gemma4Unified(Family):
    """The Gemma 4 that has no tower, and embeds each patch by itself."""

    model_types = ("gemma4_unified",)
    is_tested = True
    keeps_logit_rule = True
    media = Gemma4Media
    towers = ("embed_vision",)
    projectors = ("multimodal_embedder",)

    def encode_images(self, body: Any, inputs: TowerInputs, settings: AttentionSettings) -> BaseModelOutputWithPooling:
        """Encode without `get_image_features`, which drops the padding by a mask, and so waits for the device."""
        pixels = torch.as_tensor(inputs["pixel_values"])
        positions = torch.as_tensor(inputs["image_position_ids"])
        real_patches = torch.nonzero(positions[..., 0].flatten() >= 0)[:, 0]
        patches = body.embed_vision(pixels, upload(positions, pixels.device)).pooler_output.flatten(0, 1)
        features = patches.index_select(0, upload(real_patches, pixels.device))
        return BaseModelOutputWithPooling(pooler_output=features.split(len(features)))


def _with_indices_for_mask(
    num_tokens: int, pooler: nn.Module, inputs: object, pooled: tuple[Tensor, Tensor]
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Turn the pooler's mask of real tokens into indices. The tower indexes by it, and a mask waits for the device."""
    hidden, is_real = pooled
    return hidden, torch.nonzero_static(is_real, size=num_tokens).unbind(1)
