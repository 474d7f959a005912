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


class Task(NamedTuple):
    number: int
    total: int
    number_on_machine: int | None
    may_fill_machine: bool


class Machines(NamedTuple):
    """The job that `llamafactory-sp train` starts."""

    total: int
    number: int
    ranks_on_each: int

    @property
    def ranks(self) -> int:
        return self.total * self.ranks_on_each


def setting(name: str) -> str:
    """Kubernetes operators set torchrun's own form of a variable."""
    return os.environ.get(name) or os.environ.get(f"PET_{name}", "")


def number(name: str, default: int) -> int:
    return read_value(
        f"The environment variable {name}", setting(name) or default, Count if default else NonNegativeInt
    )


def is_launched() -> bool:
    return "RANK" in os.environ and "LOCAL_RANK" in os.environ


def is_elastic() -> bool:
    return bool(setting("RDZV_ID") or os.environ.get("PET_RDZV_ENDPOINT"))


def is_launcher_forced() -> bool:
    return bool(as_boolean(os.environ.get("FORCE_TORCHRUN"))) or is_elastic()


def is_first_rank() -> bool:
    with suppress(UserError):  # which is reported when the ranks join
        if task := _task():
            return task.number == 0
    return os.environ.get("RANK", "0") == "0"


def launched_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def may_start_ranks() -> bool:
    return not is_launched() and ((task := _task()) is None or task.may_fill_machine)


def machines(gpus: int, group_size: int) -> Machines:
    """Without GPUs, there are ranks enough for one group."""
    total, own = _machine_count(), number("NODE_RANK", 0)
    if (task := _task()) and task.may_fill_machine:
        # Only the scheduler's number differs by task: a batch script exports one NODE_RANK to all of them.
        is_numbered_twice = task.number_on_machine is None and setting("NODE_RANK")
        own = own if is_numbered_twice else task.number
    if own >= total and not is_elastic():
        raise UserError(f"This is machine {own}, but NNODES is {total}. Set NNODES, and count NODE_RANK from 0.")
    return Machines(total, own, _ranks_asked_for(gpus or (group_size if group_size % total else group_size // total)))


def ranks_to_expect(gpus: int, group_size: int) -> int:
    """Of the job that `llamafactory-sp train` would start or join in this environment."""
    if may_start_ranks():
        return machines(gpus, group_size).ranks
    return task.total if (task := _task()) else number("WORLD_SIZE", 1)


def become_rank() -> None:
    """Gives a scheduler's task a launcher's variables, which are all that accelerate and DeepSpeed read."""
    if is_launched():
        return
    task = _task()
    if task and task.may_fill_machine:
        needs_launcher = _ranks_asked_for(1) > 1
    else:
        needs_launcher = not task and bool(setting("NODE_RANK") or is_elastic()) and _machine_count() > 1
    if needs_launcher:
        raise UserError(
            "NNODES or NPROC_PER_NODE asks this process to start its machine's ranks, which it cannot do. "
            "Run `llamafactory-sp train` or torchrun on each machine."
        )
    if task is None:
        return
    if not (setting("MASTER_ADDR") and setting("MASTER_PORT")):
        raise UserError(f"This is task {task.number} of {task.total}, but {how_to_meet()}")
    os.environ |= {name: setting(name) for name in ("MASTER_ADDR", "MASTER_PORT")}
    os.environ |= {"RANK": str(task.number), "WORLD_SIZE": str(task.total)}
    if task.number_on_machine is not None:
        os.environ.setdefault("LOCAL_RANK", str(task.number_on_machine))


def how_to_meet() -> str:
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if not setting(name)]
    first = '$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -1)' if "SLURM_PROCID" in os.environ else "HOST"
    return (
        f"{' and '.join(missing)} {'is' if len(missing) == 1 else 'are'} not set. Give every task the first "
        f"machine's name and a free port: export MASTER_ADDR={first} MASTER_PORT=29500"
    )


def _task() -> Task | None:
    if is_launched():
        return None
    is_asked_to_fill = is_launcher_forced() or any(map(setting, _MACHINE_SETTINGS))
    # mpirun starts its own helpers through srun, so its variables come first.
    if (total := number("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        own, local, beside = (number(f"OMPI_COMM_WORLD_{name}", 0) for name in ("RANK", "LOCAL_RANK", "LOCAL_SIZE"))
        return Task(own, total, local, is_asked_to_fill and beside == 1)
    if _is_under_srun() and (total := number("SLURM_STEP_NUM_TASKS", number("SLURM_NTASKS", 1))) > 1:
        nodes = number("SLURM_STEP_NUM_NODES", number("SLURM_NNODES", _machines_asked_for(1)))
        return Task(number("SLURM_PROCID", 0), total, number("SLURM_LOCALID", 0), nodes == total)
    if "RANK" not in os.environ:
        return None
    own, total = number("RANK", 0), number("WORLD_SIZE", 1)
    if own >= total and not setting("NNODES"):
        raise UserError(f"RANK is {own}, but WORLD_SIZE is {total}. Set WORLD_SIZE, and count RANK from 0.")
    return Task(own, total, None, is_asked_to_fill or total == 1)


def _is_under_srun() -> bool:
    """A batch script and an interactive shell have the job's task count too, but no other task runs beside them."""
    is_outside_step = "SLURM_STEP_ID" not in os.environ
    if setting("MASTER_ADDR"):
        is_alone = is_outside_step and os.environ.get("ENVIRONMENT") == "BATCH"
    else:  # SLURM_PTY_PORT would not tell, as the tasks of an srun inherit it from the shell
        is_alone = os.isatty(0) or (is_outside_step and "SLURM_JOB_ID" in os.environ)
    return "SLURM_PROCID" in os.environ and not is_alone


def _machine_count() -> int:
    task = _task()
    if task is None or not task.may_fill_machine:
        return _machines_asked_for(1)
    # Some operators count ranks in WORLD_SIZE, though RANK counts machines. Those set PET_NNODES.
    return _machines_asked_for(task.total) if task.number_on_machine is None else task.total


def _machines_asked_for(default: int) -> int:
    least = setting("NNODES").partition(":")[0]  # an elastic job gives a range
    return read_value("The environment variable NNODES", least or default, Count)


def _ranks_asked_for(default: int) -> int:
    return default if setting("NPROC_PER_NODE") in _COUNTED_BY_DEVICES else number("NPROC_PER_NODE", default)
