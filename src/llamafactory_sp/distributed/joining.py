"""Connecting the launched ranks into a world, and giving each its GPU and its share of the cores."""

import logging
import os
import socket
from dataclasses import replace
from datetime import timedelta
from itertools import pairwise
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from llamafactory_sp.distributed.cores import has_user_chosen_threads, own_cpus, share_of_cores, threads_for_each
from llamafactory_sp.distributed.gpus import count_gpus
from llamafactory_sp.distributed.leaving import leave_at_exit
from llamafactory_sp.distributed.network import follow_nccl_interface
from llamafactory_sp.distributed.placement import become_rank, is_launched, launched_local_rank
from llamafactory_sp.distributed.world import World, gloo_group
from llamafactory_sp.errors import RankError, UserError, first_line

logger = logging.getLogger(__name__)

# Ranks wait here while one of them tokenises, however long that takes. Gloo still notices a dead peer at once.
_CONTROL_TIMEOUT = timedelta(days=14)

_adopted_worlds: WeakKeyDictionary[dist.ProcessGroup, World] = WeakKeyDictionary()


def join_world(*, use_cpu: bool, timeout: timedelta, carries_host_tensors: bool = False) -> World:
    """Connect the launched ranks, over NCCL on GPUs and over gloo otherwise.

    `carries_host_tensors` adds gloo beside NCCL, since FSDP2 reduces offloaded tensors on the host.
    """
    num_gpus = count_gpus(use_cpu=use_cpu)
    uses_gpu = num_gpus > 0
    if not dist.is_initialized():
        become_rank()
        if "RANK" not in os.environ:
            _select_gpu(launched_local_rank(), num_gpus)
            return World(uses_gpu=uses_gpu)
        gpu_backend = "cuda:nccl,cpu:gloo" if carries_host_tensors else "nccl"
        _init_default_group(gpu_backend if uses_gpu else "gloo", timeout)

    world = World(
        size=dist.get_world_size(),
        rank=dist.get_rank(),
        uses_gpu=uses_gpu,
        timeout=timeout,
        control=gloo_group(_CONTROL_TIMEOUT),
    )
    world = replace(world, local_rank=_settle_on_machine(world, num_gpus))
    _select_gpu(world.local_rank, num_gpus)
    return world


def adopt_world() -> World:
    """Return the world of the default process group that the caller's program has made, or of this process alone.

    It keeps that group's timeout, and leaves the devices, the threads and the allocator to the program.
    """
    default_group = dist.group.WORLD
    if default_group is None:
        launched_ranks = os.environ.get("WORLD_SIZE", "1")
        if launched_ranks != "1":
            raise UserError(
                f"WORLD_SIZE is {launched_ranks}, but the ranks are not connected. "
                "Call torch.distributed.init_process_group() first."
            )
        return World()
    if default_group not in _adopted_worlds:
        follow_nccl_interface()
        timeout = _timeout_of(default_group)
        _adopted_worlds[default_group] = World(
            size=dist.get_world_size(), rank=dist.get_rank(), timeout=timeout, control=gloo_group(timeout)
        )
    return _adopted_worlds[default_group]


def _timeout_of(group: dist.ProcessGroup) -> timedelta | None:
    """Return the timeout that a group was formed with, if its backend tells. torch has no public name for it."""
    backend = group._get_backend(group._device_types[0])
    if backend.name() not in ("gloo", "nccl"):
        return None
    return backend.options._timeout


def _init_default_group(backend: str, timeout: timedelta) -> None:
    follow_nccl_interface()
    try:
        dist.init_process_group(backend, timeout=timeout)  # NCCL touches no GPU yet
    except (dist.DistError, ValueError) as error:
        raise RankError(could_not_meet(error)) from None
    leave_at_exit()


def could_not_meet(error: Exception) -> str:
    """Return the message for a rendezvous that has failed."""
    return f"The ranks could not meet: {first_line(error).rstrip('.')}. Check MASTER_ADDR and MASTER_PORT."


def _settle_on_machine(world: World, num_gpus: int) -> int:
    """Check how the ranks lie on the machines, set a launcher's variables, and return this rank's local rank.

    Without LOCAL_RANK, accelerate would take each GPU rank for a job of its own.
    """
    machines = world.gather(_machine_identity(num_gpus))
    earlier_ranks_here = machines[: world.rank].count(machines[world.rank])
    local_rank = int(os.environ.setdefault("LOCAL_RANK", str(earlier_ranks_here)))
    local_ranks = world.gather(local_rank)
    local_size = _count_ranks_on_machine(local_ranks, world.rank)
    os.environ["RANK"] = str(world.rank)
    os.environ["WORLD_SIZE"] = str(world.size)
    os.environ.setdefault("LOCAL_WORLD_SIZE", str(local_size))

    with world.together():
        if any(current not in (0, previous + 1) for previous, current in pairwise(local_ranks)):
            raise UserError(
                f"The ranks of a machine must be consecutive, but their local ranks are {local_ranks}. "
                "Deal them out a machine at a time, as srun --distribution=block does."
            )
        if 0 < num_gpus <= local_rank:
            raise UserError(_too_few_gpus(num_gpus, local_size))
    has_idle_gpus = local_size < num_gpus and world.size > 1
    if local_rank == 0 and has_idle_gpus and not _is_under_torchrun():
        logger.warning(
            "Only %d of this machine's %d GPUs have a rank. Start a task for each, or one for the machine that runs "
            "`llamafactory-sp train` with NPROC_PER_NODE=%d.",
            local_size,
            num_gpus,
            num_gpus,
        )
    if not num_gpus and "OMP_NUM_THREADS" not in os.environ:
        _use_threads(threads_for_each(local_size))
    return local_rank


def _machine_identity(num_gpus: int) -> list[str]:
    """Return what the ranks of one machine have in common. Containers may share a host name, but not their GPUs."""
    identity = [socket.gethostname()]
    if not is_launched():
        identity += [str(torch.cuda.get_device_properties(index).uuid) for index in range(num_gpus)]
    return identity


def _count_ranks_on_machine(local_ranks: list[int], rank: int) -> int:
    """Count the ranks on the machine of `rank`. The next machine starts where the local rank is 0 again."""
    count = local_ranks[rank] + 1
    for later_local_rank in local_ranks[rank + 1 :]:
        if later_local_rank == 0:
            break
        count += 1
    return count


def _is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _too_few_gpus(num_gpus: int, num_ranks: int) -> str:
    remedy = f"Use --nproc_per_node {num_gpus}"
    if "SLURM_PROCID" in os.environ and not _is_under_torchrun():
        remedy = f"Each task must see all of its machine's: use --gpus-per-node={num_ranks} in place of --gpus-per-task"
    return (
        f"More ranks were launched than this machine has GPUs ({num_gpus}). "
        f"{remedy}, or set use_cpu: true to run every rank on the CPU."
    )


def take_share_of_cores(world: World) -> None:
    """Give each rank its part of its machine's cores, for an optimizer on the host. All ranks call this together."""
    cpus = own_cpus()
    own_machine = world.rank - world.local_rank  # a machine is known by its first rank
    by_rank = world.gather((own_machine, cpus))
    on_machine = [their_cpus for machine, their_cpus in by_rank if machine == own_machine]
    if not has_user_chosen_threads():
        _use_threads(share_of_cores(cpus, on_machine))


def _use_threads(threads: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)


def _select_gpu(index: int, num_gpus: int) -> None:
    if index < num_gpus:
        torch.cuda.set_device(index)
        _use_expandable_segments()
        # flash-linear-attention makes the host wait for the tile indices of each new set of runs, and remembers four
        # sets. A balanced step with trees has more, and would wait in every layer. It reads this as it is imported.
        os.environ.setdefault("FLA_TENSOR_CACHE_SIZE", "32")


def _use_expandable_segments() -> None:
    """Set the allocator, unless the user has. Lengths change with every micro-batch, which fragments fixed segments."""
    is_set_by_user = os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF")
    if not is_set_by_user:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def meet_other_ranks(timeout: timedelta) -> bool:
    """Wait for every launched rank to call this too, whether or not it has joined. Return False if some never do."""
    try:
        # Connecting a gloo group needs all of its members.
        if dist.is_initialized():
            gloo_group(timeout)
        elif is_launched() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            dist.init_process_group("gloo", timeout=timeout)
    except (RuntimeError, ValueError):
        return False
    return True
