"""Start the ranks through torch's launcher."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.utils.distributed import get_free_port

from llamafactory_sp.cli.flags import read_arguments
from llamafactory_sp.cli.outcome import LAUNCHER_VARIABLE, REPORTS_VARIABLE, first_report
from llamafactory_sp.config.limits import MAX_LAUNCHED_RANKS
from llamafactory_sp.distributed.cores import threads_for_each
from llamafactory_sp.distributed.gpus import count_gpus
from llamafactory_sp.distributed.heartbeat import LOST_PEER
from llamafactory_sp.distributed.joining import could_not_meet
from llamafactory_sp.distributed.placement import (
    Machines,
    how_to_meet,
    is_elastic,
    is_launcher_forced,
    machines,
    number,
    setting,
)
from llamafactory_sp.errors import UserError

_SECONDS_TO_SAVE = 3600
_MEMORY_HINT = "Try a batch size of 1, then tiled_mlp: true, then a lower cutoff_len."


def launch(command: str, arguments: list[str]) -> int | None:
    """Run the command on its ranks and return their exit status, or None if this process can do the work alone."""
    with _silenced():  # the first rank gives the same warnings
        _, options = read_arguments(command, arguments)
    gpus = count_gpus(use_cpu=options.trainer.use_cpu)
    size = options.parallel.sequence_parallel_size
    job = machines(gpus, options.least_ranks)
    if gpus and job.ranks < size and not is_elastic():
        raise UserError(
            f"sequence_parallel_size={size} needs {size} GPUs, but the job has {job.ranks}. "
            "Lower it, or set use_cpu: true to rehearse on the CPU."
        )
    if job.ranks_on_each > MAX_LAUNCHED_RANKS:
        raise UserError(
            f"{job.ranks_on_each:,} ranks on one machine are more than the limit of {MAX_LAUNCHED_RANKS}. "
            "Lower NPROC_PER_NODE or, without GPUs, sequence_parallel_size."
        )
    needs_launcher = options.trainer.deepspeed or options.trainer.fsdp or gpus > 1
    if job.ranks > 1 or needs_launcher or is_launcher_forced() or "RANK" in os.environ:
        return _run_ranks(command, arguments, job, on_cpu=not gpus)
    return None


def _run_ranks(command: str, arguments: list[str], job: Machines, *, on_cpu: bool) -> int:
    threads = threads_for_each(job.ranks_on_each) if on_cpu else 1
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SECONDS_TO_SAVE))
    flags = [f"--nproc_per_node={job.ranks_on_each}", *_rendezvous_flags(job), "--module", "llamafactory_sp"]
    with tempfile.TemporaryDirectory() as reports, _silenced():
        os.environ[REPORTS_VARIABLE] = reports
        os.environ[LAUNCHER_VARIABLE] = str(os.getpid())
        try:
            torchrun.run(torchrun.parse_args([*flags, command, *arguments]))
            return 0
        except ChildFailedError as error:
            status = 1
            message = _cause_of_death(error)
        except SignalException as error:
            status = 128 + error.sigval
            message = f"Stopped by {error.sigval.name}."
        except torch.distributed.DistError as error:
            raise UserError(could_not_meet(error)) from None
        finally:
            del os.environ[REPORTS_VARIABLE]
            del os.environ[LAUNCHER_VARIABLE]
        report = first_report(Path(reports))
        if report:  # a rank knows the cause better than the launcher
            status = report.status
            message = report.message
    print(message, file=sys.stderr)
    return status


def _rendezvous_flags(job: Machines) -> list[str]:
    if os.environ.get("PET_RDZV_ENDPOINT"):
        return []  # an operator's elastic job, whose variables torchrun reads itself
    needed = ["MASTER_PORT"]
    if "SLURM_PROCID" in os.environ:
        needed.append("MASTER_ADDR")
    if job.total > 1 and not all(map(setting, needed)):
        raise UserError(f"The job has {job.total} machines, but {how_to_meet()}")
    address = setting("MASTER_ADDR") or "127.0.0.1"
    port = number("MASTER_PORT", 0) or get_free_port()
    if not is_elastic():
        return [
            f"--nnodes={job.total}",
            f"--node_rank={job.number}",
            f"--master_addr={address}",
            f"--master_port={port}",
        ]
    flags = [
        f"--nnodes={number('MIN_NNODES', job.total)}:{number('MAX_NNODES', job.total)}",
        f"--rdzv_id={setting('RDZV_ID')}",
        "--rdzv_backend=c10d",
        f"--rdzv_endpoint={address}:{port}",
        f"--max_restarts={number('MAX_RESTARTS', 0)}",
    ]
    if address == "127.0.0.1":
        flags.append(f"--local_addr={address}")
    return flags


def _cause_of_death(error: ChildFailedError) -> str:
    """Explain from their exit codes why ranks ended without leaving a report."""
    for rank, failure in sorted(error.failures.items()):
        if failure.exitcode == -signal.SIGKILL:
            return (
                f"Error: rank {rank} was killed, which usually means that the machine ran out of memory. {_MEMORY_HINT}"
            )
        if failure.exitcode not in (LOST_PEER, -signal.SIGTERM):
            cause = failure.signal_name() if failure.exitcode < 0 else f"status {failure.exitcode}"
            return f"Error: rank {rank} ended with {cause}."
    return "Error: a rank has died. If the job spans machines, the cause is on the screen of another."


@contextmanager
def _silenced() -> Iterator[None]:
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
