"""A rank's host memory under FSDP2 while it loads, saves and resumes, against loading with stock transformers.

The model is a random Qwen3-MoE of 2.1 GB in float32, stored expert by expert, and trains in full with AdamW. On the CPU
a rank's share lies in host memory too. Each figure is the kernel's count of the peak resident memory, mapped files
included, above what the process held before loading. The files take 13 GB in the temporary folder.
"""

import ctypes
import os
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

# Ranks are forked from this process, and neither CUDA nor a pool of threads survives a fork.
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import llamafactory_sp
from llamafactory_sp.training import run
from llamafactory_sp.training.checkpoints.saving import Checkpointer
from tests.support.models import save_tiny_model, token_rows
from tests.support.ranks import run_ranks

RANKS = 4
SHAPE = {"num_hidden_layers": 5, "hidden_size": 1024, "num_experts": 64, "moe_intermediate_size": 512}
SHAPE |= {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 64, "initializer_range": 0.02}
OPTIONS = {"do_train": True, "finetuning_type": "full", "template": "chatml", "per_device_train_batch_size": 1}
OPTIONS |= {"fsdp": True, "max_steps": 1, "save_steps": 1, "disable_gradient_checkpointing": True}
OPTIONS |= {"expert_parallel_size": 2}  # so that a shard is some rows of some experts
COPIES_OF_SHARE = {"loading": 1, "saving a checkpoint": 3, "saving the model": 3, "resuming": 3}
"""After the first step, AdamW holds two more values for each weight."""
M_MMAP_THRESHOLD = -3
MIB = 2**20


class Resumed(BaseException):
    pass


class Peaks(dict):
    """The peak of each phase in MiB, above the resident memory before the first."""

    start = None

    def watching(self, phase, function):
        def call(*args, **settings):
            self.start = self.start or status_mib("VmRSS")
            Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
            result = function(*args, **settings)
            self[phase] = status_mib("VmHWM") - self.start
            if phase == "resuming":
                raise Resumed
            return result

        return call


def status_mib(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def quietly(function, *args):
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 65536)  # so that freed tensors go back to the system
    with Path(os.devnull).open("w") as sink:
        for stream in (1, 2):
            os.dup2(sink.fileno(), stream)
    return function(*args)


def train(options, first_phase):
    peaks = Peaks()
    run.build_loop = peaks.watching(first_phase, run.build_loop)
    Checkpointer.save = peaks.watching("saving a checkpoint", Checkpointer.save)
    Checkpointer.save_model = peaks.watching("saving the model", Checkpointer.save_model)
    with suppress(Resumed):
        llamafactory_sp.train(options, train_dataset=token_rows(*[(4, 2)] * RANKS))
    return dict(peaks)


def load_stock(folder):
    peaks = Peaks()
    peaks.watching("loading", AutoModelForCausalLM.from_pretrained)(folder)
    return peaks["loading"]


def measure(base, output):
    run_ranks(1, lambda: quietly(lambda: save_tiny_model(base, "qwen3_moe", **SHAPE)), timeout=600)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base))
    sizes = [weight.nbytes / MIB for weight in model.parameters()]
    print(f"The model takes {sum(sizes):.0f} MiB, and its largest tensor {max(sizes):.0f}.", flush=True)
    (stock,) = run_ranks(1, lambda: quietly(load_stock, base), timeout=600)
    print(f"Stock from_pretrained peaks at {stock:.0f} MiB.", flush=True)

    options = OPTIONS | {"model_name_or_path": base, "output_dir": output}
    is_within_bounds = True
    for first_phase in ("loading", "resuming"):
        ranks = run_ranks(RANKS, lambda phase=first_phase: quietly(train, options, phase), timeout=600)
        for phase in ranks[0]:
            peak = max(peaks[phase] for peaks in ranks)
            share = COPIES_OF_SHARE[phase] * sum(sizes) / RANKS
            print(f"{phase}: the fullest rank peaks at {peak:.0f} MiB, {peak - share:.0f} above its share", flush=True)
            is_within_bounds &= peak < share + max(sizes)
    return is_within_bounds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as base, tempfile.TemporaryDirectory() as output:
        if not measure(base, output):
            sys.exit("A rank held more than its share and the largest tensor.")
