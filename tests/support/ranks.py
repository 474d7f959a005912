"""Running a function as the ranks of a job: in forked processes over gloo, or in threads of this process."""

import gc
import multiprocessing
import os
import pickle
import queue
import socket
import threading
import time
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
from tqdm import tqdm

import llamafactory_sp.training.run  # noqa: F401 (imported once here, so that forked ranks need not)
from llamafactory_sp.distributed.joining import join_world

TIMEOUT = 120

# Forked ranks would share tqdm's default lock, and one that is killed while it prints would hold it for ever.
tqdm.set_lock(threading.RLock())


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def run_ranks(size, function, *, ranks_per_machine=None, timeout=TIMEOUT, start="fork", variables=lambda rank: {}):
    """Each rank's result. A rank sees what torchrun would set, and joins the others itself.

    `variables` adds to that, or takes a name away with None.
    """
    context, port, local_size = multiprocessing.get_context(start), free_port(), ranks_per_machine or size
    receivers, processes = {}, []
    for rank in range(size):
        environment = {
            "RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_RANK": rank % local_size,
            "LOCAL_WORLD_SIZE": local_size,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
        } | variables(rank)
        receiver, sender = context.Pipe(duplex=False)
        processes.append(context.Process(target=_rank_main, args=(function, environment, sender)))
        processes[-1].start()
        sender.close()
        receivers[receiver] = rank
    try:
        return _collect(receivers, time.monotonic() + timeout)
    finally:
        for process in processes:
            process.kill()
            process.join()


def run_ranks_on_gpus(size, function):
    """In new processes, as CUDA survives no fork. With too few cards they share one. With none, it is a rehearsal."""
    gpus = torch.cuda.device_count()

    def variables(rank):
        # NCCL refuses two ranks on one card unless it takes them for two machines, which then talk over sockets.
        sharing = {"NCCL_HOSTID": f"rank-{rank}", "NCCL_IB_DISABLE": 1, "NCCL_MAX_NCHANNELS": 1}
        loopback = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        return loopback | (sharing if gpus < size else {})

    per_machine = 1 if gpus < size else size
    return run_ranks(
        size, function, ranks_per_machine=per_machine, timeout=2 * TIMEOUT, start="spawn", variables=variables
    )


def run_group(size, function, timeout=TIMEOUT, ulysses_size=1):
    """Calls `function(group)` on the ranks of one group."""
    return run_ranks(size, lambda: function(join_cpu_world().form_groups(size, ulysses_size)), timeout=timeout)


def join_cpu_world():
    return join_world(use_cpu=True, timeout=timedelta(seconds=TIMEOUT))


def this_rank():
    return int(os.environ["RANK"])


class RankDied(AssertionError):
    pass


def _rank_main(function, environment, sender):
    gc.freeze()  # or each collection would walk, and so copy, all that the fork inherited
    os.environ |= {name: str(value) for name, value in environment.items() if value is not None}
    try:
        # By value: multiprocessing would send tensors through shared memory that dies with this process.
        outcome = pickle.dumps((function(), None))
    except BaseException:
        outcome = pickle.dumps((None, traceback.format_exc(chain=False)))
    sender.send_bytes(outcome)
    time.sleep(TIMEOUT)  # leaving now would cut off the ranks that are still working


def _collect(receivers, deadline):
    results = {}
    while receivers:
        ready = wait(receivers, max(deadline - time.monotonic(), 0))
        assert ready, f"ranks {sorted(receivers.values())} hang"
        for receiver in ready:
            rank = receivers.pop(receiver)
            try:
                results[rank], failure = pickle.loads(receiver.recv_bytes())
            except EOFError:
                raise RankDied(f"rank {rank} died") from None
            if failure:
                pytest.fail(f"rank {rank} failed:\n{failure[-1500:]}", pytrace=False)
    return [results[rank] for rank in sorted(results)]


class _ThreadTransport:
    """Like NCCL, it takes contiguous tensors only and matches transfers by the order in which they were posted."""

    def __init__(self, rank, queues):
        self._rank, self._queues = rank, queues
        self._posted, self._received = Counter(), defaultdict(list)

    def shift(self, outgoing, incoming, hop):
        assert outgoing.is_contiguous()
        assert incoming.is_contiguous()
        size = len(self._queues)
        source = (self._rank - hop) % size
        sent = outgoing.clone()
        self._queues[self._rank][(self._rank + hop) % size].put(sent)
        number, received = self._posted[source], self._received[source]
        self._posted[source] += 1
        incoming.fill_(torch.nan)  # a real transfer may write into it from now on

        def wait():
            while len(received) <= number:
                received.append(self._queues[source][self._rank].get(timeout=TIMEOUT / 4))
            assert torch.equal(outgoing, sent), "it was written into during its transfer"
            assert (received[number].shape, received[number].dtype) == (incoming.shape, incoming.dtype)
            incoming.copy_(received[number])

        return wait


def run_virtual_ranks(size, function):
    """Calls `function(rank, transport)` in a thread for each rank, so that one device can play a whole group."""
    queues = [[queue.SimpleQueue() for _ in range(size)] for _ in range(size)]
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(function, range(size), [_ThreadTransport(rank, queues) for rank in range(size)]))
