"""Which ranks share a machine, and how fast ranks can send to each other."""

import math
import time
from itertools import pairwise

import torch

from llamafactory_sp.distributed.peers import Peers
from llamafactory_sp.distributed.world import World

_MESSAGE_SECONDS = 1e-3
"""A message takes this long at the expected speed, which is long beside the time to start it."""
_TRIES = 4
"""The first also connects the ranks."""
_LEAST_SHARE = 0.7
"""A link counts as having a speed if it reaches this share of it."""


def ranks_per_machine(world: World) -> int:
    """Return the largest number of consecutive ranks that always share a machine. All ranks call this together."""
    local_ranks = world.gather(world.local_rank)
    first_ranks = [rank for rank, (before, own) in enumerate(pairwise(local_ranks), start=1) if own != before + 1]
    return math.gcd(world.size, *first_ranks)


def confirmed_speed(expected: float, peers: Peers, hop: int, world: World) -> float:
    """Return the bytes a second at which all ranks can send `hop` peers ahead at once. They call this together.

    The result is `expected`, halved until the slowest rank reaches it. So the noise of a measurement seldom changes
    it, and two runs on one cluster make the same plans.
    """
    outgoing = torch.zeros(int(expected * _MESSAGE_SECONDS), dtype=torch.uint8, device=world.device)
    incoming = torch.empty_like(outgoing)
    seconds = []
    for _ in range(_TRIES):
        _finish_queued_work(world)
        world.barrier()
        start = time.perf_counter()
        wait = peers.shift(outgoing, incoming, hop)
        wait()
        _finish_queued_work(world)
        seconds.append(time.perf_counter() - start)
    measured = outgoing.nbytes / max(world.gather(min(seconds)))
    speed = expected
    while measured < _LEAST_SHARE * speed:
        speed /= 2
    return speed


def _finish_queued_work(world: World) -> None:
    if world.uses_gpu:
        torch.cuda.synchronize()
