"""Qwen2-VL and its successors: a grid of patches in time, height and width, and positions along all three."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms
from transformers import MODEL_MAPPING
from transformers.image_utils import pil_torch_interpolation_mapping
from transformers.video_utils import VideoMetadata

from llamafactory_sp.data.conversations.conversation import Markup
from llamafactory_sp.data.media.files import decode_frames, decode_image
from llamafactory_sp.data.media.item import MediaItem
from llamafactory_sp.data.media.processor import (
    BY_PROCESSOR,
    MediaProcessor,
    Piece,
    Pixels,
    Sizing,
    plain_image,
    shape_only,
)
from llamafactory_sp.families.qwen_tower import QwenTowerFamily

# An image with a smaller side or a larger aspect ratio is resized before the processor sees it.
_MIN_SIDE = 28
_MAX_ASPECT_RATIO = 200
_REDUCED_ASPECT_RATIO = 180
_QWEN4 = ("qwen4", "qwen4_moe", "qwen4_exp")


class QwenMedia(MediaProcessor):
    """A grid is (slices in time, rows, columns) of patches. A slice holds a few frames, and an image is one slice."""

    kinds: ClassVar[tuple[str, ...]] = ("image", "video")
    host_inputs = ("image_grid_thw",)
    start_token = "<|vision_start|>"
    end_token = "<|vision_end|>"

    @property
    def frame_tokens(self) -> list[str]:
        return [self.start_token, self.end_token]

    def measured(self, item: MediaItem, sizing: Sizing = BY_PROCESSOR) -> MediaItem:
        width, height = _acceptable_size(item.size)
        processor = self.processor.image_processor if item.kind == "image" else self.processor.video_processor
        frames_per_slice = processor.temporal_patch_size
        num_slices = max(-(-len(item.frames) // frames_per_slice), 1)
        settings = {
            "size": processor.size,
            "resample": processor.resample,
            "factor": processor.patch_size * processor.merge_size,
            "temporal_factor": frames_per_slice,
        }
        if item.kind == "image":
            resized = processor.resize(shape_only(width, height), **settings)
        else:
            frames = shape_only(width, height).expand(1, num_slices * frames_per_slice, -1, -1, -1)
            resized = processor.resize(frames, cap_pixels_per_frame=False, **settings)
        rows = resized.shape[-2] // processor.patch_size
        columns = resized.shape[-1] // processor.patch_size
        return item._replace(size=(width, height), grid=(num_slices, rows, columns))

    def tokens_per_slice(self, item: MediaItem) -> int:
        return item.grid[1] * item.grid[2] // self.processor.image_processor.merge_size**2

    def markup(self, item: MediaItem) -> Markup:
        grid = torch.tensor([item.grid])
        if item.kind == "image":
            token = self.processor.image_token
            expanded = self.processor.replace_image_token({"image_grid_thw": grid}, 0)
        else:
            inputs = {"video_grid_thw": grid, "video_metadata": [_metadata(item)]}
            token = self.processor.video_token
            expanded = self.processor.replace_video_token(inputs, 0)
        # From Qwen3-VL on, each slice of a video brings its own start and end tokens.
        if self.start_token in expanded:
            return Markup(self.unexpanded(item.kind), expanded, expanded)
        return Markup(token, expanded, self.start_token + expanded + self.end_token)

    def unexpanded(self, kind: str) -> str:
        return self.start_token + getattr(self.processor, f"{kind}_token") + self.end_token

    def pixels(self, pieces: Sequence[Piece]) -> Pixels:
        # The tower attends within each slice, so a video's slices can pass as images.
        grids = torch.tensor([(1, *piece.item.grid[1:]) for piece in pieces])
        return {"pixel_values": torch.cat(list(self._patches(pieces))), "image_grid_thw": grids}

    def dummy_pixels(self) -> Pixels:
        processor = self.processor.image_processor
        image = plain_image(processor.patch_size * processor.merge_size)
        return dict(processor(image, do_resize=False, return_tensors="pt"))

    def positions(self, input_ids: np.ndarray, media: Sequence[MediaItem]) -> np.ndarray:
        if not media:
            return np.arange(len(input_ids))[None].repeat(3, 0)
        ids = torch.tensor(input_ids, dtype=torch.long)[None]
        positions = self._weightless_model.get_rope_index(ids, **self._geometry(input_ids, media))[0]  # [3, 1, T]
        return positions[:, 0].numpy()

    def stock_inputs(self, input_ids: np.ndarray, media: Sequence[MediaItem]) -> dict[str, Tensor]:
        inputs = self._geometry(input_ids, media)
        for kind, name in (("image", "pixel_values"), ("video", "pixel_values_videos")):
            pieces = []
            for item in media:
                if item.kind == kind:
                    pieces += [Piece(item, number) for number in range(item.grid[0])]
            if pieces:
                inputs[name] = self.pixels(pieces)["pixel_values"]
        return inputs

    def _geometry(self, input_ids: np.ndarray, media: Sequence[MediaItem]) -> dict[str, Tensor]:
        """Return the stock model's arguments that say where a sample's media lie, and what their grids are."""
        token_types = np.zeros(len(input_ids), np.int64)
        token_types[input_ids == self.config.image_token_id] = 1
        token_types[input_ids == self.config.video_token_id] = 2
        geometry = {"mm_token_type_ids": torch.from_numpy(token_types)[None]}
        for kind in {item.kind for item in media}:
            geometry[f"{kind}_grid_thw"] = torch.tensor([item.grid for item in media if item.kind == kind])
        if "video_grid_thw" in geometry and hasattr(self.config.vision_config, "tokens_per_second"):
            rates = torch.tensor([_metadata(item).sampled_fps for item in media if item.kind == "video"])
            geometry["second_per_grid_ts"] = self.processor.video_processor.temporal_patch_size / rates
        return geometry

    @cached_property
    def _weightless_model(self) -> Any:
        """A model with no layers, for calling `get_rope_index`, which is its method but reads only its config."""
        model: Any = object.__new__(cast(type, MODEL_MAPPING[type(self.config)]))
        torch.nn.Module.__init__(model)
        model.config = self.config
        return model

    def _patches(self, pieces: Sequence[Piece]) -> Iterator[Tensor]:
        """Yield the patches of the pieces in order, decoding a video once for all its consecutive slices."""
        for item, item_pieces in groupby(pieces, key=lambda piece: piece.item):
            slices = [piece.slice for piece in item_pieces]
            if item.kind == "video":
                yield self._video_patches(item, slices)
            else:
                image = decode_image(item.sources[0], item.size)
                patches = self.processor.image_processor(image, return_tensors="pt")["pixel_values"]
                yield from [patches] * len(slices)  # the same image may occur several times in a row

    def _video_patches(self, video: MediaItem, slices: list[int]) -> Tensor:
        processor = self.processor.video_processor
        frames_per_slice = processor.temporal_patch_size
        last = len(video.frames) - 1  # it is repeated to fill the last slice
        numbers = []
        for number in slices:
            first = number * frames_per_slice
            numbers += [video.frames[min(index, last)] for index in range(first, first + frames_per_slice)]
        frames = torch.stack([transforms.pil_to_tensor(frame) for frame in decode_frames(video, numbers)])
        # Resized here, since the processor would fit these few frames into the budget of the whole video.
        size = [side * processor.patch_size for side in video.grid[1:]]
        frames = transforms.resize(frames, size, pil_torch_interpolation_mapping[processor.resample])
        settings = {"do_resize": False, "do_sample_frames": False, "cap_pixels_per_frame": False}
        return processor([frames], **settings, return_tensors="pt")["pixel_values_videos"]


class QwenVl(QwenTowerFamily):
    model_types = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", *_QWEN4)
    is_tested = True
    media = QwenMedia


def _acceptable_size(size: Sequence[int]) -> tuple[int, int]:
    """Return the width and height, brought within the limits on sides and aspect ratios."""
    width, height = (max(side, _MIN_SIDE) for side in size)
    if width / height > _MAX_ASPECT_RATIO:
        width = height * _REDUCED_ASPECT_RATIO
    if height / width > _MAX_ASPECT_RATIO:
        height = width * _REDUCED_ASPECT_RATIO
    return width, height


def _metadata(video: MediaItem) -> VideoMetadata:
    return VideoMetadata(total_num_frames=video.frame_count, fps=video.frame_rate, frames_indices=list(video.frames))
