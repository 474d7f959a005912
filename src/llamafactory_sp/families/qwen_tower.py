"""The vision tower that Qwen's and GLM's models share."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import vision_utils
from transformers.modeling_outputs import BaseModelOutputWithPooling

from llamafactory_sp.attention.kernels.interface import HeadShape
from llamafactory_sp.attention.micro_batch import AttentionSettings
from llamafactory_sp.attention.separate import SeparateAttention
from llamafactory_sp.data.media.processor import TowerInputs
from llamafactory_sp.devices.upload import upload
from llamafactory_sp.families.family import Family
from llamafactory_sp.families.towers import TowerAttention, connect_tower


class QwenTowerFamily(Family):
    """The base of the families with this tower.

    The stock tower derives its indices from the images' grids on the device. Here the host makes them, so that it
    never waits.
    """

    model_types: ClassVar[tuple[str, ...]] = ()

    @property
    def tower_heads(self) -> HeadShape:
        num_heads = self.vision.num_heads
        head_dim = getattr(self.vision, "embed_dim", self.vision.hidden_size) // num_heads
        return HeadShape(num_heads, num_heads, head_dim, head_dim)

    def encode_images(self, body: Any, inputs: TowerInputs, settings: AttentionSettings) -> BaseModelOutputWithPooling:
        tower = body.visual
        connect_tower(tower)
        if hasattr(body.language_model, "_deepstack_process"):
            vars(body.language_model)["_deepstack_process"] = _add_deep_features

        grids = torch.as_tensor(inputs["image_grid_thw"])
        indices = _indices(tower, grids)
        image_lengths = indices["cu_seqlens"].diff().tolist()
        by_image = SeparateAttention(image_lengths, settings)
        attention = TowerAttention(by_image)
        max_lengths = {"max_seqlen": max(image_lengths)}
        if "cu_window_seqlens" in indices:  # most layers attend within windows, and a few within whole images
            window_lengths = indices["cu_window_seqlens"].diff().tolist()
            by_window = SeparateAttention(window_lengths, settings)
            full_layers = [
                block.attn for number, block in enumerate(tower.blocks) if number in tower.fullatt_block_indexes
            ]
            attention = TowerAttention(by_window, dict.fromkeys(full_layers, by_image))
            max_lengths["max_window_seqlen"] = max(window_lengths)

        pixels = torch.as_tensor(inputs["pixel_values"]).to(tower.dtype)
        uploaded = {name: upload(tensor, pixels.device) for name, tensor in indices.items()}
        encoded = tower(pixels, **uploaded, **max_lengths, tower_attention=attention, return_dict=True)
        # `get_image_features` would split these by image, for which it reads the grids back from the device.
        encoded.pooler_output = (encoded.pooler_output,)
        if hasattr(encoded, "deepstack_features"):
            encoded.deepstack_features = [(level,) for level in encoded.deepstack_features]
        return encoded


def _indices(tower: Any, grids: Tensor) -> dict[str, Tensor]:
    """Return the arguments that the tower takes in place of its own calls of these functions."""
    merge_size = tower.spatial_merge_size
    indices = {
        "grid_thw": grids,
        "position_ids": vision_utils.get_vision_position_ids(grids, merge_size),
        "cu_seqlens": vision_utils.get_vision_cu_seqlens(grids),
    }
    if hasattr(tower, "window_size"):  # Qwen2.5-VL
        indices["window_index"], indices["cu_window_seqlens"] = vision_utils.get_vision_window_index(
            grids, merge_size, tower.window_size, tower.patch_size
        )
    if hasattr(tower, "num_grid_per_side"):  # from Qwen3-VL on
        interpolation = vision_utils.get_vision_interpolation_indices_and_weights(
            grids, tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners, merge_size
        )
        indices["interp_indices"], indices["interp_weights"] = interpolation
    return indices


def _add_deep_features(hidden: Tensor, is_image: Tensor, features: Tensor) -> Tensor:
    """Add features to the images' tokens between layers. Qwen3-VL indexes by the mask, which waits for the device."""
    image_tokens = torch.nonzero_static(is_image.flatten(), size=len(features))[:, 0]
    return hidden.flatten(0, 1).index_add(0, image_tokens, features.to(hidden.dtype)).view_as(hidden)
