"""The memory that a rank needs on top of training's, to save a checkpoint and to resume. Arguments name engines."""

import ctypes
import os
import re
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

# Ranks are forked from this process, and neither CUDA nor a pool of threads survives a fork.
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

import llamafactory_sp
from llamafactory_sp.training.checkpoints.saving import Checkpointer
from tests.support.engines import ENGINES
from tests.support.models import save_tiny_model, token_rows
from tests.support.ranks import run_ranks

SHAPE = {"num_hidden_layers": 16, "hidden_size": 384, "intermediate_size": 1024, "head_dim": 64}
SHAPE |= {"num_attention_heads": 6, "num_key_value_heads": 2, "initializer_range": 0.02}
OPTIONS = {"do_train": True, "finetuning_type": "full", "template": "chatml", "per_device_train_batch_size": 1}
OPTIONS |= {"max_steps": 1, "save_steps": 1, "disable_gradient_checkpointing": True}
WATCHED = {
    "saving": [(Checkpointer, "save")],
    "resuming": [(Checkpointer, "resume")],
}
M_MMAP_THRESHOLD = -3


def own_mib():
    """Without mapped files, which a machine's ranks share and the system can drop."""
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def watched(function, extra, phase):
    """Notes the peak above what is held before or after, since a resumed optimizer stays."""

    def call(*args, **settings):
        readings, is_done = [own_mib()], threading.Event()

        def read():
            while not is_done.wait(0.005):
                readings.append(own_mib())

        (reader := threading.Thread(target=read, daemon=True)).start()
        function(*args, **settings)
        is_done.set()
        reader.join()
        extra[phase] = max(extra[phase], max(readings) - max(readings[0], own_mib()))

    return call


def one_rank(options):
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 65536)  # so that freed tensors go back to the system
    with open(os.devnull, "w") as sink:  # noqa: PTH123
        for stream in (1, 2):
            os.dup2(sink.fileno(), stream)
    extra = Counter()
    for phase, places in WATCHED.items():
        for owner, name in places:
            setattr(owner, name, watched(getattr(owner, name), extra, phase))
    llamafactory_sp.train(options, train_dataset=token_rows(*[(4, 2)] * 4))
    return extra


def measure(model, engine, ranks):
    with tempfile.TemporaryDirectory() as folder:
        options = OPTIONS | ENGINES[engine] | {"model_name_or_path": model, "output_dir": folder}
        runs = {phase: run_ranks(ranks, lambda: one_rank(options), timeout=600) for phase in WATCHED}
    return {phase: [extra[phase] for extra in run] for phase, run in runs.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as base:
        size = (Path(save_tiny_model(base, "llama", **SHAPE)) / "model.safetensors").stat().st_size / 2**20
        print(f"The fullest rank's extra memory, against the model's {size:.0f} MiB:", flush=True)
        for engine in sys.argv[1:] or ("ddp", "zero2", "zero3", "fsdp2"):
            for ranks in (1, 2, 4):
                found = measure(base, engine, ranks).items()
                figures = (f"{phase} {max(extras):.0f} MiB, {max(extras) / size:.2f}x" for phase, extras in found)
                print(f"{engine}, {ranks} ranks: {'; '.join(figures)}", flush=True)
