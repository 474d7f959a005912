"""The device mesh that arranges a job's ranks for their tokens, and the process groups that come from it.

The mesh has the shape [data, ring, ulysses]. Its last two dimensions together are one context-parallel group. FSDP2
arranges the same ranks in other meshes for the weights, which weight_meshes.py forms.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from llamafactory_sp.distributed.peers import Peers

_DIMENSIONS = ("data", "ring", "ulysses")


@dataclass(frozen=True, kw_only=True)
class CpGroup:
    """A context-parallel group: the consecutive ranks that share a micro-batch.

    A process group that would hold only this rank is None.
    """

    size: int = 1
    rank: int = 0
    dp_rank: int = 0
    """Which of the job's `dp_size` groups this is: the data-parallel rank."""
    dp_size: int = 1
    process_group: dist.ProcessGroup | None = None
    ulysses_size: int = 1
    """How many consecutive ranks trade heads for tokens. The ring joins the ranks that get the same heads."""
    ulysses_group: dist.ProcessGroup | None = None
    ring_group: dist.ProcessGroup | None = None
    mesh: DeviceMesh | None = None
    """The mesh of all ranks. Groups of one rank exchange nothing, and so have none."""
    job_group: dist.ProcessGroup | None = None
    """A process group of all ranks, for the rings of a balanced step."""

    @property
    def ranks(self) -> range:
        """This group's ranks in the job."""
        return range(self.dp_rank * self.size, (self.dp_rank + 1) * self.size)

    def peers(self, ranks: range) -> Peers:
        """Return some of the job's ranks, this one among them, with the process group that carries their transfers."""
        ulysses_rank = self.rank % self.ulysses_size
        first_trader = self.rank - ulysses_rank
        own_groups = {
            self.ranks[first_trader : first_trader + self.ulysses_size]: self.ulysses_group,
            self.ranks[ulysses_rank :: self.ulysses_size]: self.ring_group,
            self.ranks: self.process_group,
        }
        return Peers(ranks, ranks.index(self.ranks[self.rank]), own_groups.get(ranks, self.job_group))


def group_from_mesh(size: int, ulysses_size: int, device: torch.device, timeout: timedelta | None) -> CpGroup:
    """Arrange all ranks in a mesh, and return this rank's group of `size` ranks. All ranks call this together."""
    ring_size = size // ulysses_size
    dp_size = dist.get_world_size() // size
    with timeout_of_new_groups(timeout):
        mesh = init_device_mesh(
            device.type,
            (dp_size, ring_size, ulysses_size),
            mesh_dim_names=_DIMENSIONS,
            backend_override={name: _backend(device, timeout) for name in _DIMENSIONS},
        )
        if ulysses_size == 1:
            context_parallel = mesh["ring"]
        elif ring_size == 1:
            context_parallel = mesh["ulysses"]
        else:
            # torch has no public name for joining two dimensions.
            context_parallel = mesh["ring", "ulysses"]._flatten("context_parallel", _backend(device, timeout))

    group = CpGroup(
        size=size,
        rank=context_parallel.get_local_rank(),
        dp_rank=mesh.get_local_rank("data"),
        dp_size=dp_size,
        process_group=context_parallel.get_group(),
        ulysses_size=ulysses_size,
        ulysses_group=mesh.get_group("ulysses") if ulysses_size > 1 else None,
        ring_group=mesh.get_group("ring") if ring_size > 1 else None,
        mesh=mesh,
    )
    for process_group in dict.fromkeys((group.process_group, group.ulysses_group, group.ring_group)):
        if process_group is not None:
            connect_group(process_group, device)
    return group


def job_group(device: torch.device, timeout: timedelta | None) -> dist.ProcessGroup:
    """Form a process group of all ranks, apart from the engine's, whose transfers would hold a ring's up."""
    with timeout_of_new_groups(timeout):
        mesh = init_device_mesh(
            device.type,
            (dist.get_world_size(),),
            mesh_dim_names=("job",),
            backend_override={"job": _backend(device, timeout)},
        )
    connect_group(mesh.get_group(), device)
    return mesh.get_group()


def connect_group(process_group: dist.ProcessGroup, device: torch.device) -> None:
    """NCCL connects a group on its first use, and needs every member for that."""
    dist.all_reduce(torch.zeros(1, device=device), group=process_group)


def _backend(device: torch.device, timeout: timedelta | None) -> Any:
    """Return a dimension's backend, with any options. Without one, the mesh could reuse the default process group."""
    if device.type == "cuda":
        return "nccl", _high_priority(timeout)
    return "gloo"


def _high_priority(timeout: timedelta | None) -> "dist.ProcessGroupNCCL.Options":
    """Return NCCL's options for a high-priority stream.

    Attention fills the GPU, so on an ordinary stream the transfer of the next keys would queue behind it.
    """
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    if timeout:
        options._timeout = timeout  # the mesh takes a group's timeout from here
    return options


@contextmanager
def timeout_of_new_groups(timeout: timedelta | None) -> Iterator[None]:
    """Make `timeout` the default of the process groups that are formed in here. None keeps torch's default.

    A group does not inherit the world's timeout, and DeviceMesh, DeepSpeed and FSDP2 form theirs without one.
    """
    c10d = dist.distributed_c10d
    gloo_default = c10d.default_pg_timeout
    nccl_default = c10d.default_pg_nccl_timeout
    if timeout:
        c10d.default_pg_timeout = timeout
        c10d.default_pg_nccl_timeout = timeout
    try:
        yield
    finally:
        c10d.default_pg_timeout = gloo_default
        c10d.default_pg_nccl_timeout = nccl_default
