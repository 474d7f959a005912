"""Ending every rank soon after one dies. NCCL would wait for the dead one until its timeout."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from llamafactory_sp.distributed.leaving import abandon_world
from llamafactory_sp.distributed.world import World, gloo_group
from llamafactory_sp.errors import RankError, Stopped, UserError

LOST_PEER = 3
"""The exit status of a rank that ends only because another did."""
_RUNNING, _FINISHED, _FAILED = range(3)
_INTERVAL = 1.0


@contextmanager
def heartbeat(world: World) -> Iterator[None]:
    if world.size == 1:
        yield
        return
    beat = _Beat(world)
    beat.start()
    state = _FAILED
    try:
        yield
        state = _FINISHED
    except (UserError, Stopped) as error:
        state = _FAILED if isinstance(error, RankError) else _FINISHED
        raise
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error):
            beat.join(4 * _INTERVAL)  # probably the echo of another rank's death, which needs no traceback
        raise
    finally:
        if state == _FAILED:
            abandon_world()
        beat.end(state)


class _Beat(threading.Thread):
    def __init__(self, world: World) -> None:
        super().__init__(daemon=True)
        self._rank, self._group = world.rank, gloo_group(world.timeout)
        self._state, self._wake = _RUNNING, threading.Event()

    def end(self, state: int) -> None:
        self._state = state
        self._wake.set()
        self.join()

    def run(self) -> None:
        try:
            while True:
                self._wake.wait(_INTERVAL)
                state = self._state
                states = torch.tensor([state == kind for kind in (_RUNNING, _FINISHED, _FAILED)], dtype=torch.int32)
                dist.all_reduce(states, group=self._group)
                if states[_FAILED] or not states[_RUNNING]:
                    break
            if not states[_FAILED]:
                return
        except RuntimeError:
            pass
        # The rank at fault gets time to report, and this one time to fail for a cause of its own.
        if not self._wake.wait(_INTERVAL):
            print(f"Rank {self._rank} stops, as another rank has died.", file=sys.stderr, flush=True)
            os._exit(LOST_PEER)
