"""Reading a saved adapter in the names that the model has today."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import peft
from peft import LoraConfig, load_peft_weights
from torch import Tensor, nn
from transformers.utils import cached_file

from llamafactory_sp.models.tuning.expert_adapters import stack_settings, stack_weights
from llamafactory_sp.models.tuning.transposed_adapters import undo_transposition

BASE_CHANGES = "base_model_changes.json"
"""An adapter has no model config, so this file of ours holds what training changed in it, and the experts' dropout."""
PREFIX = "base_model.model."
_NESTING = ("model", "language_model", "vision_model")  # the levels that releases of transformers have moved about
_COPIES = re.compile(r"\.(original_module|modules_to_save)\.")


class Adapter(NamedTuple):
    """A saved adapter, fitted to the model."""

    settings: LoraConfig
    weights: dict[str, Tensor]
    is_as_stored: bool
    """Whether PEFT can load the files as they are."""
    dropout: float
    """The dropout that was taken out of the settings, as PEFT refuses any on experts."""


def adapter_file(adapter: str, name: str) -> Path | None:
    """Return one of the files of an adapter in a folder or on the Hub, or None if it has no such file."""
    with suppress(OSError, ValueError):  # the second is for a name that no repository could have
        return Path(str(cached_file(adapter, name)))
    return None


def read_adapter(model: nn.Module, name: str) -> Adapter:
    """Read an adapter, and bring its names and shapes to those that this model and today's PEFT expect."""
    settings = LoraConfig.from_pretrained(name)
    in_files = load_peft_weights(name, "cpu")
    stacked = stack_weights(in_files)
    was_stored_by_expert = stacked is not in_files
    if was_stored_by_expert:
        stack_settings(settings, in_files)

    names = _CurrentNames(model)
    weights = {}
    for key, tensor in stacked.items():
        # PEFT stores a resized module that is trained in full three times.
        is_extra_copy = _COPIES.search(key) and _COPIES.sub(".", key) in stacked
        if not is_extra_copy:
            weights[PREFIX + names.of(key.removeprefix(PREFIX))] = tensor
    was_renamed = bool(weights.keys() - stacked.keys())
    if was_renamed:
        if not settings.target_parameters and not was_stored_by_expert:
            _target_exactly(settings, weights)
        _rename_in_settings(settings, names)

    # Ours are never transposed, though one that continued an old adapter states that one's version of PEFT.
    is_ours = adapter_file(name, BASE_CHANGES) is not None
    corrected = {} if is_ours else undo_transposition(model, settings, weights, PREFIX)
    if corrected:
        settings.peft_version = peft.__version__
    dropout = 0.0
    if any(".experts." in key for key in weights):  # transformers 4 held them as linear layers, which could have some
        dropout = settings.lora_dropout
        settings.lora_dropout = 0.0
    is_as_stored = weights.keys() == in_files.keys() and not corrected and not dropout
    return Adapter(settings, weights | corrected, is_as_stored, dropout)


def _target_exactly(settings: LoraConfig, weights: dict[str, Tensor]) -> None:
    """List the adapted modules by their whole names. The old names or patterns would now match other modules."""
    adapted = {key.removeprefix(PREFIX).partition(".lora_")[0] for key in weights if ".lora_" in key}
    settings.target_modules = sorted(adapted)
    settings.layers_to_transform = None
    settings.layers_pattern = None


def _rename_in_settings(settings: LoraConfig, names: "_CurrentNames") -> None:
    if settings.modules_to_save:
        settings.modules_to_save = [names.of(module) for module in settings.modules_to_save]
    for setting in ("rank_pattern", "alpha_pattern"):
        by_module = getattr(settings, setting)
        setattr(settings, setting, {names.of(module): value for module, value in by_module.items()})


class _CurrentNames:
    """Translates the names that older releases of transformers gave to a model's modules."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {name for name, _ in model.named_modules(remove_duplicate=False)}
        self._by_core = defaultdict(list)
        for name in self._names:
            self._by_core[_without_nesting(name.split("."))].append(name)

    def of(self, name: str) -> str:
        """Return the name with its longest prefix that can mean only one module replaced by that module's name."""
        components = name.split(".")
        for length in range(len(components), 0, -1):
            prefix = components[:length]
            if ".".join(prefix) in self._names:
                return name
            matches = self._by_core.get(_without_nesting(prefix), [])
            if len(matches) == 1:
                return ".".join([matches[0], *components[length:]])
        return name


def _without_nesting(components: list[str]) -> tuple[str, ...]:
    return tuple(component for component in components if component not in _NESTING)
