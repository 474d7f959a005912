"""Kills runs at random, and checks that each still ends with the weights and the losses of an unbroken one.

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

RANKS, STEPS, KILLS_A_RUN, TIMEOUT = 2, 8, 10, 600
ROWS = token_rows(*((6 + number, 5) for number in range(5)))
COMMON = {"do_train": True, "template": "chatml", "sequence_parallel_size": RANKS, "per_device_train_batch_size": 1}
COMMON |= {"max_steps": STEPS, "save_steps": 1, "save_total_limit": 1, "logging_steps": 3, "learning_rate": 0.01}
COMMON |= {"disable_gradient_checkpointing": True, "cutoff_len": 128}
METHODS = {"full": {"finetuning_type": "full", "bf16": True}, "lora": {"finetuning_type": "lora", "lora_dropout": 0.1}}


class Launch:
    def __init__(self, options, log):
        self.folder, self._log, self._start = Path(options["output_dir"]), log, time.time()
        context, port = multiprocessing.get_context("fork"), free_port()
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
        """False if the run ends first, which it must do well."""
        while not condition():
            statuses = [rank.exitcode for rank in self.ranks]
            if any(statuses) or self.age() > TIMEOUT:
                self.kill(self.ranks, signal.SIGKILL)
                sys.exit(f"{self._log.read_text()[-4000:]}\nA run failed or hung, with the statuses {statuses}.")
            if None not in statuses:
                return False
            time.sleep(0.01)
        return True

    def kill(self, victims, number):
        """Like a launcher, which ends the other ranks a little later."""
        for rank in victims:
            if rank.is_alive():
                os.kill(rank.pid, number)
        victims[0].join(TIMEOUT)
        for rank in self.ranks:
            rank.join(0.5)
            rank.kill()
            rank.join()


def unbroken(options, log):
    """What it ends with, the seconds up to its first save, and those from one save to the next."""
    launch = Launch(options, log)
    launch.wait(launch.is_saving)
    start = launch.age()
    launch.wait(launch.is_past_last_checkpoint)
    step = (launch.age() - start) / STEPS
    launch.wait()
    return outcome(options), start, step


def outcome(options):
    folder = Path(options["output_dir"])
    (weights,) = folder.glob("*.safetensors")
    files = sorted(path.name for path in folder.iterdir() if not path.name.endswith("_results.json"))
    return {name: one.clone() for name, one in load_file(weights).items()}, logged(options, "loss"), files


def strike(launch, draws, start_seconds, step_seconds, *, is_last):
    """Where the kill fell, or None if the run ended before it. A run's last is aimed at the final save."""
    if is_last:
        trigger, span = launch.is_past_last_checkpoint, step_seconds / 3
    else:
        trigger, span = draws.choice([(lambda: True, start_seconds), *[(launch.is_saving, 1.2 * step_seconds)] * 2])
    delay, victims = draws.uniform(0, span), draws.choice([launch.ranks, *([rank] for rank in launch.ranks)])
    number = signal.SIGTERM if draws.random() < 0.1 else signal.SIGKILL
    if not launch.wait(trigger):
        return None
    moment = launch.age() + delay
    if not launch.wait(lambda: launch.age() > moment):
        return None
    place = "while saving a checkpoint" if launch.is_saving() else "while starting, resuming or training"
    place = "after the last checkpoint" if launch.is_past_last_checkpoint() else place
    launch.kill(victims, number)
    return f"{number.name} {place}"


def soak(kills, seed, scratch):
    weights_out.PART_BYTES = range(1, 2**15)  # as for a large model, all ranks write weights
    model = save_tiny_model(scratch / "model", "llama", num_hidden_layers=1)
    common = COMMON | {"model_name_or_path": model, "output_dir": scratch / "out"}
    draws, log, expected = random.Random(seed), scratch / "log", {}
    places, engines, runs = Counter(), Counter(), 0
    for engine, method in zip(cycle(ENGINES), cycle(METHODS)):
        if places.total() >= kills:
            break
        options = common | ENGINES[engine] | METHODS[method]
        if (engine, method) not in expected:
            expected[engine, method] = unbroken(options, log)
            shutil.rmtree(options["output_dir"])
        (weights, losses, files), *seconds = expected[engine, method]
        for left in reversed(range(min(KILLS_A_RUN, kills - places.total()))):
            if not (place := strike(Launch(options, log), draws, *seconds, is_last=not left)):
                break
            places[place] += 1
            engines[engine] += 1
        else:
            Launch(options, log).wait()
        our_weights, *ours = outcome(options)
        torch.testing.assert_close(our_weights, weights, rtol=0, atol=0)
        assert ours == [losses, files], f"{ours} in place of {[losses, files]}"
        shutil.rmtree(options["output_dir"])
        runs += 1
        print(f"{engine}, {method}: the same, bit for bit. {places.total()} kills so far.", flush=True)
    print(f"All {runs} runs ended like unbroken ones.")
    for name, count in (*sorted(places.items()), *engines.items()):
        print(f"{count:4} {name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory(prefix="llamafactory-sp-soak-") as folder:
        soak(**vars(parser.parse_args()), scratch=Path(folder))
