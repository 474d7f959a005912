"""Finding the parts of a loaded model."""

from contextlib import AbstractContextManager, nullcontext
from typing import cast

from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from llamafactory_sp.families import decoder_of

Model = PreTrainedModel | PeftModel


def without_adapter(model: Model) -> PreTrainedModel:
    """The adapter's layers stay inside it."""
    return cast(PreTrainedModel, model.get_base_model()) if isinstance(model, PeftModel) else model


def adapter_off(model: nn.Module | None) -> AbstractContextManager[None]:
    return model.disable_adapter() if isinstance(model, PeftModel) else nullcontext()


def decoder_layers(model: PreTrainedModel) -> nn.ModuleList:
    return decoder_of(model.config).layers(model)


def disable_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
