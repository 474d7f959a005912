"""The counted time of a step, against figures worked out by hand."""

from dataclasses import replace

import numpy as np
import pytest

from llamafactory_sp.data.batching.counting import count_steps
from llamafactory_sp.data.samples.sample import Sample
from llamafactory_sp.sharding.rings import HOP_LATENCY
from tests.support.balancing import COSTS, CROSSOVER, dealer_for, one_step


def counted(lengths, dealer, *, is_balanced, accumulation=1):
    samples = [Sample(np.full(length, number), np.full(length, number)) for number, length in enumerate(lengths)]
    rings = dealer.balancer.rings
    packs, lots = one_step(samples, rings.num_ranks // rings.group_size, accumulation)
    return count_steps(packs, [lots], dealer if is_balanced else replace(dealer, balancer=None), rings)


def cost(length):
    return length + length**2 / CROSSOVER


def test_fixed_groups_wait_for_the_slowest_in_each_micro_batch():
    tally = counted([4000, 3000, 2000, 1000], dealer_for(2, 1), is_balanced=False, accumulation=2)
    assert tally.time == cost(4000) + cost(2000)
    assert tally.mean_cost == tally.mean_compute == (cost(4000) + cost(3000) + cost(2000) + cost(1000)) / 2
    assert (tally.micro_batches, tally.most_tokens, tally.tokens_by_width) == (2, 4000, {1: 10000})
    assert tally.hops_in_machines == tally.hops_across_machines == 0


def test_a_balanced_step_pays_for_its_ring():
    tally = counted([8000, 500, 500, 500, 500], dealer_for(4, 1), is_balanced=True)
    compute = cost(8000) / 4
    transfers = 3 * HOP_LATENCY + 2000 * COSTS.hop_in_machine / 2  # and half of the last hop
    assert tally.tokens_by_width == {4: 8000, 1: 2000}
    assert tally.time == pytest.approx(compute + transfers + cost(500))
    assert tally.mean_cost == pytest.approx(tally.time)
    assert tally.busy_share == pytest.approx((compute + cost(500)) / tally.time)
    assert (tally.most_tokens, tally.hops_in_machines, tally.hops_across_machines) == (2500, 3 * 8000, 0)


@pytest.mark.parametrize(
    ("ulysses", "within", "across"),
    [(1, 1.5, 1.5), (2, COSTS.hops_per_trade / 2, 1), (4, COSTS.hops_per_trade / 4, COSTS.hops_per_trade / 2)],
)
def test_what_each_token_sends_in_a_group_of_two_machines(ulysses, within, across):
    tally = counted([8000], dealer_for(4, 4, machine=2, ulysses=ulysses), is_balanced=False)
    assert (tally.hops_in_machines, tally.hops_across_machines) == (8000 * within, 8000 * across)
