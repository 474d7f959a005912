"""The memory savers that a run turns on by itself, because they change no result."""

from collections.abc import Iterator
from itertools import combinations

from llamafactory_sp.training.estimate.job import Changes, Job
from llamafactory_sp.training.estimate.memory import Memory
from llamafactory_sp.training.estimate.speed import seconds_per_step

SAVERS: Changes = {"tiled_mlp": True, "use_unsloth_gc": True, "keep_attention_results": False}
"""Each option with the value that saves memory."""
_EQUAL_TIMES = 1.005
_EQUAL_PEAKS = 1.01
"""Estimates that are closer than these ratios do not justify one more saver."""


def usable_savers(job: Job) -> list[str]:
    """Return the savers that work with this model on these devices."""
    is_usable = {
        "tiled_mlp": job.can_tile,
        "use_unsloth_gc": job.uses_gpu and job.checkpoints,
        "keep_attention_results": job.is_shardable and job.checkpoints,
    }
    return [name for name in SAVERS if is_usable[name]]


def open_savers(job: Job) -> list[str]:
    """Return the savers about which the run may decide."""
    if not job.uses_gpu:
        return []
    options = job.options
    barred = set(options.given)
    if "offload" in job.checkpointing_settings:
        barred.add("use_unsloth_gc")
    # Tiles would draw other dropout masks, replace Liger's MLP, or call an MLP that no test has tiled.
    has_dropout = any(layer.has_mlp_dropout for layer in job.model.layers)
    if has_dropout or options.model.enable_liger_kernel or not job.support.is_tested:
        barred.add("tiled_mlp")
    return [name for name in usable_savers(job) if name not in barred]


def automatic_savers(job: Job) -> Changes:
    """Return the fastest savers with which the job fits. If there are none, return those that come closest."""
    cluster = job.cluster
    if Memory(job).peak.total <= cluster.usable_bytes:
        return {}
    candidates = []
    for savers in _combinations(job):
        memory = Memory(job.changed(savers))
        # A full host ends a run without a message, so no saver may fill it.
        if "use_unsloth_gc" not in savers or memory.offloaded <= cluster.usable_host_bytes:
            candidates.append((savers, memory))
    lowest_peak = min(memory.peak.total for _, memory in candidates)
    good_peak = cluster.usable_bytes
    if lowest_peak > good_peak:
        good_peak = _EQUAL_PEAKS * lowest_peak
    best = [(savers, memory) for savers, memory in candidates if memory.peak.total <= good_peak]
    timed = [(savers, seconds_per_step(memory)) for savers, memory in best]
    good_time = _EQUAL_TIMES * min(seconds for _, seconds in timed)
    return next(savers for savers, seconds in timed if seconds <= good_time)


def as_run(job: Job) -> Job:
    """Return the job as `train` would run it."""
    return job.changed(automatic_savers(job))


def can_fit(job: Job) -> bool:
    """Return whether the job fits as `train` would run it. This is quicker than choosing the savers."""
    return any(Memory(job.changed(savers)).fits for savers in reversed(list(_combinations(job))))


def _combinations(job: Job) -> Iterator[Changes]:
    """Yield every set of the open savers, the smaller ones first."""
    names = open_savers(job)
    for count in range(len(names) + 1):
        for chosen in combinations(names, count):
            yield {name: SAVERS[name] for name in chosen}
