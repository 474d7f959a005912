"""Ending every rank soon after one dies. NCCL would wait for the dead one until its timeout."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import torch
import torch.distributed as dist

from llamafactory_sp.distributed.leaving import abandon_world
from llamafactory_sp.distributed.world import World, gloo_group
from llamafactory_sp.errors import RankError, Stopped, UserError

LOST_PEER = 3
"""The exit status of a rank that ends only because another did."""
_INTERVAL_SECONDS = 1.0


class _State(IntEnum):
    RUNNING = 0
    FINISHED = 1
    FAILED = 2


@contextmanager
def heartbeat(world: World) -> Iterator[None]:
    """Watch the other ranks during the block, and end this process if one of them dies or fails on its own."""
    if world.size == 1:
        yield
        return
    thread = _HeartbeatThread(world)
    thread.start()
    state = _State.FAILED
    try:
        yield
        state = _State.FINISHED
    except (UserError, Stopped) as error:
        if not isinstance(error, RankError):  # every rank raises the other kinds, so none is left waiting
            state = _State.FINISHED
        raise
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error):
            # Another rank has probably died. The thread then ends this process, without a needless traceback.
            thread.join(4 * _INTERVAL_SECONDS)
        raise
    finally:
        if state == _State.FAILED:
            abandon_world()
        thread.end(state)


class _HeartbeatThread(threading.Thread):
    """Exchanges the ranks' states once a second, over a gloo group of its own."""

    def __init__(self, world: World) -> None:
        super().__init__(daemon=True)
        self._rank = world.rank
        self._group = gloo_group(world.timeout)
        self._state = _State.RUNNING
        self._has_ended = threading.Event()

    def end(self, state: _State) -> None:
        """Tell the other ranks how this one has ended, and wait for the thread to finish."""
        self._state = state
        self._has_ended.set()
        self.join()

    def run(self) -> None:
        if self._all_ranks_finish():
            return
        # The rank at fault gets time to report, and this one gets time to fail for a cause of its own.
        if not self._has_ended.wait(_INTERVAL_SECONDS):
            print(f"Rank {self._rank} stops, as another rank has died.", file=sys.stderr, flush=True)
            os._exit(LOST_PEER)

    def _all_ranks_finish(self) -> bool:
        """Wait until every rank has finished. Return False as soon as one has failed or died."""
        while True:
            self._has_ended.wait(_INTERVAL_SECONDS)
            ranks_in_state = torch.zeros(len(_State), dtype=torch.int32)
            ranks_in_state[self._state] = 1
            try:
                dist.all_reduce(ranks_in_state, group=self._group)
            except RuntimeError:  # a peer has closed its connection
                return False
            if ranks_in_state[_State.FAILED]:
                return False
            if not ranks_in_state[_State.RUNNING]:
                return True
