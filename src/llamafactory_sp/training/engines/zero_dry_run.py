"""Finding the faults of a DeepSpeed config that DeepSpeed and transformers would find only once they have the model."""

import json
from collections.abc import Iterator
from inspect import signature
from typing import Any

import torch

_SOME_STEPS = 1000


def try_config(config: dict[str, Any]) -> None:
    """Raise whatever DeepSpeed would raise for this config."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
    from deepspeed.runtime import lr_schedules
    from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS, DeepSpeedConfig

    parsed = DeepSpeedConfig(json.loads(json.dumps(config), object_hook=_without_auto))
    name = parsed.optimizer_name
    if name and name not in DEEPSPEED_OPTIMIZERS and not hasattr(torch.optim, name):
        raise ValueError(f"{name} is an optimizer of neither DeepSpeed nor torch")
    if name in ("adam", "adamw"):
        known = {"torch_adam", "adam_w_mode"}  # DeepSpeed takes these itself, and then picks one of three classes
        for kind in (torch.optim.AdamW, FusedAdam, DeepSpeedCPUAdam):
            known.update(signature(kind).parameters)
        unknown = set(parsed.optimizer_params or ()) - known
        if unknown:
            raise ValueError(f"Adam takes no {', '.join(sorted(unknown))}")

    name = parsed.scheduler_name
    if name:
        scheduler_class = getattr(lr_schedules, name, None) or getattr(torch.optim.lr_scheduler, name, None)
        if scheduler_class is None:
            raise ValueError(f"{name} is a scheduler of neither DeepSpeed nor torch")
        scheduler_class(torch.optim.AdamW([torch.zeros(1)]), **parsed.scheduler_params or {})


def length_problems(config: dict[str, Any], steps: int, warmup: int) -> Iterator[str]:
    settings = config["scheduler"].get("params", {})
    for key, value in (("total_num_steps", steps), ("warmup_num_steps", warmup)):
        if settings.get(key, "auto") not in ("auto", value):
            yield f'{key} is {settings[key]} in the DeepSpeed config, but the options make it {value}. Write "auto".'


def _without_auto(block: dict[str, object]) -> dict[str, object]:
    """Drop the "auto" values, which are filled in later. Counts of steps have no default, so they get a stand-in."""
    steps = {key: _SOME_STEPS for key in block if key.endswith("_num_steps")}
    return steps | {key: value for key, value in block.items() if value != "auto"}
