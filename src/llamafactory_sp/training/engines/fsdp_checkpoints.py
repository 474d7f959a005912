"""FSDP2's state through torch.distributed.checkpoint: each rank writes and reads its own part."""

from functools import partial
from pathlib import Path
from typing import cast

import torch.distributed.checkpoint as dcp
from accelerate import FullyShardedDataParallelPlugin
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import load_fsdp_model, load_fsdp_optimizer
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.optim import Optimizer
from transformers import Trainer

from llamafactory_sp.distributed.world import World

SHARDS = "shards"
_VERSION_1_SHARDS = "pytorch_model_fsdp_0"


def save(trainer: Trainer, weights: dict[str, Tensor], checkpoint: Path, world: World) -> None:
    optimizer = get_optimizer_state_dict(trainer.model_wrapped, _bare_optimizer(trainer))
    state = {"model": {name: weight.detach() for name, weight in weights.items()}, "optimizer": optimizer}
    dcp.save(state, checkpoint_id=checkpoint / SHARDS, process_group=world.control)


def load(trainer: Trainer, weights: dict[str, Tensor], checkpoint: Path, world: World) -> None:
    model, optimizer = trainer.model_wrapped, _bare_optimizer(trainer)
    if not (checkpoint / SHARDS).is_dir():
        plugin = _version_1_plugin(checkpoint)
        load_fsdp_model(plugin, trainer.accelerator, model, str(checkpoint), adapter_only=True)
        load_fsdp_optimizer(plugin, trainer.accelerator, optimizer, model, str(checkpoint), adapter_only=True)
        return
    read = partial(dcp.load, checkpoint_id=checkpoint / SHARDS, process_group=world.control)  # in place
    read({"model": {name: weight.detach() for name, weight in weights.items()}})
    moments = get_optimizer_state_dict(model, optimizer)
    # A weight that has never had a gradient has no saved state.
    read({"optimizer": moments}, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_optimizer_state_dict(model, optimizer, moments)


def load_version_1_shards(trainer: Trainer, checkpoint: Path) -> bool:
    """Under SHARDED_STATE_DICT, version 1 held the weights in no other form."""
    if is_sharded := (checkpoint / _VERSION_1_SHARDS).is_dir():
        plugin = _version_1_plugin(checkpoint)
        load_fsdp_model(plugin, trainer.accelerator, trainer.model_wrapped, str(checkpoint), adapter_only=True)
    return is_sharded


def _version_1_plugin(checkpoint: Path) -> FullyShardedDataParallelPlugin:
    kind = "SHARDED_STATE_DICT" if (checkpoint / _VERSION_1_SHARDS).is_dir() else "FULL_STATE_DICT"
    return FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)


def _bare_optimizer(trainer: Trainer) -> Optimizer:
    """torch fills an empty state with a step, which accelerate's wrapper would skip or pass to the loss scaler."""
    optimizer = trainer.optimizer
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return cast(Optimizer, optimizer)
