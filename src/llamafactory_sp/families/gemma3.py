"""Gemma 3: an image becomes one square of tokens, which attend to each other both ways. Crops of it may follow."""

from collections.abc import Sequence

from PIL import Image

from llamafactory_sp.data.conversations.conversation import Markup
from llamafactory_sp.data.media.item import MediaItem
from llamafactory_sp.data.media.processor import (
    BY_PROCESSOR,
    MediaProcessor,
    Piece,
    Pixels,
    Sizing,
    images_of,
    plain_image,
    shape_only,
)
from llamafactory_sp.families.family import Family

_CROP_SETTINGS = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


class Gemma3Media(MediaProcessor):
    """An image's grid is (1, the number of its crops)."""

    own_options = ("image_do_pan_and_scan",)
    two_way_flags = "token_type_ids"
    pieces_at_once = 16  # the tower has 16 patches for each token

    @property
    def frame_tokens(self) -> list[str]:
        return [self.processor.boi_token, self.processor.tokenizer.eoi_token]

    def measured(self, item: MediaItem, sizing: Sizing = BY_PROCESSOR) -> MediaItem:
        if not sizing.image_do_pan_and_scan:
            return item._replace(grid=(1, 0))
        crops = self.processor.image_processor.pan_and_scan_batched(shape_only(*item.size), **_CROP_SETTINGS)
        return item._replace(grid=(1, len(crops)))

    def tokens_per_slice(self, item: MediaItem) -> int:
        return (1 + item.grid[1]) * self.processor.image_seq_length

    def markup(self, item: MediaItem) -> Markup:
        return self.image_markup({"num_crops": [item.grid[1]]})

    def pixels(self, pieces: Sequence[Piece]) -> Pixels:
        has_crops = any(item.grid[1] for item, _ in pieces)
        return self._pixels(images_of(pieces), has_crops)

    def dummy_pixels(self) -> Pixels:
        return self._pixels([plain_image(8)], has_crops=False)

    def _pixels(self, images: list[Image.Image], has_crops: bool) -> Pixels:
        processor = self.processor.image_processor
        inputs = processor(images, do_pan_and_scan=has_crops, **_CROP_SETTINGS, return_tensors="pt")
        return {"pixel_values": inputs["pixel_values"]}


class Gemma3(Family):
    model_types = ("gemma3",)
    is_tested = True
    media = Gemma3Media
    towers = ("embeddings", "encoder", "post_layernorm")  # all of SigLIP but its pooling head, which nothing reads
