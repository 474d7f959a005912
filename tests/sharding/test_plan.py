from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamafactory_sp import zigzag_split
from llamafactory_sp.sharding.plan import PADDING
from llamafactory_sp.sharding.planner import Planner
from tests.support.attention import allowed_pairs

shapes = st.tuples(st.integers(1, 30), st.lists(st.integers(1, 12), max_size=2).map(tuple))
small_plans = st.builds(
    lambda shapes, size, split_all: Planner(size=size, crossover=20, split_all=split_all).plan(
        [trunk + sum(branches) for trunk, branches in shapes], [branches for _, branches in shapes]
    ),
    st.lists(shapes, max_size=8),
    st.integers(1, 6),
    st.booleans(),
)


@given(small_plans)
def test_every_token_is_held_once_and_no_shard_is_empty(plan):
    shards = [plan.token_index(rank).tolist() for rank in range(plan.size)]
    assert all(shards)
    assert sorted(token for shard in shards for token in shard if token != PADDING) == list(range(sum(plan.lengths)))


@settings(max_examples=300)
@given(small_plans, st.none() | st.integers(1, 40))
def test_every_allowed_pair_is_computed_once_and_no_other(plan, window):
    tokens = [plan.token_index(rank).tolist() for rank in range(plan.size)]
    computed = Counter(
        (tokens[rank][query], tokens[source][key])
        for rank in range(plan.size)
        for source in [(rank - distance) % plan.size for distance in (0, *plan.ring_distances(window))]
        for block in plan.blocks(rank, source, window)
        for row, query in enumerate(block.queries)
        for key in (block.keys[: row + 1][-(block.window or 0) :] if block.causal else block.keys)
        if tokens[rank][query] != PADDING
    )
    allowed = allowed_pairs(plan.lengths, window, plan.branches).nonzero().tolist()
    assert computed == Counter(map(tuple, allowed))


@given(st.integers(1, 100), st.integers(2, 8))
def test_a_split_sample_lies_in_zigzag_order(length, size):
    plan = Planner(size=size, crossover=20, split_all=True).plan([length])
    assert [plan.token_index(rank).tolist() for rank in range(size)] == zigzag_split(range(length), size, PADDING)


def assert_evenly_loaded(drawn, size):
    drawn = drawn.clip(1, 2**16).astype(int)
    lengths = drawn[drawn.cumsum() <= 2**17].tolist()
    plan = Planner(size=size, crossover=60_000).plan(lengths)

    def work(rank):
        blocks = [block for source in range(size) for block in plan.blocks(rank, source)]
        pairs = sum(len(block.queries) * len(block.keys) / (2 if block.causal else 1) for block in blocks)
        return len(plan.token_index(rank)) + 2 * pairs / 60_000

    loads = [work(rank) for rank in range(size)]
    assert max(loads) <= 1.03 * np.mean(loads)
    assert max(len(plan.token_index(rank)) for rank in range(size)) <= 1.1 * sum(lengths) / size


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.sampled_from([2, 3, 4, 8, 16, 64]), st.floats(0.3, 2.5))
def test_long_tailed_batches_load_the_ranks_evenly(seed, size, spread):
    assert_evenly_loaded(np.random.default_rng(seed).lognormal(7, spread, 2000), size)


@pytest.mark.parametrize("seed", [5, 6, 10])
def test_two_or_three_whole_samples_a_rank_still_load_them_evenly(seed):
    assert_evenly_loaded(200 * (1 + np.random.default_rng(seed).pareto(1.1, 2000)), 64)


def test_tiny_samples_are_not_padded_many_times_over_for_evenness():
    assert None not in Planner(size=64, crossover=5000).plan([10] * 50).owners


@pytest.mark.parametrize(
    ("lengths", "split"),
    [([400, 410, 390, 400], []), ([6000, 200, 200, 200, 200], [6000]), ([8192], [8192]), ([900, 900, 900], [900])],
)
def test_only_what_an_even_load_needs_is_split(lengths, split):
    plan = Planner(size=2, crossover=5000).plan(lengths)
    assert [length for length, owner in zip(lengths, plan.owners, strict=True) if owner is None] == split


def test_split_all_splits_short_samples_too():
    assert Planner(size=2, crossover=5000, split_all=True).plan([1, 400, 400]).owners == (None, None, None)
