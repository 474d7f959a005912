"""A process that has the traced card installed and the libraries imported, and forks for each job.

The card changes a process for good, and must come before the libraries, which remember what devices they found.
"""

import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import traceback
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path

ROOT = Path(__file__).parents[3]
TIMEOUT = 280


class TraceFailed(AssertionError):
    pass


def on_the_card(function, *args, timeout=TIMEOUT):
    """Returns `function(card, *args)`, from a new process. The function must be importable by its name."""
    connection = _server()
    connection.send_bytes(pickle.dumps((function, args)))
    connection.send(timeout)
    try:
        result, failure = connection.recv()
    except BaseException:
        _server.cache_clear()  # or the next job would get this one's answer
        raise
    if failure:
        raise TraceFailed(failure)
    return result


@cache
def _server():
    """It ends when its connection closes."""
    ours, theirs = multiprocessing.Pipe()
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cuda", "OMP_NUM_THREADS": "1"}
    # The card must be installed before this package's own imports reach transformers.
    command = [sys.executable, "-c", f"from tests.support.traced.server import serve; serve({theirs.fileno()})"]
    subprocess.Popen(command, cwd=ROOT, env=environment, pass_fds=[theirs.fileno()])
    theirs.close()
    return ours


def serve(descriptor):
    from tests.support.traced import cuda

    card = cuda.install()
    from tests.support.traced import product

    product.install(card)
    gc.freeze()
    connection = Connection(descriptor)
    while True:
        try:
            job = connection.recv_bytes()
        except EOFError:
            return
        connection.send(_in_a_fork(card, job, connection.recv()))


def _in_a_fork(card, job, timeout):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(card, job, sender))
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(timeout) else (None, f"The trace took over {timeout} s.")
    except EOFError:
        return None, "The traced process died."
    finally:
        process.kill()
        process.join()


def _work(card, job, sender):
    try:
        function, args = pickle.loads(job)
        sender.send((function(card, *args), None))
    except BaseException:
        sender.send((None, traceback.format_exc()))
