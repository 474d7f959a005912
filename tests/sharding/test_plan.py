from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamafactory_sp import zigzag_split
from llamafactory_sp.sharding.mask import Mask
from llamafactory_sp.sharding.placing import _Placer
from llamafactory_sp.sharding.plan import PADDING
from llamafactory_sp.sharding.planner import Planner
from llamafactory_sp.sharding.ring_blocks import RankBlocks, ring_distances
from tests.support.attention import allowed_pairs, random_forest, random_images, trajectory

forests = st.builds(random_forest, st.integers(0, 10**6), st.integers(0, 12), st.sampled_from([3, 12, 45]))
planners = st.builds(
    Planner,
    size=st.integers(1, 8),
    crossover=st.sampled_from([20, 2000]),
    split_all=st.booleans(),
    shares_all=st.booleans(),
)
windowed = st.builds(Mask, st.none() | st.integers(1, 40), st.none(), st.booleans(), st.just(False))
sparing = st.integers(1, 9).map(lambda window: Mask(window, sees_whole_images=True, window_spares_images=True))
masks = windowed | sparing | st.integers(1, 40).map(lambda period: Mask(period=period))


@given(forests, planners)
def test_every_token_is_held_and_no_shard_is_empty(forest, planner):
    plan = planner.plan(*forest)
    shards = [shard.tolist() for shard in plan.token_indices()]
    assert all(0 < len(shard) == plan.shard_length(rank) for rank, shard in enumerate(shards))
    held = Counter(token for shard in shards for token in shard if token != PADDING)
    assert sorted(held) == list(range(sum(forest[0])))
    assert not planner.shares_all or set(held.values()) <= {1}


@settings(max_examples=500)
@given(forests, planners, masks)
def test_each_copy_of_a_token_meets_what_it_may_see_once_and_nothing_else(forest, planner, mask):
    images, is_image = random_images(forest[0])
    plan = planner.plan(*forest).with_images(is_image)
    in_images = images * mask.sees_whole_images, images * mask.window_spares_images
    allowed, mask = allowed_pairs(forest[0], mask.window, forest[1], mask.period, *in_images), plan.simplify_mask(mask)
    tokens = [shard.tolist() for shard in plan.token_indices()]
    for rank in range(plan.size):
        own_blocks = RankBlocks(plan, rank)
        met = [[] for _ in tokens[rank]]
        for source in [(rank - distance) % plan.size for distance in (0, *ring_distances(plan, mask))]:
            for block in own_blocks.against(source, mask):
                keys = [tokens[source][key] for key in block.keys]
                for row, query in enumerate(block.queries):
                    met[query] += keys[: row + 1][-(block.window or 0) :] if block.causal else keys
        for token, keys in zip(tokens[rank], met, strict=True):
            assert token == PADDING or sorted(keys) == np.flatnonzero(allowed[token]).tolist()


@given(st.integers(1, 100), st.integers(2, 8))
def test_a_split_sample_lies_in_zigzag_order(length, size):
    plan = Planner(size=size, crossover=20, split_all=True).plan([length])
    assert [shard.tolist() for shard in plan.token_indices()] == zigzag_split(range(length), size, PADDING)


def assert_evenly_loaded(drawn, size):
    drawn = drawn.clip(1, 2**16).astype(int)
    assert_plan_is_even(size, drawn[drawn.cumsum() <= 2**17].tolist())


def assert_plan_is_even(size, lengths, parents=()):
    plan = Planner(size=size, crossover=60_000).plan(lengths, parents)

    def work(rank):
        own_blocks = RankBlocks(plan, rank)
        blocks = [block for source in range(size) for block in own_blocks.against(source)]
        pairs = sum(len(block.queries) * len(block.keys) / (2 if block.causal else 1) for block in blocks)
        return plan.shard_length(rank) + 2 * pairs / 60_000

    loads = [work(rank) for rank in range(size)]
    assert max(loads) <= 1.03 * np.mean(loads)
    assert max(plan.shard_length(rank) for rank in range(size)) <= 1.1 * sum(lengths) / size


@pytest.mark.sweep
@settings(max_examples=30)
@given(st.integers(0, 10**6), st.sampled_from([2, 3, 4, 8, 16, 64]), st.floats(0.3, 2.5))
def test_long_tailed_batches_load_the_ranks_evenly(seed, size, spread):
    assert_evenly_loaded(np.random.default_rng(seed).lognormal(7, spread, 2000), size)


@pytest.mark.parametrize("seed", [5, 6, 10])
def test_two_or_three_whole_samples_a_rank_still_load_them_evenly(seed):
    assert_evenly_loaded(200 * (1 + np.random.default_rng(seed).pareto(1.1, 2000)), 64)


@pytest.mark.parametrize(
    ("lengths", "most_split"),
    [([2048] * 3000, 440), (np.random.default_rng(0).lognormal(7, 1, 3000).astype(int).tolist(), 200)],
    ids=["equal", "long-tailed"],
)
def test_thousands_of_samples_on_hundreds_of_ranks_are_even_after_a_few_deals(monkeypatch, lengths, most_split):
    deals = []
    deal = _Placer._deal
    monkeypatch.setattr(_Placer, "_deal", lambda self, samples: deals.append(samples) or deal(self, samples))
    planner = Planner(size=512, crossover=8192)
    plan = planner.plan(lengths)
    costs = planner.rank_costs(plan)
    assert max(costs) <= 1.02 * np.mean(costs)
    assert plan.owners.count(None) <= most_split
    assert len(deals) <= 25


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


def fan(start, branches):
    return [start, *branches], [None, *[0] * len(branches)]


def two_documents():
    """After one system prompt, with long answers about the short document and short ones about the long."""
    return [300, 8000, 90_000, *[6000] * 16, *[200] * 16], [None, 0, 0, *[1] * 16, *[2] * 16]


@pytest.mark.parametrize("size", [2, 8, 64])
@pytest.mark.parametrize(
    "forest", [trajectory(200), fan(100_000, [200] * 16), fan(8000, range(2000, 18_000, 1000)), two_documents()]
)
def test_trees_load_the_ranks_evenly_with_few_copies(forest, size):
    assert_plan_is_even(size, *forest)


@pytest.mark.parametrize("size", [1, 8, 64])
def test_a_short_system_prompt_changes_no_plan(size):
    lengths, planner = np.random.default_rng(0).integers(500, 2000, 100), Planner(size=size, crossover=60_000)
    shared, apart = planner.plan(*fan(30, lengths.tolist())), planner.plan((lengths + 30).tolist())
    assert (shared.lengths, shared.owners) == (apart.lengths, apart.owners)


def test_a_long_system_prompt_is_computed_once_a_rank_and_stays_out_of_the_ring():
    plan = Planner(size=8, crossover=60_000).plan(*fan(1000, [500] * 160))
    assert (plan.ring_length, [plan.shard_length(rank) for rank in range(8)]) == (0, [1000 + 20 * 500] * 8)


def test_under_a_short_window_the_keys_of_a_tree_skip_most_of_the_ring():
    plan = Planner(size=64, crossover=60_000).plan(*fan(30_000, [90_000, 80_000]))
    assert len(ring_distances(plan, Mask(window=128))) <= 6


def test_questions_that_begin_with_the_same_word_fork_in_one_place():
    plan = Planner(size=1, crossover=60_000).plan([5000, 2, 2, 90, 80, 70, 60], [None, 0, 0, 1, 1, 2, 2])
    assert [(chain.position, chain.length) for (chain,), _ in plan.strands] == [
        (0, 5092),
        (5000, 72),
        (5000, 62),
        (5000, 82),
    ]
