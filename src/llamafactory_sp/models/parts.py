"""Telling a model's language model from its towers."""

from enum import Enum, auto

from transformers import PreTrainedModel

from llamafactory_sp.config.options import VisionOptions
from llamafactory_sp.families import family_of
from llamafactory_sp.models.anatomy import language_body


class Part(Enum):
    LANGUAGE = auto()
    TOWER = auto()
    PROJECTOR = auto()
    IDLE = auto()
    """For media that we do not train on."""

    def is_frozen(self, options: VisionOptions) -> bool:
        return {
            Part.LANGUAGE: options.freeze_language_model,
            Part.TOWER: options.freeze_vision_tower,
            Part.PROJECTOR: options.freeze_multi_modal_projector,
        }.get(self, True)


class Parts:
    """The language model is found by its place, since towers go by any name."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._family = family_of(model.config)
        self._language: tuple[str, ...] = ("",)
        self._inner_towers: tuple[str, ...] = ()
        if self._family.is_multimodal:
            names, body = {module: f"{name}." for name, module in model.named_modules()}, language_body(model)
            tops = (body, model.get_input_embeddings(), model.get_output_embeddings())
            self._language = tuple(names[top].removeprefix(".") for top in tops)
            towers = [getattr(model.config, name) for name in model.config.sub_configs]
            kinds = {type(one) for one in towers if one} - {type(model.config.get_text_config())}
            self._inner_towers = tuple(
                names[module] for module in body.modules() if type(getattr(module, "config", None)) in kinds
            )

    def of(self, name: str) -> Part:
        """Of a module's or a parameter's name."""
        if f"{name}.".startswith(self._language) and not f"{name}.".startswith(self._inner_towers):
            return Part.LANGUAGE
        steps = set(name.split(".")) if self._family.media else set()
        if steps.intersection(self._family.projectors):
            return Part.PROJECTOR
        return Part.TOWER if steps.intersection(self._family.towers) else Part.IDLE
