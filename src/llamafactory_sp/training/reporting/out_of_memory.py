"""What to say when a run is likely to run out of memory, and when a rank has."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.packing import Packs
from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.data.shards import Shard
from llamafactory_sp.distributed.placement import number
from llamafactory_sp.errors import RankError, first_line
from llamafactory_sp.training.planning.hardware import GIB, Cluster
from llamafactory_sp.training.planning.job import Job, as_yaml
from llamafactory_sp.training.planning.memory import Memory
from llamafactory_sp.training.planning.search import fastest, remedies
from llamafactory_sp.training.planning.skeleton import skeleton_of
from llamafactory_sp.training.planning.workload import EqualSamples, PackedData
from llamafactory_sp.training.setup.layout import Layout

logger = logging.getLogger(__name__)

_FAR_OVER = 1.1
"""Times the card's whole memory, which is beyond the estimate's known error."""


def warn_if_far_over(options: Options, layout: Layout, data: PreparedData) -> None:
    if not (layout.world.uses_gpu and layout.world.rank == 0 and (job := _job(options, layout, data))):
        return
    peak, card = Memory(job).peak.total / GIB, job.cluster.card
    if peak > _FAR_OVER * card.gib:
        samples = "its longest packs" if isinstance(job.workload, PackedData) else "samples of cutoff_len"
        finding = f"This run needs an estimated {peak:,.1f} GiB for {samples}, and a card has {card.gib:.1f}."
        logger.warning("%s", "\n".join([finding, *_suggestion(job)]))


@contextmanager
def advising_on_memory(options: Options, layout: Layout, data: PreparedData, shards: list[Shard]) -> Iterator[None]:
    """`shards` holds those in work when the error comes."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        held = max((shard.input_ids.shape[1] for shard in shards), default=0)
        when = f"while it held {held:,} tokens" if held else "before it held any tokens"
        job = _job(options, layout, data)
        advice = _advice(job, options, layout, held_tokens=held > 0)
        lines = [f"Rank {layout.world.rank} ran out of memory {when}. Try, in this order:"]
        lines += [f"  {place}. {line}" for place, line in enumerate(advice, 1)]
        if job:
            lines.append(f"The figures are estimated peaks, each after the steps before it. Now it is {_peak(job)}.")
            lines += () if Memory(job).fits else _suggestion(job)
        raise RankError("\n".join(lines)) from None


def _job(options: Options, layout: Layout, data: PreparedData) -> Job | None:
    """None if there is no training to estimate. No rank needs another for this."""
    if not options.trainer.do_train:
        return None
    try:
        with layout.engine.loading_whole(layout.arguments):
            model = skeleton_of(layout.description.config, options)
    except Exception as error:  # the code of an unknown model may raise anything, and an estimate must stop no run
        logger.info("Memory cannot be estimated: %s", first_line(error))
        return None
    packs, world = data.train, layout.world
    workload = PackedData(packs, layout.builder) if isinstance(packs, Packs) else EqualSamples.under(options)
    cluster = Cluster.here(world.device, world.size, number("LOCAL_WORLD_SIZE", 1))
    return Job(options=options, model=model, workload=workload, cluster=cluster, support=layout.support)


def _advice(job: Job | None, options: Options, layout: Layout, *, held_tokens: bool) -> Iterator[str]:
    trainer, budget, preference = options.trainer, layout.recomputation.budget, options.preference
    if held_tokens and budget and budget.bytes and options.model.activation_budget_gib is None:
        yield f"an activation_budget_gib below {budget.bytes / GIB:.3g}, or 0"
    if held_tokens and trainer.per_device_eval_batch_size > 1 and trainer.evaluates:
        yield "per_device_eval_batch_size: 1"
    for changes, after in remedies(job, for_activations=held_tokens) if job else ():
        yield f"{' with '.join(as_yaml(changes))} ({_peak(after)})"
    holds_two = preference.needs_reference and (preference.ref_model or options.run.finetuning_type != "lora")
    if options.data.streaming and layout.description.tokenisation.stage.takes_pairs and holds_two:
        yield "streaming: false, which frees the reference model before training"
    if job and options.run.finetuning_type != "lora":
        yield "finetuning_type: lora"
    if not job:
        yield "a larger sequence_parallel_size, tiled_mlp: true, or an engine that shards the weights"
    yield f"more ranks, or a cutoff_len below {options.data.cutoff_len}"


def _peak(job: Job) -> str:
    return f"{Memory(job).peak.total / GIB:,.1f} GiB"


def _suggestion(job: Job) -> Iterator[str]:
    if choice := fastest(job):
        yield f"The fastest layout that should fit, at {_peak(choice.memory.job)}, has:"
        yield from (f"  {line}" for line in as_yaml(choice.changes))
    else:
        yield "No layout should fit on these cards. `llamafactory-sp plan` tries others, and shorter samples."
