"""Choosing the weights that are trained: all of them, a few layers, or a LoRA adapter."""

import logging
from collections.abc import Iterable, Iterator, Sequence

from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from llamafactory_sp.config.options import FreezeOptions, LoraOptions, VisionOptions
from llamafactory_sp.errors import UserError, nearest_hint
from llamafactory_sp.families import family_of
from llamafactory_sp.families.family import Part
from llamafactory_sp.models.adapters import load_adapter, merge_adapters
from llamafactory_sp.models.anatomy import Model, decoder_layers

logger = logging.getLogger(__name__)

_NEW_ADAPTER_ONLY = ("lora_", "use_", "additional_target")  # how those options start


def choose_layers(model: PreTrainedModel, freeze: FreezeOptions | None, vision: VisionOptions) -> PreTrainedModel:
    """Without `freeze`, the whole language model is trained."""
    if freeze:
        _freeze(model, freeze)
    family = family_of(model.config)
    for name, parameter in model.named_parameters():
        part = family.part_of(name)
        if (is_frozen := getattr(vision, part.value)) or part != Part.LANGUAGE:
            parameter.requires_grad_(not is_frozen)
    return model


def add_adapter(model: PreTrainedModel, lora: LoraOptions, vision: VisionOptions, *, has_new_tokens: bool) -> Model:
    model, part_of = merge_adapters(model, lora.adapters_to_merge), family_of(model.config).part_of
    if lora.adapter_name_or_path and not lora.create_new_adapter:
        if idle := [name for name in lora.changed() if name.startswith(_NEW_ADAPTER_ONLY)]:
            logger.warning("The adapter keeps the settings that it was made with, whatever %s say.", ", ".join(idle))
        return load_adapter(model, lora.adapter_name_or_path[-1], is_trainable=True)

    head = model.get_output_embeddings()
    in_full = list(lora.additional_target)
    _named(dict(model.named_modules()), in_full, "additional_target")
    if has_new_tokens and not in_full:
        names = {module: name.rpartition(".")[2] for name, module in model.named_modules()}
        in_full = [names[model.get_input_embeddings()], names[head]]
        logger.info("There are new tokens, so %s are trained in full.", " and ".join(in_full))
    layers = {name: one for name, one in model.named_modules() if isinstance(one, nn.Linear | Conv1D | nn.Embedding)}
    layers = {name: layer for name, layer in layers.items() if not getattr(vision, part_of(name).value)}
    if lora.lora_target == ("all",):
        if not vision.freeze_multi_modal_projector and not in_full:
            logger.warning("lora_target: all leaves the projector out. Name it under additional_target to train it.")
        layers = {name: layer for name, layer in layers.items() if part_of(name) != Part.PROJECTOR}
        targets = [name for name, layer in layers.items() if layer is not head and not isinstance(layer, nn.Embedding)]
    else:
        targets = _named(layers, lora.lora_target, "lora_target")
    if not targets:
        raise UserError("Every layer that lora_target names is frozen. Check the freeze_ options.")
    settings = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.lora_rank,
        lora_alpha=2 * lora.lora_rank if lora.lora_alpha is None else lora.lora_alpha,
        lora_dropout=lora.lora_dropout,
        target_modules=_shortest_names(model, targets),
        modules_to_save=in_full or None,
        use_rslora=lora.use_rslora,
        use_dora=lora.use_dora,
        fan_in_fan_out=all(isinstance(layers[name], Conv1D) for name in targets),
    )
    return get_peft_model(model, settings, autocast_adapter_dtype=False)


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


def _named(names: Iterable[str], wanted: Sequence[str], option: str) -> list[str]:
    """The names that end in a wanted one. Each wanted one must occur."""
    names, found = list(names), []
    for end in wanted:
        if not (matches := [name for name in names if f".{name}".endswith(f".{end}")]):
            choices = sorted({short for name in names if (short := name.rpartition(".")[2]) and not short.isdigit()})
            raise UserError(f"{option}={end} names no module.{nearest_hint(end, choices)} Use {', '.join(choices)}.")
        found += matches
    return found
