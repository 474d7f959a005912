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
from transformers import TrainingArguments
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

from llamafactory_sp.config.trainer import TrainerOptions
from llamafactory_sp.errors import UserError, first_line, nearest_hint, refuse
from llamafactory_sp.training.engines.prepared import make_scheduler
from llamafactory_sp.training.engines.zero_dry_run import length_problems, try_config
from llamafactory_sp.training.setup.optimizer import optimizer_class_and_settings

logger = logging.getLogger(__name__)

_FSDP_KEYS = (
    "version",
    "cpu_offload",
    "cpu_ram_efficient_loading",
    "reshard_after_forward",
    "state_dict_type",
    "auto_wrap_policy",
    "min_num_params",
    "transformer_layer_cls_to_wrap",
)
_SOME_LENGTH = 1_000_000
_WIDTH = 64  # bitsandbytes keeps the state of a smaller weight in 32 bits


def check_arguments(trainer: TrainerOptions, arguments: TrainingArguments, rank: int) -> None:
    for name in arguments.report_to or ():
        _check_reporter(name)
    if arguments.fsdp_plugin_args:
        _check_fsdp(arguments)
    config = _deepspeed_config(arguments)
    if config:
        with _refusing("deepspeed", "Check the DeepSpeed config."):
            try_config(config)
    if arguments.do_train:
        if "optimizer" not in config:
            _check_optimizer(arguments)
        check_schedule(arguments, arguments.max_steps if arguments.max_steps > 0 else None)
    if arguments.push_to_hub and rank == 0:
        _check_hub(trainer)


def check_schedule(arguments: TrainingArguments, steps: int | None) -> None:
    """Refuse a schedule that fails at this length. `steps` is None until the data has been counted."""
    config = _deepspeed_config(arguments)
    if "scheduler" in config:
        if steps:
            refuse(length_problems(config, steps, max(arguments.get_warmup_steps(steps), 1)))
        return
    steps = steps or _SOME_LENGTH
    warmup = arguments.get_warmup_steps(steps)
    optimizer = torch.optim.SGD([torch.zeros(1)], arguments.learning_rate)
    with _refusing(
        f"lr_scheduler_type={_text(arguments.lr_scheduler_type)}", "Check lr_scheduler_kwargs and warmup_steps."
    ):
        schedule = make_scheduler(optimizer, arguments, steps)
        for factor in getattr(schedule, "lr_lambdas", ()):
            for step in (min(warmup, steps), steps - 1, steps):
                float(factor(step))


def check_module_names(arguments: TrainingArguments, model: nn.Module) -> None:
    """Refuse names of modules that the model lacks. These are the only checks that need it."""
    if arguments.do_train and arguments.optim_target_modules:
        with _refusing(f"optim={_text(arguments.optim)}", "Check optim_target_modules."):
            optimizer_class_and_settings(arguments, model)
    settings = arguments.fsdp_plugin_args or {}
    if "transformer_cls_names_to_wrap" in settings:
        with _refusing("fsdp_config", "Remove transformer_layer_cls_to_wrap, and the model's own layers are taken."):
            FullyShardedDataParallelPlugin(**settings).set_auto_wrap_policy(model)


def _check_fsdp(arguments: TrainingArguments) -> None:
    with _refusing("fsdp_config", "Check state_dict_type and its other keys."):
        FullyShardedDataParallelPlugin(**arguments.fsdp_plugin_args)
    unread = [key for key in arguments.fsdp_config or () if key not in _FSDP_KEYS and not key.startswith("xla")]
    if unread:
        logger.warning("Without effect in fsdp_config: %s.%s", ", ".join(unread), nearest_hint(unread[0], _FSDP_KEYS))


def _check_optimizer(arguments: TrainingArguments) -> None:
    """Take a step with the optimizer on a small model."""
    name = _text(arguments.optim)
    model = nn.Sequential(nn.Linear(_WIDTH, _WIDTH, device=arguments.device))
    pairs = arguments.optim_args.replace(" ", "").split(",") if arguments.optim_args else []
    if any(pair.count("=") != 1 for pair in pairs):
        raise UserError(f"optim_args={arguments.optim_args} must have the form name=value,name=value.")
    with _refusing(f"optim={name}", "Check it with optim_args and the adam_ options, or choose another."):
        kind, settings = _optimizer_for(arguments, pairs, model)
        if settings.keys() & {"model", "optimizer_dict"}:
            return  # it takes its steps in hooks on the real weights
        optimizer = kind(settings.pop("params", model.parameters()), **settings)  # type: ignore[arg-type]
        start_training = getattr(optimizer, "train", None)
        if callable(start_training):  # as schedule-free optimizers need
            start_training()
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        optimizer.step()
    keys = [pair.partition("=")[0] for pair in pairs]
    unread = [key for key in keys if not _is_read(key, arguments, model)]
    if unread:
        remedy = "Set the weight_decay option instead." if "weight_decay" in unread else "Remove it."
        raise UserError(f"optim_args holds {', '.join(unread)}, which optim={name} would ignore. {remedy}")


def _optimizer_for(
    arguments: TrainingArguments, pairs: list[str], model: nn.Module
) -> tuple[type[torch.optim.Optimizer], dict[str, object]]:
    arguments = copy.copy(arguments)
    arguments.optim_args = ",".join(pairs)
    if arguments.optim_target_modules:
        arguments.optim_target_modules = "all-linear"  # the small model has none of the real names
    return optimizer_class_and_settings(arguments, model)


def _is_read(key: str, arguments: TrainingArguments, model: nn.Module) -> bool:
    """Return whether the optimizer reads a key. If it does, nonsense under that key fails or changes its settings."""
    if key == "weight_decay":
        return False  # each group of weights has its own, which wins
    try:
        plain = repr(_optimizer_for(arguments, [], model))
        changed = repr(_optimizer_for(arguments, [f"{key}=?"], model))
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
    token = trainer.hub_token or get_token()
    if not token:
        raise UserError("push_to_hub needs a token. Run `hf auth login`, or set HF_TOKEN.")
    with _refusing("push_to_hub", "Check hub_model_id and the token, or remove the option."):
        name = trainer.hub_model_id or trainer.folder.absolute().name
        create_repo(name, token=token, private=trainer.hub_private_repo, exist_ok=True)


def _deepspeed_config(arguments: TrainingArguments) -> dict[str, Any]:
    """Return the config with the options filled in. It is empty without DeepSpeed."""
    return arguments.hf_deepspeed_config.config if arguments.deepspeed else {}


def _text(choice: object) -> str:
    return str(getattr(choice, "value", choice))


@contextmanager
def _refusing(option: str, remedy: str) -> Iterator[None]:
    """Turn any library's error into a refusal of the option. Its warnings are dropped, as the run repeats them."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except ValidationError as error:
        faults = []
        for fault in error.errors():
            place = ".".join(map(str, fault["loc"]))
            faults.append(f"{place}: {fault['msg']}" if place else fault["msg"])
        raise UserError(f"{option} cannot be used: {'; '.join(faults)}. {remedy}") from None
    except Exception as error:
        raise UserError(f"{option} cannot be used: {first_line(error).rstrip('.')}. {remedy}") from None
