"""Moving the weights of a loaded model into FSDP2's shards."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import DTensor

from llamafactory_sp.distributed.world import World
from llamafactory_sp.models.anatomy import Model
from llamafactory_sp.training.engines import engine
from llamafactory_sp.training.engines.fsdp_sharding import Sharding, local_box, shard_model


@torch.no_grad()
def shard_and_fill(model: Model, sharding: Sharding, world: World, *, from_first_rank: bool) -> None:
    """Shard the model in place, and keep its values. All ranks call this together.

    With `from_first_rank` the other ranks need not have loaded any weights.
    """
    values: dict[str, Tensor] = dict(model.named_parameters()) | dict(model.named_buffers(remove_duplicate=False))
    # transformers keeps some weights in float32, but only where it has loaded them.
    dtypes = world.broadcast({name: value.dtype for name, value in values.items()})

    def take_whole(name: str) -> Tensor:
        value = values.pop(name)
        if not from_first_rank:
            return value
        return engine.from_first_rank(value if world.rank == 0 else None, value.shape, dtypes[name], world)

    _move_weights_to_meta(model, dtypes)
    shard_model(model, sharding)
    model.to_empty(device="cpu" if isinstance(sharding.offload, CPUOffloadPolicy) else world.device)
    for name, parameter in model.named_parameters():
        weight = cast(DTensor, parameter)
        weight.to_local().copy_(take_whole(name)[local_box(weight)])
    for name in list(values):  # only the buffers are left
        _put(model, name, take_whole(name).to(world.device))


def _move_weights_to_meta(model: nn.Module, dtypes: dict[str, torch.dtype]) -> None:
    """Replace each parameter by one without values. Tied ones stay tied."""
    replacements: dict[nn.Parameter, nn.Parameter] = {}
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if weight not in replacements:
            empty = torch.empty(weight.shape, dtype=dtypes[name], device="meta")
            replacements[weight] = nn.Parameter(empty, weight.requires_grad)
        _put(model, name, replacements[weight])


def _put(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)
