"""What `lora_target` names in a model."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from llamafactory_sp.config.options import LoraOptions, VisionOptions
from llamafactory_sp.errors import UserError, nearest_hint
from llamafactory_sp.families import decoder_of
from llamafactory_sp.models.expert_stacks import expert_stacks, is_known_experts
from llamafactory_sp.models.parts import Part, Parts

_GATE_UP = "gate_up_proj"
_FORMER_LAYERS = {_GATE_UP: (("gate_proj", "up_proj"), ("w1", "w3")), "down_proj": (("w2",),)}
"""The linear layers that transformers 4 had in place of each stack."""


class Targets(NamedTuple):
    """The layers and the stacks that get an adapter, by their whole names."""

    layers: dict[str, nn.Module]
    stacks: list[str]
    has_double_rank: bool = False
    """Whether the stack of gate and up stands for two layers. As in PEFT, it then gets the rank of both."""


def choose_targets(
    model: PreTrainedModel, lora: LoraOptions, vision: VisionOptions, *, with_indexers: bool = False
) -> Targets:
    """Find what `lora_target` names outside the frozen parts of the model."""
    barred = decoder_of(model.config).barred_from_lora
    for name in lora.lora_target:
        if _last_component(name) in barred:
            raise UserError(f"PEFT puts no adapter on {name} in {model.config.model_type}. Remove it from lora_target.")
    parts = Parts(model, with_indexers=with_indexers)
    refuse_indexers(model, parts, lora.lora_target, "lora_target")
    refuse_indexers(model, parts, lora.additional_target, "additional_target")
    layers: dict[str, nn.Module] = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D | nn.Embedding)
        and _last_component(name) not in barred
        and not parts.of(name).is_frozen(vision)
    }
    stacks = [name for name in expert_stacks(model) if not parts.of(name).is_frozen(vision)]
    if (
        lora.quantization_bit
        and lora.quantize_experts
        and any(_lies_in(name, lora.additional_target) for name in stacks)
    ):
        raise UserError(
            f"additional_target={','.join(lora.additional_target)} trains routed experts in full, "
            "which quantization_bit would quantise. Set quantize_experts: false."
        )
    if lora.lora_target == ("all",):
        targets = _all_targets(model, Targets(layers, stacks), lora.additional_target)
        _check_projector(model, targets, lora, vision)
    else:
        targets = _named_targets(Targets(layers, stacks), lora.lora_target)
    if not targets.layers and not targets.stacks:
        raise UserError("Every layer that lora_target names is frozen. Check the freeze_ options.")
    if targets.stacks:
        _check_expert_settings(model, targets, lora)
    return targets


def _all_targets(model: PreTrainedModel, candidates: Targets, trained_in_full: Sequence[str]) -> Targets:
    """Return the candidates that `all` means. It leaves out embeddings, the head and whatever trains in full."""
    head = model.get_output_embeddings()
    layers = {
        name: layer
        for name, layer in candidates.layers.items()
        if layer is not head and not isinstance(layer, nn.Embedding) and not _lies_in(name, trained_in_full)
    }
    stacks = [name for name in candidates.stacks if not _lies_in(name, trained_in_full)]
    return Targets(layers, stacks, has_double_rank=True)


def _named_targets(candidates: Targets, wanted: Sequence[str]) -> Targets:
    """Return the candidates that `wanted` names. A name means a stack only if no linear layer has it."""
    absent = {end for end in wanted if not _ending_in(candidates.layers, end)}
    spelling_of: dict[str, tuple[str, ...]] = {}
    for stack in sorted(set(map(_last_component, candidates.stacks))):
        for spelling in ((stack,), (f"experts.{stack}",), *_FORMER_LAYERS.get(stack, ())):
            if absent.issuperset(spelling):
                spelling_of[stack] = spelling
            elif absent.intersection(spelling):
                raise UserError(
                    f"The experts hold {' and '.join(spelling)} as one tensor. Name both under lora_target, or neither."
                )
    of_stacks = {end for spelling in spelling_of.values() for end in spelling}
    names = modules_named(candidates.layers, [end for end in wanted if end not in of_stacks], "lora_target")
    return Targets(
        layers={name: candidates.layers[name] for name in names},
        stacks=[name for name in candidates.stacks if _last_component(name) in spelling_of],
        has_double_rank=len(spelling_of.get(_GATE_UP, ())) == 2,
    )


def _check_projector(model: PreTrainedModel, targets: Targets, lora: LoraOptions, vision: VisionOptions) -> None:
    """Refuse an unfrozen projector that would not train. Gemma 3's has no linear layer."""
    if vision.freeze_multi_modal_projector:
        return
    parts = Parts(model)
    modules = [name for name, _ in model.named_modules() if parts.of(name) == Part.PROJECTOR]
    if modules and not any(name in targets.layers or _lies_in(name, lora.additional_target) for name in modules):
        raise UserError(
            f"The projector of {model.config.model_type} has no linear layer that could take an adapter. "
            f"Set additional_target: {_last_component(modules[0])} to train it in full, or leave it frozen."
        )


def _check_expert_settings(model: PreTrainedModel, targets: Targets, lora: LoraOptions) -> None:
    """Refuse the LoRA options that cannot be applied to these stacks of experts."""
    is_grouped = all(is_known_experts(model.get_submodule(name.rpartition(".")[0])) for name in targets.stacks)
    impossible = ("use_dora",) if is_grouped else ("lora_dropout", "use_dora")
    refused = [name for name in impossible if getattr(lora, name)]
    if not refused:
        return
    remedy = f"Remove {' and '.join(refused)}"
    # PEFT would take the names of an MLP's projections for those of the experts too.
    others = set(map(_last_component, targets.layers)) - {"gate_proj", "up_proj", "down_proj"}
    if others:
        remedy += f", or leave the experts out with lora_target: {','.join(sorted(others))}"
    raise UserError(
        f"lora_target={','.join(lora.lora_target)} adapts the routed experts, "
        f"on which PEFT takes no {' or '.join(refused)}. {remedy}."
    )


def refuse_indexers(model: PreTrainedModel, parts: Parts, wanted: Sequence[str], option: str) -> None:
    """Refuse a wanted name that only indexers have. One that other modules have too means just those."""
    names = [name for name, _ in model.named_modules()]
    for end in wanted:
        if {parts.of(name) for name in _ending_in(names, end)} == {Part.INDEXER}:
            raise UserError(
                f"{option}={end} names only the indexer of {model.config.model_type}'s sparse attention. "
                f"The loss gives that no gradient, so it is frozen. Remove {end} from {option}."
            )


def without_indexers(model: PreTrainedModel, parts: Parts, wanted: Sequence[str]) -> list[str]:
    """Return the wanted names. One that indexers have too gives way to the whole names of the other modules."""
    names = [name for name, _ in model.named_modules()]
    kept = []
    for end in wanted:
        matches = _ending_in(names, end)
        others = [name for name in matches if parts.of(name) != Part.INDEXER]
        kept += [end] if others == matches else others
    return kept


def modules_named(names: Iterable[str], wanted: Sequence[str], option: str) -> list[str]:
    """Return the names that end in a wanted one. Each wanted one must occur."""
    names = list(names)
    found = []
    for end in wanted:
        matches = _ending_in(names, end)
        if not matches:
            choices = sorted(
                {component for component in map(_last_component, names) if component and not component.isdigit()}
            )
            raise UserError(f"{option}={end} names no module.{nearest_hint(end, choices)} Use {', '.join(choices)}.")
        found += matches
    return found


def _ending_in(names: Iterable[str], end: str) -> list[str]:
    return [name for name in names if f".{name}".endswith(f".{end}")]


def _lies_in(name: str, modules: Sequence[str]) -> bool:
    return any(f".{module}." in f".{name}." for module in modules)


def _last_component(name: str) -> str:
    return name.rpartition(".")[2]
