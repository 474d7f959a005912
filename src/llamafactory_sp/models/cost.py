"""What a model's shape means for planning and for grouping ranks."""

import math

import torch
from transformers import PreTrainedConfig

from llamafactory_sp.attention.recurrent.runs import TILE_TOKENS
from llamafactory_sp.config.options import ParallelOptions
from llamafactory_sp.data.templates.setup import Tokenisation
from llamafactory_sp.devices.hardware import Cluster
from llamafactory_sp.families import decoder_of
from llamafactory_sp.models.support import Support, Teacher
from llamafactory_sp.models.work import Work, work_of
from llamafactory_sp.sharding.balancing import Balancer
from llamafactory_sp.sharding.planner import Planner
from llamafactory_sp.sharding.rings import Rings, TransferCosts

_SHARE_OF_PEAK = 0.6
"""The share of a card's peak FLOPS that a layer is taken to reach."""
_SPLIT_RECURRENCE_COST = 0.1
"""A guess at what splitting adds to a recurrent layer, whose kernel then also computes a summary of each chunk."""


def ulysses_size(config: PreTrainedConfig, options: ParallelOptions, ranks_per_machine: int) -> int:
    """Return how many consecutive ranks trade heads for tokens. It is 1 for a plain ring."""
    size = options.sequence_parallel_size
    if options.sequence_parallel_mode == "ulysses":
        return size
    if options.sequence_parallel_mode != "hybrid" or size == 1:
        return 1
    return options.ulysses_size or math.gcd(size, ranks_per_machine, decoder_of(config).num_kv_heads)


def planner_for(
    config: PreTrainedConfig,
    options: ParallelOptions,
    *,
    is_shardable: bool = True,
    expert_parallel_size: int = 1,
    teacher: Teacher | None = None,
) -> Planner:
    """Return a planner that weighs attention against the rest of a layer as this model's sizes do."""
    if not is_shardable:
        return Planner(size=1, crossover=math.inf)  # it has nothing to balance, and may have no attention at all
    size = options.sequence_parallel_size
    work = _work_with_teacher(config, teacher, expert_parallel_size)
    return Planner(
        size=size, crossover=work.crossover, split_all=_splits_all(options), state_cost=_state_cost(config, teacher)
    )


def for_packing(tokenisation: Tokenisation, config: PreTrainedConfig, support: Support) -> Tokenisation:
    """Return the tokenisation with what the packing of common starts needs to know about this model."""
    if not support.can_share:
        return tokenisation._replace(can_share=False)
    return tokenisation._replace(can_share=True, state_cost=_state_cost(config, support.teacher))


def balancer_for(
    config: PreTrainedConfig,
    options: ParallelOptions,
    support: Support,
    cluster: Cluster,
    dtype: torch.dtype,
    *,
    expert_parallel_size: int = 1,
) -> Balancer | None:
    """Return what balances the steps of this model on this cluster, or None if its groups stay fixed."""
    if not options.balance_across_groups or not support.is_shardable or cluster.ranks == 1:
        return None
    rings = rings_for(
        config, options, cluster, dtype, expert_parallel_size=expert_parallel_size, teacher=support.teacher
    )
    # The lengths of packs count a common start once if the model can share it, even if the options then forbid that.
    lengths_show_tokens = support.shares_prefixes or not support.can_share
    return Balancer(
        rings=rings,
        splits_all=_splits_all(options),
        joins_lots=lengths_show_tokens and not support.trains_tower,
        limits_media=support.trains_tower,
    )


def rings_for(
    config: PreTrainedConfig,
    options: ParallelOptions,
    cluster: Cluster,
    dtype: torch.dtype,
    *,
    is_shardable: bool = True,
    expert_parallel_size: int = 1,
    teacher: Teacher | None = None,
) -> Rings:
    """Return the rings that the cluster's ranks may form, with what their transfers cost this model."""
    if not is_shardable:  # its ranks stay alone, and it may have no attention at all
        return Rings(
            num_ranks=cluster.ranks,
            group_size=1,
            ulysses_size=1,
            ranks_per_machine=cluster.local_ranks,
            num_kv_heads=1,
            costs=TransferCosts(0, 0, 0),
        )
    work = _work_with_teacher(config, teacher, expert_parallel_size)
    tflops = cluster.card.float32_tflops if dtype == torch.float32 else cluster.card.tflops
    seconds_per_token = work.per_token / (_SHARE_OF_PEAK * 1e12 * tflops)
    # Keys and values travel in both passes, and their gradients travel in float32.
    bytes_of_a_value = 2 * dtype.itemsize + torch.float32.itemsize
    # An indexed layer gathers its rows once more, for its recomputation.
    gathered_bytes = work.gathered_width * (bytes_of_a_value + dtype.itemsize)
    hop_bytes = work.ring_width * bytes_of_a_value + gathered_bytes
    # Ulysses trades queries, keys, values and outputs in both passes, and then the gradients of all four.
    trade_bytes = 3 * work.traded_width * dtype.itemsize

    def hop_cost(span: int) -> float:
        return hop_bytes / cluster.bandwidth(span) / seconds_per_token

    return Rings(
        num_ranks=cluster.ranks,
        group_size=options.sequence_parallel_size,
        ulysses_size=ulysses_size(config, options, cluster.local_ranks),
        ranks_per_machine=cluster.local_ranks,
        num_kv_heads=decoder_of(config).num_kv_heads if work.ring_width else 1,  # so that no ring trades heads in vain
        costs=TransferCosts(
            hop_in_machine=hop_cost(cluster.local_ranks),
            hop_across_machines=hop_cost(cluster.ranks),
            hops_per_trade=trade_bytes / hop_bytes,
            windowed_layers=work.windowed_width * bytes_of_a_value / hop_bytes,
            recurrence=_SPLIT_RECURRENCE_COST * work.in_recurrent_layers / work.per_token,
            gathered_share=gathered_bytes / hop_bytes,
        ),
    )


def _state_cost(config: PreTrainedConfig, teacher: Teacher | None = None) -> int:
    """Return how many tokens cost as much as one more branch does in the recurrent layers of a model or its teacher.

    The branch leaves a tile partly empty, and a layer holds several copies of its summary. That is set against the
    few dozen times `hidden_size` values that a layer holds for a token. Packs depend on the result, so changing it
    would keep checkpoints from resuming.
    """
    decoder = decoder_of(config)
    spec = decoder.recurrence if decoder.has_recurrent_layers else None
    cost = 0
    if spec and spec.rule:
        cost = TILE_TOKENS + spec.summary_size // (2 * decoder.text.hidden_size)
    return max(cost, _state_cost(teacher.config)) if teacher else cost


def _splits_all(options: ParallelOptions) -> bool:
    return options.sequence_parallel_split == "all" and options.sequence_parallel_size > 1


def _work_with_teacher(config: PreTrainedConfig, teacher: Teacher | None, expert_parallel_size: int) -> Work:
    work = work_of(config, expert_parallel_size)
    if teacher is None:
        return work
    return work.plus(work_of(teacher.config, expert_parallel_size, is_frozen=True))
