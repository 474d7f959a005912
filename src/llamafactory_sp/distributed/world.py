"""The ranks of a job: joining them, agreeing among them, and cutting them into groups."""

import atexit
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from llamafactory_sp.errors import RankError, UserError, refuse

T = TypeVar("T")

# Ranks wait here while one of them tokenises, however long that takes. Gloo still notices a dead peer at once.
_CONTROL_TIMEOUT = timedelta(days=14)


@dataclass(frozen=True, kw_only=True)
class CpGroup:
    """A context-parallel group: the consecutive ranks that share a micro-batch."""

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


@dataclass(frozen=True, kw_only=True)
class World:
    """Every rank of the job. The default is one process on its own."""

    size: int = 1
    rank: int = 0
    local_rank: int = 0
    uses_gpu: bool = False
    timeout: timedelta | None = None
    control: dist.ProcessGroup | None = None
    """A gloo group for counts, errors and flags, which NCCL could carry only through the GPU."""

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.local_rank) if self.uses_gpu else torch.device("cpu")

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def broadcast(self, value: T | None) -> T:
        """The first rank's."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=0, group=self.control)
        return cast(T, values[0])

    def scatter(self, values: list[T]) -> T:
        """This rank's one of the first rank's values."""
        mine = values[:1] or [cast(T, None)]
        if self.size > 1:
            dist.scatter_object_list(mine, values or None, src=0, group=self.control)
        return mine[0]

    def sum(self, *values: float) -> list[float]:
        return self.add_up(torch.tensor(values, dtype=torch.float64)).tolist()

    def add_up(self, on_cpu: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(on_cpu, group=self.control)
        return on_cpu

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for every rank to finish the block. A UserError on any of them is raised on all of them."""
        message = ""
        try:
            yield
        except RankError:
            raise
        except UserError as error:
            message = str(error)
        refuse(dict.fromkeys(filter(None, self.gather(message))))

    def barrier(self) -> None:
        self.sum(0)

    def form_groups(self, size: int, ulysses_size: int = 1) -> CpGroup:
        assert self.size % size == size % ulysses_size == 0
        ranks = torch.arange(self.size).view(-1, size // ulysses_size, ulysses_size)
        whole = self._subgroup(ranks.flatten(1))
        heads = whole if ulysses_size == size else self._subgroup(ranks.flatten(0, 1))
        ring = whole if ulysses_size == 1 else self._subgroup(ranks.transpose(1, 2).flatten(0, 1))
        dp_rank, rank = divmod(self.rank, size)
        return CpGroup(
            size=size,
            rank=rank,
            dp_rank=dp_rank,
            dp_size=self.size // size,
            process_group=whole,
            ulysses_size=ulysses_size,
            ulysses_group=heads,
            ring_group=ring,
        )

    def _subgroup(self, members: torch.Tensor) -> dist.ProcessGroup | None:
        """Forms the groups of `members` [groups, ranks], and returns this rank's."""
        if members.shape[1] == 1:
            return None
        backend, options = ("nccl", _high_priority(self.timeout)) if self.uses_gpu else (None, None)
        group, _ = dist.new_subgroups_by_enumeration(members.tolist(), self.timeout, backend, options)
        assert isinstance(group, dist.ProcessGroup)
        # NCCL connects a group on first use and needs every member for that.
        dist.all_reduce(torch.zeros(1, device=self.device), group=group)
        return group


def _high_priority(timeout: timedelta | None) -> "dist.ProcessGroupNCCL.Options":
    """Attention fills the card, and on an ordinary stream the transfer of the next keys would queue behind it."""
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout or options._timeout  # torch warns if the group's differs
    return options


def gloo_group(timeout: timedelta | None) -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))


def launched_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def join_world(*, use_cpu: bool, timeout: timedelta, carries_host_tensors: bool = False) -> World:
    """Connect the launched ranks, over NCCL on GPUs and gloo otherwise. FSDP2 reduces offloaded tensors on the host."""
    gpus = 0 if use_cpu else torch.cuda.device_count()
    local_rank = launched_local_rank()
    if local_rank < gpus:
        torch.cuda.set_device(local_rank)
        _expand_segments()
    if "RANK" not in os.environ and not dist.is_initialized():
        return World(uses_gpu=gpus > 0)
    if not dist.is_initialized():
        _share_network_interface()
        on_gpus = "cuda:nccl,cpu:gloo" if carries_host_tensors else "nccl"
        dist.init_process_group(on_gpus if gpus else "gloo", timeout=timeout)
        atexit.register(leave_world)
    world = World(
        size=dist.get_world_size(),
        rank=dist.get_rank(),
        local_rank=local_rank,
        uses_gpu=gpus > 0,
        timeout=timeout,
        control=gloo_group(_CONTROL_TIMEOUT),
    )
    with world.together():
        if 0 < gpus <= local_rank:
            raise UserError(
                f"More ranks were launched than this machine has GPUs ({gpus}). "
                f"Use --nproc_per_node {gpus}, or set use_cpu: true to run every rank on the CPU."
            )
    return world


def _expand_segments() -> None:
    """Lengths change with every micro-batch, which breaks memory of fixed segments into pieces."""
    if not any(map(os.environ.get, ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def _share_network_interface() -> None:
    """Clusters set NCCL's alone. It may be a prefix or an exclusion, while gloo wants a whole name."""
    wanted = os.environ.get("NCCL_SOCKET_IFNAME", "").removeprefix("=").split(",")
    names = [name for prefix in filter(None, wanted) for _, name in socket.if_nameindex() if name.startswith(prefix)]
    if exact := [name for name in names if name in wanted] or (names if len(names) == 1 else []):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", exact[0])


def meet_other_ranks(timeout: timedelta) -> bool:
    """Wait for every launched rank to call this too, joined or not. False if some never do."""
    try:
        # Connecting a gloo group needs all of its members.
        if dist.is_initialized():
            gloo_group(timeout)
        elif int(os.environ.get("WORLD_SIZE", "1")) > 1:
            dist.init_process_group("gloo", timeout=timeout)
    except (RuntimeError, ValueError):
        return False
    return True


def leave_world() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
