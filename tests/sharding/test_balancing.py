"""What the dealer makes of a step, checked on the plans that the ranks would really build."""

from dataclasses import replace
from itertools import chain, combinations
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamafactory_sp.data.batching import dealer as dealing
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.sampler import StepSampler
from llamafactory_sp.data.samples.sample import Labelled, Sample
from llamafactory_sp.data.samples.trees import join_paths
from tests.support.balancing import COSTS, CROSSOVER, InMemory, dealer_for, one_step, plan_of

# Ranks, sequence_parallel_size, ranks in a machine, ulysses_size.
JOBS = [(2, 1, 2, 1), (3, 1, 3, 1), (8, 1, 8, 1), (8, 2, 4, 2), (12, 3, 4, 1), (24, 8, 8, 1), (32, 16, 8, 1)]
JOBS += [(32, 16, 8, 4), (40, 4, 8, 4), (8, 8, 8, 1), (136, 2, 8, 1)]


def text(random, length, start=()):
    ids = np.concatenate([np.array(start, np.int32), random.integers(1, 50_000, length, np.int32)])
    return Sample(ids, ids)


def tree_of(paths):
    tree = join_paths((Labelled(ids.tolist(), ids.tolist(), len(ids)) for ids in paths), None)
    return Sample(np.array(tree.input_ids), np.array(tree.labels), tree=tree.tree)


def random_samples(seed, count, kind):
    random = np.random.default_rng(seed)
    lengths = random.lognormal(7.5, 1.2, count).clip(1, 40_000).astype(int).tolist()
    if kind == "plain":
        return [text(random, length) for length in lengths]
    if kind == "starts":
        starts = [text(random, length).input_ids for length in (5, 40, 600, 5000)]
        return [text(random, length, starts[random.integers(len(starts))]) for length in lengths]
    samples = []
    for length in lengths:
        prompt = text(random, int(random.integers(1, 2 * length + 1))).input_ids
        paths = [
            text(random, int(random.integers(1, length + 1)), prompt).input_ids for _ in range(2 + (kind == "trees"))
        ]
        if kind == "pairs":
            samples.append(Sample(np.concatenate(paths), np.concatenate(paths), rejected_from=len(paths[0])))
        else:
            samples.append(tree_of(paths))
    return samples


def fullest_rank(micro_batches, samples, dealer):
    plans = [plan_of(assignment, samples, dealer) for assignment in chain.from_iterable(micro_batches)]
    return max(plan.shard_length(rank) for plan in plans for rank in range(plan.size))


def slowest_costs(micro_batches, samples, dealer):
    """The sum over the micro-batches of the slowest rank's cost, without transfers."""
    total = 0
    for assignments in micro_batches:
        costs = np.zeros(assignments[-1].ranks.stop)
        for assignment in assignments:
            for ranks, plan, _ in plan_of(assignment, samples, dealer).parts:
                own = assignment.ranks[ranks.start : ranks.stop]
                costs[own.start : own.stop] += replace(dealer.builder.planner, size=len(own)).rank_costs(plan)
        total += costs.max()
    return total


@settings(max_examples=40)
@given(
    job=st.sampled_from(JOBS),
    accumulation=st.integers(1, 3),
    batch=st.sampled_from([0.4, 1, 3]),
    kind=st.sampled_from(["plain", "starts", "pairs", "trees"]),
    shares=st.booleans(),
    seed=st.integers(0, 999),
)
def test_a_step_keeps_its_samples_and_its_memory(job, accumulation, batch, kind, shares, seed):
    ranks, size, machine, ulysses = job
    groups = ranks // size
    samples = random_samples(seed, min(max(int(batch * accumulation * groups), 1), 100), kind)
    dealer = dealer_for(ranks, size, machine, ulysses, shares=shares or kind == "trees")
    packs, lots = one_step(samples, groups, accumulation)
    balanced = list(dealer.deal(packs, lots))
    fixed = list(replace(dealer, balancer=None).deal(packs, lots))

    assert 1 <= len(balanced) <= accumulation
    members = [member for assignment in chain.from_iterable(balanced) for member in assignment.members]
    assert sorted(members) == list(range(len(samples)))
    assert fullest_rank(balanced, samples, dealer) <= 1.1 * fullest_rank(fixed, samples, dealer) + 2
    for rank in (0, ranks - 1):  # a rank that deals for itself agrees with the others
        own = [[assignment for assignment in assignments if rank in assignment.ranks] for assignments in balanced]
        assert list(dealer.deal(packs, lots, rank)) == own
    for assignments in balanced:
        assert [rank for assignment in assignments for rank in assignment.ranks] == list(range(ranks))
        for assignment in assignments:
            assert plan_of(assignment, samples, dealer).size == len(assignment.ranks)
            for one, other in combinations([set(placement.ranks) for placement in assignment.placements], 2):
                assert one > other or other > one or not one & other


@pytest.mark.parametrize("job", JOBS, ids=str)
@pytest.mark.parametrize("batch", [1, 5])
def test_even_lengths_keep_the_fixed_groups(job, batch):
    ranks, size, *_ = job
    random = np.random.default_rng(0)
    samples = [text(random, int(random.integers(995, 1005))) for _ in range(2 * batch * ranks // size)]
    dealer = dealer_for(*job)
    packs, lots = one_step(samples, ranks // size, 2)
    assert list(dealer.deal(packs, lots)) == list(replace(dealer, balancer=None).deal(packs, lots))


def test_uneven_lengths_get_rings_from_one_rank_to_more_than_a_group():
    random = np.random.default_rng(0)
    samples = [text(random, length) for length in (40_000, 9000, *range(500, 3500, 100))]
    dealer = dealer_for(16, 4)
    packs, lots = one_step(samples, 4, 1)
    balanced = list(dealer.deal(packs, lots))
    widths = {len(placement.ranks) for assignment in balanced[0] for placement in assignment.placements}
    assert {1, 16} <= widths
    mean = sum(len(sample.input_ids) * (1 + len(sample.input_ids) / CROSSOVER) for sample in samples) / 16
    assert slowest_costs(balanced, samples, dealer) < 1.03 * mean
    assert slowest_costs(list(replace(dealer, balancer=None).deal(packs, lots)), samples, dealer) > 3 * mean


@pytest.mark.parametrize(("hop_cost", "widest"), [(0.18, 16), (2.0, 16), (3.0, 8), (50, 8)])
def test_a_ring_crosses_machines_only_if_each_step_computes_for_longer_than_its_hop(hop_cost, widest):
    """On 16 ranks a step computes 40,000^2 / 2,000 / 16 / 8 = 6,250, and its hop moves 2,500 tokens."""
    random = np.random.default_rng(0)
    samples = [text(random, length) for length in (40_000, 500, 400, 300)]
    dealer = dealer_for(16, 4, costs=COSTS._replace(hop_across_machines=hop_cost))
    (assignments,) = dealer.deal(*one_step(samples, 4, 1))
    assert len(assignments[0].ranks) == widest
    assert assignments[0].placements[0].ulysses_size == (2 if widest == 16 else 1)


def test_samples_with_a_long_common_start_stay_together():
    random = np.random.default_rng(0)
    document = text(random, 20_000).input_ids
    samples = [text(random, 100, document) for _ in range(4)] + [text(random, 3000)]
    dealer = dealer_for(4, 1)
    packs, _ = one_step(samples, 4, 1)
    (assignments,) = dealer.deal(packs, [[[0, 1, 2, 3], [4], [], []]])
    assert len(assignments[0].ranks) == 4
    assert plan_of(assignments[0], samples, dealer).num_tokens == 20_000 + 4 * 100 + 3000


def test_short_lots_are_joined_into_fewer_micro_batches():
    random = np.random.default_rng(0)
    samples = [text(random, length) for length in (8000, 3000, 2000, 1000)]
    micro_batches = list(dealer_for(4, 4).deal(*one_step(samples, 1, 4)))
    assert [assignment.members for (assignment,) in micro_batches] == [[0], [1, 2, 3]]


def test_splitting_all_leaves_no_ring_narrower_than_a_group():
    dealer = dealer_for(16, 4, splits_all=True)
    (assignments,) = dealer.deal(*one_step(random_samples(3, 12, "plain"), 4, 1))
    assert min(len(placement.ranks) for assignment in assignments for placement in assignment.placements) == 4


def test_trees_that_share_more_than_their_roots_do_not_raise_the_limit_of_memory():
    random = np.random.default_rng(0)
    samples = []
    for _ in range(2):
        root = text(random, 30).input_ids
        history = text(random, 1100, root).input_ids
        aside = text(random, 50, root).input_ids
        samples += [tree_of([aside, text(random, 100, history).input_ids]) for _ in range(4)]
    samples += [text(random, length) for length in [1600] * 3 + [50] * 96]
    dealer = dealer_for(8, 1, crossover=500)
    packs = Packs.grouped(InMemory(samples), 1650, None)
    lots = StepSampler(lengths=packs.lengths, batch_size=1, accumulation=2, groups=8).lots(np.arange(len(packs)))
    fixed = replace(dealer, balancer=None).deal(packs, lots)
    assert fullest_rank(dealer.deal(packs, lots), samples, dealer) <= 1.1 * fullest_rank(fixed, samples, dealer)


def test_a_group_that_spans_machines_keeps_its_shorter_samples_within_them():
    random = np.random.default_rng(0)
    samples = [text(random, length) for length in (8000, 6000, 2000, 1500, 1500, 1000)]
    dealer = dealer_for(16, 16, costs=COSTS._replace(hop_across_machines=2), crossover=50_000)
    ((assignment,),) = dealer.deal(*one_step(samples, 1, 1))
    assert max(len(placement.ranks) for placement in assignment.placements) == 8


def test_no_rank_gets_more_images_for_a_tower_that_is_trained(monkeypatch):
    random = np.random.default_rng(0)
    image = SimpleNamespace(grid=(1, 1, 1))
    samples = [text(random, 9000), *(text(random, 1000)._replace(media=[image]) for _ in range(3))]
    dealer = dealer_for(4, 1, shares=False, costs=COSTS._replace(hop_across_machines=50), machine=2)
    dealer = replace(dealer, builder=replace(dealer.builder, vision=SimpleNamespace(tokens_per_slice=lambda item: 900)))
    monkeypatch.setattr(dealing, "merge_samples", lambda samples, *_, **__: SimpleNamespace(keys=samples[0].input_ids))
    step = one_step(samples, 4, 1)
    (with_frozen_tower,) = dealer.deal(*step)
    (with_trained_tower,) = replace(dealer, balancer=replace(dealer.balancer, limits_media=True)).deal(*step)
    assert [len(assignment.members) for assignment in with_frozen_tower] == [1, 2, 1]
    assert [len(assignment.members) for assignment in with_trained_tower] == [1, 1, 1, 1]


def test_windowed_layers_make_a_ring_cost_their_hops_and_trades():
    """Five such layers each send one hop of 0.18, and trade 3.75 x 0.02 / 2, for each of 1,000 tokens."""
    overheads = []
    for windowed_layers in (0, 5):
        rings = dealer_for(4, 1, machine=2, costs=COSTS._replace(windowed_layers=windowed_layers)).balancer.rings
        overheads.append(rings.ring(range(4)).overhead(1000, 5000))
    assert overheads[1] - overheads[0] == pytest.approx(5 * 1000 * (0.18 + 0.0375))
