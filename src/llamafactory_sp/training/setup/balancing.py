"""What a run needs to balance its steps: a process group of all ranks, and the speeds of their links."""

import logging
from dataclasses import replace

import torch
from transformers import PreTrainedConfig

from llamafactory_sp.config.options import ParallelOptions
from llamafactory_sp.devices.hardware import Cluster
from llamafactory_sp.distributed.links import confirmed_speed, ranks_per_machine
from llamafactory_sp.distributed.mesh import job_group
from llamafactory_sp.distributed.peers import Peers
from llamafactory_sp.distributed.world import World
from llamafactory_sp.library.sequence_parallel import SequenceParallel
from llamafactory_sp.models.cost import balancer_for
from llamafactory_sp.sharding.balancing import Balancer

logger = logging.getLogger(__name__)

_UNMEASURED_NETWORK = 10
"""The Gbit/s for each card that a run assumes if it must not measure. Hardly any ring can then cross machines."""


def set_up_balancing(
    parallel: SequenceParallel,
    config: PreTrainedConfig,
    options: ParallelOptions,
    dtype: torch.dtype,
    *,
    is_deterministic: bool,
    expert_parallel_size: int,
) -> tuple[SequenceParallel, Balancer | None]:
    """Return `parallel`, able to form any ring, and the balancer if there is one. All ranks call this together."""
    world = parallel.world

    def balancer_on(cluster: Cluster) -> Balancer | None:
        return balancer_for(
            config, options, parallel.support, cluster, dtype, expert_parallel_size=expert_parallel_size
        )

    # Every rank has to plan with the same figures, even if their cards differ.
    cluster = replace(world.broadcast(Cluster.here(world)), ranks_per_machine=ranks_per_machine(world))
    balancer = balancer_on(cluster)
    if not balancer or (parallel.group.dp_size == 1 and cluster.ranks_per_machine == world.size):
        return parallel, balancer  # one group within one machine keeps its own ring

    group = replace(parallel.group, job_group=job_group(world.device, world.timeout))
    (pool,) = (pool for pool in balancer.pools if world.rank in pool)
    # NCCL connects two ranks when they first send, with buffers of its own. Later the card may be too full for those.
    one_each = [1] * len(pool)
    greetings = torch.zeros(len(pool), device=world.device)
    Peers(pool, pool.index(world.rank), group.job_group).all_to_all(greetings, one_each, one_each)
    if is_deterministic:  # another speed gives other rings, and those round differently
        cluster = replace(cluster, network=_UNMEASURED_NETWORK)
    elif world.uses_gpu:
        cluster = with_measured_links(cluster, Peers(range(world.size), world.rank, group.job_group), world)
    return replace(parallel, group=group), balancer_on(cluster)


def with_measured_links(cluster: Cluster, everyone: Peers, world: World) -> Cluster:
    """Return the cluster with the speeds that its links reach. A card's name tells nothing about the network."""
    local_size = cluster.ranks_per_machine
    if local_size > 1:
        first_rank = world.rank - world.rank % local_size
        machine = Peers(range(first_rank, first_rank + local_size), world.rank - first_rank, everyone.process_group)
        expected = cluster.bandwidth(local_size)
        share = confirmed_speed(expected, machine, 1, world) / expected
        cluster = replace(cluster, card=cluster.card._replace(link=share * cluster.card.link))
    if local_size < world.size:
        cluster = replace(cluster, network=min(cluster.network, 8 * cluster.card.link))
        expected = cluster.bandwidth(world.size)
        share = confirmed_speed(expected, everyone, local_size, world) / expected
        cluster = replace(cluster, network=share * cluster.network)
        logger.info("Rings are planned for a network of %.3g Gbit/s for each card.", cluster.network)
    return cluster
