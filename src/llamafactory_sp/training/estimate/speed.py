"""Estimate a step's time from its operations, its transfers and the card's data sheet. No figure here is measured."""

from collections import Counter
from statistics import fmean

from llamafactory_sp.devices.hardware import GIB
from llamafactory_sp.models.memory.activation_budget import SPARE_SHARE_OF_CARD
from llamafactory_sp.training.estimate.durations import Durations, overlapped
from llamafactory_sp.training.estimate.job import Job
from llamafactory_sp.training.estimate.layers import Layer
from llamafactory_sp.training.estimate.load import Load
from llamafactory_sp.training.estimate.memory import Memory

_OPTIMIZER_BYTES = 40
"""The memory traffic of clipping and of a fused AdamW, for each float32 weight."""
_OUTSIDE_TORCH_BYTES = 2 * GIB
"""About what CUDA's context and NCCL's buffers take of a card."""
_HOST_ADAM_VALUES = 4e9
"""The weights that Adam steps in a second on the CPUs of one machine."""


def seconds_per_step(memory: Memory) -> float:
    """Return the time of a step, once the run has found its activation budget."""
    job = memory.job
    cluster = job.cluster
    traffic = memory.engine.traffic()
    if memory.teacher:
        traffic = traffic.plus(memory.teacher.engine.frozen_traffic())
    bandwidth = cluster.bandwidth(job.replica_ranks, uses_all_ports=True)
    expert_bandwidth = cluster.bandwidth(job.replica_ranks, uses_all_ports=True, stride=job.expert_parallel_size)
    replica_bandwidth = cluster.bandwidth(cluster.ranks, uses_all_ports=True, stride=job.replica_ranks)
    budget = _activation_budget(memory)

    typical = job.workload.typical(job.batching)
    micro_batch_seconds = []
    for load in typical.loads:
        seconds, offloaded_bytes = _compute_micro_batch(job, load, budget)
        seconds = overlapped(seconds, (offloaded_bytes + traffic.host_each_pass) / cluster.host_bandwidth)
        seconds = overlapped(seconds, traffic.overlapped / bandwidth + traffic.for_experts / expert_bandwidth)
        micro_batch_seconds.append(seconds + traffic.blocking / bandwidth)

    stepping = traffic.each_step / bandwidth + traffic.host_each_step / cluster.host_bandwidth
    stepping += _optimizer_seconds(memory)
    mean_seconds = fmean(micro_batch_seconds)
    last_seconds = overlapped(mean_seconds, traffic.between_replicas / replica_bandwidth)
    return (typical.micro_batches - 1) * mean_seconds + last_seconds + stepping


def seconds_before_training(job: Job, steps_per_epoch: int) -> float:
    """Return the time of the reference model's one pass over the data. A stream pays for that in each step instead."""
    if not job.reference or job.options.data.streaming:
        return 0
    reference = job.reference
    typical = job.workload.typical(job.batching)
    seconds = fmean(Durations(job, load).without_gradients(reference) for load in typical.loads)
    return steps_per_epoch * typical.micro_batches * seconds


def _compute_micro_batch(job: Job, load: Load, budget: float) -> tuple[float, float]:
    """Return the seconds that a micro-batch computes for, and the bytes of checkpoints copied to and from the host."""
    memory = Memory(job, load)
    durations = Durations(job, load)
    keeping = memory.keeping(budget)
    alike_layers: Counter[tuple[Layer, bool, float]] = Counter()
    for index, (layer, kept) in enumerate(zip(job.model.layers, keeping, strict=True)):
        alike_layers[layer, kept.is_whole, memory.kept_multiplications(index, kept)] += 1

    seconds = durations.of_head() + durations.of_tower(job.model, has_backward=True)
    for (layer, is_whole, saved_multiplications), count in alike_layers.items():
        seconds += count * durations.of_layer(layer, is_whole, saved_multiplications)
    if job.reference and job.options.data.streaming:
        seconds += durations.without_gradients(job.reference)
    if job.teacher_job:
        seconds += Durations(job.teacher_job, load).without_gradients(job.teacher_job.model)

    if not job.offloads_checkpoints:
        return seconds, 0
    checkpointed_layers = [kept for kept in keeping if not kept.is_whole]
    return seconds, 2 * memory.checkpointed * len(checkpointed_layers) / len(keeping)


def _optimizer_seconds(memory: Memory) -> float:
    job = memory.job
    cluster = job.cluster
    values: float = job.model.weights.trained
    if memory.engine.steps_on_host:
        return values / job.replica_ranks * cluster.local_ranks / _HOST_ADAM_VALUES
    if memory.engine.shards_optimizer:
        values /= job.replica_ranks
    return values * _OPTIMIZER_BYTES / cluster.memory_bandwidth


def _activation_budget(memory: Memory) -> float:
    """Return the activation budget in bytes, as `ActivationBudget` would find it."""
    job = memory.job
    if not job.finds_budget:
        return (job.options.model.activation_budget_gib or 0) * GIB
    reachable = (1 - SPARE_SHARE_OF_CARD) * job.cluster.card.gib * GIB - _OUTSIDE_TORCH_BYTES
    free = max(reachable - memory.peak.total, 0)
    return free if job.offloads_checkpoints else free + memory.checkpointed
