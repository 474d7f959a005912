"""From our options to transformers' `TrainingArguments`, on the devices that the job really has."""

import logging
import os
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch
from transformers import TrainingArguments
from transformers.trainer_pt_utils import AcceleratorConfig

from llamafactory_sp.config.options import ModelOptions, Options
from llamafactory_sp.config.trainer import IGNORED_FIELDS, TrainerOptions
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError, first_line, refuse
from llamafactory_sp.training.engines.engine import Engine
from llamafactory_sp.training.engines.span import check_accelerate
from llamafactory_sp.training.setup.check_arguments import check_arguments

logger = logging.getLogger(__name__)


class _Unsaved(str):
    """A secret that pickles as empty text. The arguments are saved beside the model, and uploaded with it."""

    def __reduce__(self) -> tuple[type[str], tuple[()]]:
        return str, ()


def training_arguments(options: Options, world: World, engine: Engine, is_folder_shared: bool) -> TrainingArguments:
    """Return the arguments that the engine, the loop and the callbacks read, once they have passed a trial."""
    trainer = options.trainer
    refuse(_device_problems(trainer, world))
    values: dict[str, Any] = vars(trainer) | {"deepspeed": None} | (engine.arguments or {})
    # Without use_cpu, launched CPU ranks would train as unrelated processes.
    values["use_cpu"] = not world.uses_gpu
    if not world.uses_gpu and values["tf32"]:
        logger.warning("tf32 is ignored on the CPU.")
        values["tf32"] = None
    if values["debug"] and (world.size > 1 or engine.shards_weights):
        logger.warning("debug is ignored, as it fails on the empty tensors that a rank may hold. Use one process.")
        values["debug"] = ""
    values |= {name: getattr(TrainerOptions, name) for name in IGNORED_FIELDS}
    if not trainer.dataloader_num_workers:
        values["dataloader_multiprocessing_context"] = None
    values["do_eval"] = trainer.evaluates
    values["ddp_backend"] = None  # the ranks are connected already
    values["save_on_each_node"] = not is_folder_shared
    if trainer.hub_token:
        values["hub_token"] = _Unsaved(trainer.hub_token)
    values |= _checkpointing(trainer, options.model) | _liger(options.model, world)
    if options.run.logging_dir:
        os.environ["TENSORBOARD_LOGGING_DIR"] = options.run.logging_dir
    _check_accelerator_config(values["accelerator_config"])
    try:
        arguments = TrainingArguments(**values)
    except (ValueError, TypeError, OSError, ImportError) as error:
        raise UserError(str(error).strip()) from None
    check_accelerate(arguments, world)
    engine.check_arguments(arguments)
    check_arguments(trainer, arguments, world.rank)
    return arguments


def compute_dtype(options: Options) -> torch.dtype:
    if options.trainer.bf16 or options.run.pure_bf16:
        return torch.bfloat16
    return torch.float16 if options.trainer.fp16 else torch.float32


def _check_accelerator_config(given: dict[str, Any] | str | None) -> None:
    try:
        config = AcceleratorConfig.from_json_file(given) if isinstance(given, str) else AcceleratorConfig(**given or {})
    except (ValueError, TypeError, OSError) as error:
        raise UserError(f"accelerator_config cannot be used: {first_line(error)}") from None
    if config.split_batches or config.dispatch_batches or config.gradient_accumulation_kwargs:
        raise UserError("accelerator_config cannot split, dispatch or accumulate batches. Remove those keys.")


def _device_problems(trainer: TrainerOptions, world: World) -> Iterator[str]:
    backend = "nccl" if world.uses_gpu else "gloo"
    if trainer.ddp_backend not in (None, backend):
        yield f"ddp_backend={trainer.ddp_backend} does not fit these devices, which use {backend}. Remove it."
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if launched != "no" and not getattr(trainer, launched, False):
        yield f"accelerate was launched with mixed precision {launched}, but the options were not. Set bf16 or fp16."
    if trainer.fp16 and not world.uses_gpu:
        yield "fp16 needs a GPU. Use bf16, which works on the CPU too."
    gpus = torch.cuda.device_count() if world.uses_gpu else 0
    if gpus > 1 and not torch.distributed.is_initialized():
        yield (
            f"One process sees {gpus} GPUs. Launch it with torchrun --nproc_per_node {gpus}, "
            "or choose one GPU with CUDA_VISIBLE_DEVICES."
        )


def _checkpointing(trainer: TrainerOptions, model: ModelOptions) -> dict[str, object]:
    asked = trainer.activation_checkpointing
    is_on = bool(asked) or not model.disable_gradient_checkpointing
    if is_on and asked is False:
        logger.warning(
            "Activation checkpointing stays on, as in LLaMA-Factory, unless disable_gradient_checkpointing is set."
        )
    settings = trainer.activation_checkpointing_kwargs or {}
    if not isinstance(settings, dict):
        raise UserError(f"activation_checkpointing_kwargs must be a mapping, not {settings!r}.")
    settings = dict(settings)
    if settings.get("use_reentrant") or model.use_reentrant_gc:
        logger.warning("Activation checkpointing is always non-reentrant. The results are the same.")
    settings.pop("offload", None)  # we do that ourselves
    return {"activation_checkpointing": is_on, "activation_checkpointing_kwargs": settings | {"use_reentrant": False}}


def _liger(model: ModelOptions, world: World) -> dict[str, object]:
    if not model.enable_liger_kernel:
        return {}
    if not world.uses_gpu:
        logger.warning("enable_liger_kernel is ignored on the CPU.")
        return {}
    if find_spec("liger_kernel") is None:
        raise UserError("enable_liger_kernel needs the liger-kernel package. Install it, or remove the option.")
    return {"use_liger_kernel": True}
