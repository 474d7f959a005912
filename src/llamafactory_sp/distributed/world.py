"""The ranks of a job: joining them, agreeing among them, and cutting them into groups."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import pairwise, takewhile
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from llamafactory_sp.distributed.cores import has_user_chosen_threads, own_cpus, share_of_cores, threads_for_each
from llamafactory_sp.distributed.gpus import count_gpus
from llamafactory_sp.distributed.leaving import leave_at_exit
from llamafactory_sp.distributed.network import follow_nccl_interface
from llamafactory_sp.distributed.placement import become_rank, is_launched, launched_local_rank
from llamafactory_sp.errors import RankError, UserError, first_line, refuse

logger = logging.getLogger(__name__)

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


def join_world(*, use_cpu: bool, timeout: timedelta, carries_host_tensors: bool = False) -> World:
    """Connect the launched ranks, over NCCL on GPUs and gloo otherwise. FSDP2 reduces offloaded tensors on the host."""
    gpus = count_gpus(use_cpu=use_cpu)
    if not dist.is_initialized():
        become_rank()
        if "RANK" not in os.environ:
            _take_gpu(launched_local_rank(), gpus)
            return World(uses_gpu=gpus > 0)
        follow_nccl_interface()
        on_gpus = "cuda:nccl,cpu:gloo" if carries_host_tensors else "nccl"
        try:
            dist.init_process_group(on_gpus if gpus else "gloo", timeout=timeout)  # NCCL touches no GPU yet
        except (dist.DistError, ValueError) as error:
            raise RankError(could_not_meet(error)) from None
        leave_at_exit()
    size, rank, control = dist.get_world_size(), dist.get_rank(), gloo_group(_CONTROL_TIMEOUT)
    world = World(size=size, rank=rank, uses_gpu=gpus > 0, timeout=timeout, control=control)
    world = replace(world, local_rank=_settle_on_machine(world, gpus))
    _take_gpu(world.local_rank, gpus)
    return world


def could_not_meet(error: Exception) -> str:
    return f"The ranks could not meet: {first_line(error).rstrip('.')}. Check MASTER_ADDR and MASTER_PORT."


def _settle_on_machine(world: World, gpus: int) -> int:
    """This rank's number there. Without LOCAL_RANK, accelerate would take each GPU rank for a job of its own."""
    # Containers may share a host's name and have cards of their own.
    cards = [str(torch.cuda.get_device_properties(index).uuid) for index in range(gpus) if not is_launched()]
    machines = world.gather(machine := (socket.gethostname(), *cards))
    local_rank = int(os.environ.setdefault("LOCAL_RANK", str(machines[: world.rank].count(machine))))
    local_ranks = world.gather(local_rank)
    local_size = local_rank + 1 + sum(1 for _ in takewhile(bool, local_ranks[world.rank + 1 :]))
    os.environ |= {"RANK": str(world.rank), "WORLD_SIZE": str(world.size)}
    os.environ.setdefault("LOCAL_WORLD_SIZE", str(local_size))
    with world.together():
        if any(own not in (0, before + 1) for before, own in pairwise(local_ranks)):
            raise UserError(
                f"The ranks of a machine must be consecutive, but their local ranks are {local_ranks}. "
                "Deal them out a machine at a time, as srun --distribution=block does."
            )
        if 0 < gpus <= local_rank:
            raise UserError(_too_few_gpus(gpus, local_size))
    if local_rank == 0 and local_size < gpus and world.size > 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
        logger.warning(
            "Only %d of this machine's %d GPUs have a rank. Start a task for each, or one for the machine that runs "
            "`llamafactory-sp train` with NPROC_PER_NODE=%d.",
            *(local_size, gpus, gpus),
        )
    if not gpus and "OMP_NUM_THREADS" not in os.environ:
        _use_threads(threads_for_each(local_size))
    return local_rank


def _too_few_gpus(gpus: int, ranks: int) -> str:
    remedy = f"Use --nproc_per_node {gpus}"
    if "SLURM_PROCID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
        remedy = f"Each task must see all of its machine's: use --gpus-per-node={ranks} in place of --gpus-per-task"
    return (
        f"More ranks were launched than this machine has GPUs ({gpus}). "
        f"{remedy}, or set use_cpu: true to run every rank on the CPU."
    )


def take_share_of_cores(world: World) -> None:
    """Give each rank its part of its machine's cores, for an optimizer on the host. All ranks call this together."""
    cpus = own_cpus()
    places = world.gather((world.rank - world.local_rank, cpus))
    on_machine = [theirs for first_rank, theirs in places if first_rank == world.rank - world.local_rank]
    if not has_user_chosen_threads():
        _use_threads(share_of_cores(cpus, on_machine))


def _use_threads(threads: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)


def _take_gpu(index: int, gpus: int) -> None:
    if index < gpus:
        torch.cuda.set_device(index)
        _expand_segments()


@contextmanager
def timeout_of_new_groups(timeout: timedelta) -> Iterator[None]:
    """DeepSpeed and FSDP2 form groups without one, and a group does not inherit the world's."""
    c10d = dist.distributed_c10d
    before = c10d.default_pg_timeout, c10d.default_pg_nccl_timeout
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = timeout
    try:
        yield
    finally:
        c10d.default_pg_timeout, c10d.default_pg_nccl_timeout = before


def _expand_segments() -> None:
    """Lengths change with every micro-batch, which breaks memory of fixed segments into pieces."""
    if not any(map(os.environ.get, ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def meet_other_ranks(timeout: timedelta) -> bool:
    """Wait for every launched rank to call this too, joined or not. False if some never do."""
    try:
        # Connecting a gloo group needs all of its members.
        if dist.is_initialized():
            gloo_group(timeout)
        elif is_launched() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            dist.init_process_group("gloo", timeout=timeout)
    except (RuntimeError, ValueError):
        return False
    return True
