"""Packing, and dealing rows to steps and groups."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.sampler import StepSampler


def micro_batches_of(sampler, epoch, group):
    return [by_group[group] for step in sampler.steps(epoch) for by_group in sampler.lots(step)]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=80))
def test_packs_hold_every_sample_once_within_the_capacity(lengths):
    packs = Packs.fitted(SimpleNamespace(lengths=np.array(lengths)), 50)
    members = [packs.members([pack]) for pack in range(len(packs))]
    assert sorted(sample for pack in members for sample in pack) == list(range(len(lengths)))
    assert packs.lengths.tolist() == [sum(lengths[sample] for sample in pack) for pack in members]
    assert packs.lengths.max() <= 50
    assert members == sorted(map(sorted, members))


def test_short_samples_fill_packs_to_99_percent():
    lengths = np.random.default_rng(0).lognormal(5.5, 0.8, 50_000).clip(1, 2000).astype(int)
    assert Packs.fitted(SimpleNamespace(lengths=lengths), 8192).lengths.mean() > 0.99 * 8192


@given(st.integers(1, 60), st.permutations([1, 2, 3]), st.integers(0, 3))
def test_a_steps_rows_do_not_depend_on_the_layout(count, factors, epoch):
    def steps(batch_size, accumulation, groups):
        lengths = np.random.default_rng(0).integers(1, 99, count)
        sampler = StepSampler(lengths=lengths, batch_size=batch_size, accumulation=accumulation, groups=groups, seed=1)
        rows = [[] for _ in range(sampler.steps_per_epoch)]
        for group in range(groups):
            micro_batches = micro_batches_of(sampler, epoch, group)
            assert len(micro_batches) == accumulation * len(rows)
            for number, micro_batch in enumerate(micro_batches):
                assert len(micro_batch) <= batch_size
                rows[number // accumulation] += micro_batch
        return [sorted(step) for step in rows]

    assert steps(*factors) == steps(6, 1, 1)
    assert sorted(row for step in steps(*factors) for row in step) == list(range(count))


def test_each_epoch_has_its_own_order():
    sampler = StepSampler(lengths=np.ones(20), batch_size=1, seed=0)
    assert len({str(micro_batches_of(sampler, epoch, 0)) for epoch in range(3)}) == 3


def test_drop_last_drops_only_the_short_step():
    sampler = StepSampler(lengths=np.ones(5), batch_size=2, drop_last=True)
    assert micro_batches_of(sampler, 0, 0) == [[0, 1], [2, 3]]
