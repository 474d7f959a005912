"""Running the real commands, each in a session of its own so that nothing outlives a test."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
TRAIN_SCRIPT = ROOT / "src" / "train.py"
TIMEOUT = 200


@contextmanager
def started(program, *arguments, cwd=None, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command = [Path(sys.executable).parent / program, *map(str, arguments)]
    process = subprocess.Popen(
        command,
        cwd=cwd,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in (*psutil.Process(process.pid).children(recursive=True), process):
                member.send_signal(signal.SIGKILL)
        process.wait()
        process.stdout.close()


def finish(process, status=0):
    """Its output. Reading to the end also shows that no child is left holding the pipe."""
    output, _ = process.communicate(timeout=TIMEOUT)
    assert process.returncode == status, output[-3000:]
    return output


def run_command(*command, status=0, **settings):
    with started(*command, **settings) as process:
        return finish(process, status)
