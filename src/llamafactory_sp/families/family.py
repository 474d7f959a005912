"""The spec of a model family. Its defaults describe a plain decoder, and serve the families that have no spec."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPooling

from llamafactory_sp.attention.kernels.interface import HeadShape
from llamafactory_sp.attention.micro_batch import AttentionSettings
from llamafactory_sp.attention.recurrent.selection import RecurrentSpec
from llamafactory_sp.data.media.processor import MediaProcessor, TowerInputs

FAMILIES: dict[str, type["Family"]] = {}
"""By the `model_type` in a config."""
_TOWER_CONFIGS = ("vision_config", "audio_config")


class Family:
    model_types: ClassVar[tuple[str, ...]] = ()
    is_tested = False
    """Whether our tests compare it with stock transformers. If not, each run probes it first."""
    has_learned_positions = False
    mlp = "mlp"
    """Its name in a layer."""
    recurrent_forwards: ClassVar[dict[str, Callable[..., Tensor]]] = {}
    """By class name, for layers that mix tokens through a state. Each does that in a `ShardRecurrence`."""
    barred_from_lora: tuple[str, ...] = ()
    """Names of linear layers that cannot take an adapter of PEFT's."""
    keeps_logit_rule = False
    """For a checkpoint with towers: whether it scales or caps its logits as its decoder would alone."""
    two_way_blocks_are_images = False
    """For a decoder whose mask has blocks even without an image: whether nothing else ever lies in one."""
    media: type[MediaProcessor] | None = None
    towers: tuple[str, ...] = ("visual", "vision_model", "vision_tower")
    projectors: tuple[str, ...] = ("merger", "deepstack_merger_list", "connector", "multi_modal_projector")
    """Names of the modules that `media` goes through. A projector may lie inside a tower."""

    def __init_subclass__(cls) -> None:
        FAMILIES.update(dict.fromkeys(vars(cls)["model_types"], cls))

    def __init__(self, config: PreTrainedConfig) -> None:
        text = config.get_text_config()
        self.text = text.per_layer_config[0] if text.is_heterogeneous else text
        """For reading only. Where layers differ, the first one's."""
        self._all_layers = text
        self.vision: Any = getattr(config, "vision_config", None)
        self.is_multimodal = text is not config or any(getattr(config, name, None) for name in _TOWER_CONFIGS)
        self._has_logit_rule = text is config or FAMILIES.get(config.model_type, Family).keeps_logit_rule

    @property
    def layer_types(self) -> list[str]:
        return self._setting("layer_types", "layers_block_type") or []

    @property
    def attention_softcap(self) -> float | None:
        return self._setting("attn_logit_softcapping")

    @property
    def logit_softcap(self) -> float | None:
        return self._setting("final_logit_softcapping") if self._has_logit_rule else None

    @property
    def head_dim(self) -> int:
        return self._setting("qk_head_dim", "head_dim") or self.text.hidden_size // self.text.num_attention_heads

    @property
    def num_kv_heads(self) -> int:
        return self._setting("num_key_value_heads") or self.text.num_attention_heads

    @property
    def value_dim(self) -> int:
        return self._setting("v_head_dim") or self.head_dim

    @property
    def head_shapes(self) -> list[HeadShape]:
        """The attention heads of each layer, by its number. A layer without attention has an entry too."""
        if self._all_layers.is_heterogeneous:
            return [type(self)(layer).head_shapes[0] for layer in self._all_layers.per_layer_config]
        shape = HeadShape(self.text.num_attention_heads, self.num_kv_heads, self.head_dim, self.value_dim)
        return [shape] * (self._setting("num_hidden_layers") or 1)

    @property
    def logit_scale(self) -> float:
        return (
            (self._setting("logit_scale") or 1) / (self._setting("logits_scaling") or 1) if self._has_logit_rule else 1
        )

    @property
    def has_exact_sdpa(self) -> bool:
        """Whether stock SDPA computes what eager attention does. It drops a softcap."""
        return not self.attention_softcap

    @property
    def has_balancing_loss(self) -> bool:
        return hasattr(self.text, "router_aux_loss_coef") and getattr(self.text, "num_local_experts", None) != 0

    @property
    def has_recurrent_layers(self) -> bool:
        return not {"linear_attention", "conv"}.isdisjoint(self.layer_types)

    @property
    def recurrence(self) -> RecurrentSpec | None:
        """Which kernels such layers need."""
        return None

    @property
    def tower_heads(self) -> HeadShape | None:
        """The heads of a vision tower to which `encode_images` gives our attention."""
        return None

    def encode_images(self, body: Any, inputs: TowerInputs, settings: AttentionSettings) -> BaseModelOutputWithPooling:
        """Run the tower and the projector. Stock SDPA suits a tower whose images or tiles all have one size."""
        return body.get_image_features(**inputs, return_dict=True)

    def shrink(self) -> None:
        """Fits the sizes that only this family has to a config that was made small."""

    def layers(self, decoder: nn.Module) -> nn.ModuleList:
        """Of the modules of the language model, the largest list that is as long as the config says."""
        lists = (module for module in decoder.modules() if isinstance(module, nn.ModuleList))
        depth = self._setting("num_hidden_layers")
        return max(lists, key=lambda layers: (len(layers) == depth, len(list(layers.modules()))))

    def adapt(self, layers: nn.ModuleList) -> None:
        """Mends whatever in them would go by a token's place in the shard, and not by its position."""

    def _setting(self, *names: str) -> Any:
        return next(filter(None, (getattr(self.text, name, None) for name in names)), None)
