"""Making the optimizer that the options name, through transformers' factory."""

from typing import Any

from torch import nn
from torch.optim import Optimizer
from transformers import Trainer, TrainingArguments
from transformers.trainer_optimizer import is_optimizer_factory
from transformers.trainer_pt_utils import get_parameter_names

from llamafactory_sp.training.engines.engine import Engine
from llamafactory_sp.training.engines.loraplus import split_by_rate

_NAMES_WITHOUT_DECAY = ["bias", "layernorm", "rmsnorm", r"(?:^|\.)norm(?:$|\.)", r"_norm(?:$|\.)"]
"""The same as transformers'. A saved optimizer fits only the same groups, so they must never change."""


def make_optimizer(
    model: nn.Module, arguments: TrainingArguments, engine: Engine, loraplus_rates: tuple[float, float] | None
) -> Optimizer:
    kind, settings = optimizer_class_and_settings(arguments, model)
    if is_optimizer_factory(kind):
        optimizer = kind()(model, **settings)
    else:
        weights = _decay_groups(model, arguments.weight_decay)
        # GaLore brings its own groups, LOMO takes the model, and layer-wise optimizers take one for each weight.
        for key in ("params", "model", "optimizer_dict"):
            weights = settings.pop(key, weights)
        optimizer = kind(weights, **settings)
    if "bitsandbytes" in str(kind) and settings.get("optim_bits") == 8:
        _keep_embeddings_in_32_bits(model)
    if loraplus_rates:
        split_by_rate(optimizer, model, engine, loraplus_rates)
    return optimizer


def optimizer_class_and_settings(arguments: TrainingArguments, model: nn.Module) -> tuple[Any, dict[str, Any]]:
    """transformers offers its table of optimizers only through this static method."""
    return Trainer.get_optimizer_cls_and_kwargs(arguments, model)  # type: ignore[arg-type]


def _decay_groups(model: nn.Module, weight_decay: float) -> list[dict[str, object]]:
    names_with_decay = set(get_parameter_names(model, [nn.LayerNorm], _NAMES_WITHOUT_DECAY))
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    with_decay = [weight for name, weight in trained.items() if name in names_with_decay]
    without_decay = [weight for name, weight in trained.items() if name not in names_with_decay]
    return [{"params": with_decay, "weight_decay": weight_decay}, {"params": without_decay, "weight_decay": 0.0}]


def _keep_embeddings_in_32_bits(model: nn.Module) -> None:
    """Their sparse gradients make an 8-bit state unstable."""
    from bitsandbytes.optim import GlobalOptimManager

    for module in model.modules():
        if isinstance(module, nn.Embedding):
            GlobalOptimManager.get_instance().register_module_override(module, "weight", {"optim_bits": 32})
