"""Transfers among only some ranks of a process group, over gloo."""

import torch

from llamafactory_sp.distributed.mesh import job_group
from llamafactory_sp.distributed.peers import Peers
from tests.support.ranks import join_cpu_world, run_ranks

RANKS = range(1, 4)
COUNTS = [[1, 0, 2], [3, 1, 0], [0, 0, 0]]
"""How many rows each peer sends to each."""


def test_three_of_four_ranks_exchange_gather_add_up_and_spread_without_the_fourth():
    def one_rank():
        world = join_cpu_world()
        process_group = job_group(world.device, None)
        if world.rank not in RANKS:
            return None
        index = RANKS.index(world.rank)
        peers = Peers(RANKS, index, process_group)
        rows = 10.0 * world.rank + torch.arange(sum(COUNTS[index]))
        arrived = peers.all_to_all(rows, COUNTS[index], [sent[index] for sent in COUNTS])
        total = torch.tensor([[world.rank, world.rank**2]], dtype=torch.float64)
        peers.add_up(total)
        gathered = peers.all_gather(torch.tensor([world.rank]))
        assert gathered.tolist() == [[1], [2], [3]]
        assert peers.reduce_scatter(world.rank * gathered).tolist() == [6 * world.rank]
        return arrived.tolist(), total.tolist(), world.spread(f"from {world.rank}", RANKS)

    idle, *results = run_ranks(4, one_rank)
    assert idle is None
    assert results == [(rows, [[6, 14]], "from 1") for rows in ([10, 20, 21, 22], [23], [11, 12])]
