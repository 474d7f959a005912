"""The run's own peak and speed, beside what `plan` estimates for the very micro-batches that it met."""

import logging
from collections import ChainMap
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import fmean

import numpy as np

from llamafactory_sp.devices.hardware import GIB
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import counted, first_line
from llamafactory_sp.training.estimate.flops import model_flops
from llamafactory_sp.training.estimate.job import Job
from llamafactory_sp.training.estimate.load import Load
from llamafactory_sp.training.estimate.memory import Memory
from llamafactory_sp.training.estimate.speed import seconds_per_step
from llamafactory_sp.training.estimate.typical import Typical
from llamafactory_sp.training.estimate.workload import Observed
from llamafactory_sp.training.reporting.throughput import STEPS_WITHOUT_BUDGET, ThroughputMeter

logger = logging.getLogger(__name__)


def compare_with_estimate(meter: ThroughputMeter, world: World) -> None:
    """Log the fullest rank's peak, and the time of each micro-batch's slowest rank. All ranks call this together."""
    job = meter.job
    have_all_a_job = all(world.gather(job is not None))
    if not (job and have_all_a_job) or meter.steps < STEPS_WITHOUT_BUDGET:
        return
    peak_mib = max(world.gather(meter.first_peak_mib))
    fullest_loads = _leading(meter.first_loads, lambda load: load.tokens, world)
    later_loads = [load for step in meter.last_steps for load in step.loads]
    slowest_loads = _leading(later_loads, partial(model_flops, job.model), world)
    if world.rank > 0:
        return
    fullest = max(fullest_loads, key=lambda load: load.tokens)
    typical = Typical(slowest_loads, len(slowest_loads) / max(len(meter.last_steps), 1))
    try:
        _compare(meter, replace(job, workload=Observed(fullest, typical)), peak_mib)
    except Exception as error:  # an estimate must not fail a run that has trained
        logger.info("The run cannot be estimated: %s", first_line(error))


def _leading(own_loads: list[Load], size: Callable[[Load], float], world: World) -> list[Load]:
    """Return, for each micro-batch, the largest load of any rank. All ranks call this together."""
    sizes = [size(load) for load in own_loads]
    leaders = np.argmax(world.gather(sizes), axis=0)
    led_here = {number: load for number, load in enumerate(own_loads) if leaders[number] == world.rank}
    return list(ChainMap(*world.gather(led_here)).values())


def _compare(meter: ThroughputMeter, job: Job, peak_mib: int) -> None:
    memory = Memory(job)
    logger.info(
        "Peak in the first %d steps: %.1f GiB. The estimate of `plan` for them: %.1f GiB.",
        STEPS_WITHOUT_BUDGET,
        peak_mib * 2**20 / GIB,
        memory.peak.total / GIB,
    )
    if meter.last_steps and job.cluster.card.is_known:
        seconds = fmean(step.seconds for step in meter.last_steps)
        logger.info(
            "Time a step in the last %s: %.2f s. The estimate of `plan` for them: %.2f s.",
            counted(len(meter.last_steps), "step"),
            seconds,
            seconds_per_step(memory),
        )
