"""InternVL, as transformers has it: an image becomes one square tile, or a grid of them and one that shows it all."""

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
)
from llamafactory_sp.families.family import Family


class InternVlMedia(MediaProcessor):
    """An image's grid is (1, the number of its tiles)."""

    own_options = ("crop_to_patches",)

    @property
    def frame_tokens(self) -> list[str]:
        return [self.processor.start_image_token, self.processor.end_image_token]

    def measured(self, item: MediaItem, sizing: Sizing = BY_PROCESSOR) -> MediaItem:
        processor = self.processor.image_processor
        width, height = item.size
        crops = sizing.crop_to_patches
        if crops is None:  # the model's processor always asks for tiles, and LLaMA-Factory leaves it to the config
            crops = processor.crop_to_patches or not sizing.as_upstream
        num_tiles = processor.get_number_of_image_patches(height, width, {"crop_to_patches": crops})
        return item._replace(grid=(1, num_tiles))

    def tokens_per_slice(self, item: MediaItem) -> int:
        return item.grid[1] * self.processor.image_seq_length

    def markup(self, item: MediaItem) -> Markup:
        return self.image_markup({"num_patches": [item.grid[1]]})

    def pixels(self, pieces: Sequence[Piece]) -> Pixels:
        crops = any(item.grid[1] > 1 for item, _ in pieces)
        return self._pixels(images_of(pieces), crops)

    def dummy_pixels(self) -> Pixels:
        return self._pixels([plain_image(8)], crops=False)

    def _pixels(self, images: list[Image.Image], crops: bool) -> Pixels:
        inputs = self.processor.image_processor(images, crop_to_patches=crops, return_tensors="pt")
        return {"pixel_values": inputs["pixel_values"]}


class InternVl(Family):
    model_types = ("internvl",)
    is_tested = True
    media = InternVlMedia
