"""End a command with one message and an exit status, however many ranks it has."""

import json
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch.distributed as dist

from llamafactory_sp.distributed.joining import meet_other_ranks
from llamafactory_sp.distributed.leaving import exit_at_once, leave_world
from llamafactory_sp.distributed.placement import is_first_rank, launched_local_rank
from llamafactory_sp.distributed.workers import end_with
from llamafactory_sp.errors import MISTAKE, RankError, Stopped, UserError
from llamafactory_sp.training.reporting.console import printable, set_up_logging

REPORTS_VARIABLE = "LLAMAFACTORY_SP_REPORTS"
"""Our launcher sets this to a folder where its ranks leave their final messages, for it to print last."""
LAUNCHER_VARIABLE = "LLAMAFACTORY_SP_LAUNCHER"
"""Our launcher sets this to its process id. If it is killed, its ranks end too, and free their GPUs."""


class ExitReport(NamedTuple):
    """What a failing rank leaves for the launcher."""

    time: float
    status: int
    message: str


def run_and_report(work: Callable[[], int]) -> int:
    """Call `work` and return its exit status. An error becomes one message, from one rank of each machine."""
    if LAUNCHER_VARIABLE in os.environ:
        end_with(int(os.environ[LAUNCHER_VARIABLE]))
    set_up_logging()
    if not is_first_rank():
        warnings.simplefilter("ignore")  # the first rank shows the same ones
    try:
        status = work()
    except RankError as error:
        _end_alone(MISTAKE, f"Error: {printable(str(error))}")
    except UserError as error:
        status = _end_together(MISTAKE, f"Error: {printable(str(error))}")
    except Stopped as stop:
        status = _end_together(stop.status, stop.message)
    except KeyboardInterrupt:
        _end_alone(128 + signal.SIGINT, "Interrupted." if launched_local_rank() == 0 else "")
    except Exception:
        if REPORTS_VARIABLE not in os.environ and not dist.is_initialized():
            raise
        _end_alone(1, f"Rank {os.environ.get('RANK', 0)} failed:\n{traceback.format_exc().strip()}")
    leave_world()
    return status


def first_report(folder: Path) -> ExitReport | None:
    """Return the earliest report, since later failures usually follow from it."""
    reports = [ExitReport(*json.loads(path.read_text())) for path in folder.glob("*.json")]
    return min(reports, default=None)


def _end_together(status: int, message: str) -> int:
    """End after an error that all ranks should have met."""
    is_local_first = launched_local_rank() == 0
    if is_local_first:
        _report(status, message)
    # A launcher kills every rank once one exits, so none may leave before the message is out.
    have_all_ended = meet_other_ranks(timedelta(seconds=60))
    if not have_all_ended and not is_local_first:
        _report(status, message)
    return status


def _end_alone(status: int, message: str) -> NoReturn:
    """End after an error on this rank alone, without waiting for the others."""
    if message:
        _report(status, message)
    if not dist.is_initialized():
        raise SystemExit(status)
    exit_at_once(status)


def _report(status: int, message: str) -> None:
    """Leave the message for our launcher, or print it if that is not possible."""
    folder = os.environ.get(REPORTS_VARIABLE)
    if folder:
        with suppress(OSError):  # the disk may be full
            draft = Path(folder, str(os.getpid()))
            draft.write_text(json.dumps(ExitReport(time.time(), status, message)))
            draft.rename(draft.with_suffix(".json"))
            return
    print(message, file=sys.stderr, flush=True)
