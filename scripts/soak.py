"""Kill runs at random, and check that each still ends with the weights and the losses of an unbroken one.

    python -m scripts.soak [--kills 100] [--seed 0]

The seed decides engines, victims and moments, but how far a run has come by then depends on the machine.
"""

import argparse
import gc
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

# Ranks are forked from this process, and neither CUDA nor a pool of threads survives a fork.
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

import torch
from safetensors.torch import load_file

import llamafactory_sp
from llamafactory_sp.training.checkpoints import weights_out
from llamafactory_sp.training.checkpoints.record import RECORD, UNFINISHED
from tests.support.engines import ENGINES
from tests.support.models import save_tiny_model, token_rows
from tests.support.ranks import free_port
from tests.support.training import logged

RANKS = 2
STEPS = 8
KILLS_A_RUN = 10
TIMEOUT = 600
ROWS = token_rows(*((6 + number, 5) for number in range(5)))
COMMON = {
    "do_train": True,
    "template": "chatml",
    "sequence_parallel_size": RANKS,
    "per_device_train_batch_size": 1,
    "max_steps": STEPS,
    "save_steps": 1,
    "save_total_limit": 1,
    "logging_steps": 3,
    "learning_rate": 0.01,
    "disable_gradient_checkpointing": True,
    "cutoff_len": 128,
}
METHODS = {"full": {"finetuning_type": "full", "bf16": True}, "lora": {"finetuning_type": "lora", "lora_dropout": 0.1}}


class Outcome(NamedTuple):
    """What a finished run leaves."""

    weights: dict[str, torch.Tensor]
    losses: list[float]
    files: list[str]


class Timing(NamedTuple):
    """The seconds up to an unbroken run's first save, and from one save to the next."""

    start: float
    step: float


class Launch:
    """One start of a run, with a forked process for each rank."""

    def __init__(self, options, log):
        self.folder = Path(options["output_dir"])
        self._log = log
        self._start = time.time()
        context = multiprocessing.get_context("fork")
        port = free_port()
        self.ranks = [context.Process(target=self._train, args=(options, rank, port)) for rank in range(RANKS)]
        for rank in self.ranks:
            rank.start()

    def _train(self, options, rank, port):
        gc.freeze()
        with self._log.open("a") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": RANKS, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        os.environ |= {name: str(value) for name, value in place.items()}
        llamafactory_sp.train(options, train_dataset=ROWS)

    def age(self):
        return time.time() - self._start

    def is_saving(self):
        try:
            markers = self.folder.glob(f"checkpoint-*/{UNFINISHED}")
            return any(marker.stat().st_mtime > self._start for marker in markers)
        except FileNotFoundError:
            return False

    def is_past_last_checkpoint(self):
        return (self.folder / f"checkpoint-{STEPS}" / RECORD).exists()

    def wait(self, condition=lambda: False):
        """Wait for the condition. Return False if the run succeeds first, and exit if it fails."""
        while not condition():
            statuses = [rank.exitcode for rank in self.ranks]
            if any(statuses) or self.age() > TIMEOUT:
                self.kill(self.ranks, signal.SIGKILL)
                sys.exit(f"{self._log.read_text()[-4000:]}\nA run failed or hung, with the statuses {statuses}.")
            if None not in statuses:
                return False
            time.sleep(0.01)
        return True

    def kill(self, victims, signal_number):
        """Signal the victims, and then end the other ranks a little later, as a launcher does."""
        for rank in victims:
            if rank.is_alive():
                os.kill(rank.pid, signal_number)
        victims[0].join(TIMEOUT)
        for rank in self.ranks:
            rank.join(0.5)
            rank.kill()
            rank.join()


def run_unbroken(options, log):
    """Run without a kill, and return the outcome and the timing."""
    launch = Launch(options, log)
    launch.wait(launch.is_saving)
    start = launch.age()
    launch.wait(launch.is_past_last_checkpoint)
    step = (launch.age() - start) / STEPS
    launch.wait()
    return read_outcome(options), Timing(start, step)


def read_outcome(options):
    folder = Path(options["output_dir"])
    (weights_file,) = folder.glob("*.safetensors")
    weights = {name: weight.clone() for name, weight in load_file(weights_file).items()}
    files = sorted(path.name for path in folder.iterdir() if not path.name.endswith("_results.json"))
    return Outcome(weights, logged(options, "loss"), files)


def kill_at_random(launch, rng, timing, *, is_last):
    """Kill one rank or all at a random moment. Say where the kill fell, or return None if the run ended before it."""
    if is_last:  # aim at the final save
        trigger = launch.is_past_last_checkpoint
        longest_delay = timing.step / 3
    else:
        while_starting = (lambda: True, timing.start)
        after_a_save_begins = (launch.is_saving, 1.2 * timing.step)
        trigger, longest_delay = rng.choice([while_starting, after_a_save_begins, after_a_save_begins])
    delay = rng.uniform(0, longest_delay)
    single_ranks = [[rank] for rank in launch.ranks]
    victims = rng.choice([launch.ranks, *single_ranks])
    kill_signal = signal.SIGTERM if rng.random() < 0.1 else signal.SIGKILL

    if not launch.wait(trigger):
        return None
    moment = launch.age() + delay
    if not launch.wait(lambda: launch.age() > moment):
        return None
    if launch.is_past_last_checkpoint():
        phase = "after the last checkpoint"
    elif launch.is_saving():
        phase = "while saving a checkpoint"
    else:
        phase = "while starting, resuming or training"
    launch.kill(victims, kill_signal)
    return f"{kill_signal.name} {phase}"


def run_with_kills(options, log, rng, timing, kills):
    """Start a run again after each of up to `kills` kills, until it ends. Return where the kills fell."""
    phases = []
    for index in range(kills):
        phase = kill_at_random(Launch(options, log), rng, timing, is_last=index == kills - 1)
        if phase is None:
            return phases
        phases.append(phase)
    Launch(options, log).wait()
    return phases


def soak(kills, seed, scratch):
    weights_out.PART_BYTES = range(1, 2**15)  # as for a large model, all ranks write weights
    model = save_tiny_model(scratch / "model", "llama", num_hidden_layers=1)
    common = COMMON | {"model_name_or_path": model, "output_dir": scratch / "out"}
    rng = random.Random(seed)
    log = scratch / "log"
    unbroken_runs = {}
    kills_by_phase = Counter()
    kills_by_engine = Counter()
    runs = 0
    for engine, method in zip(cycle(ENGINES), cycle(METHODS)):
        if kills_by_phase.total() >= kills:
            break
        options = common | ENGINES[engine] | METHODS[method]
        if (engine, method) not in unbroken_runs:
            unbroken_runs[engine, method] = run_unbroken(options, log)
            shutil.rmtree(options["output_dir"])
        expected, timing = unbroken_runs[engine, method]

        for phase in run_with_kills(options, log, rng, timing, min(KILLS_A_RUN, kills - kills_by_phase.total())):
            kills_by_phase[phase] += 1
            kills_by_engine[engine] += 1
        found = read_outcome(options)
        torch.testing.assert_close(found.weights, expected.weights, rtol=0, atol=0)
        assert found.losses == expected.losses, f"{found.losses} in place of {expected.losses}"
        assert found.files == expected.files, f"{found.files} in place of {expected.files}"
        shutil.rmtree(options["output_dir"])
        runs += 1
        print(f"{engine}, {method}: the same, bit for bit. {kills_by_phase.total()} kills so far.", flush=True)
    print(f"All {runs} runs ended like unbroken ones.")
    for name, count in (*sorted(kills_by_phase.items()), *kills_by_engine.items()):
        print(f"{count:4} {name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory(prefix="llamafactory-sp-soak-") as folder:
        soak(**vars(parser.parse_args()), scratch=Path(folder))
