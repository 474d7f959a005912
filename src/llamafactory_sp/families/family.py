"""The spec of a model family. Its defaults describe a plain decoder, and serve the families that have no spec."""

from collections.abc import Callable
from enum import Enum
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from llamafactory_sp.data.media.processor import MediaProcessor

FAMILIES: dict[str, type["Family"]] = {}
"""By the `model_type` in a config."""


class Part(Enum):
    """Each value is the option that freezes it."""

    TOWER = "freeze_vision_tower"
    PROJECTOR = "freeze_multi_modal_projector"
    LANGUAGE = "freeze_language_model"


class Family:
    model_types: ClassVar[tuple[str, ...]] = ()
    is_tested = False
    """Whether our tests compare it with stock transformers. If not, each run probes it first."""
    has_learned_positions = False
    mlp = "mlp"
    """Its name in a layer."""
    recurrent_forwards: ClassVar[dict[str, Callable[..., Tensor]]] = {}
    """By class name, for layers that mix tokens through a state. Each hands `along_samples` its recurrence."""
    media: type[MediaProcessor] | None = None
    towers: tuple[str, ...] = ("visual", "vision_model")
    projectors: tuple[str, ...] = ("merger", "deepstack_merger_list", "connector")
    """Names of modules. A projector may lie inside a tower."""

    def __init_subclass__(cls) -> None:
        FAMILIES.update(dict.fromkeys(vars(cls)["model_types"], cls))

    def __init__(self, config: PreTrainedConfig) -> None:
        self.text = config.get_text_config()

    @property
    def layer_types(self) -> list[str]:
        return self._setting("layer_types", "layers_block_type") or []

    @property
    def attention_softcap(self) -> float | None:
        return self._setting("attn_logit_softcapping")

    @property
    def logit_softcap(self) -> float | None:
        return self._setting("final_logit_softcapping")

    @property
    def head_dim(self) -> int:
        return self._setting("qk_head_dim", "head_dim") or self.text.hidden_size // self.text.num_attention_heads

    @property
    def num_kv_heads(self) -> int:
        return self._setting("num_key_value_heads") or self.text.num_attention_heads

    @property
    def logit_scale(self) -> float:
        return (self._setting("logit_scale") or 1) / (self._setting("logits_scaling") or 1)

    @property
    def has_exact_sdpa(self) -> bool:
        """Whether stock SDPA computes what eager attention does. It drops a softcap."""
        return not self.attention_softcap

    def layers(self, model: PreTrainedModel) -> nn.ModuleList:
        return next(module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList))

    def part_of(self, name: str) -> Part:
        """Of a module's or a parameter's name."""
        steps = set(name.split("."))
        if steps.intersection(self.projectors):
            return Part.PROJECTOR
        return Part.TOWER if steps.intersection(self.towers) else Part.LANGUAGE

    def _setting(self, *names: str) -> Any:
        return next(filter(None, (getattr(self.text, name, None) for name in names)), None)
