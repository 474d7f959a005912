"""Sharding a model that is only evaluated, with FSDP2 but without accelerate."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from llamafactory_sp.distributed.world import World
from llamafactory_sp.training.engines.engine import from_first_rank


def shard_frozen(model: nn.Module, world: World, *, offloads: bool) -> nn.Module:
    """Shard the first rank's weights, a layer at a time. The other ranks may have loaded none."""
    mesh = init_device_mesh(world.device.type, (world.size,))
    policy = CPUOffloadPolicy(pin_memory=world.uses_gpu) if offloads else OffloadPolicy()
    kinds = getattr(model, "_no_split_modules", None) or ()
    layers = [module for module in model.modules() if type(module).__name__ in kinds]
    for module in (*reversed(layers), model):  # the inner ones first
        tensors = [tensor for tensor in (*module.parameters(), *module.buffers()) if not isinstance(tensor, DTensor)]
        # transformers keeps some weights in float32, but only where it has loaded them.
        dtypes = world.broadcast([tensor.dtype for tensor in tensors])
        for tensor, dtype in zip(tensors, dtypes, strict=True):
            whole = from_first_rank(tensor if world.rank == 0 else None, tensor.shape, dtype, world)
            whole = whole.detach()  # the broadcast may still refer to the first, and such a tensor cannot be swapped
            if isinstance(tensor, nn.Parameter):
                whole = nn.Parameter(whole, requires_grad=False)
            torch.utils.swap_tensors(tensor, whole)  # in place, so that tied weights stay tied
        fully_shard(module, mesh=mesh, reshard_after_forward=True, offload_policy=policy)
    return model
