"""Checking that gradients are summed over all ranks. Left to a wrong guess, accelerate silently trains each alone."""

from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import TrainingArguments

from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError
from llamafactory_sp.training.engines.engine import Engine

_REMEDY = "Launch with `llamafactory-sp train` or torchrun, and unset any ACCELERATE_ variables."


def check_accelerate(arguments: TrainingArguments, world: World) -> None:
    """Refuse a job whose ranks accelerate sees in another way than we do. Called before the weights load."""
    seen = (arguments.process_index, arguments.world_size, arguments.device.type)
    if seen != (world.rank, world.size, world.device.type):
        raise UserError(
            f"The job has {world.size} ranks on {world.device.type}, "
            f"but accelerate sees {arguments.world_size} on {arguments.device.type}, "
            f"so they would not train together. {_REMEDY}"
        )


def fsdp_plugin_of(accelerator: Accelerator) -> FullyShardedDataParallelPlugin:
    """Return accelerate's settings for FSDP2, or refuse a job for which it has chosen another engine."""
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    if plugin is None:
        raise UserError(
            f"The model should be under FSDP2, but accelerate is under {accelerator.distributed_type.value}, "
            f"so nothing was trained. {_REMEDY}"
        )
    return plugin


def check_span(wrapped: nn.Module, engine: Engine, world: World) -> None:
    """Refuse a model that is not under the chosen engine on all ranks."""
    name, ranks = _span(wrapped)
    if (name, ranks) != (engine.name, world.size):
        raise UserError(
            f"The model should be under {engine.name} on {world.size} ranks, but is under {name} on {ranks}, "
            f"so nothing was trained. {_REMEDY}"
        )


def _span(model: nn.Module) -> tuple[str, int]:
    """Return the engine's name and its number of ranks. It asks the model, as the engine knows only its intent."""
    if isinstance(model, DistributedDataParallel):
        return "DDP", model.process_group.size()
    zero_stage = getattr(type(model), "zero_optimization_stage", None)
    if callable(zero_stage):
        return f"ZeRO-{int(zero_stage(model))}", vars(model)["seq_data_parallel_group"].size()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    mesh_sizes = [weight.device_mesh.size() for weight in trained if isinstance(weight, DTensor)]
    if not mesh_sizes:
        return "DDP", 1
    if len(mesh_sizes) < len(trained):  # each rank would train the other weights alone
        return "FSDP2", 1
    return "FSDP2", min(mesh_sizes)
