"""LoRA's dropout on a mixture of experts.

PEFT refuses an adapter on experts whose config has dropout, since it merges that adapter into the weights. So such a
config states none, and we give all of its layers their dropout after PEFT has made them.
"""

from typing import cast

from peft import LoraConfig, PeftModel
from peft.tuners.lora import LoraLayer
from torch import nn

_UNSTATED = "unstated_lora_dropout"


def set_dropout(model: PeftModel, probability: float) -> None:
    """Give the adapter's layers this dropout, and state it in the config unless PEFT would refuse that."""
    if not probability:
        return
    for layer in list(model.modules()):
        if isinstance(layer, LoraLayer):
            layer.lora_dropout[model.active_adapter] = nn.Dropout(probability).train(layer.lora_dropout.training)
    settings = cast(LoraConfig, model.active_peft_config)
    if settings.target_parameters:
        vars(model)[_UNSTATED] = probability
    else:
        settings.lora_dropout = probability


def unstated_dropout(model: PeftModel) -> float:
    """Return the dropout that the adapter has although its config states none, or else 0."""
    return vars(model).get(_UNSTATED, 0.0)
