"""Choosing the weights that are trained: all of them, a few layers, or a LoRA adapter."""

import logging
from collections.abc import Iterable, Sequence
from typing import cast

from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from llamafactory_sp.config.options import FreezeOptions, LoraOptions, VisionOptions
from llamafactory_sp.errors import UserError
from llamafactory_sp.models.anatomy import Model, decoder_layers, token_layers
from llamafactory_sp.models.expert_stacks import expert_stacks, unknown_experts
from llamafactory_sp.models.parts import Part, Parts
from llamafactory_sp.models.tuning.adapters import can_tie, load_adapter, merge_adapters
from llamafactory_sp.models.tuning.dropout import set_dropout
from llamafactory_sp.models.tuning.expert_adapters import GATE_UP_PATTERN
from llamafactory_sp.models.tuning.lora_targets import choose_targets, modules_named, refuse_indexers, without_indexers

logger = logging.getLogger(__name__)

_NEW_ADAPTER_ONLY = ("lora_", "use_", "additional_target")
"""Options whose names start like this have no effect on an adapter that is continued."""


def choose_layers(
    model: PreTrainedModel, freeze: FreezeOptions | None, vision: VisionOptions, *, with_indexers: bool = False
) -> PreTrainedModel:
    """Freeze the weights that do not train. Without `freeze`, the whole language model trains."""
    parts = Parts(model, with_indexers=with_indexers)
    if freeze:
        refuse_indexers(model, parts, freeze.freeze_trainable_modules, "freeze_trainable_modules")
        _freeze(model, freeze)
    for name, parameter in model.named_parameters():
        part = parts.of(name)
        if part.is_frozen(vision):
            parameter.requires_grad_(False)
        elif part != Part.LANGUAGE:  # inside the language model, `freeze` has decided
            parameter.requires_grad_(True)
    return model


def add_adapter(
    model: PreTrainedModel,
    lora: LoraOptions,
    vision: VisionOptions,
    *,
    has_new_tokens: bool,
    may_tie: bool = True,
    with_indexers: bool = False,
) -> Model:
    """Merge the adapters that are to be merged, then continue the last one or add a new one."""
    model = merge_adapters(model, lora.adapters_to_merge)
    if lora.continued_adapter:
        ignored = [name for name in lora.changed() if name.startswith(_NEW_ADAPTER_ONLY)]
        if ignored:
            logger.warning("The adapter keeps the settings that it was made with, whatever %s say.", ", ".join(ignored))
        return load_adapter(model, lora.continued_adapter, is_trainable=True, has_new_tokens=has_new_tokens)

    additional = without_indexers(model, Parts(model, with_indexers=with_indexers), lora.additional_target)
    in_full, is_tied = _trained_in_full(model, additional, has_new_tokens, may_tie and can_tie(model))
    targets = choose_targets(model, lora, vision, with_indexers=with_indexers)
    alpha = 2 * lora.lora_rank if lora.lora_alpha is None else lora.lora_alpha
    is_doubled = targets.has_double_rank and any(name.endswith(".gate_up_proj") for name in targets.stacks)
    settings = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.lora_rank,
        lora_alpha=alpha,
        target_modules=_shortest_names(model, set(targets.layers)),
        target_parameters=_shortest_stack_names(model, targets.stacks) or None,
        rank_pattern={GATE_UP_PATTERN: 2 * lora.lora_rank} if is_doubled else {},
        alpha_pattern={GATE_UP_PATTERN: 2 * alpha} if is_doubled else {},
        modules_to_save=in_full or None,
        ensure_weight_tying=is_tied,
        use_rslora=lora.use_rslora,
        use_dora=lora.use_dora,
        fan_in_fan_out={type(layer) for layer in targets.layers.values()} == {Conv1D},
    )
    every_stack = _shortest_stack_names(model, expert_stacks(model))
    try:
        adapted = cast(PeftModel, get_peft_model(model, settings, autocast_adapter_dtype=False))
    except ValueError as error:
        message = f"PEFT cannot make this adapter: {error}"
        if settings.target_parameters:
            message += " It adapts the routed experts: set lora_target to other layers to leave them out."
        raise UserError(message) from None
    set_dropout(adapted, lora.lora_dropout)
    # PEFT may have added them by itself, for the names of an MLP's projections.
    if every_stack and not adapted.active_peft_config.target_parameters and lora.lora_target != ("all",):
        logger.info("The routed experts are not adapted. For that, name %s under lora_target.", ",".join(every_stack))
    elif not every_stack and unknown_experts(model):
        logger.warning(
            "The routed experts are not adapted, as %s holds them in a form of its own. "
            "To train them, use finetuning_type: full or freeze.",
            model.config.model_type,
        )
    return adapted


def _trained_in_full(
    model: PreTrainedModel, wanted: Sequence[str], has_new_tokens: bool, may_tie: bool
) -> tuple[list[str], bool]:
    """Return the names of the modules that train in full, and whether the embeddings and the head stay one weight."""
    names = {module: name for name, module in model.named_modules()}
    chosen = modules_named(names.values(), wanted, "additional_target")
    embedding_name, head_name = (names[layer] for layer in token_layers(model))
    is_tied = may_tie and (has_new_tokens or embedding_name in chosen)
    added = []
    if has_new_tokens or is_tied:
        added = [name.rpartition(".")[2] for name in (embedding_name, head_name) if name not in chosen]
    if has_new_tokens and added:
        logger.info("There are new tokens, so the adapter trains %s in full.", " and ".join(added))
    return [*wanted, *added], is_tied


def _shortest_names(model: PreTrainedModel, targets: set[str]) -> list[str]:
    """Return names such as q_proj, as serving tools expect, unless that would match other modules too."""
    short_names = {name: name.rpartition(".")[2] for name, _ in model.named_modules()}
    return _short_where_unambiguous(short_names, targets)


def _shortest_stack_names(model: PreTrainedModel, stacks: list[str]) -> list[str]:
    """Return names such as experts.down_proj, unless that would match other stacks too."""
    short_names = {name: ".".join(name.split(".")[-2:]) for name in expert_stacks(model)}
    return _short_where_unambiguous(short_names, set(stacks))


def _short_where_unambiguous(short_names: dict[str, str], targets: set[str]) -> list[str]:
    ambiguous = {short for name, short in short_names.items() if name not in targets}
    return sorted({name if short_names[name] in ambiguous else short_names[name] for name in targets})


def _freeze(model: PreTrainedModel, options: FreezeOptions) -> None:
    """Freeze all but the chosen layers. A positive count chooses the last ones, and a negative count the first."""
    layers = decoder_layers(model)
    count = options.freeze_trainable_layers
    if abs(count) > len(layers):
        raise UserError(f"freeze_trainable_layers={count} is more than the model's {len(layers)} layers.")
    chosen = layers[-count:] if count > 0 else layers[: abs(count)]
    model.requires_grad_(False)
    inside = _modules_in_layers(chosen, options.freeze_trainable_modules)
    outside = _modules_outside_layers(model, options.freeze_extra_modules)
    for module in (*inside, *outside):
        module.requires_grad_(True)


def _modules_in_layers(layers: nn.ModuleList, wanted: Sequence[str]) -> Iterable[nn.Module]:
    if "all" in wanted or not layers:
        return layers
    modules = dict(layers.named_modules())
    return [modules[name] for name in modules_named(modules, wanted, "freeze_trainable_modules")]


def _modules_outside_layers(model: PreTrainedModel, wanted: Sequence[str]) -> list[nn.Module]:
    modules = dict(model.named_modules())
    in_layers = set(decoder_layers(model).modules())
    outside = [name for name, module in modules.items() if module not in in_layers]
    return [modules[name] for name in modules_named(outside, wanted, "freeze_extra_modules")]
