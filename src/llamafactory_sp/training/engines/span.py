"""Checking that gradients are summed over all ranks. Left to a wrong guess, accelerate silently trains each alone."""

from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import TrainingArguments

from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError
from llamafactory_sp.training.engines.engine import Engine

_REMEDY = "Launch with `llamafactory-sp train` or torchrun, and unset any ACCELERATE_ variables."


def check_accelerate(arguments: TrainingArguments, world: World) -> None:
    """Before the weights load."""
    seen = arguments.process_index, arguments.world_size, arguments.device.type
    if seen != (world.rank, world.size, world.device.type):
        raise UserError(
            f"The job has {world.size} ranks on {world.device.type}, but accelerate sees {seen[1]} on {seen[2]}, "
            f"so they would not train together. {_REMEDY}"
        )


def check_span(wrapped: nn.Module, engine: Engine, world: World) -> None:
    name, ranks = _span(wrapped)
    if (name, ranks) != (engine.name, world.size):
        raise UserError(
            f"The model should be under {engine.name} on {world.size} ranks, but is under {name} on {ranks}, "
            f"so nothing was trained. {_REMEDY}"
        )


def _span(model: nn.Module) -> tuple[str, int]:
    """Asks the model itself, since the engine knows only what it intended."""
    if isinstance(model, DistributedDataParallel):
        return "DDP", model.process_group.size()
    if callable(stage := getattr(type(model), "zero_optimization_stage", None)):
        return f"ZeRO-{int(stage(model))}", vars(model)["seq_data_parallel_group"].size()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    if sharded := [weight.device_mesh.size() for weight in trained if isinstance(weight, DTensor)]:
        return "FSDP2", min(sharded) if len(sharded) == len(trained) else 1
    return "DDP", 1
