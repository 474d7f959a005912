"""What a vision family must tell about its images and videos."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor
from transformers import PreTrainedConfig, ProcessorMixin

from llamafactory_sp.data.conversation import Markup
from llamafactory_sp.data.media.item import MediaItem

Pixels = dict[str, Tensor]
"""The arguments of the model's `get_image_features`."""


class Piece(NamedTuple):
    """What one rank encodes: an image, or one slice in time of a video."""

    item: MediaItem
    slice: int = 0


class MediaProcessor(ABC):
    kinds: ClassVar[tuple[str, ...]]

    def __init__(self, config: PreTrainedConfig, processor: ProcessorMixin) -> None:
        self.config = config
        self.processor: Any = processor  # it gets its parts as it loads, and no type declares them

    @property
    def placeholder_ids(self) -> list[int]:
        """The tokens that features take the place of, in the order of `kinds`."""
        return [getattr(self.config, f"{kind}_token_id") for kind in self.kinds]

    @property
    @abstractmethod
    def frame_tokens(self) -> list[str]:
        """The tokens that open and close an image or a video."""

    @abstractmethod
    def measured(self, item: MediaItem) -> MediaItem:
        """With its `grid`, from its header alone."""

    @abstractmethod
    def tokens_per_slice(self, item: MediaItem) -> int: ...

    @abstractmethod
    def markup(self, item: MediaItem) -> Markup: ...

    @abstractmethod
    def unexpanded(self, kind: str) -> str:
        """What a chat template writes for an image or a video."""

    @abstractmethod
    def pixels(self, pieces: Sequence[Piece]) -> Pixels:
        """A video's pieces stand together, in order."""

    @abstractmethod
    def dummy_pixels(self) -> Pixels:
        """As few as the tower accepts, for a rank that must run it without an image."""

    def stock_inputs(self, input_ids: np.ndarray, media: Sequence[MediaItem]) -> dict[str, Tensor]:
        """What the stock model takes beside the tokens of one sample."""
        return self.pixels([Piece(item) for item in media])

    def positions(self, input_ids: np.ndarray, media: Sequence[MediaItem]) -> np.ndarray:
        """For one whole sample: [T], or [3, T] under M-RoPE."""
        return np.arange(len(input_ids))


def plain_image(side: int) -> Image.Image:
    return Image.new("RGB", (side, side), "white")  # Idefics3 would take all zeros for padding
