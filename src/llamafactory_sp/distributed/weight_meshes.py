"""The device meshes over which FSDP2 spreads the weights.

The ranks are cut into `dp_replicate_size` runs, each of which holds one copy of the model. Within such a replica, each
run of `expert_parallel_size` ranks holds all experts between them. Neither depends on the context-parallel groups,
since a weight does not care whose tokens it meets.
"""

from dataclasses import dataclass
from typing import cast

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from llamafactory_sp.distributed.mesh import connect_group
from llamafactory_sp.distributed.world import World


@dataclass(frozen=True, kw_only=True)
class ExpertMeshes:
    """The ranks, arranged as [replicate, expert_shard, expert]."""

    across_experts: DeviceMesh
    """The consecutive ranks that hold different experts, and send each other tokens."""
    within_experts: DeviceMesh
    """The ranks that hold the same experts, which FSDP2 shards over them."""
    exchange_group: dist.ProcessGroup
    """The ranks of `across_experts`, in a group that FSDP2 does not use. Tokens would queue behind its prefetches."""


@dataclass(frozen=True, kw_only=True)
class WeightMeshes:
    dense: DeviceMesh
    """All ranks, arranged as [replicate, shard]. It holds every weight that `experts` does not."""
    experts: ExpertMeshes | None


def form_weight_meshes(world: World, replicate_size: int, expert_size: int) -> WeightMeshes:
    """Arrange the ranks. All ranks call this together."""
    shard_size = world.size // replicate_size
    replicas = {"replicate": replicate_size} if replicate_size > 1 else {}
    dense = _mesh(world, **replicas, shard=shard_size)
    if expert_size == 1:
        return WeightMeshes(dense=dense, experts=None)

    mesh = _mesh(world, **replicas, expert_shard=shard_size // expert_size, expert=expert_size)
    exchange_group = mesh.get_group("expert")
    if expert_size == world.size:  # the meshes then both take the default group
        exchange_group = cast(dist.ProcessGroup, dist.new_group(timeout=world.timeout))
        connect_group(exchange_group, world.device)
    experts = ExpertMeshes(
        across_experts=mesh["expert"],
        within_experts=mesh[(*replicas, "expert_shard")],
        exchange_group=exchange_group,
    )
    return WeightMeshes(dense=dense, experts=experts)


def _mesh(world: World, **sizes: int) -> DeviceMesh:
    """Form a mesh, and connect its groups while the GPU is empty.

    The replicas would first meet in a backward pass. By then torch has cached most memory, and NCCL cannot free that.
    """
    mesh = init_device_mesh(world.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for name, size in sizes.items():
        if size > 1:
            connect_group(mesh.get_group(name), world.device)
    return mesh
