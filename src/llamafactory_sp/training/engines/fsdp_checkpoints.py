"""FSDP2's state through torch.distributed.checkpoint: each rank writes and reads its own part."""

from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.optim import Optimizer

from llamafactory_sp.distributed.world import World
from llamafactory_sp.training.engines.prepared import PreparedModel

SHARDS = "shards"


def save(prepared: PreparedModel, weights: dict[str, Tensor], checkpoint: Path, world: World) -> None:
    state = {
        "model": {name: weight.detach() for name, weight in weights.items()},
        "optimizer": get_optimizer_state_dict(prepared.wrapped, bare_optimizer(prepared)),
    }
    dcp.save(state, checkpoint_id=checkpoint / SHARDS, process_group=world.control)


def load(prepared: PreparedModel, weights: dict[str, Tensor], checkpoint: Path, world: World) -> None:
    read_in_place = partial(dcp.load, checkpoint_id=checkpoint / SHARDS, process_group=world.control)
    read_in_place({"model": {name: weight.detach() for name, weight in weights.items()}})
    optimizer = bare_optimizer(prepared)
    _make_empty_state(optimizer)
    moments = get_optimizer_state_dict(prepared.wrapped, optimizer)
    # A weight that has never had a gradient has no saved state.
    read_in_place({"optimizer": moments}, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_optimizer_state_dict(prepared.wrapped, optimizer, moments)


def _make_empty_state(optimizer: Optimizer) -> None:
    """Make the tensors that the saved state is read into, by steps that change no weight.

    torch would take one step for all weights, and hold all their gradients for it.
    """
    for group in optimizer.param_groups:
        learning_rate = group["lr"]
        group["lr"] = 0 * learning_rate
        for weight in group["params"]:
            weight.grad = torch.zeros_like(weight)
            optimizer.step()
            weight.grad = None
        group["lr"] = learning_rate


def bare_optimizer(prepared: PreparedModel) -> Optimizer:
    """Return the optimizer without accelerate's wrapper.

    torch fills an empty state by taking a step, which the wrapper would skip or pass to the loss scaler.
    """
    optimizer = prepared.optimizer
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer
