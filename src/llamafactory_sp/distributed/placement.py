"""Where a launcher or a scheduler has put this process, as its environment tells.

A launcher, such as torchrun, sets RANK and LOCAL_RANK. A scheduler starts tasks, each of which is either one rank or
stands for a machine, and must then start that machine's ranks.
"""

import os
from contextlib import suppress
from typing import Annotated, NamedTuple

from pydantic import Field, NonNegativeInt

from llamafactory_sp.config.values import as_boolean, read_value
from llamafactory_sp.errors import UserError

Count = Annotated[int, Field(ge=1)]

_MACHINE_SETTINGS = ("NNODES", "NODE_RANK", "NPROC_PER_NODE", "RDZV_ID")
_COUNTED_BY_DEVICES = ("auto", "gpu", "cpu")


class _Task(NamedTuple):
    """One of the processes that a scheduler has started."""

    number: int
    total: int
    number_on_machine: int | None
    """None if the scheduler does not tell."""
    may_fill_machine: bool
    """Whether it stands for a machine, and so may start that machine's ranks."""


class Machines(NamedTuple):
    """The machines of the job that `llamafactory-sp train` starts. `number` is this machine's."""

    total: int
    number: int
    ranks_on_each: int

    @property
    def ranks(self) -> int:
        return self.total * self.ranks_on_each


def setting(name: str) -> str:
    """Return an environment variable, or torchrun's own form of it, which Kubernetes operators set."""
    return os.environ.get(name) or os.environ.get(f"PET_{name}", "")


def number(name: str, default: int) -> int:
    """Return an environment variable as a whole number. Only one whose default is 0 may be 0."""
    kind = Count if default else NonNegativeInt
    return read_value(f"The environment variable {name}", setting(name) or default, kind)


def is_launched() -> bool:
    """Return whether a launcher has made this process a rank."""
    return "RANK" in os.environ and "LOCAL_RANK" in os.environ


def is_elastic() -> bool:
    """Return whether the machines meet through torchrun's elastic rendezvous."""
    return bool(setting("RDZV_ID") or os.environ.get("PET_RDZV_ENDPOINT"))


def is_launcher_forced() -> bool:
    """Return whether even a single rank must be started by a launcher."""
    return bool(as_boolean(os.environ.get("FORCE_TORCHRUN"))) or is_elastic()


def is_first_rank() -> bool:
    """Return whether this process is, or will start, rank 0. It works before the ranks have joined."""
    with suppress(UserError):  # which is reported when the ranks join
        task = _scheduler_task()
        if task:
            return task.number == 0
    return os.environ.get("RANK", "0") == "0"


def launched_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def may_start_ranks() -> bool:
    """Return whether this process stands for a whole machine, and not for one rank."""
    if is_launched():
        return False
    task = _scheduler_task()
    return task is None or task.may_fill_machine


def machines(gpus: int, group_size: int) -> Machines:
    """Describe the job to start. It has a rank for each GPU or, without GPUs, enough ranks for one group."""
    total = _machine_count()
    own_number = number("NODE_RANK", 0)
    task = _scheduler_task()
    if task and task.may_fill_machine:
        # Under srun and mpirun only the task's number differs, since a batch script exports one NODE_RANK to all tasks.
        trusts_node_rank = task.number_on_machine is None and setting("NODE_RANK")
        if not trusts_node_rank:
            own_number = task.number
    if own_number >= total and not is_elastic():
        raise UserError(f"This is machine {own_number}, but NNODES is {total}. Set NNODES, and count NODE_RANK from 0.")

    if gpus:
        default_ranks = gpus
    elif group_size % total == 0:
        default_ranks = group_size // total
    else:
        default_ranks = group_size
    return Machines(total, own_number, _ranks_asked_for(default_ranks))


def ranks_to_expect(gpus: int, group_size: int) -> int:
    """Count the ranks of the job that `llamafactory-sp train` would start or join in this environment."""
    if may_start_ranks():
        return machines(gpus, group_size).ranks
    task = _scheduler_task()
    if task:
        return task.total
    return number("WORLD_SIZE", 1)


def become_rank() -> None:
    """Give a scheduler's task a launcher's variables, which are all that accelerate and DeepSpeed read."""
    if is_launched():
        return
    task = _scheduler_task()
    if _needs_launcher(task):
        raise UserError(
            "NNODES or NPROC_PER_NODE asks this process to start its machine's ranks, which it cannot do. "
            "Run `llamafactory-sp train` or torchrun on each machine."
        )
    if task is None:
        return
    if not (setting("MASTER_ADDR") and setting("MASTER_PORT")):
        raise UserError(f"This is task {task.number} of {task.total}, but {how_to_meet()}")
    os.environ["MASTER_ADDR"] = setting("MASTER_ADDR")
    os.environ["MASTER_PORT"] = setting("MASTER_PORT")
    os.environ["RANK"] = str(task.number)
    os.environ["WORLD_SIZE"] = str(task.total)
    if task.number_on_machine is not None:
        os.environ.setdefault("LOCAL_RANK", str(task.number_on_machine))


def _needs_launcher(task: _Task | None) -> bool:
    """Return whether the environment asks for more than this process can do as a rank of its own."""
    if task is None:
        is_one_of_several_machines = bool(setting("NODE_RANK")) or is_elastic()
        return is_one_of_several_machines and _machine_count() > 1
    return task.may_fill_machine and _ranks_asked_for(1) > 1


def how_to_meet() -> str:
    """Return the end of a message that says which variables of the rendezvous are missing, and how to set them."""
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if not setting(name)]
    verb = "is" if len(missing) == 1 else "are"
    first_machine = "HOST"
    if "SLURM_PROCID" in os.environ:
        first_machine = '$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -1)'
    return (
        f"{' and '.join(missing)} {verb} not set. Give every task the first "
        f"machine's name and a free port: export MASTER_ADDR={first_machine} MASTER_PORT=29500"
    )


def _scheduler_task() -> _Task | None:
    """Return the task that this process is, or None if no scheduler has started it."""
    if is_launched():
        return None
    is_asked_to_fill = is_launcher_forced() or any(setting(name) for name in _MACHINE_SETTINGS)
    # mpirun starts its own helpers through srun, so its variables come first.
    return _mpi_task(is_asked_to_fill) or _slurm_task() or _task_by_rank_variable(is_asked_to_fill)


def _mpi_task(is_asked_to_fill: bool) -> _Task | None:
    total = number("OMPI_COMM_WORLD_SIZE", 1)
    if total == 1:
        return None
    is_alone_on_machine = number("OMPI_COMM_WORLD_LOCAL_SIZE", 0) == 1
    return _Task(
        number=number("OMPI_COMM_WORLD_RANK", 0),
        total=total,
        number_on_machine=number("OMPI_COMM_WORLD_LOCAL_RANK", 0),
        may_fill_machine=is_asked_to_fill and is_alone_on_machine,
    )


def _slurm_task() -> _Task | None:
    if not _is_under_srun():
        return None
    total = number("SLURM_STEP_NUM_TASKS", number("SLURM_NTASKS", 1))
    if total == 1:
        return None
    num_machines = number("SLURM_STEP_NUM_NODES", number("SLURM_NNODES", _machines_asked_for(1)))
    return _Task(
        number=number("SLURM_PROCID", 0),
        total=total,
        number_on_machine=number("SLURM_LOCALID", 0),
        may_fill_machine=num_machines == total,
    )


def _task_by_rank_variable(is_asked_to_fill: bool) -> _Task | None:
    """Return the task of a scheduler that sets RANK and WORLD_SIZE but no LOCAL_RANK, as Kubernetes operators do."""
    if "RANK" not in os.environ:
        return None
    rank = number("RANK", 0)
    total = number("WORLD_SIZE", 1)
    if rank >= total and not setting("NNODES"):
        raise UserError(f"RANK is {rank}, but WORLD_SIZE is {total}. Set WORLD_SIZE, and count RANK from 0.")
    return _Task(number=rank, total=total, number_on_machine=None, may_fill_machine=is_asked_to_fill or total == 1)


def _is_under_srun() -> bool:
    """Return whether srun started this process. A batch script and an interactive shell have its variables too."""
    is_outside_step = "SLURM_STEP_ID" not in os.environ
    if setting("MASTER_ADDR"):
        is_alone = is_outside_step and os.environ.get("ENVIRONMENT") == "BATCH"
    else:  # SLURM_PTY_PORT would not tell, as the tasks of an srun inherit it from the shell
        is_alone = os.isatty(0) or (is_outside_step and "SLURM_JOB_ID" in os.environ)
    return "SLURM_PROCID" in os.environ and not is_alone


def _machine_count() -> int:
    task = _scheduler_task()
    if task is None or not task.may_fill_machine:
        return _machines_asked_for(1)
    if task.number_on_machine is None:
        # Some operators count ranks in WORLD_SIZE, though RANK counts machines. Those set PET_NNODES.
        return _machines_asked_for(task.total)
    return task.total


def _machines_asked_for(default: int) -> int:
    minimum = setting("NNODES").partition(":")[0]  # an elastic job gives a range
    return read_value("The environment variable NNODES", minimum or default, Count)


def _ranks_asked_for(default: int) -> int:
    if setting("NPROC_PER_NODE") in _COUNTED_BY_DEVICES:
        return default
    return number("NPROC_PER_NODE", default)
