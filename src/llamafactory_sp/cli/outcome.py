"""How a command ends: with one message and an exit status."""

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
from typing import NoReturn

import torch.distributed as dist

from llamafactory_sp.distributed.joining import meet_other_ranks
from llamafactory_sp.distributed.leaving import exit_at_once, leave_world
from llamafactory_sp.distributed.placement import is_first_rank, launched_local_rank
from llamafactory_sp.distributed.workers import end_with
from llamafactory_sp.errors import MISTAKE, RankError, Stopped, UserError
from llamafactory_sp.training.reporting.console import printable, set_up_logging

REPORTS_VARIABLE = "LLAMAFACTORY_SP_REPORTS"
"""Set by our launcher to a folder. Its ranks leave their last words there, for it to print after all else."""
LAUNCHER_VARIABLE = "LLAMAFACTORY_SP_LAUNCHER"
"""Set by our launcher to its process id. If it is killed, its ranks end too, and free their GPUs."""


def run_and_report(work: Callable[[], int]) -> int:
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


def first_report(folder: Path) -> tuple[float, int, str] | None:
    """Its time, status and message."""
    return min((tuple(json.loads(path.read_text())) for path in folder.glob("*.json")), default=None)


def _end_together(status: int, message: str) -> int:
    speaks = launched_local_rank() == 0
    if speaks:
        _say(status, message)
    # A launcher kills every rank once one exits, so none may leave before the message is out.
    if not meet_other_ranks(timedelta(seconds=60)) and not speaks:
        _say(status, message)
    return status


def _end_alone(status: int, message: str) -> NoReturn:
    if message:
        _say(status, message)
    if not dist.is_initialized():
        raise SystemExit(status)
    exit_at_once(status)


def _say(status: int, message: str) -> None:
    if folder := os.environ.get(REPORTS_VARIABLE):
        with suppress(OSError):  # the disk may be full
            draft = Path(folder, str(os.getpid()))
            draft.write_text(json.dumps((time.time(), status, message)))
            draft.rename(draft.with_suffix(".json"))
            return
    print(message, file=sys.stderr, flush=True)
