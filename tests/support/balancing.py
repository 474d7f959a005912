"""Steps of samples in memory, and what the dealer makes of them."""

import numpy as np

import llamafactory_sp
from llamafactory_sp.data.batching.dealer import Dealer
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.sampler import StepSampler
from llamafactory_sp.data.batching.shards import ShardBuilder
from llamafactory_sp.sharding import rings, widths
from llamafactory_sp.sharding.balancing import Balancer
from llamafactory_sp.sharding.planner import Planner
from llamafactory_sp.sharding.rings import Rings, TransferCosts

CROSSOVER = 2000
COSTS = TransferCosts(hop_in_machine=0.02, hop_across_machines=0.18, hops_per_trade=3.75)


class InMemory(list):
    @property
    def lengths(self):
        return np.array([len(sample.input_ids) for sample in self])


def dealer_for(ranks, size, machine=8, ulysses=1, costs=COSTS, shares=True, splits_all=False, crossover=CROSSOVER):
    possible = Rings(
        num_ranks=ranks, group_size=size, ulysses_size=ulysses, ranks_per_machine=machine, num_kv_heads=2, costs=costs
    )
    builder = ShardBuilder(
        planner=Planner(size=size, crossover=crossover, split_all=splits_all), shares_prefixes=shares
    )
    return Dealer(builder=builder, balancer=Balancer(rings=possible, splits_all=splits_all))


def one_step(samples, groups, accumulation):
    """All samples as one step: its packs, and the lots of the fixed groups."""
    packs = Packs.one_sample_each(InMemory(samples))
    sampler = StepSampler(lengths=packs.lengths, batch_size=len(samples), accumulation=accumulation, groups=groups)
    return packs, sampler.lots(np.arange(len(packs)))


def plan_of(assignment, samples, dealer):
    return dealer.builder.plan([samples[member] for member in assignment.members], assignment.placements).plan


def train_noting_rings(options, **datasets):
    """Train on this rank. Return the metrics, and for each of its shards the size and Ulysses size of its rings."""
    # A few short samples then get rings of several widths, as many long ones would.
    rings.HOP_LATENCY = 0
    widths._HALVING_TOLERANCE = 0.1
    noted = []
    build = ShardBuilder.build

    def noting(builder, samples, rank, placements=()):
        noted.append([(len(own.ranks), own.ulysses_size) for own in placements if rank in own.ranks])
        return build(builder, samples, rank, placements)

    ShardBuilder.build = noting
    return llamafactory_sp.train(options, **datasets), noted
