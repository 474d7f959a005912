"""Which engine a run uses, and what that rules out."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from transformers import PreTrainedConfig
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from llamafactory_sp.config.options import Options
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError
from llamafactory_sp.families import decoder_of
from llamafactory_sp.models.checks.support import is_quantised
from llamafactory_sp.models.checks.teacher import teacher_options
from llamafactory_sp.models.support import Teacher
from llamafactory_sp.training.engines.ddp import Ddp
from llamafactory_sp.training.engines.deepspeed import Zero, Zero3, read_deepspeed_config
from llamafactory_sp.training.engines.engine import Engine
from llamafactory_sp.training.engines.fsdp import Fsdp
from llamafactory_sp.training.engines.loraplus import loraplus_problems
from llamafactory_sp.training.engines.optimizers import optimizer_problems

logger = logging.getLogger(__name__)

_ENGINE_VARIABLES = ("ACCELERATE_", "FSDP_", "DS_ACCELERATOR")


def choose_engine(options: Options, world: World) -> Engine:
    trainer = options.trainer
    for option, value in (("deepspeed", trainer.deepspeed), ("fsdp", trainer.fsdp)):
        if value and not dist.is_initialized():
            raise UserError(f"{option} needs a launcher, even for one rank. Use `llamafactory-sp train` or torchrun.")
        if os.environ.get(f"ACCELERATE_USE_{option.upper()}", "").lower() == "true" and not value:
            raise UserError(f"accelerate's config turns {option} on. Turn it off there, and set the {option} option.")
    if trainer.fsdp:
        return Fsdp(options, world)
    if config := read_deepspeed_config(trainer.deepspeed):
        stage = config["zero_optimization"]["stage"]
        if stage == 3:
            return Zero3(config, trainer, world)
        if trainer.do_train:
            return Zero(config, trainer, world)
        logger.info("ZeRO-%d shards nothing that evaluation uses, so DeepSpeed is not started.", stage)
    return Ddp()


def engine_problems(
    engine: Engine, config: PreTrainedConfig, options: Options, teacher: Teacher | None
) -> Iterator[str]:
    """Yield each option that cannot work under this engine."""
    run = options.run
    lora = options.lora
    is_16_bit = options.trainer.bf16 or options.trainer.fp16
    if engine.keeps_master_weights and run.pure_bf16:
        yield f"{engine.name} keeps float32 master weights, which pure_bf16 rules out. Use bf16."
    if engine.keeps_master_weights and run.save_dtype == "float32" and is_16_bit:
        yield f"{engine.name} gathers 16-bit weights for saving, which save_dtype: float32 would only widen. Remove it."
    if engine.downcasts_every_weight and is_16_bit and decoder_of(config).has_learned_frequencies:
        yield (
            f"{engine.name} would round the learned rotary frequencies of {config.model_type} to 16 bits, and so "
            "misplace distant tokens. Use fsdp: true, or ZeRO-3 without offload_param."
        )
    sharded = [config]
    if teacher and not is_quantised(teacher.config, teacher_options(options).lora):  # which stays whole
        sharded.append(teacher.config)
    yield from engine.model_problems(sharded)
    yield from optimizer_problems(engine, options.trainer)
    yield from loraplus_problems(engine, options)
    if engine.shards_weights and is_quantised(config, lora):
        yield f"Quantised weights cannot be sharded by {engine.name}. Use DDP or ZeRO-2."
    if engine.shards_weights and lora.adapters_to_merge:
        yield f"Adapters cannot be merged into weights that {engine.name} shards. Merge them with `export` first."
    if engine.gathers_by_module and lora.use_dora:
        yield f"use_dora reads whole weights, which {engine.name} shards. Use ZeRO-2."


@contextmanager
def engines_reset_afterwards() -> Iterator[None]:
    """Restore the environment, in which the engines leave settings that would change this process's next run."""
    before = {name: value for name, value in os.environ.items() if name.startswith(_ENGINE_VARIABLES)}
    try:
        yield
    finally:
        unset_hf_deepspeed_config()
        for name in [name for name in os.environ if name.startswith(_ENGINE_VARIABLES)]:
            del os.environ[name]
        os.environ |= before
