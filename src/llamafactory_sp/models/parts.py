"""Telling a model's language model from its towers."""

from enum import Enum, auto

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from llamafactory_sp.config.options import VisionOptions
from llamafactory_sp.families import family_of, index_function
from llamafactory_sp.models.anatomy import language_body


class Part(Enum):
    """A part of a model that can be frozen on its own."""

    LANGUAGE = auto()
    TOWER = auto()
    PROJECTOR = auto()
    INDEXER = auto()
    """This picks the keys of sparse attention. The loss gives it no gradient, so it is frozen."""
    IDLE = auto()
    """This serves media that we do not train on, and is always frozen."""

    @property
    def serves_text(self) -> bool:
        return self in (Part.LANGUAGE, Part.INDEXER)

    def is_frozen(self, options: VisionOptions) -> bool:
        if self is Part.LANGUAGE:
            return options.freeze_language_model
        if self is Part.TOWER:
            return options.freeze_vision_tower
        if self is Part.PROJECTOR:
            return options.freeze_multi_modal_projector
        return True


class Parts:
    """Tells which part of a model a name belongs to. The language model is found by place, as towers have any name."""

    def __init__(self, model: PreTrainedModel, *, with_indexers: bool = False) -> None:
        """Under `with_indexers`, the indexers count as part of the language model."""
        self._family = family_of(model.config)
        self._indexer_prefixes = () if with_indexers else tuple(f"{name}." for name in indexers_of(model))
        self._language_prefixes: tuple[str, ...] = ("",)
        self._inner_tower_prefixes: tuple[str, ...] = ()
        if not self._family.is_multimodal:
            return
        prefixes = {module: f"{name}." for name, module in model.named_modules()}
        body = language_body(model)
        language_modules = (body, model.get_input_embeddings(), model.get_output_embeddings())
        self._language_prefixes = tuple(prefixes[module].removeprefix(".") for module in language_modules)
        self._inner_tower_prefixes = tuple(prefixes[tower] for tower in _towers_inside(body, model.config))

    def of(self, name: str) -> Part:
        """Return the part that holds the module or the parameter of this name."""
        path = f"{name}."
        if path.startswith(self._indexer_prefixes):
            return Part.INDEXER
        if path.startswith(self._language_prefixes) and not path.startswith(self._inner_tower_prefixes):
            return Part.LANGUAGE
        if not self._family.media:
            return Part.IDLE
        components = set(name.split("."))
        if components.intersection(self._family.projectors):
            return Part.PROJECTOR
        if components.intersection(self._family.towers):
            return Part.TOWER
        return Part.IDLE


def indexers_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return the indexers of sparse attention, by their names."""
    return {name: module for name, module in model.named_modules() if index_function(module)}


def _towers_inside(body: nn.Module, config: PreTrainedConfig) -> list[nn.Module]:
    """Return the modules within the language model that were built from a tower's config."""
    sub_configs = [getattr(config, name) for name in config.sub_configs]
    tower_types = {type(sub_config) for sub_config in sub_configs if sub_config}
    tower_types.discard(type(config.get_text_config()))
    return [module for module in body.modules() if type(getattr(module, "config", None)) in tower_types]
