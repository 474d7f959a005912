"""Starting the ranks through torch's launcher."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from pydantic import NonNegativeInt
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.utils.distributed import get_free_port

from llamafactory_sp.cli.outcome import REPORTS_VARIABLE, first_report
from llamafactory_sp.config.options import Count, Options
from llamafactory_sp.config.values import as_boolean, read_value
from llamafactory_sp.distributed.heartbeat import LOST_PEER
from llamafactory_sp.errors import UserError, first_line

_SECONDS_TO_SAVE = 3600
_MEMORY_HINT = "Try a batch size of 1, then tiled_mlp: true, then a lower cutoff_len."


def launch(command: str, arguments: list[str], read_options: Callable[[list[str]], Options]) -> int | None:
    """The ranks' exit status, or None if this process can do the work alone."""
    with _silenced():  # the first rank gives the same warnings
        options = read_options(arguments)
    gpus = 0 if options.trainer.use_cpu else torch.cuda.device_count()
    machines, size = _number("NNODES", 1), options.parallel.sequence_parallel_size
    count = _number("NPROC_PER_NODE", gpus or (size // machines if size % machines == 0 else size))
    if gpus and count * machines < size and "RDZV_ID" not in os.environ:
        raise UserError(
            f"sequence_parallel_size={size} needs {size} GPUs, but the job has {count * machines}. "
            "Lower it, or set use_cpu: true to rehearse on the CPU."
        )
    is_forced = as_boolean(os.environ.get("FORCE_TORCHRUN")) or "RDZV_ID" in os.environ
    needs_launcher = options.trainer.deepspeed or options.trainer.fsdp or gpus > 1
    if count * machines > 1 or is_forced or needs_launcher:
        return _run_ranks(command, arguments, count, on_cpu=not gpus)
    return None


def _run_ranks(command: str, arguments: list[str], count: int, *, on_cpu: bool) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(cores // count, 1) if on_cpu else 1))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SECONDS_TO_SAVE))
    flags = [f"--nproc_per_node={count}", *_rendezvous_flags(), "--module", "llamafactory_sp"]
    with tempfile.TemporaryDirectory() as reports, _silenced():
        os.environ[REPORTS_VARIABLE] = reports
        try:
            torchrun.run(torchrun.parse_args([*flags, command, *arguments]))
            return 0
        except ChildFailedError as error:
            status, message = 1, _cause_of_death(error)
        except SignalException as error:
            status, message = 128 + error.sigval, f"Stopped by {error.sigval.name}."
        except torch.distributed.DistError as error:
            raise UserError(
                f"The ranks could not meet: {first_line(error)} Check MASTER_ADDR and MASTER_PORT."
            ) from None
        finally:
            del os.environ[REPORTS_VARIABLE]
        if report := first_report(Path(reports)):
            _, status, message = report
    print(message, file=sys.stderr)
    return status


def _rendezvous_flags() -> list[str]:
    machines, address = _number("NNODES", 1), os.environ.get("MASTER_ADDR", "127.0.0.1")
    if machines > 1 and "MASTER_PORT" not in os.environ:
        raise UserError(f"NNODES={machines} needs MASTER_ADDR and MASTER_PORT, with the same values on every machine.")
    port = _number("MASTER_PORT", 0) or get_free_port()
    if "RDZV_ID" not in os.environ:
        node = _number("NODE_RANK", 0)
        return [f"--nnodes={machines}", f"--node_rank={node}", f"--master_addr={address}", f"--master_port={port}"]
    return [
        f"--nnodes={_number('MIN_NNODES', machines)}:{_number('MAX_NNODES', machines)}",
        f"--rdzv_id={os.environ['RDZV_ID']}",
        "--rdzv_backend=c10d",
        f"--rdzv_endpoint={address}:{port}",
        f"--max_restarts={_number('MAX_RESTARTS', 0)}",
        *([f"--local_addr={address}"] if address == "127.0.0.1" else []),
    ]


def _cause_of_death(error: ChildFailedError) -> str:
    """For ranks that left no report."""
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


def _number(variable: str, default: int) -> int:
    kind = Count if default else NonNegativeInt
    return read_value(f"The environment variable {variable}", os.environ.get(variable) or default, kind)
