"""No process outlives the rank that started it."""

import multiprocessing
import os
import signal
import time

import psutil
import pytest

import llamafactory_sp
from llamafactory_sp.data.batching.loader import ShardDataset
from llamafactory_sp.data.samples.encoding import RowEncoder
from llamafactory_sp.data.stream import buffers
from llamafactory_sp.distributed.heartbeat import LOST_PEER
from llamafactory_sp.training.engines import zero_checkpoints
from tests.support.data import Prepared, chat, json_lines
from tests.support.failures import die, survivors
from tests.support.ranks import free_port
from tests.support.sweep import swept

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def options(run_options, tmp_path, monkeypatch):
    monkeypatch.setattr(buffers, "_CHARACTERS_A_WORKER", 1)
    (tmp_path / "rows.jsonl").write_text(json_lines(chat("Say", str(number)) for number in range(8)))
    data = {"dataset": str(tmp_path / "rows.jsonl"), "preprocessing_num_workers": 2, "preprocessing_batch_size": 2}
    return run_options | data | {"max_steps": 2}


class Trap:
    """A function that holds whichever process calls it."""

    def __init__(self):
        self._is_sprung = FORK.Event()

    def __call__(self, *args, **settings):
        self._is_sprung.set()
        time.sleep(300)

    def kill_once_sprung(self, process):
        """Return what the process had started."""
        try:
            assert self._is_sprung.wait(60)
            return psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()


def start_rank(options, rank, port):
    def train():
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
        llamafactory_sp.train(options)

    process = FORK.Process(target=train)
    process.start()
    return process


@pytest.mark.parametrize(
    ("settings", "owner", "method", "least_workers"),
    [
        ({}, RowEncoder, "__call__", 2),
        swept({"streaming": True}, RowEncoder, "__call__", 3),
        swept({"dataloader_num_workers": 1, "preprocessing_num_workers": 0}, ShardDataset, "__getitem__", 1),
    ],
    ids=["tokenising", "streaming", "loading"],
)
def test_a_killed_rank_takes_its_workers_and_its_peer_along(
    options, monkeypatch, settings, owner, method, least_workers
):
    trap = Trap()
    port = free_port()
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, trap)
        first = start_rank(options | settings, 0, port)
    peer = start_rank(options | settings, 1, port)
    try:
        workers = trap.kill_once_sprung(first)
        assert len(workers) >= least_workers
        assert survivors(workers) == []
        peer.join(30)
        assert peer.exitcode in (1, LOST_PEER)
    finally:
        peer.kill()


@pytest.mark.sweep
def test_the_workers_that_convert_a_zero_checkpoint_end_with_their_rank(monkeypatch, tmp_path):
    from deepspeed.checkpoint import ds_to_universal

    trap = Trap()
    monkeypatch.setattr(ds_to_universal, "_init_worker", trap)
    monkeypatch.setattr(ds_to_universal, "main", lambda _: ds_to_universal._do_parallel_work(abs, [1, 2], 2))
    rank = FORK.Process(target=zero_checkpoints._convert, args=(tmp_path, tmp_path / "scratch", "tag"))
    rank.start()
    workers = trap.kill_once_sprung(rank)
    assert workers
    assert survivors(workers) == []


def test_a_worker_that_is_killed_ends_the_others_with_a_clear_error(options, monkeypatch):
    def die_or_hang(encoder, rows):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as under a stream's reader
        if rows[0].number == 1:
            time.sleep(0.2)
            die()
        time.sleep(300)

    monkeypatch.setattr(RowEncoder, "__call__", die_or_hang)
    with pytest.raises(llamafactory_sp.UserError, match="One of the 2 tokenising processes has died"):
        Prepared(options)
