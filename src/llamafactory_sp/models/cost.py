"""What a model's shape means for planning and for grouping ranks."""

import math
from collections import Counter
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from llamafactory_sp.config.options import ParallelOptions
from llamafactory_sp.devices.hardware import Cluster
from llamafactory_sp.families import decoder_of
from llamafactory_sp.families.family import BESIDE_ATTENTION
from llamafactory_sp.models.support import Support, Teacher
from llamafactory_sp.sharding.balancing import Balancer
from llamafactory_sp.sharding.planner import Planner
from llamafactory_sp.sharding.rings import Rings, TransferCosts

_OPERATIONS_PER_WEIGHT = 8
"""For each token, a weight costs 2 operations forward, 2 in recomputation and 4 backward."""
_SHARE_OF_PEAK = 0.6
"""The share of a card's peak FLOPS that a layer is taken to reach."""
_SPLIT_RECURRENCE_COST = 0.1
"""A guess at what splitting adds to a recurrent layer, whose kernel then also computes a summary of each chunk."""
_LONG_WINDOW = 2**15
"""A sliding window of this length or more counts as full attention."""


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
    layer = _layer_with_teacher(config, teacher, expert_parallel_size)
    return Planner(size=size, crossover=layer.crossover, split_all=_splits_all(options))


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
    layer = _layer_with_teacher(config, teacher, expert_parallel_size)
    tflops = cluster.card.float32_tflops if dtype == torch.float32 else cluster.card.tflops
    seconds_per_token = _OPERATIONS_PER_WEIGHT * layer.weights / (_SHARE_OF_PEAK * 1e12 * tflops)
    # Keys and values travel in both passes, and their gradients travel in float32.
    hop_bytes = 2 * layer.key_width * (2 * dtype.itemsize + torch.float32.itemsize)
    # Ulysses trades queries, keys, values and outputs in both passes, and then the gradients of all four.
    trade_bytes = 3 * (2 * layer.query_width + 2 * layer.key_width) * dtype.itemsize

    def hop_cost(span: int) -> float:
        return layer.full_attention_share * hop_bytes / cluster.bandwidth(span) / seconds_per_token

    return Rings(
        num_ranks=cluster.ranks,
        group_size=options.sequence_parallel_size,
        ulysses_size=ulysses_size(config, options, cluster.local_ranks),
        ranks_per_machine=cluster.local_ranks,
        num_kv_heads=decoder_of(config).num_kv_heads,
        costs=TransferCosts(
            hop_in_machine=hop_cost(cluster.local_ranks),
            hop_across_machines=hop_cost(cluster.ranks),
            hops_per_trade=trade_bytes / hop_bytes,
            windowed_layers=layer.windowed_share / layer.full_attention_share,
            recurrence=_SPLIT_RECURRENCE_COST * layer.recurrent_share,
        ),
    )


def _splits_all(options: ParallelOptions) -> bool:
    return options.sequence_parallel_split == "all" and options.sequence_parallel_size > 1


class _MeanLayer(NamedTuple):
    weights: int
    """The number of weights that one token passes on the rank that holds it."""
    query_width: int
    key_width: int
    full_attention_share: float
    """The share of the layers in which a token attends to all before it."""
    windowed_share: float
    recurrent_share: float

    @property
    def crossover(self) -> float:
        """The length of a sample whose attention costs as much as its products with the weights."""
        # For n tokens, causal attention costs 2 n^2 for each unit of query width forward, and 5 n^2 backward.
        return _OPERATIONS_PER_WEIGHT * self.weights / (7 * self.query_width * self.full_attention_share)


def _layer_with_teacher(config: PreTrainedConfig, teacher: Teacher | None, expert_parallel_size: int) -> _MeanLayer:
    """Return the model's mean layer, widened until it costs as much as with its share of the teacher's forward pass."""
    layer = _mean_layer(config, expert_parallel_size)
    if teacher is None:
        return layer
    other = _mean_layer(teacher.config, expert_parallel_size)
    layers = teacher.config.get_text_config().num_hidden_layers / config.get_text_config().num_hidden_layers
    attention_layers = layers * other.full_attention_share / layer.full_attention_share
    # The forward pass is 2 of a weight's 8 operations, 2 of attention's 7, and 2 of the 8 bytes of a key's journeys.
    return layer._replace(
        weights=layer.weights + round(layers * other.weights * 2 / _OPERATIONS_PER_WEIGHT),
        query_width=layer.query_width + round(attention_layers * other.query_width * 2 / 7),
        key_width=layer.key_width + round(attention_layers * other.key_width * 2 / 8),
    )


def _mean_layer(config: PreTrainedConfig, expert_parallel_size: int) -> _MeanLayer:
    decoder = decoder_of(config)
    text = decoder.text
    query_width = text.num_attention_heads * decoder.head_dim
    key_width = decoder.num_kv_heads * decoder.head_dim
    mlp_width = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None)
    if not isinstance(mlp_width, int):
        mlp_width = 4 * text.hidden_size
    mlps_per_token = getattr(text, "num_experts_per_tok", None) or 1
    if expert_parallel_size > 1 and decoder.has_experts:  # the exchange evens out their work, wherever the tokens are
        mlps_per_token = 0
    weights = text.hidden_size * (2 * query_width + 2 * key_width + 3 * mlp_width * mlps_per_token)

    window = getattr(text, "sliding_window", None) or math.inf
    kinds = Counter(decoder.layer_types)
    if not kinds:
        kinds["sliding_attention" if window < _LONG_WINDOW else "full_attention"] = text.num_hidden_layers
    full_layers = max(kinds["full_attention"] + kinds[BESIDE_ATTENTION], 1)  # which keeps the crossover finite
    windowed_layers = kinds["sliding_attention"] + kinds["chunked_attention"]
    recurrent_layers = kinds["linear_attention"] + kinds[BESIDE_ATTENTION]
    shares = (count / kinds.total() for count in (full_layers, windowed_layers, recurrent_layers))
    return _MeanLayer(weights, query_width, key_width, *shares)
