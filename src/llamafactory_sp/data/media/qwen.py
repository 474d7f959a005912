"""Qwen2-VL and its successors: a grid of patches in time, height and width, and positions along all three."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms
from transformers import MODEL_MAPPING
from transformers.image_utils import pil_torch_interpolation_mapping
from transformers.video_utils import VideoMetadata

from llamafactory_sp.data.conversation import Markup
from llamafactory_sp.data.media.family import Piece, Pixels, VisionFamily, plain_image
from llamafactory_sp.data.media.files import decode_frames, decode_image
from llamafactory_sp.data.media.medium import Medium

_START, _END = "<|vision_start|>", "<|vision_end|>"
_SHORTEST_SIDE, _STEEPEST_RATIO, _CUT_RATIO = 28, 200, 180


class QwenVision(VisionFamily):
    kinds = ("image", "video")

    @property
    def frame_tokens(self) -> list[str]:
        return [_START, _END]

    def measured(self, medium: Medium) -> Medium:
        width, height = (max(side, _SHORTEST_SIDE) for side in medium.size)
        width = height * _CUT_RATIO if width / height > _STEEPEST_RATIO else width
        height = width * _CUT_RATIO if height / width > _STEEPEST_RATIO else height
        processor = self.processor.image_processor if medium.kind == "image" else self.processor.video_processor
        patch, span = processor.patch_size, processor.temporal_patch_size
        settings = {"size": processor.size, "resample": processor.resample, "factor": patch * processor.merge_size}
        slices = max(-(-len(medium.frames) // span), 1)
        # The processor's own resizing, on a tensor that has a shape and no pixels.
        if medium.kind == "image":
            resized = processor.resize(torch.empty(1, 3, height, width, device="meta"), **settings)
        else:
            frames = torch.empty(1, slices * span, 3, height, width, device="meta")
            resized = processor.resize(frames, temporal_factor=span, cap_pixels_per_frame=False, **settings)
        return medium._replace(
            size=(width, height), grid=(slices, resized.shape[-2] // patch, resized.shape[-1] // patch)
        )

    def tokens_per_slice(self, medium: Medium) -> int:
        return medium.grid[1] * medium.grid[2] // self.processor.image_processor.merge_size**2

    def markup(self, medium: Medium) -> Markup:
        grid = torch.tensor([medium.grid])
        if medium.kind == "image":
            token, expanded = (
                self.processor.image_token,
                self.processor.replace_image_token({"image_grid_thw": grid}, 0),
            )
        else:
            inputs = {"video_grid_thw": grid, "video_metadata": [_metadata(medium)]}
            token, expanded = self.processor.video_token, self.processor.replace_video_token(inputs, 0)
        # From Qwen3-VL on, each slice of a video brings its own frame.
        if _START in expanded:
            return Markup(self.unexpanded(medium.kind), expanded, expanded)
        return Markup(token, expanded, _START + expanded + _END)

    def unexpanded(self, kind: str) -> str:
        return _START + getattr(self.processor, f"{kind}_token") + _END

    def pixels(self, pieces: Sequence[Piece]) -> Pixels:
        # The tower attends within each slice, so a video's slices can pass as images.
        grids = torch.tensor([(1, *piece.medium.grid[1:]) for piece in pieces])
        return {"pixel_values": torch.cat(list(self._patches(pieces))), "image_grid_thw": grids}

    def dummy_pixels(self) -> Pixels:
        processor = self.processor.image_processor
        image = plain_image(processor.patch_size * processor.merge_size)
        return dict(processor(image, do_resize=False, return_tensors="pt"))

    def positions(self, input_ids: np.ndarray, media: Sequence[Medium]) -> np.ndarray:
        if not media:
            return np.arange(len(input_ids))[None].repeat(3, 0)
        ids = torch.tensor(input_ids, dtype=torch.long)[None]
        return self._weightless_model.get_rope_index(ids, **self._geometry(input_ids, media))[0][:, 0].numpy()

    def stock_inputs(self, input_ids: np.ndarray, media: Sequence[Medium]) -> dict[str, Tensor]:
        inputs = self._geometry(input_ids, media)
        for kind, name in (("image", "pixel_values"), ("video", "pixel_values_videos")):
            if pieces := [Piece(medium, at) for medium in media if medium.kind == kind for at in range(medium.grid[0])]:
                inputs[name] = self.pixels(pieces)["pixel_values"]
        return inputs

    def _geometry(self, input_ids: np.ndarray, media: Sequence[Medium]) -> dict[str, Tensor]:
        kinds = (input_ids == self.config.image_token_id) + 2 * (input_ids == self.config.video_token_id)
        geometry = {"mm_token_type_ids": torch.from_numpy(kinds)[None]}
        for kind in {medium.kind for medium in media}:
            geometry[f"{kind}_grid_thw"] = torch.tensor([medium.grid for medium in media if medium.kind == kind])
        if "video_grid_thw" in geometry and hasattr(self.config.vision_config, "tokens_per_second"):
            rates = torch.tensor([_metadata(medium).sampled_fps for medium in media if medium.kind == "video"])
            geometry["second_per_grid_ts"] = self.processor.video_processor.temporal_patch_size / rates
        return geometry

    @cached_property
    def _weightless_model(self) -> Any:
        """`get_rope_index` is a method of the model, but reads its config alone."""
        model = object.__new__(MODEL_MAPPING[type(self.config)])
        torch.nn.Module.__init__(model)
        model.config = self.config
        return model

    def _patches(self, pieces: Sequence[Piece]) -> Iterator[Tensor]:
        for medium, of_medium in groupby(pieces, key=lambda piece: piece.medium):
            slices = [piece.slice for piece in of_medium]
            if medium.kind == "video":
                yield self._video_patches(medium, slices)
            else:
                image = decode_image(medium.sources[0], medium.size)
                yield from [self.processor.image_processor(image, return_tensors="pt")["pixel_values"]] * len(slices)

    def _video_patches(self, video: Medium, slices: list[int]) -> Tensor:
        processor = self.processor.video_processor
        span, last = processor.temporal_patch_size, len(video.frames) - 1
        numbers = [video.frames[min(at * span + offset, last)] for at in slices for offset in range(span)]
        frames = torch.stack([transforms.pil_to_tensor(frame) for frame in decode_frames(video, numbers)])
        # Resized here, since the processor would fit these few frames into the budget of the whole video.
        size = [side * processor.patch_size for side in video.grid[1:]]
        frames = transforms.resize(frames, size, pil_torch_interpolation_mapping[processor.resample])
        settings = {"do_resize": False, "do_sample_frames": False, "cap_pixels_per_frame": False}
        return processor([frames], **settings, return_tensors="pt")["pixel_values_videos"]


def _metadata(video: Medium) -> Any:
    return VideoMetadata(total_num_frames=video.frame_count, fps=video.frame_rate, frames_indices=list(video.frames))
