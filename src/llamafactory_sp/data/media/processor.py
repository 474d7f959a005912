"""What a vision family must tell about its images and videos."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedConfig, ProcessorMixin

from llamafactory_sp.data.conversations.conversation import Markup
from llamafactory_sp.data.media.files import decode_image
from llamafactory_sp.data.media.item import MediaItem

Pixels = dict[str, Tensor]
"""The arguments of the model's `get_image_features`."""
TowerInputs = dict[str, Tensor | np.ndarray]
"""The same, with those that the host must read as arrays, which stay behind when a shard moves to its device."""


class Piece(NamedTuple):
    """What one rank encodes: an image, or one slice in time of a video."""

    item: MediaItem
    slice: int = 0


class Sizing(NamedTuple):
    """How a run wants its images cut up. Each family reads what concerns it."""

    as_upstream: bool = False
    """Whether to size images as LLaMA-Factory does under its templates, which some models' processors do not."""
    crop_to_patches: bool | None = None
    image_do_pan_and_scan: bool = False


FAMILY_OPTIONS = Sizing._fields[1:]
BY_PROCESSOR = Sizing()


class MediaProcessor(ABC):
    kinds: ClassVar[tuple[str, ...]] = ("image",)
    own_options: ClassVar[tuple[str, ...]] = ()
    """Those of FAMILY_OPTIONS that it follows."""
    two_way_flags: ClassVar[str | None] = None
    """If an image's tokens may see its later ones, the model's argument that says which tokens those are."""
    pieces_at_once: ClassVar[int | None] = None
    """The most pieces that one call of the tower gets."""
    host_inputs: ClassVar[tuple[str, ...]] = ()
    """The names of the `Pixels` that tell the images' sizes to the family's `encode_images`."""

    def __init__(self, config: PreTrainedConfig, processor: ProcessorMixin) -> None:
        self.config = config
        self.processor: Any = processor  # it gets its parts as it loads, and no type declares them

    @property
    def placeholder_ids(self) -> list[int]:
        """The tokens that features take the place of, also for media that we do not train on."""
        ids = (getattr(self.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
        return [token for token in ids if token is not None]

    @property
    @abstractmethod
    def frame_tokens(self) -> list[str]:
        """The tokens that open and close an image or a video."""

    @abstractmethod
    def measured(self, item: MediaItem, sizing: Sizing = BY_PROCESSOR) -> MediaItem:
        """Return the item with its `grid`, which is computed from its header alone."""

    @abstractmethod
    def tokens_per_slice(self, item: MediaItem) -> int: ...

    @abstractmethod
    def markup(self, item: MediaItem) -> Markup: ...

    def image_markup(self, sizes: dict[str, object]) -> Markup:
        """Return the markup of one image, given what the processor would have measured of it."""
        expanded = self.processor.replace_image_token(sizes, 0)
        return Markup(self.processor.image_token, expanded, expanded)

    def unexpanded(self, kind: str) -> str:
        """Return what a chat template writes for an image or a video."""
        return self.processor.image_token

    @abstractmethod
    def pixels(self, pieces: Sequence[Piece]) -> Pixels:
        """Decode and preprocess the pieces. Those of a video stand together, in order."""

    @abstractmethod
    def dummy_pixels(self) -> Pixels:
        """Return as few pixels as the tower accepts, for a rank that must run it without an image."""

    @cached_property
    def dummy(self) -> TowerInputs:
        return self.tower_inputs(self.dummy_pixels())

    def tower_inputs(self, pixels: Pixels) -> TowerInputs:
        return {name: np.asarray(tensor) if name in self.host_inputs else tensor for name, tensor in pixels.items()}

    def stock_inputs(self, input_ids: np.ndarray, media: Sequence[MediaItem]) -> dict[str, Tensor]:
        """Return what the stock model takes beside the tokens of one sample."""
        is_image = torch.from_numpy(input_ids == self.config.image_token_id)[None].long()
        flags = {self.two_way_flags: is_image} if self.two_way_flags else {}
        return self.pixels([Piece(item) for item in media]) | flags

    def positions(self, input_ids: np.ndarray, media: Sequence[MediaItem]) -> np.ndarray:
        """Return the positions of one whole sample: [T], or [3, T] under M-RoPE."""
        return np.arange(len(input_ids))


def images_of(pieces: Sequence[Piece]) -> list[Image.Image]:
    return [decode_image(item.sources[0], item.size) for item, _ in pieces]


def shape_only(width: int, height: int) -> Tensor:
    """Return an image without pixels, on which a processor's own steps tell the sizes that they give."""
    return torch.empty(1, 3, height, width, device="meta")


def plain_image(side: int) -> Image.Image:
    return Image.new("RGB", (side, side), "white")  # Idefics3 would take all zeros for padding
