"""Choosing the weights that are trained: all of them, a few layers, or a LoRA adapter."""

import logging
from collections.abc import Iterable, Iterator, Sequence

from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from llamafactory_sp.config.options import FreezeOptions, LoraOptions, VisionOptions
from llamafactory_sp.errors import UserError, nearest_hint
from llamafactory_sp.families import decoder_of
from llamafactory_sp.models.adapters import can_tie, load_adapter, merge_adapters
from llamafactory_sp.models.anatomy import Model, decoder_layers, token_layers
from llamafactory_sp.models.lora_experts import expert_targets, expert_tensors
from llamafactory_sp.models.parts import Part, Parts

logger = logging.getLogger(__name__)

_NEW_ADAPTER_ONLY = ("lora_", "use_", "additional_target")  # how those options start


def choose_layers(model: PreTrainedModel, freeze: FreezeOptions | None, vision: VisionOptions) -> PreTrainedModel:
    """Without `freeze`, the whole language model is trained."""
    if freeze:
        _freeze(model, freeze)
    parts = Parts(model)
    for name, parameter in model.named_parameters():
        part = parts.of(name)
        if (is_frozen := part.is_frozen(vision)) or part != Part.LANGUAGE:
            parameter.requires_grad_(not is_frozen)
    return model


def add_adapter(
    model: PreTrainedModel, lora: LoraOptions, vision: VisionOptions, *, has_new_tokens: bool, may_tie: bool = True
) -> Model:
    model = merge_adapters(model, lora.adapters_to_merge)
    if lora.continued_adapter:
        if idle := [name for name in lora.changed() if name.startswith(_NEW_ADAPTER_ONLY)]:
            logger.warning("The adapter keeps the settings that it was made with, whatever %s say.", ", ".join(idle))
        return load_adapter(model, lora.continued_adapter, is_trainable=True, has_new_tokens=has_new_tokens)

    head, part_of = model.get_output_embeddings(), Parts(model).of
    in_full, is_tied = _trained_in_full(model, lora.additional_target, has_new_tokens, may_tie and can_tie(model))
    experts: dict[str, tuple[str, ...]] = {}
    layers = {name: one for name, one in model.named_modules() if isinstance(one, nn.Linear | Conv1D | nn.Embedding)}
    layers = {name: layer for name, layer in layers.items() if not part_of(name).is_frozen(vision)}
    barred = decoder_of(model.config).barred_from_lora
    if named := [name for name in lora.lora_target if name.rpartition(".")[2] in barred]:
        raise UserError(f"PEFT puts no adapter on {named[0]} in {model.config.model_type}. Remove it from lora_target.")
    layers = {name: layer for name, layer in layers.items() if name.rpartition(".")[2] not in barred}
    if lora.lora_target == ("all",):
        if not vision.freeze_multi_modal_projector and not in_full:
            logger.warning("lora_target: all leaves the projector out. Name it under additional_target to train it.")
        layers = {name: layer for name, layer in layers.items() if part_of(name) != Part.PROJECTOR}
        targets = [name for name, layer in layers.items() if layer is not head and not isinstance(layer, nn.Embedding)]
    else:
        absent = [end for end in lora.lora_target if not _ending_in(layers, end)]
        experts = {} if vision.freeze_language_model else expert_targets(model, absent)
        linear = [end for end in lora.lora_target if not any(end in parts for parts in experts.values())]
        targets = _named(layers, linear, "lora_target")
    if not targets and not experts:
        raise UserError("Every layer that lora_target names is frozen. Check the freeze_ options.")
    alpha = 2 * lora.lora_rank if lora.lora_alpha is None else lora.lora_alpha
    # As in PEFT, a tensor that holds two layers gets the rank of both.
    joined = {rf".*\.{tensor}": len(parts) for tensor, parts in experts.items() if len(parts) > 1}
    settings = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.lora_rank,
        lora_alpha=alpha,
        lora_dropout=lora.lora_dropout,
        target_modules=_shortest_names(model, targets),
        target_parameters=[f"experts.{tensor}" for tensor in experts] or None,
        rank_pattern={pattern: count * lora.lora_rank for pattern, count in joined.items()},
        alpha_pattern={pattern: count * alpha for pattern, count in joined.items()},
        modules_to_save=in_full or None,
        ensure_weight_tying=is_tied,
        use_rslora=lora.use_rslora,
        use_dora=lora.use_dora,
        fan_in_fan_out=bool(targets) and all(isinstance(layers[name], Conv1D) for name in targets),
    )
    held = {f"experts.{tensor}" for tensor in expert_tensors(model)}
    try:
        adapted = get_peft_model(model, settings, autocast_adapter_dtype=False)
    except ValueError as error:
        of_experts = " It adapts the routed experts: set lora_target to other layers to leave them out."
        raise UserError(
            f"PEFT cannot make this adapter: {error}{of_experts * bool(settings.target_parameters)}"
        ) from None
    if held and not adapted.active_peft_config.target_parameters:  # which PEFT may have filled by itself
        logger.info("The routed experts are not adapted. For that, name %s under lora_target.", ",".join(sorted(held)))
    return adapted


def _trained_in_full(
    model: PreTrainedModel, wanted: Sequence[str], has_new_tokens: bool, may_tie: bool
) -> tuple[list[str], bool]:
    """The modules' names, and whether the embeddings and the head among them stay one weight."""
    names = {module: name for name, module in model.named_modules()}
    chosen, pair = _named(names.values(), wanted, "additional_target"), [names[one] for one in token_layers(model)]
    is_tied = may_tie and (has_new_tokens or pair[0] in chosen)
    added = [name.rpartition(".")[2] for name in pair if (has_new_tokens or is_tied) and name not in chosen]
    if has_new_tokens and added:
        logger.info("There are new tokens, so the adapter trains %s in full.", " and ".join(added))
    return [*wanted, *added], is_tied


def _shortest_names(model: PreTrainedModel, targets: list[str]) -> list[str]:
    """Such as q_proj, as serving tools expect, unless that would catch other modules too."""
    others = {name.rpartition(".")[2] for name, _ in model.named_modules() if name not in set(targets)}
    return sorted({name if (short := name.rpartition(".")[2]) in others else short for name in targets})


def _freeze(model: PreTrainedModel, options: FreezeOptions) -> None:
    layers, count = decoder_layers(model), options.freeze_trainable_layers
    if abs(count) > len(layers):
        raise UserError(f"freeze_trainable_layers={count} is more than the model's {len(layers)} layers.")
    chosen = layers[-count:] if count > 0 else layers[:-count]
    model.requires_grad_(False)
    for module in (*_parts(chosen, options.freeze_trainable_modules), *_extras(model, options.freeze_extra_modules)):
        module.requires_grad_(True)


def _parts(layers: nn.ModuleList, wanted: Sequence[str]) -> Iterable[nn.Module]:
    if "all" in wanted or not layers:
        return layers
    modules = dict(layers.named_modules())
    return [modules[name] for name in _named(modules, wanted, "freeze_trainable_modules")]


def _extras(model: PreTrainedModel, wanted: Sequence[str]) -> Iterator[nn.Module]:
    modules, in_layers = dict(model.named_modules()), set(decoder_layers(model).modules())
    outside = [name for name, module in modules.items() if module not in in_layers]
    return (modules[name] for name in _named(outside, wanted, "freeze_extra_modules"))


def _ending_in(names: Iterable[str], end: str) -> list[str]:
    return [name for name in names if f".{name}".endswith(f".{end}")]


def _named(names: Iterable[str], wanted: Sequence[str], option: str) -> list[str]:
    """The names that end in a wanted one. Each wanted one must occur."""
    names, found = list(names), []
    for end in wanted:
        if not (matches := _ending_in(names, end)):
            choices = sorted({short for name in names if (short := name.rpartition(".")[2]) and not short.isdigit()})
            raise UserError(f"{option}={end} names no module.{nearest_hint(end, choices)} Use {', '.join(choices)}.")
        found += matches
    return found
