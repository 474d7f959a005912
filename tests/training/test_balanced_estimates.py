"""The estimates of Qwen3-8B on 16 H100s, against the steps that the ranks would really be dealt."""

from dataclasses import replace
from itertools import chain
from types import SimpleNamespace

import numpy as np
import pytest

from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.sampler import training_sampler
from llamafactory_sp.data.batching.shards import ShardBuilder
from llamafactory_sp.data.samples.sample import Sample
from llamafactory_sp.tools.busy import Busy
from llamafactory_sp.training.estimate.fitting import _certain_load
from llamafactory_sp.training.estimate.flops import model_flops
from llamafactory_sp.training.estimate.load import Load
from llamafactory_sp.training.estimate.memory import Memory
from llamafactory_sp.training.estimate.search import remedies
from llamafactory_sp.training.estimate.speed import seconds_per_step
from llamafactory_sp.training.estimate.workload import EqualSamples, PackedData
from scripts import planning_page
from tests.support.balancing import InMemory, plan_of

FIXED = {"balance_across_groups": False}
UNEVEN = [2**17, *[2**13] * 48]


def job_with(lengths, capacity=2**17, **changes):
    samples = InMemory(Sample(np.full(length, number), np.full(length, 1)) for number, length in enumerate(lengths))
    changes = {"sequence_parallel_size": 4, "fsdp": True, "activation_budget_gib": 0} | changes
    job = planning_page.job("Qwen3-8B", 2**17, 16).changed(changes)
    packs = Packs.fitted(samples, capacity) if capacity else Packs.one_sample_each(samples)
    return replace(job, workload=PackedData(packs, ShardBuilder(planner=job.batching.planner)))


def sampler_of(job):
    return training_sampler(job.workload.packs.lengths, job.options.trainer, job.batching.groups, shuffles=False)


def dealt_loads(job):
    """Return every rank's load in each micro-batch of the first step."""
    packs = job.workload.packs
    sampler = sampler_of(job)
    dealer = job.workload.dealer(job.batching)
    assignments = chain.from_iterable(dealer.deal(packs, sampler.lots(next(sampler.steps(0)))))
    plans = [plan_of(assignment, packs.samples, dealer) for assignment in assignments]
    return [Load.of(plan, rank) for plan in plans for rank in range(plan.size)]


def test_the_memory_covers_every_rank_of_a_balanced_step():
    job = job_with(UNEVEN)
    loads = dealt_loads(job)
    assert any(part.ranks == 16 and part.ulysses_size == 8 for load in loads for part in load.parts)
    assert max(load.tokens for load in loads) <= job.workload.fullest(job.batching).tokens <= 1.1 * 2**15 + 1
    met = max(Memory(job, load).peak.total for load in loads)
    assert met <= Memory(job).peak.total <= 1.15 * met


def test_fixed_groups_are_a_remedy_for_a_stream_but_not_for_one_length():
    job = planning_page.job("Qwen3-8B", 2**20, 64).changed({"sequence_parallel_size": 4, "fsdp": True})
    streamed = replace(job, workload=EqualSamples.under(job.changed({"streaming": True}).options, 2**20))
    assert FIXED in [changes for changes, _ in remedies(streamed)]
    assert FIXED not in [changes for changes, _ in remedies(job)]


def test_samples_of_one_length_need_what_fixed_groups_do():
    job = job_with([2**17] * 4)
    assert Memory(job).peak == Memory(job.changed(FIXED)).peak
    assert seconds_per_step(Memory(job)) == seconds_per_step(Memory(job.changed(FIXED)))


def test_the_time_falls_as_the_counted_time_does():
    job = job_with(UNEVEN)
    busy = Busy.of(job.workload.packs, sampler_of(job), job.workload.dealer(job.batching), job.batching.rings)
    speed_up = seconds_per_step(Memory(job.changed(FIXED))) / seconds_per_step(Memory(job))
    assert speed_up > 1.5
    assert speed_up == pytest.approx(busy.with_fixed_groups.time / busy.as_run.time, rel=0.1)


def test_joined_micro_batches_take_no_time():
    job = job_with([2**14, *[2**9] * 15], capacity=None, gradient_accumulation_steps=4)
    assert job.workload.typical(job.batching).micro_batches == 1
    assert job.workload.typical(job.changed(FIXED).batching).micro_batches == 4


def test_balancing_leaves_the_operations_of_a_step_as_they_are():
    job = job_with(UNEVEN)
    balanced, fixed = (
        sum(model_flops(job.model, load) for load in dealt_loads(own)) for own in (job, job.changed(FIXED))
    )
    assert balanced == pytest.approx(fixed, rel=1e-4)


def test_a_long_sample_that_balancing_spreads_is_not_certain_to_fill_its_group():
    job = job_with([2**17, 99, 99, 99], capacity=None)
    dealer = job.workload.dealer(job.batching)
    layout = SimpleNamespace(
        builder=dealer.builder, dealer=dealer, arguments=job.options.trainer, sampler=lambda *_: sampler_of(job)
    )
    certain = _certain_load(layout, job.workload.packs, resumed=None)
    assert certain.tokens == max(load.tokens for load in dealt_loads(job)) < 2**17 / 8
