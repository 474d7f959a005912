"""Fitting a user's DeepSpeed config to the options and the devices."""

import copy
import logging
import os
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.state import AcceleratorState
from torch import Tensor, nn

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.config.options import Options
from llamafactory_sp.errors import UserError, first_line, refuse
from llamafactory_sp.sharding.world import World

logger = logging.getLogger(__name__)

_OWN_PARALLELISM = ("sequence_parallel_size", "data_parallel_size", "tensor_parallel", "pipeline", "expert_parallel")


def read_deepspeed_config(options: Options) -> dict[str, Any] | None:
    given = options.trainer["deepspeed"]
    if not given:
        return None
    config = copy.deepcopy(given) if isinstance(given, dict) else read_json_object(Path(given).expanduser())
    for block in ("zero_optimization", "bf16", "fp16", "optimizer", "scheduler"):
        if not isinstance(config.get(block, {}), dict):
            raise UserError(f"{block} in the DeepSpeed config must be an object, not {config[block]!r}.")
    if (stage := config.setdefault("zero_optimization", {}).setdefault("stage", 0)) not in range(4):
        raise UserError(f"zero_optimization.stage={stage!r} in the DeepSpeed config must be 0, 1, 2 or 3.")
    return config


def deepspeed_arguments(config: dict[str, Any], options: Options, world: World) -> dict[str, Any]:
    """Also connects DeepSpeed to the ranks."""
    refuse(_problems(config, options, world))
    # Where a key is missing, DeepSpeed's own default would win over the options.
    for key in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"):
        config.setdefault(key, "auto")
    for precision in ("bf16", "fp16"):
        config.setdefault(precision, {}).setdefault("enabled", "auto")
    if config["zero_optimization"]["stage"] == 3:
        if config["zero_optimization"].get("stage3_gather_16bit_weights_on_model_save") is False:
            logger.warning("ZeRO-3 weights are gathered on saving despite the config, so that the saved model loads.")
        config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    if world.uses_gpu:
        return {"deepspeed": config}
    _avoid_compiling(config)
    _connect_on_cpu()
    accelerator = options.trainer["accelerator_config"] or {}
    if isinstance(accelerator, str):
        accelerator = read_json_object(Path(accelerator))
    return {"deepspeed": config, "accelerator_config": accelerator | {"use_configured_state": True}}


def check_against_arguments(arguments: Any) -> None:
    """transformers would say so only after the weights have loaded."""
    if mismatches := arguments.hf_deepspeed_config.mismatches:
        lines = [line.replace("- ds ", "  ").replace(" vs hf ", ", but ") for line in mismatches]
        raise UserError("\n".join(["The DeepSpeed config contradicts the options:", *lines, 'Write "auto" for these.']))


def gather_once_a_pass(modules: Iterable[nn.Module]) -> None:
    """ZeRO-3 then gathers each module's weights as one, and not again for every call of a part."""
    from deepspeed.utils import set_z3_leaf_module

    for module in modules:
        set_z3_leaf_module(module, True)
        if any(weight.requires_grad for weight in module.parameters()):
            module.register_forward_pre_hook(_with_gradient)


def _with_gradient(module: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    """ZeRO-3 reduces such a module's gradients once its input has one, or else before they have been computed."""
    (hidden,) = inputs
    return (hidden if hidden.requires_grad else hidden.detach().requires_grad_(),)


def _problems(config: dict[str, Any], options: Options, world: World) -> Iterator[str]:
    if find_spec("deepspeed") is None:
        yield "deepspeed is set, but DeepSpeed is not installed. Install the deepspeed extra."
    if options.run.pure_bf16:
        yield "DeepSpeed keeps float32 master weights, which pure_bf16 rules out. Use bf16."
    for key in _OWN_PARALLELISM:
        if config.get(key, 1) != 1:
            yield f"{key} in the DeepSpeed config would lay the ranks out a second time. Remove it."
    batch, accumulation = (
        options.trainer[name] for name in ("per_device_train_batch_size", "gradient_accumulation_steps")
    )
    total = batch * accumulation * world.size
    for key, value, arithmetic in (
        ("train_micro_batch_size_per_gpu", batch, "per_device_train_batch_size"),
        ("gradient_accumulation_steps", accumulation, "the option of that name"),
        (
            "train_batch_size",
            total,
            f"batch {batch} x accumulation {accumulation} x {world.size} ranks "
            "(DeepSpeed counts every rank, whatever sequence_parallel_size)",
        ),
    ):
        if config.get(key, "auto") not in ("auto", value):
            yield f'{key} is {config[key]} in the DeepSpeed config, but {arithmetic} is {value}. Write "auto".'


def _avoid_compiling(config: dict[str, Any]) -> None:
    """On the CPU torch's Adam does the same work as DeepSpeed's, which needs a compiler."""
    config.setdefault("zero_force_ds_cpu_optimizer", False)
    optimizer = config.get("optimizer", {})
    if str(optimizer.get("type")).lower() in ("adam", "adamw"):
        optimizer.setdefault("params", {}).setdefault("torch_adam", True)


def _connect_on_cpu() -> None:
    """Under use_cpu, TrainingArguments would set accelerate up for DDP, so we set it up first."""
    os.environ |= {"DS_ACCELERATOR": "cpu", "ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_TORCH_DEVICE": "cpu"}
    os.environ.pop("ACCELERATE_USE_CPU", None)
    try:
        import deepspeed
    except (ImportError, OSError) as error:
        raise UserError(f"DeepSpeed could not be imported: {first_line(error)}") from None

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # minutes of compiling, for inference only
    deepspeed.init_distributed("gloo", verbose=False)
    AcceleratorState._reset_state(reset_partial_state=True)
    PartialState(backend="gloo")
