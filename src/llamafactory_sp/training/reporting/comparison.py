"""The run's own peak and speed, beside what `plan` estimates for the very micro-batches that it met."""

import logging
from dataclasses import replace
from statistics import fmean

from llamafactory_sp.devices.hardware import GIB
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import counted, first_line
from llamafactory_sp.training.estimate.job import Job
from llamafactory_sp.training.estimate.memory import Memory
from llamafactory_sp.training.estimate.speed import seconds_per_step
from llamafactory_sp.training.estimate.workload import Observed
from llamafactory_sp.training.reporting.throughput import STEPS_WITHOUT_BUDGET, ThroughputMeter

logger = logging.getLogger(__name__)


def compare_with_estimate(meter: ThroughputMeter, world: World) -> None:
    """Log the first rank's figures, as its group is dealt the longest packs of each step. All ranks call this."""
    peak_mib = max(world.gather(meter.first_peak_mib))
    if world.rank > 0 or not meter.job or meter.steps < STEPS_WITHOUT_BUDGET:
        return
    try:
        _compare(meter, meter.job, peak_mib)
    except Exception as error:  # an estimate must not fail a run that has trained
        logger.info("The run cannot be estimated: %s", first_line(error))


def _compare(meter: ThroughputMeter, job: Job, peak_mib: int) -> None:
    fullest = max(meter.first_loads, key=lambda load: load.tokens)
    later_loads = []
    for step in meter.last_steps:
        later_loads += step.loads
    memory = Memory(replace(job, workload=Observed(fullest, later_loads)))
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
