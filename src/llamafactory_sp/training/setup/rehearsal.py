"""Trying the optimizer, the schedule, the reporters and the engines' configs out, before any weights load."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import FullyShardedDataParallelPlugin
from huggingface_hub import create_repo, get_token
from pydantic import ValidationError
from torch import nn
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

from llamafactory_sp.config.trainer import TrainerOptions
from llamafactory_sp.errors import UserError, first_line, nearest_hint, refuse
from llamafactory_sp.training.engines.zero_rehearsal import length_problems, try_config

logger = logging.getLogger(__name__)

_FSDP_KEYS = (
    *("version", "cpu_offload", "cpu_ram_efficient_loading", "reshard_after_forward", "state_dict_type"),
    *("auto_wrap_policy", "min_num_params", "transformer_layer_cls_to_wrap"),
)
_SOME_LENGTH = 1_000_000
_WIDTH = 64  # bitsandbytes keeps the state of a smaller weight in 32 bits


def rehearse(trainer: TrainerOptions, arguments: TrainingArguments, rank: int) -> None:
    for name in arguments.report_to or ():
        _check_reporter(name)
    if arguments.fsdp_plugin_args:
        _check_fsdp(arguments)
    if config := _deepspeed_config(arguments):
        with _refusing("deepspeed", "Check the DeepSpeed config."):
            try_config(config)
    if arguments.do_train:
        if "optimizer" not in config:
            _check_optimizer(arguments)
        check_schedule(arguments, arguments.max_steps if arguments.max_steps > 0 else None)
    if arguments.push_to_hub and rank == 0:
        _check_hub(trainer)


def check_schedule(arguments: TrainingArguments, steps: int | None) -> None:
    """`steps` is None until the data has been counted."""
    if "scheduler" in (config := _deepspeed_config(arguments)):
        refuse(length_problems(config, steps, max(arguments.get_warmup_steps(steps), 1)) if steps else ())
        return
    steps = steps or _SOME_LENGTH
    kind, warmup = arguments.lr_scheduler_type, arguments.get_warmup_steps(steps)
    optimizer = torch.optim.SGD([torch.zeros(1)], arguments.learning_rate)
    with _refusing(f"lr_scheduler_type={_text(kind)}", "Check lr_scheduler_kwargs and warmup_steps."):
        schedule = get_scheduler(kind, optimizer, warmup, steps, arguments.lr_scheduler_kwargs)  # type: ignore[arg-type]
        for factor in getattr(schedule, "lr_lambdas", ()):
            for step in (min(warmup, steps), steps - 1, steps):
                float(factor(step))


def check_module_names(arguments: TrainingArguments, model: nn.Module) -> None:
    """The only checks that need the model."""
    if arguments.do_train and arguments.optim_target_modules:
        with _refusing(f"optim={_text(arguments.optim)}", "Check optim_target_modules."):
            Trainer.get_optimizer_cls_and_kwargs(arguments, model)  # type: ignore[arg-type]
    if "transformer_cls_names_to_wrap" in (settings := arguments.fsdp_plugin_args or {}):
        with _refusing("fsdp_config", "Remove transformer_layer_cls_to_wrap, and the model's own layers are taken."):
            FullyShardedDataParallelPlugin(**settings).set_auto_wrap_policy(model)


def _check_fsdp(arguments: TrainingArguments) -> None:
    with _refusing("fsdp_config", "Check state_dict_type and its other keys."):
        FullyShardedDataParallelPlugin(**arguments.fsdp_plugin_args)
    if unread := [key for key in arguments.fsdp_config or () if key not in _FSDP_KEYS and not key.startswith("xla")]:
        logger.warning("Without effect in fsdp_config: %s.%s", ", ".join(unread), nearest_hint(unread[0], _FSDP_KEYS))


def _check_optimizer(arguments: TrainingArguments) -> None:
    name, model = _text(arguments.optim), nn.Sequential(nn.Linear(_WIDTH, _WIDTH, device=arguments.device))
    pairs = [pair for pair in (arguments.optim_args or "").replace(" ", "").split(",") if arguments.optim_args]
    if any(pair.count("=") != 1 for pair in pairs):
        raise UserError(f"optim_args={arguments.optim_args} must have the form name=value,name=value.")
    with _refusing(f"optim={name}", "Check it with optim_args and the adam_ options, or choose another."):
        kind, settings = _optimizer_for(arguments, pairs, model)
        if settings.keys() & {"model", "optimizer_dict"}:
            return  # it takes its steps in hooks on the real weights
        optimizer = kind(settings.pop("params", model.parameters()), **settings)  # type: ignore[arg-type]
        if arguments.fsdp and optimizer.state:
            raise ValueError("it makes its state before FSDP2 has sharded the weights")
        if callable(start_training := getattr(optimizer, "train", None)):  # as schedule-free ones need
            start_training()
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        optimizer.step()
    if unread := [key for key, _, _ in (pair.partition("=") for pair in pairs) if not _is_read(key, arguments, model)]:
        remedy = "Set the weight_decay option instead." if "weight_decay" in unread else "Remove it."
        raise UserError(f"optim_args holds {', '.join(unread)}, which optim={name} would ignore. {remedy}")


def _optimizer_for(
    arguments: TrainingArguments, pairs: list[str], model: nn.Module
) -> tuple[type[torch.optim.Optimizer], dict[str, object]]:
    arguments = copy.copy(arguments)
    arguments.optim_args = ",".join(pairs)
    arguments.optim_target_modules = arguments.optim_target_modules and "all-linear"
    return Trainer.get_optimizer_cls_and_kwargs(arguments, model)  # type: ignore[arg-type]


def _is_read(key: str, arguments: TrainingArguments, model: nn.Module) -> bool:
    """Each optimizer picks out the keys that it knows. Nonsense under such a key must show."""
    if key == "weight_decay":
        return False  # each group of weights has its own, which wins
    try:
        plain, changed = (repr(_optimizer_for(arguments, pairs, model)) for pairs in ([], [f"{key}=?"]))
    except (ValueError, AttributeError):
        return True
    return plain != changed


def _check_reporter(name: str) -> None:
    if name not in INTEGRATION_TO_CALLBACK:
        known = ", ".join(sorted(INTEGRATION_TO_CALLBACK))
        raise UserError(f"report_to={name} is not available. Use {known}.{nearest_hint(name, INTEGRATION_TO_CALLBACK)}")
    with _refusing(f"report_to={name}", "Or set report_to: none."):
        INTEGRATION_TO_CALLBACK[name]()


def _check_hub(trainer: TrainerOptions) -> None:
    if not (token := trainer.hub_token or get_token()):
        raise UserError("push_to_hub needs a token. Run `hf auth login`, or set HF_TOKEN.")
    with _refusing("push_to_hub", "Check hub_model_id and the token, or remove the option."):
        name = trainer.hub_model_id or trainer.folder.absolute().name
        create_repo(name, token=token, private=trainer.hub_private_repo, exist_ok=True)


def _deepspeed_config(arguments: TrainingArguments) -> dict[str, Any]:
    """With the options filled in."""
    return arguments.hf_deepspeed_config.config if arguments.deepspeed else {}


def _text(choice: object) -> str:
    return str(getattr(choice, "value", choice))


@contextmanager
def _refusing(option: str, remedy: str) -> Iterator[None]:
    """Each library has errors of its own kinds. Its warnings come again with the real thing."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}".removeprefix(": ") for one in error.errors())
        raise UserError(f"{option} cannot be used: {'; '.join(faults)}. {remedy}") from None
    except Exception as error:
        raise UserError(f"{option} cannot be used: {first_line(error).rstrip('.')}. {remedy}") from None
