"""Which engine a run uses, and what that rules out."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from llamafactory_sp.config.options import Options
from llamafactory_sp.errors import UserError
from llamafactory_sp.models.support import is_quantised
from llamafactory_sp.models.tuning import adapters_to_merge
from llamafactory_sp.sharding.world import World
from llamafactory_sp.training.engines.deepspeed import deepspeed_arguments, read_deepspeed_config
from llamafactory_sp.training.engines.fsdp import fsdp_arguments

logger = logging.getLogger(__name__)

_ENGINE_VARIABLES = ("ACCELERATE_", "FSDP_", "DS_ACCELERATOR")


@dataclass(frozen=True)
class Engine:
    name: str
    """DDP, FSDP2, or ZeRO-0 to ZeRO-3. Checkpoints store it."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """For `TrainingArguments`."""

    @property
    def is_deepspeed(self) -> bool:
        return self.name.startswith("ZeRO")

    @property
    def shards_weights(self) -> bool:
        return self.name in ("ZeRO-3", "FSDP2")

    @property
    def replays_call_order(self) -> bool:
        """Whether it prefetches by a record of the modules' calls, which a change in them voids."""
        return self.name == "ZeRO-3"


def choose_engine(options: Options, world: World) -> Engine:
    for option in ("deepspeed", "fsdp"):
        if options.trainer[option] and not dist.is_initialized():
            raise UserError(f"{option} needs a launcher, even for one rank. Use `llamafactory-sp train` or torchrun.")
        if os.environ.get(f"ACCELERATE_USE_{option.upper()}", "").lower() == "true" and not options.trainer[option]:
            raise UserError(
                f"accelerate's own config turns {option} on. Turn it off there, and set the {option} option."
            )
    if options.trainer["fsdp"]:
        return Engine("FSDP2", fsdp_arguments(options))
    if (config := read_deepspeed_config(options)) is None:
        return Engine("DDP")
    stage = config["zero_optimization"]["stage"]
    if stage < 3 and not options.trainer["do_train"]:
        logger.info("ZeRO-%d shards nothing that evaluation uses, so DeepSpeed is not started.", stage)
        return Engine("DDP", {"deepspeed": None})
    return Engine(f"ZeRO-{stage}", deepspeed_arguments(config, options, world))


def engine_problems(engine: Engine, config: Any, options: Options, is_folder_shared: bool) -> Iterator[str]:
    if engine.name == "FSDP2" and not is_folder_shared and options.trainer["do_train"]:
        yield "FSDP2 checkpoints need an output_dir that all machines share. Choose one, or use DeepSpeed."
    if engine.shards_weights and is_quantised(config, options):
        yield f"Quantised weights cannot be sharded by {engine.name}. Use DDP or ZeRO-2."
    if engine.shards_weights and adapters_to_merge(options):
        yield f"Adapters cannot be merged into weights that {engine.name} shards. Merge them with `export` first."
    if engine.name == "ZeRO-3" and options.lora.use_dora:
        yield "use_dora reads whole weights, which ZeRO-3 shards. Use ZeRO-2."


@contextmanager
def engines_reset_afterwards() -> Iterator[None]:
    """The engines leave their choice in the environment, where it would change the next run of this process."""
    before = {name: value for name, value in os.environ.items() if name.startswith(_ENGINE_VARIABLES)}
    try:
        yield
    finally:
        unset_hf_deepspeed_config()
        for name in [name for name in os.environ if name.startswith(_ENGINE_VARIABLES)]:
            del os.environ[name]
        os.environ |= before
