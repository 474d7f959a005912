"""Finding the faults of a DeepSpeed config that DeepSpeed and the Trainer would find only once they have the model."""

import json
from collections.abc import Iterator
from inspect import signature
from typing import Any

import torch

_SOME_STEPS = 1000


def try_config(config: dict[str, Any]) -> None:
    """Raises whatever DeepSpeed would."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
    from deepspeed.runtime import lr_schedules
    from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS, DeepSpeedConfig

    parsed = DeepSpeedConfig(json.loads(json.dumps(config), object_hook=_without_auto))
    if (name := parsed.optimizer_name) and name not in DEEPSPEED_OPTIMIZERS and not hasattr(torch.optim, name):
        raise ValueError(f"{name} is an optimizer of neither DeepSpeed nor torch")
    if name in ("adam", "adamw"):  # DeepSpeed picks one of three, and takes two keys for itself
        known = {key for kind in (torch.optim.AdamW, FusedAdam, DeepSpeedCPUAdam) for key in signature(kind).parameters}
        if unknown := (parsed.optimizer_params or {}).keys() - known - {"torch_adam", "adam_w_mode"}:
            raise ValueError(f"Adam takes no {', '.join(sorted(unknown))}")
    if name := parsed.scheduler_name:
        if not (kind := getattr(lr_schedules, name, None) or getattr(torch.optim.lr_scheduler, name, None)):
            raise ValueError(f"{name} is a scheduler of neither DeepSpeed nor torch")
        kind(torch.optim.AdamW([torch.zeros(1)]), **parsed.scheduler_params or {})


def length_problems(config: dict[str, Any], steps: int, warmup: int) -> Iterator[str]:
    settings = config["scheduler"].get("params", {})
    for key, value in (("total_num_steps", steps), ("warmup_num_steps", warmup)):
        if settings.get(key, "auto") not in ("auto", value):
            yield f'{key} is {settings[key]} in the DeepSpeed config, but the options make it {value}. Write "auto".'


def _without_auto(block: dict[str, object]) -> dict[str, object]:
    """The Trainer fills these in later. Counts of steps have no default to stand in."""
    steps = {key: _SOME_STEPS for key in block if key.endswith("_num_steps")}
    return steps | {key: value for key, value in block.items() if value != "auto"}
