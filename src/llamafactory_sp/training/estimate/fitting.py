"""Fit a run into its cards before the weights load: turn savers on, or refuse what cannot fit."""

import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.data.stream.dealing import Stream
from llamafactory_sp.devices.hardware import GIB, Cluster
from llamafactory_sp.errors import UserError, first_line
from llamafactory_sp.training.estimate.job import Changes, Job, as_yaml, with_changes
from llamafactory_sp.training.estimate.load import Load
from llamafactory_sp.training.estimate.memory import Memory
from llamafactory_sp.training.estimate.savers import automatic_savers
from llamafactory_sp.training.estimate.search import fastest, longest_reach, other_methods
from llamafactory_sp.training.estimate.skeleton import Vocabulary
from llamafactory_sp.training.estimate.workload import EqualSamples, PackedData
from llamafactory_sp.training.setup.layout import Layout, with_savers

logger = logging.getLogger(__name__)

FAR_OVER = 1.1
"""A run is refused above this many times the whole memory, which is beyond the estimate's known error."""
_STEPS_LOOKED_AHEAD = 10_000


class Fitted(NamedTuple):
    """A run's options and layout, with the savers that it needs."""

    options: Options
    layout: Layout
    job: Job | None
    """What was estimated. It is None on the CPU, without training, and where the estimate failed."""


def fit_into_memory(options: Options, layout: Layout, data: PreparedData, resumed: Path | None) -> Fitted:
    """Return the run with the savers that it needs. All ranks call this together, and the first decides for all."""
    world = layout.world
    if not (world.uses_gpu and options.trainer.do_train and data.train):
        return Fitted(options, layout, None)
    cluster = Cluster.weakest(world.gather(Cluster.here(world)))
    job = job_of_run(options, layout, data, cluster)
    savers: Changes = {}
    with world.together():
        if job and world.rank == 0:
            try:
                # A suggestion builds the model again, which ZeRO-3 must not take for one to shard.
                with layout.engine.loading_whole(layout.arguments):
                    savers = _decide(job, _certain_load(layout, data.train, resumed))
            except UserError:
                raise
            except Exception as error:  # an estimate must stop no run
                logger.info("Memory cannot be estimated: %s", first_line(error))
                job = None
    savers = world.broadcast(savers)
    if not savers:
        return Fitted(options, layout, job)
    options = with_changes(options, savers)
    if job:
        job = job.changed(savers)
    return Fitted(options, with_savers(layout, options), job)


def job_of_run(options: Options, layout: Layout, data: PreparedData, cluster: Cluster) -> Job | None:
    """Describe a run for the estimates, or return None if that fails. It makes no collective call."""
    workload = PackedData(data.train, layout.builder) if isinstance(data.train, Packs) else EqualSamples.under(options)
    if layout.description.tokenisation.vision is None:  # nothing will run the tower
        options = with_changes(options, {"freeze_vision_tower": True, "freeze_multi_modal_projector": True})
    try:
        with layout.engine.loading_whole(layout.arguments):
            vocabulary = Vocabulary.of(layout.description)
            return Job.of(options, layout.description.config, vocabulary, layout.support, workload, cluster)
    except UserError:  # such as an additional_target that names nothing, which would otherwise show after loading
        raise
    except Exception as error:  # the code of an unknown model may raise anything
        logger.info("Memory cannot be estimated: %s", first_line(error))
        return None


def suggestion(job: Job) -> Iterator[str]:
    """Yield lines that say how a job that does not fit could be run."""
    choice = fastest(job)
    if choice:
        yield f"The fastest layout that should fit, at {choice.memory.peak.total / GIB:,.1f} GiB, has:"
        yield from (f"  {line}" for line in as_yaml(choice.changes))
        return
    yield f"No layout should fit on these cards. Use {beyond_layouts(job)}."
    length, changes = longest_reach(job)
    if length:
        yield "Or shorten the samples, with:"
        yield from (f"  {line}" for line in as_yaml({**changes, "cutoff_len": length}))


def beyond_layouts(job: Job) -> str:
    """Name what would help a job for which no layout fits."""
    remedies = ["more cards"]
    for changes in other_methods(job):
        remedies.append(" with ".join(as_yaml(changes)))
    return ", or ".join(remedies)


def _decide(job: Job, certain_load: Load) -> Changes:
    """Return the savers to turn on. Refuse a run that is sure not to fit, and warn about one that may not."""
    savers = automatic_savers(job)
    memory = Memory(job.changed(savers))
    samples = "its longest packs" if isinstance(job.workload, PackedData) else "samples of cutoff_len"
    excess = _excess(memory)
    certain_excess = _excess(Memory(memory.job.with_even_experts(), certain_load))
    if certain_excess and job.support.is_tested:
        even_with = f", even with {' and '.join(as_yaml(savers))}" if savers else ""
        raise UserError("\n".join([f"This run cannot fit{even_with}: it needs {certain_excess}.", *suggestion(job)]))
    if savers:
        logger.info(
            "Memory: turned on %s, which lowers the estimated peak for %s from %.1f to %.1f GiB and changes no result.",
            " and ".join(as_yaml(savers)),
            samples,
            Memory(job).peak.total / GIB,
            memory.peak.total / GIB,
        )
    if excess:
        finding = f"This run may not fit: for {samples} it needs {excess}."
        logger.warning("%s", "\n".join([finding, *suggestion(job)]))
    return savers


def _excess(memory: Memory) -> str:
    """Say what is far over its limit, or return an empty string."""
    cluster = memory.job.cluster
    peak_gib = memory.peak.total / GIB
    if peak_gib > FAR_OVER * cluster.card.gib:
        return f"an estimated {peak_gib:,.1f} GiB on a card, which has {cluster.card.gib:.1f}"
    host_gib = memory.host / GIB
    if host_gib > FAR_OVER * (cluster.host_gib + psutil.swap_memory().total / GIB):
        return f"an estimated {host_gib:,.0f} GiB on a host, which has {cluster.host_gib:,.0f} for this job"
    return ""


def _certain_load(layout: Layout, train: Packs | Stream, resumed: Path | None) -> Load:
    """Return a full micro-batch that the run is sure to meet. It may never meet the longest that could occur."""
    builder = layout.builder
    nothing = Load.of_samples([], builder)
    if isinstance(train, Stream):
        first = train.first_micro_batch()
        return Load.of_samples(first.samples, builder, first.assignment.placements) if first else nothing
    if resumed:  # it may have its long packs behind it
        if layout.balancer and layout.group.dp_size > 1:  # even the shortest may be spread over many groups
            return nothing
        shortest = train.members([int(train.lengths.argmin())])
        return Load.of_samples([train.samples[member] for member in shortest], builder)

    sampler = layout.sampler(train, "train")

    def longest_lot(step: np.ndarray) -> int:
        return max(train.lengths[by_group[0]].sum() for by_group in sampler.lots(step))

    # The first group, and under balancing the first pool, is dealt the longest packs of each step.
    steps = islice(sampler.steps(epoch=0), min(sampler.total_steps(layout.arguments), _STEPS_LOOKED_AHEAD))
    fullest_step = max(steps, key=longest_lot, default=None)
    if fullest_step is None:
        return nothing
    loads = []
    for (assignment,) in layout.dealer.deal(train, sampler.lots(fullest_step), rank=0):
        samples = [train.samples[member] for member in assignment.members]
        loads.append(Load.of_samples(samples, builder, assignment.placements))
    return max(loads, key=lambda load: load.tokens)
