"""The most bytes that live tensors take in a real run on CPU ranks."""

import ctypes
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
from torch._C._profiler import _EventType

import llamafactory_sp
from llamafactory_sp.devices.hardware import CPU, Cluster
from llamafactory_sp.tools.plan import job_of
from llamafactory_sp.training import building
from llamafactory_sp.training.estimate.memory import Memory
from llamafactory_sp.training.loop import Loop
from llamafactory_sp.training.options import parse_options
from tests.support.models import token_rows
from tests.support.ranks import TIMEOUT, run_ranks

_LIBRARY = Path(torch.__file__).parent / "lib" / "libc10.so"
_LAUNCHERS_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def planned_peak(options, ranks):
    return Memory(job_of(parse_options(options), Cluster(card=CPU, ranks=ranks))).peak.total


def allocations(events):
    for event in events:
        if event.tag == _EventType.Allocation:
            yield event
        yield from allocations(event.children)


def highest_total(events):
    return max(event.extra_fields.total_allocated for event in allocations(events))


def measured_peak(options, ranks, read=highest_total, timeout=TIMEOUT):
    """Of the fullest rank, over two steps on fully labelled samples of `cutoff_len`."""
    packs = options["per_device_train_batch_size"] * options.get("gradient_accumulation_steps", 1) * ranks
    rows = token_rows(*[(options["cutoff_len"],) * 2] * 2 * packs)
    # As `train` does, one rank without an engine runs without a launcher, and so without DDP's buckets.
    is_alone = ranks == 1 and not (options.get("deepspeed") or options.get("fsdp"))
    unset = dict.fromkeys(_LAUNCHERS_VARIABLES if is_alone else ())
    with tempfile.TemporaryDirectory() as folder:
        options = options | {"output_dir": folder, "max_steps": 2, "save_strategy": "no", "share_prefixes": False}
        return max(run_ranks(ranks, lambda: _one_rank(options, rows, read), timeout=timeout, variables=lambda _: unset))


def _one_rank(options, rows, read):
    # The allocator then keeps its total from now on and in all threads, and not only where the profiler runs.
    ctypes.c_bool.in_dll(ctypes.CDLL(str(_LIBRARY)), "FLAGS_caffe2_report_cpu_memory_usage").value = True
    with open(os.devnull, "w") as sink:  # noqa: PTH123
        for stream in (1, 2):
            os.dup2(sink.fileno(), stream)
    profiler = torch.autograd.profiler.profile(profile_memory=True)
    profiling = ExitStack()
    prepare = building.prepare_for_training
    train = Loop.train

    # The peak may lie where the engine wraps the model, so the profile starts before that.
    def start_and_prepare(model, tokenizer, layout, *args):
        if layout.world.size == 1:  # its weights still lie in the mapped file, which the allocator cannot see
            for weight in model.parameters():
                weight.data = weight.data.clone()
        profiling.enter_context(profiler)
        return prepare(model, tokenizer, layout, *args)

    def train_and_stop(loop, packs):
        with profiling:
            return train(loop, packs)

    building.prepare_for_training = start_and_prepare
    Loop.train = train_and_stop
    llamafactory_sp.train(options, train_dataset=rows)
    return read(profiler.kineto_results.experimental_event_tree())
