"""The sizes of a vision tower and its projector, and the operations that an image costs there."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from llamafactory_sp.families import family_of
from llamafactory_sp.families.qwen_tower import QwenTowerFamily
from llamafactory_sp.models.parts import Part, Parts
from llamafactory_sp.training.estimate.weights import Weights

_COLOURS = 3


class Tower(NamedTuple):
    """A vision tower. A feature is one vector of its output: several patches that take the place of one token."""

    depth: int
    width: int
    mlp_width: int
    is_gated: bool
    has_rms_norms: bool
    rotates_in_float32: bool
    has_float32_residual: bool
    """Whether its residual stream is in float32, as interpolated position embeddings make it."""
    layers: Weights
    """The weights of all its layers together."""
    projector: Weights
    outside_layers: int
    """The number of all its other weights, including the projector's."""
    is_trained: bool
    """Whether a backward pass runs through its layers."""
    patches_per_feature: float
    values_per_patch: int
    spans: tuple[int | None, ...]
    """For each layer, the most patches that attend to each other. None stands for a whole image."""
    images_at_once: int | None

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self | None:
        """Return None for a model whose images we do not train on."""
        media = family_of(model.config).media
        vision = getattr(model.config, "vision_config", None)
        if media is None or vision is None:
            return None
        part_of = Parts(model).of
        modules = [module for name, module in model.named_modules() if part_of(name) == Part.TOWER]
        stacks = [module for module in modules if isinstance(module, nn.ModuleList)]
        layers = max(stacks, key=len, default=nn.ModuleList())
        width = getattr(vision, "embed_dim", None) or getattr(vision, "hidden_size", 0)
        first_layer = layers[0].named_modules() if layers else ()
        in_mlp = [module for name, module in first_layer if name.startswith(("mlp.", "feed_forward."))]
        mlp_linears = [module for module in in_mlp if isinstance(module, nn.Linear)]
        mlp_width = max((linear.out_features for linear in mlp_linears), default=0)
        tower_weights = {weight for name, weight in model.named_parameters() if part_of(name) == Part.TOWER}
        projector_weights = {weight for name, weight in model.named_parameters() if part_of(name) == Part.PROJECTOR}
        outside_layers = (tower_weights | projector_weights) - set(layers.parameters())
        up_projections = [linear for linear in mlp_linears if linear.weight.shape == (mlp_width, width)]
        return cls(
            depth=len(layers),
            width=width,
            mlp_width=mlp_width,
            is_gated=len(up_projections) > 1,
            has_rms_norms=any("RMSNorm" in type(module).__name__ for module in layers.modules()),
            rotates_in_float32=isinstance(family_of(model.config), QwenTowerFamily),
            has_float32_residual=hasattr(vision, "num_position_embeddings"),
            layers=Weights.of(layers.parameters()),
            projector=Weights.of(projector_weights),
            outside_layers=Weights.of(outside_layers).total,
            is_trained=any(weight.requires_grad for weight in tower_weights),
            patches_per_feature=_patches_per_feature(model.config),
            values_per_patch=_COLOURS * _side(vision.patch_size) ** 2 * getattr(vision, "temporal_patch_size", 1),
            spans=tuple(_span(model.config, number) for number in range(len(layers))),
            images_at_once=media.pieces_at_once,
        )

    @property
    def trained_share(self) -> float:
        """The share of its layers' weights that are trained."""
        return self.layers.trained / max(self.layers.total, 1)

    @property
    def pools(self) -> bool:
        """Whether it averages the patches of a feature. Otherwise the projector takes them side by side."""
        return self.projector.largest < self.width**2 * self.patches_per_feature

    def layer_flops(self, images: Sequence[int]) -> float:
        """Return the operations of the layers' products in one forward pass. `images` counts each one's features."""
        return 2 * self.layers.total * sum(images) * self.patches_per_feature

    def attention_flops(self, images: Sequence[int]) -> float:
        pairs = 0.0
        for span in set(self.spans):
            patch_counts = (features * self.patches_per_feature for features in images)
            pairs += self.spans.count(span) * sum(count * min(count, span or count) for count in patch_counts)
        return 4 * self.width * pairs

    def projector_flops(self, images: Sequence[int]) -> float:
        return 2 * self.projector.total * sum(images)


def _patches_per_feature(config: PreTrainedConfig) -> float:
    """Return the patches in a feature. They form a square, and each family has its own name for its side."""
    vision = config.vision_config
    for owner in (config, vision):
        for name in ("spatial_merge_size", "pooling_kernel_size", "scale_factor"):
            side = getattr(owner, name, None)
            if side:
                return side**2
    ratio = getattr(config, "downsample_ratio", None)
    if ratio:
        return ratio**-2
    return _patches_per_tile(vision) / config.mm_tokens_per_image


def _span(config: PreTrainedConfig, layer: int) -> int | None:
    vision = config.vision_config
    if hasattr(vision, "window_size") and layer not in vision.fullatt_block_indexes:
        return (vision.window_size // vision.patch_size) ** 2
    takes_tiles = family_of(config).tower_heads is None
    return _patches_per_tile(vision) if takes_tiles else None


def _patches_per_tile(vision: PreTrainedConfig) -> int:
    return (_side(vision.image_size) // _side(vision.patch_size)) ** 2


def _side(size: int | Sequence[int]) -> int:
    return size if isinstance(size, int) else size[0]
