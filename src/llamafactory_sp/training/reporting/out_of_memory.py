"""What to say when a rank has run out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.batching.shards import Shard
from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.devices.hardware import GIB, Cluster
from llamafactory_sp.errors import RankError, first_line
from llamafactory_sp.training.estimate.fitting import job_of_run, suggestion
from llamafactory_sp.training.estimate.job import Job, as_yaml
from llamafactory_sp.training.estimate.memory import Memory
from llamafactory_sp.training.estimate.search import remedies
from llamafactory_sp.training.setup.layout import Layout


@contextmanager
def advising_on_memory(options: Options, layout: Layout, data: PreparedData, shards: list[Shard]) -> Iterator[None]:
    """Turn running out of memory in the block into a list of remedies. `shards` holds those in work at that time."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        held = max((shard.input_ids.shape[1] for shard in shards), default=0)
        when = f"while it held {held:,} tokens" if held else "before it held any tokens"
        lines = [f"Rank {layout.world.rank} ran out of memory {when}. Try, in this order:"]
        job = job_of_run(options, layout, data, Cluster.here(layout.world)) if options.trainer.do_train else None
        try:
            # A suggestion builds the model again, which ZeRO-3 must not take for one to shard.
            with layout.engine.loading_whole(layout.arguments):
                lines += _advice(job, options, layout, held_tokens=held > 0)
        except Exception as failure:  # a failed estimate must not hide the cause
            lines += _advice(None, options, layout, held_tokens=held > 0)
            lines.append(f"Memory cannot be estimated: {first_line(failure)}")
        raise RankError("\n".join(lines)) from None


def _advice(job: Job | None, options: Options, layout: Layout, *, held_tokens: bool) -> list[str]:
    steps = _steps(job, options, layout, held_tokens=held_tokens)
    lines = [f"  {place}. {step}" for place, step in enumerate(steps, 1)]
    if job:
        lines.append(f"The figures are estimated peaks, each after the steps before it. Now it is {_peak(job)}.")
        if not Memory(job).fits:
            lines += suggestion(job)
    return lines


def _steps(job: Job | None, options: Options, layout: Layout, *, held_tokens: bool) -> Iterator[str]:
    trainer = options.trainer
    budget = layout.recomputation.budget
    if held_tokens and budget and budget.bytes and options.model.activation_budget_gib is None:
        yield f"an activation_budget_gib below {budget.bytes / GIB:.3g}, or 0"
    if held_tokens and trainer.per_device_eval_batch_size > 1 and trainer.evaluates:
        yield "per_device_eval_batch_size: 1"
    for changes, after in remedies(job, for_activations=held_tokens) if job else ():
        yield f"{' with '.join(as_yaml(changes))} ({_peak(after)})"
    if job and job.holds_reference:
        yield "streaming: false, which frees the reference model before training"
    if not job:
        yield "a larger sequence_parallel_size, tiled_mlp: true, or an engine that shards the weights"
    yield f"more ranks, or a cutoff_len below {options.data.cutoff_len}"


def _peak(job: Job) -> str:
    return f"{Memory(job).peak.total / GIB:,.1f} GiB"
