"""What a model's shape means for planning and for grouping ranks."""

import math

from transformers import PreTrainedConfig

from llamafactory_sp.config.options import ParallelOptions
from llamafactory_sp.families import decoder_of
from llamafactory_sp.sharding.planner import Planner


def ulysses_size(config: PreTrainedConfig, options: ParallelOptions, ranks_per_machine: int) -> int:
    size = options.sequence_parallel_size
    if options.sequence_parallel_mode != "hybrid" or size == 1:
        return size if options.sequence_parallel_mode == "ulysses" else 1
    return options.ulysses_size or math.gcd(size, ranks_per_machine, decoder_of(config).num_kv_heads)


def planner_for(config: PreTrainedConfig, options: ParallelOptions) -> Planner:
    if options.sequence_parallel_size == 1:
        return Planner(size=1, crossover=math.inf)  # there is nothing to balance
    decoder = decoder_of(config)
    text = decoder.text
    query_width, key_width = text.num_attention_heads * decoder.head_dim, decoder.num_kv_heads * decoder.head_dim
    mlp_width = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None)
    mlp_width = mlp_width if isinstance(mlp_width, int) else 4 * text.hidden_size
    weights = text.hidden_size * (
        2 * query_width + 2 * key_width + 3 * mlp_width * (getattr(text, "num_experts_per_tok", None) or 1)
    )
    kinds = getattr(text, "layer_types", None) or ["full_attention"]
    quadratic_share = max(kinds.count("full_attention"), 1) / len(kinds)
    # For n tokens, a layer's weights cost 8 operations each a token: forward, recomputation and a double backward.
    # Causal attention costs 2 n^2 for each unit of query width forward, and 2.5 times that backward.
    return Planner(
        size=options.sequence_parallel_size,
        crossover=8 * weights / (7 * query_width * quadratic_share),
        split_all=options.sequence_parallel_split == "all",
    )
