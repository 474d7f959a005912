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
from llamafactory_sp.models.tuning.turned_adapters import turn_back

BASE_CHANGES = "base_model_changes.json"
"""An adapter has no model config, so this file of ours holds what training changed in it."""
PREFIX = "base_model.model."
_NESTING = ("model", "language_model", "vision_model")  # the levels that releases of transformers have moved about
_COPIES = re.compile(r"\.(original_module|modules_to_save)\.")


class Adapter(NamedTuple):
    settings: LoraConfig
    weights: dict[str, Tensor]
    is_as_stored: bool


def adapter_file(adapter: str, name: str) -> Path | None:
    """Return one of the files of an adapter in a folder or on the Hub, or None if it has no such file."""
    with suppress(OSError, ValueError):  # the second is for a name that no repository could have
        return Path(str(cached_file(adapter, name)))
    return None


def read_adapter(model: nn.Module, name: str) -> Adapter:
    settings = LoraConfig.from_pretrained(name)
    in_files = load_peft_weights(name, "cpu")
    stored = stack_weights(in_files)
    if stored is not in_files:
        stack_settings(settings, in_files)
    places = _Places(model)
    weights = {
        PREFIX + places.of(key.removeprefix(PREFIX)): tensor
        for key, tensor in stored.items()
        # PEFT stores a resized module that is trained in full three times.
        if not (_COPIES.search(key) and _COPIES.sub(".", key) in stored)
    }
    if weights.keys() - stored.keys():
        # The old names, or a pattern for them, would now catch other modules.
        adapted = {key.removeprefix(PREFIX).partition(".lora_")[0] for key in weights if ".lora_" in key}
        if not settings.target_parameters and stored is in_files:
            settings.target_modules, settings.layers_to_transform, settings.layers_pattern = sorted(adapted), None, None
        settings.modules_to_save = settings.modules_to_save and [places.of(one) for one in settings.modules_to_save]
        for patterns in ("rank_pattern", "alpha_pattern"):
            setattr(settings, patterns, {places.of(key): value for key, value in getattr(settings, patterns).items()})
    # Ours never need it, though one that continued an old adapter states that one's version of PEFT.
    is_ours = adapter_file(name, BASE_CHANGES) is not None
    turned = {} if is_ours else turn_back(model, settings, weights, PREFIX)
    if turned:
        settings.peft_version = peft.__version__
    return Adapter(settings, weights | turned, weights.keys() == in_files.keys() and not turned)


class _Places:
    def __init__(self, model: nn.Module) -> None:
        self._names = {name for name, _ in model.named_modules(remove_duplicate=False)}
        self._by_core = defaultdict(list)
        for name in self._names:
            self._by_core[_core(name.split("."))].append(name)

    def of(self, name: str) -> str:
        """Its longest start that can only mean one module takes that module's name."""
        steps = name.split(".")
        for count in range(len(steps), 0, -1):
            if ".".join(steps[:count]) in self._names:
                break
            if len(found := self._by_core.get(_core(steps[:count]), ())) == 1:
                return ".".join([*found, *steps[count:]])
        return name


def _core(steps: list[str]) -> tuple[str, ...]:
    return tuple(step for step in steps if step not in _NESTING)
