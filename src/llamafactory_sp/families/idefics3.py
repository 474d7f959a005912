"""Idefics3 and SmolVLM: an image becomes a grid of square tiles, and one more tile that shows all of it."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from transformers.modeling_outputs import BaseModelOutputWithPooling

from llamafactory_sp.attention.micro_batch import AttentionSettings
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


class IdeficsMedia(MediaProcessor):
    """An image's grid is (1, rows, columns) of tiles, or (1, 0, 0) if it is not split."""

    @property
    def frame_tokens(self) -> list[str]:
        return [self.processor.fake_image_token]

    def measured(self, item: MediaItem, sizing: Sizing = BY_PROCESSOR) -> MediaItem:
        processor = self.processor.image_processor
        if not processor.do_image_splitting:
            return item._replace(grid=(1, 0, 0))
        image = shape_only(*item.size)
        tile_size = processor.max_image_size
        resample = Image.Resampling.NEAREST  # with its own filter, it would warn of a fallback off the CPU
        if processor.do_resize:
            image = processor.resize(image, processor.size, resample)
        image = processor.resize_for_vision_encoder(image, tile_size["longest_edge"], resample)
        _, (rows,), (columns,) = processor.split_images(image, tile_size, resample)
        return item._replace(grid=(1, rows, columns))

    def tokens_per_slice(self, item: MediaItem) -> int:
        _, rows, columns = item.grid
        return (rows * columns + 1) * self.processor.image_seq_len

    def markup(self, item: MediaItem) -> Markup:
        _, rows, columns = item.grid
        return self.image_markup({"rows": [[rows]], "cols": [[columns]]})

    def pixels(self, pieces: Sequence[Piece]) -> Pixels:
        return dict(self.processor.image_processor([images_of(pieces)], return_tensors="pt"))

    def dummy_pixels(self) -> Pixels:
        return dict(self.processor.image_processor([[plain_image(8)]], do_image_splitting=False, return_tensors="pt"))

    def tower_inputs(self, pixels: Pixels) -> TowerInputs:
        mask = pixels.get("pixel_attention_mask")
        assert mask is None or mask.all(), "a tile is padded, though the processor gives them all one size"
        return {"pixel_values": pixels["pixel_values"][0]}


class Idefics3(Family):
    model_types = ("idefics3", "smolvlm")
    is_tested = True
    media = IdeficsMedia

    def encode_images(self, body: Any, inputs: TowerInputs, settings: AttentionSettings) -> BaseModelOutputWithPooling:
        """Encode without `get_image_features`, which would search the tiles for padding and wait for the device."""
        tiles = torch.as_tensor(inputs["pixel_values"]).to(body.dtype)
        patches_per_side = [side // self.vision.patch_size for side in tiles.shape[2:]]
        is_real = tiles.new_ones(len(tiles), *patches_per_side, dtype=torch.bool)
        hidden = body.vision_model(pixel_values=tiles, patch_attention_mask=is_real, return_dict=True).last_hidden_state
        return BaseModelOutputWithPooling(pooler_output=body.connector(hidden).unbind())
