"""Rings of different widths under NCCL's rules: no tags, no buffering, and transfers matched by their order alone.

Each rank runs a real model forward and backward on its own, while its transfers are only noted. Which transfers a rank
starts does not depend on the values that it receives. The notes of all ranks are then played against each other.
"""

from collections import namedtuple
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from llamafactory_sp.attention.micro_batch import AttentionSettings, MicroBatchAttention
from llamafactory_sp.data.samples.sample import Sample
from llamafactory_sp.distributed import peers
from llamafactory_sp.distributed.mesh import CpGroup
from llamafactory_sp.models.bridge import ShardTask, connect
from llamafactory_sp.sharding import rings
from tests.support.balancing import COSTS, dealer_for, one_step
from tests.support.sweep import swept
from tests.support.training import load_stock

Communicator = namedtuple("Communicator", "name ranks")
Transfer = namedtuple("Transfer", "communicator source target size")
# Ranks, sequence_parallel_size, ranks in a machine, ulysses_size.
JOBS = [(4, 1, 4, 1), (6, 3, 2, 1), (8, 2, 4, 1), (8, 4, 4, 2), (5, 1, 5, 1)]


def noting_distributed(rank, batches):
    """Stands in for torch.distributed. A batch lists what starts together, and nothing later starts before it ends."""

    def transfer(is_send, tensor, peer, communicator):
        assert tensor.is_contiguous()
        assert peer in communicator.ranks
        if not is_send:
            tensor.zero_()
        ends = (rank, peer) if is_send else (peer, rank)
        return Transfer(communicator, *ends, tensor.nbytes)

    def all_to_all_single(incoming, outgoing, received, sent, group):
        batch = []
        for peer, to_send, to_receive in zip(group.ranks, outgoing.split(sent), incoming.split(received), strict=True):
            both = [transfer(True, to_send, peer, group), transfer(False, to_receive, peer, group)]
            batch += both if peer != rank else []
        batches.append(batch)

    def all_reduce(values, group):
        one_each = [1] * len(group.ranks)
        copies = values.expand(len(one_each), *values.shape).contiguous()
        all_to_all_single(copies.clone(), copies, one_each, one_each, group)

    def all_gather_single(by_rank, own, group):
        all_reduce(own, group)
        by_rank.zero_()

    return SimpleNamespace(
        isend=True,
        irecv=False,
        P2POp=transfer,
        batch_isend_irecv=lambda batch: batches.append(batch) or [],
        all_to_all_single=all_to_all_single,
        all_reduce=all_reduce,
        all_gather_single=all_gather_single,
        reduce_scatter_single=lambda total, by_rank, group: all_reduce(total.zero_(), group),
        get_world_size=lambda communicator: len(communicator.ranks),
    )


def unfinished_ranks(batches_by_rank):
    """A transfer happens only while both of its ranks are at a batch that holds it, with the same size."""
    queues = [[list(batch) for batch in batches if batch] for batches in batches_by_rank]
    has_moved = True
    while has_moved:
        has_moved = False
        for queue in queues:
            for transfer in list(queue[0]) if queue else ():
                ends = (queues[transfer.source], queues[transfer.target])
                if all(end and transfer in end[0] for end in ends):
                    has_moved = True
                    for end in ends:
                        end[0].remove(transfer)
                        if not end[0]:
                            end.pop(0)
    return [rank for rank, queue in enumerate(queues) if queue]


def fixed_group(rank, ranks, size, ulysses):
    own = range(rank - rank % size, rank - rank % size + size)
    traders = range(rank - rank % ulysses, rank - rank % ulysses + ulysses)
    return CpGroup(
        size=size,
        rank=rank % size,
        dp_rank=rank // size,
        dp_size=ranks // size,
        process_group=Communicator("group", own),
        ulysses_size=ulysses,
        ulysses_group=Communicator("ulysses", traders),
        ring_group=Communicator("ring", own[rank % ulysses :: ulysses]),
        job_group=Communicator("job", range(ranks)),
    )


@pytest.fixture(scope="module")
def models(tiny_model):
    """They have windows, recurrent layers with a balancing loss and recomputation, and indexed layers."""
    windows = load_stock(tiny_model("qwen2"))
    connect(windows)
    recurrent = load_stock(tiny_model("qwen3_next"))
    recurrent.activation_checkpointing_enable()
    connect(recurrent.train(), aux_loss_coef=0.1)
    indexed = load_stock(tiny_model("dots3_note_text"))
    connect(indexed)
    branching = load_stock(tiny_model("qwen3_5_text"))  # the balancing loss rules out shared starts
    connect(branching)
    return {"windows": windows, "recurrent": recurrent, "indexed": indexed, "recurrent trees": branching}


@pytest.mark.parametrize("name", ["windows", "recurrent", "indexed", swept("recurrent trees")])
@settings(max_examples=5)
@given(job=st.sampled_from(JOBS), seed=st.integers(0, 999))
def test_every_transfer_meets_its_counterpart(models, job, name, seed):
    ranks, size, machine, ulysses = job
    random = np.random.default_rng(seed)
    shares = name == "recurrent trees"
    samples = []
    for length in random.lognormal(3.3, 1, 2 * ranks // size).clip(2, 200).astype(int):
        ids = random.integers(3, 250, length)
        labels = np.where(np.arange(length) >= random.integers(length), ids, -100)
        if shares:  # a pair, which stays together on its ring
            rejected = np.append(ids[: length // 2], 2)
            samples.append(Sample(np.append(ids, rejected), np.append(labels, rejected), rejected_from=length))
        else:
            samples.append(Sample(ids, labels))
    costs = COSTS._replace(hop_across_machines=0.03)
    dealer = dealer_for(ranks, size, machine, ulysses, costs, shares=shares, crossover=30)
    planner = replace(dealer.builder.planner, shares_all=True)
    dealer = replace(dealer, builder=replace(dealer.builder, planner=planner))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rings, "HOP_LATENCY", 0)  # so that these short samples are split as long ones would be
        (assignments,) = dealer.deal(*one_step(samples, ranks // size, 1))
        widths = {len(placement.ranks) for assignment in assignments for placement in assignment.placements}
        assume(len(widths - {1}) > 1)
        batches_by_rank = [[] for _ in range(ranks)]
        has_forks = False
        for assignment, rank in product(assignments, range(ranks)):
            if rank not in assignment.ranks:
                continue
            noting = noting_distributed(rank, batches_by_rank[rank])
            patch.setattr(peers, "dist", noting)
            patch.setattr(peers, "_all_gather_single", noting.all_gather_single)
            patch.setattr(peers, "_reduce_scatter_single", noting.reduce_scatter_single)
            own_samples = [samples[member] for member in assignment.members]
            shard = dealer.builder.build(own_samples, assignment.ranks.index(rank), assignment.placements)
            group = fixed_group(rank, ranks, size, ulysses)
            has_forks |= any(chain.depth for strand in shard.plan.strands for chain in strand.chains)
            attention = MicroBatchAttention(shard.plan, group, AttentionSettings(), assignment.ranks)
            models[name](input_ids=shard.input_ids, shard_task=ShardTask(shard, attention)).backward()

    assert has_forks == shares
    assert any(batches_by_rank)
    assert unfinished_ranks(batches_by_rank) == []


def test_the_play_notices_two_rings_that_ranks_enter_in_opposite_orders():
    job = Communicator("job", range(3))

    def ring_step(rank, size):
        return [Transfer(job, rank, (rank + 1) % size, size), Transfer(job, (rank - 1) % size, rank, size)]

    in_order = [[ring_step(rank, size) for size in (3, 2) if rank < size] for rank in range(3)]
    assert unfinished_ranks(in_order) == []
    assert unfinished_ranks([in_order[0][::-1], *in_order[1:]]) == [0, 1, 2]
