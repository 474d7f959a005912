"""Idefics3 and SmolVLM: an image becomes a grid of square tiles, and one more tile that shows all of it."""

from collections.abc import Sequence

from PIL import Image

from llamafactory_sp.data.conversation import Markup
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


class IdeficsMedia(MediaProcessor):
    @property
    def frame_tokens(self) -> list[str]:
        return [self.processor.fake_image_token]

    def measured(self, item: MediaItem, sizing: Sizing = BY_PROCESSOR) -> MediaItem:
        processor, rows, columns = self.processor.image_processor, 0, 0
        if processor.do_image_splitting:
            image, tile = shape_only(*item.size), processor.max_image_size
            resample = Image.Resampling.NEAREST  # with its own filter, it would warn of a fallback off the CPU
            image = processor.resize(image, processor.size, resample) if processor.do_resize else image
            image = processor.resize_for_vision_encoder(image, tile["longest_edge"], resample)
            _, (rows,), (columns,) = processor.split_images(image, tile, resample)
        return item._replace(grid=(1, rows, columns))

    def tokens_per_slice(self, item: MediaItem) -> int:
        return (item.grid[1] * item.grid[2] + 1) * self.processor.image_seq_len

    def markup(self, item: MediaItem) -> Markup:
        expanded = self.processor.replace_image_token({"rows": [[item.grid[1]]], "cols": [[item.grid[2]]]}, 0)
        return Markup(self.processor.image_token, expanded, expanded)

    def pixels(self, pieces: Sequence[Piece]) -> Pixels:
        return dict(self.processor.image_processor([images_of(pieces)], return_tensors="pt"))

    def dummy_pixels(self) -> Pixels:
        return dict(self.processor.image_processor([[plain_image(8)]], do_image_splitting=False, return_tensors="pt"))


class Idefics3(Family):
    model_types = ("idefics3", "smolvlm")
    is_tested = True
    media = IdeficsMedia
