"""The spec of a model family. Its defaults describe a plain decoder, and serve the families that have no spec."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPooling

from llamafactory_sp.attention.indexed.interface import IndexedSpec
from llamafactory_sp.attention.indexed.shard import Index
from llamafactory_sp.attention.kernels.interface import HeadShape
from llamafactory_sp.attention.micro_batch import AttentionSettings
from llamafactory_sp.attention.recurrent.selection import RecurrentSpec
from llamafactory_sp.data.media.processor import MediaProcessor, TowerInputs

FAMILIES: dict[str, type["Family"]] = {}
"""Every family, by the `model_type` in a config."""
BESIDE_ATTENTION = "hybrid"
"""The kind of a layer that has a recurrence beside full attention."""
_TOWER_CONFIGS = ("vision_config", "audio_config")


class Family:
    """Answers questions about one model, from its config. A subclass overrides only what differs."""

    model_types: ClassVar[tuple[str, ...]] = ()
    """The values of `model_type` in config.json that it serves."""
    is_tested = False
    """Whether our tests compare it with stock transformers. If not, each run probes it first."""
    has_learned_positions = False
    """Whether its positions come from a table, and so end at the length that it was trained on."""
    has_learned_frequencies = False
    """Whether its rotary embedding has weights, which no engine may round to 16 bits."""
    mlp = "mlp"
    """The name of a layer's MLP."""
    recurrent_forwards: ClassVar[dict[str, Callable[..., Tensor]]] = {}
    """Our forward for each layer that mixes tokens through a state, by class name. Each uses a `Recurrence`."""
    indexers: ClassVar[dict[str, Callable[..., Index]]] = {}
    """What each indexer of sparse attention computes for a token, by class name. It gets the indexer's arguments."""
    barred_from_lora: tuple[str, ...] = ()
    """Names of linear layers that cannot take an adapter of PEFT's."""
    keeps_logit_rule = False
    """Whether a checkpoint with towers scales or caps its logits as its decoder would alone."""
    two_way_blocks_are_images = False
    """Whether only images ever lie in the bidirectional blocks that a decoder's mask always provides for."""
    media: type[MediaProcessor] | None = None
    """What turns its images and videos into tokens and pixels. Without it, the family trains on text alone."""
    towers: tuple[str, ...] = ("visual", "vision_model", "vision_tower")
    """The names of the modules that encode images."""
    projectors: tuple[str, ...] = ("merger", "deepstack_merger_list", "connector", "multi_modal_projector")
    """The names of the modules between a tower and the decoder. A projector may lie inside a tower."""

    def __init_subclass__(cls) -> None:
        for model_type in vars(cls)["model_types"]:  # its own, and never inherited ones
            FAMILIES[model_type] = cls

    def __init__(self, config: PreTrainedConfig) -> None:
        text = config.get_text_config()
        self._text_of_all_layers = text
        self.text = self.config_of_layer(0)
        """The language model's config. Where its layers differ, this is the first layer's, and is for reading only."""
        self.vision: Any = getattr(config, "vision_config", None)
        """The vision tower's config, or None."""
        wraps_decoder = text is not config
        self.is_multimodal = wraps_decoder or any(getattr(config, name, None) for name in _TOWER_CONFIGS)
        self._has_logit_rule = not wraps_decoder or FAMILIES.get(config.model_type, Family).keeps_logit_rule

    @property
    def layer_types(self) -> list[str]:
        """The kind of each layer, such as "sliding_attention". It is empty if the config names none."""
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
        if self._text_of_all_layers.is_heterogeneous:
            return [type(self)(layer).head_shapes[0] for layer in self._text_of_all_layers.per_layer_config]
        shape = HeadShape(self.text.num_attention_heads, self.num_kv_heads, self.head_dim, self.value_dim)
        return [shape] * (self._setting("num_hidden_layers") or 1)

    @property
    def ring_head_shapes(self) -> list[HeadShape]:
        """The different heads of the layers that go round the ring. Indexed layers do not."""
        shapes = self.head_shapes
        if self.indexed_layers:
            kinds = zip(shapes, self.layer_types, strict=False)
            shapes = [shape for shape, kind in kinds if kind in ("full_attention", "sliding_attention")]
        return list(dict.fromkeys(shapes))

    @property
    def logit_scale(self) -> float:
        """The factor by which the head's output is multiplied."""
        if not self._has_logit_rule:
            return 1
        multiplier = self._setting("logit_scale") or 1
        divisor = self._setting("logits_scaling") or 1
        return multiplier / divisor

    @property
    def has_exact_sdpa(self) -> bool:
        """Whether stock SDPA computes what eager attention does. It drops a softcap."""
        return not self.attention_softcap

    @property
    def has_experts(self) -> bool:
        return bool(self._setting("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"))

    @property
    def has_balancing_loss(self) -> bool:
        """Whether the model can add an auxiliary loss that balances its experts."""
        return hasattr(self.text, "router_aux_loss_coef") and getattr(self.text, "num_local_experts", None) != 0

    @property
    def has_recurrent_layers(self) -> bool:
        return any(kind in ("linear_attention", "conv", BESIDE_ATTENTION) for kind in self.layer_types)

    @property
    def recurrence(self) -> RecurrentSpec | None:
        """The sizes of its recurrent layers, and which kernels they need."""
        return None

    @property
    def indexed_layers(self) -> dict[int, IndexedSpec]:
        """The sizes of each layer with indexed attention, by its number."""
        numbers = [number for number, kind in enumerate(self.layer_types) if kind == "indexed_attention"]
        return {number: spec for number in numbers if (spec := self.indexed_spec(number))}

    @property
    def inexact_features(self) -> list[str]:
        """What this config turns on that the family cannot shard exactly. Each entry follows the words "it has"."""
        return []

    @property
    def tower_heads(self) -> HeadShape | None:
        """The heads of a vision tower to which `encode_images` gives our attention."""
        return None

    def indexed_spec(self, number: int) -> IndexedSpec | None:
        """Return the sizes of a layer with indexed attention, or None if the family does not know such layers."""
        return None

    def config_of_layer(self, number: int) -> Any:
        """Return the language model's config as one layer reads it."""
        text = self._text_of_all_layers
        return text.per_layer_config[number] if text.is_heterogeneous else text

    def encode_images(self, body: Any, inputs: TowerInputs, settings: AttentionSettings) -> BaseModelOutputWithPooling:
        """Run the tower and the projector. Stock SDPA suits a tower whose images or tiles all have one size."""
        return body.get_image_features(**inputs, return_dict=True)

    def shrink(self) -> None:
        """Cut down the sizes that only this family has, in a config that was made small. It changes the config."""

    def layers(self, decoder: nn.Module) -> nn.ModuleList:
        """Return the language model's layers: its largest list of modules that is as long as the config says."""
        lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
        num_layers = self._setting("num_hidden_layers")
        candidates = [layers for layers in lists if len(layers) == num_layers] or lists
        return max(candidates, key=lambda layers: len(list(layers.modules())))

    def adapt(self, layers: nn.ModuleList) -> None:
        """Change whatever in the layers would be wrong on a shard, such as going by a token's index in it."""

    def _setting(self, *names: str) -> Any:
        """Return the first of these settings that the config has, or None. A zero counts as missing."""
        for name in names:
            value = getattr(self.text, name, None)
            if value:
                return value
        return None
