"""Finding the parts of a model, whatever its family calls them."""

from typing import Any

from peft import PeftModel
from torch import nn


def without_adapter(model: Any) -> Any:
    """The transformers model. The adapter's layers stay inside it."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def decoder_layers(model: Any) -> nn.ModuleList:
    return next(module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList))


def module_name(model: nn.Module, wanted: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is wanted)
