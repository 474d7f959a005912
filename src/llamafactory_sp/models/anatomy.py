"""Finding the parts of a model, whatever its family calls them."""

from enum import Enum
from typing import Any

from peft import PeftModel
from torch import nn


class Part(Enum):
    """Each value is the option that freezes it."""

    TOWER = "freeze_vision_tower"
    PROJECTOR = "freeze_multi_modal_projector"
    LANGUAGE = "freeze_language_model"


def part_of(name: str) -> Part:
    """Of a module's or a parameter's name."""
    steps = set(name.split("."))
    if steps & {"merger", "deepstack_merger_list", "connector"}:
        return Part.PROJECTOR
    return Part.TOWER if steps & {"visual", "vision_model"} else Part.LANGUAGE


def without_adapter(model: Any) -> Any:
    """The transformers model. The adapter's layers stay inside it."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def decoder_layers(model: Any) -> Any:
    return next(module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList))


def module_name(model: nn.Module, wanted: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is wanted)


def disable_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
