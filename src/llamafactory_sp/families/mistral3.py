"""Mistral Small 3 and Ministral 3: an image keeps its size, and becomes rows of tokens with a break after each."""

import math
from collections.abc import Sequence
from typing import Any

from transformers.image_processing_utils import get_size_dict
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.pixtral.image_processing_pixtral import get_resize_output_image_size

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
    shape_only,
)
from llamafactory_sp.families.family import Family
from llamafactory_sp.families.towers import TowerAttention, connect_tower


class PixtralMedia(MediaProcessor):
    """An image's grid is (1, rows, columns, the multiple of pixels that its sides are rounded up to)."""

    pieces_at_once = 16  # they are padded to the largest, and the hidden states of all layers are kept
    host_inputs = ("image_sizes",)

    @property
    def frame_tokens(self) -> list[str]:
        return [self.processor.image_break_token, self.processor.image_end_token]

    @property
    def _token_side(self) -> int:
        """The side, in pixels, of the square that one token covers."""
        return self.processor.patch_size * self.processor.spatial_merge_size

    def measured(self, item: MediaItem, sizing: Sizing = BY_PROCESSOR) -> MediaItem:
        processor = self.processor.image_processor
        token_side = self._token_side
        # LLaMA-Factory rounds up to a patch, and the projector then drops one that is left over.
        rounding = get_size_dict(processor.patch_size)["height"] if sizing.as_upstream else token_side
        max_side = processor.size.longest_edge

        def rows_and_columns(size: Sequence[int]) -> list[int]:
            sides = get_resize_output_image_size(shape_only(*size)[0], max_side, rounding, "channels_first")
            return [side // token_side for side in sides]

        size = item.size
        if math.prod(rows_and_columns(size)) < 2:  # the model fails on an image of one token, and a sliver has none
            fitted_size = [side * max_side // max(*size, max_side) for side in size]
            size = [max(side, 2 * token_side) for side in fitted_size]
        rows, columns = rows_and_columns(size)
        return item._replace(size=size, grid=(1, rows, columns, rounding))

    def tokens_per_slice(self, item: MediaItem) -> int:
        return item.grid[1] * item.grid[2]

    def markup(self, item: MediaItem) -> Markup:
        sides = [count * self._token_side for count in item.grid[1:3]]
        return self.image_markup({"image_sizes": [sides]})

    def pixels(self, pieces: Sequence[Piece]) -> Pixels:
        rounding = pieces[0].item.grid[3]
        return dict(self.processor.image_processor(images_of(pieces), patch_size=rounding, return_tensors="pt"))

    def dummy_pixels(self) -> Pixels:
        return dict(self.processor.image_processor(plain_image(2 * self._token_side), return_tensors="pt"))


class Mistral3(Family):
    model_types = ("mistral3",)
    is_tested = True
    media = PixtralMedia

    @property
    def tower_heads(self) -> HeadShape:
        num_heads = self.vision.num_attention_heads
        head_dim = self.vision.hidden_size // num_heads
        return HeadShape(num_heads, num_heads, head_dim, head_dim)

    def encode_images(self, body: Any, inputs: TowerInputs, settings: AttentionSettings) -> BaseModelOutputWithPooling:
        connect_tower(body.vision_tower)
        sizes = inputs["image_sizes"].tolist()
        patch_size = body.vision_tower.patch_size
        lengths = [(height // patch_size) * (width // patch_size) for height, width in sizes]
        attention = TowerAttention(SeparateAttention(lengths, settings))
        return body.get_image_features(inputs["pixel_values"], sizes, tower_attention=attention, return_dict=True)
