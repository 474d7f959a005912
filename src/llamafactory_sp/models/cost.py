"""What a model's shape means for planning and for grouping ranks."""

import math

from transformers import PreTrainedConfig

from llamafactory_sp.config.options import ParallelOptions
from llamafactory_sp.families import decoder_of
from llamafactory_sp.sharding.planner import Planner


def ulysses_size(config: PreTrainedConfig, options: ParallelOptions, ranks_per_machine: int) -> int:
    """Return how many consecutive ranks trade heads for tokens. It is 1 for a plain ring."""
    size = options.sequence_parallel_size
    if options.sequence_parallel_mode == "ulysses":
        return size
    if options.sequence_parallel_mode != "hybrid" or size == 1:
        return 1
    return options.ulysses_size or math.gcd(size, ranks_per_machine, decoder_of(config).num_kv_heads)


def planner_for(config: PreTrainedConfig, options: ParallelOptions) -> Planner:
    """Return a planner that weighs attention against the rest of a layer as this model's sizes do."""
    if options.sequence_parallel_size == 1:
        return Planner(size=1, crossover=math.inf)  # there is nothing to balance
    return Planner(
        size=options.sequence_parallel_size,
        crossover=_crossover(config),
        split_all=options.sequence_parallel_split == "all",
    )


def _crossover(config: PreTrainedConfig) -> float:
    """Return the length of a sample whose attention costs as much as its products with the weights."""
    decoder = decoder_of(config)
    text = decoder.text
    query_width = text.num_attention_heads * decoder.head_dim
    key_width = decoder.num_kv_heads * decoder.head_dim
    mlp_width = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None)
    if not isinstance(mlp_width, int):
        mlp_width = 4 * text.hidden_size
    mlps_per_token = getattr(text, "num_experts_per_tok", None) or 1
    weights_per_layer = text.hidden_size * (2 * query_width + 2 * key_width + 3 * mlp_width * mlps_per_token)

    layer_types = getattr(text, "layer_types", None) or ["full_attention"]
    full_attention_share = max(layer_types.count("full_attention"), 1) / len(layer_types)
    # Each weight costs 8 operations a token: 2 forward, 2 in recomputation and 4 backward.
    # For n tokens, causal attention costs 2 n^2 for each unit of query width forward, and 5 n^2 backward.
    return 8 * weights_per_layer / (7 * query_width * full_attention_share)
