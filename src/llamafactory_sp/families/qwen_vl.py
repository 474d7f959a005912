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

_SHORTEST_SIDE, _STEEPEST_RATIO, _CUT_RATIO = 28, 200, 180


class QwenMedia(MediaProcessor):
    kinds: ClassVar[tuple[str, ...]] = ("image", "video")
    host_inputs = ("image_grid_thw",)
    start, end = "<|vision_start|>", "<|vision_end|>"

    @property
    def frame_tokens(self) -> list[str]:
        return [self.start, self.end]

    def measured(self, item: MediaItem, sizing: Sizing = BY_PROCESSOR) -> MediaItem:
        width, height = (max(side, _SHORTEST_SIDE) for side in item.size)
        width = height * _CUT_RATIO if width / height > _STEEPEST_RATIO else width
        height = width * _CUT_RATIO if height / width > _STEEPEST_RATIO else height
        processor = self.processor.image_processor if item.kind == "image" else self.processor.video_processor
        patch, span = processor.patch_size, processor.temporal_patch_size
        settings = {"size": processor.size, "resample": processor.resample, "factor": patch * processor.merge_size}
        slices = max(-(-len(item.frames) // span), 1)
        if item.kind == "image":
            resized = processor.resize(shape_only(width, height), temporal_factor=span, **settings)
        else:
            frames = shape_only(width, height).expand(1, slices * span, -1, -1, -1)
            resized = processor.resize(frames, temporal_factor=span, cap_pixels_per_frame=False, **settings)
        return item._replace(
            size=(width, height), grid=(slices, resized.shape[-2] // patch, resized.shape[-1] // patch)
        )

    def tokens_per_slice(self, item: MediaItem) -> int:
        return item.grid[1] * item.grid[2] // self.processor.image_processor.merge_size**2

    def markup(self, item: MediaItem) -> Markup:
        grid = torch.tensor([item.grid])
        if item.kind == "image":
            token = self.processor.image_token
            expanded = self.processor.replace_image_token({"image_grid_thw": grid}, 0)
        else:
            inputs = {"video_grid_thw": grid, "video_metadata": [_metadata(item)]}
            token, expanded = self.processor.video_token, self.processor.replace_video_token(inputs, 0)
        # From Qwen3-VL on, each slice of a video brings its own frame.
        if self.start in expanded:
            return Markup(self.unexpanded(item.kind), expanded, expanded)
        return Markup(token, expanded, self.start + expanded + self.end)

    def unexpanded(self, kind: str) -> str:
        return self.start + getattr(self.processor, f"{kind}_token") + self.end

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
        return self._weightless_model.get_rope_index(ids, **self._geometry(input_ids, media))[0][:, 0].numpy()

    def stock_inputs(self, input_ids: np.ndarray, media: Sequence[MediaItem]) -> dict[str, Tensor]:
        inputs = self._geometry(input_ids, media)
        for kind, name in (("image", "pixel_values"), ("video", "pixel_values_videos")):
            if pieces := [Piece(item, at) for item in media if item.kind == kind for at in range(item.grid[0])]:
                inputs[name] = self.pixels(pieces)["pixel_values"]
        return inputs

    def _geometry(self, input_ids: np.ndarray, media: Sequence[MediaItem]) -> dict[str, Tensor]:
        kinds = (input_ids == self.config.image_token_id) + 2 * (input_ids == self.config.video_token_id)
        geometry = {"mm_token_type_ids": torch.from_numpy(kinds)[None]}
        for kind in {item.kind for item in media}:
            geometry[f"{kind}_grid_thw"] = torch.tensor([item.grid for item in media if item.kind == kind])
        if "video_grid_thw" in geometry and hasattr(self.config.vision_config, "tokens_per_second"):
            rates = torch.tensor([_metadata(item).sampled_fps for item in media if item.kind == "video"])
            geometry["second_per_grid_ts"] = self.processor.video_processor.temporal_patch_size / rates
        return geometry

    @cached_property
    def _weightless_model(self) -> Any:
        """`get_rope_index` is a method of the model, but reads its config alone."""
        model: Any = object.__new__(cast(type, MODEL_MAPPING[type(self.config)]))
        torch.nn.Module.__init__(model)
        model.config = self.config
        return model

    def _patches(self, pieces: Sequence[Piece]) -> Iterator[Tensor]:
        for item, of_item in groupby(pieces, key=lambda piece: piece.item):
            slices = [piece.slice for piece in of_item]
            if item.kind == "video":
                yield self._video_patches(item, slices)
            else:
                image = decode_image(item.sources[0], item.size)
                yield from [self.processor.image_processor(image, return_tensors="pt")["pixel_values"]] * len(slices)

    def _video_patches(self, video: MediaItem, slices: list[int]) -> Tensor:
        processor = self.processor.video_processor
        span, last = processor.temporal_patch_size, len(video.frames) - 1
        numbers = [video.frames[min(at * span + offset, last)] for at in slices for offset in range(span)]
        frames = torch.stack([transforms.pil_to_tensor(frame) for frame in decode_frames(video, numbers)])
        # Resized here, since the processor would fit these few frames into the budget of the whole video.
        size = [side * processor.patch_size for side in video.grid[1:]]
        frames = transforms.resize(frames, size, pil_torch_interpolation_mapping[processor.resample])
        settings = {"do_resize": False, "do_sample_frames": False, "cap_pixels_per_frame": False}
        return processor([frames], **settings, return_tensors="pt")["pixel_values_videos"]


class QwenVl(QwenTowerFamily):
    model_types = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    is_tested = True
    media = QwenMedia


def _metadata(video: MediaItem) -> VideoMetadata:
    return VideoMetadata(total_num_frames=video.frame_count, fps=video.frame_rate, frames_indices=list(video.frames))
