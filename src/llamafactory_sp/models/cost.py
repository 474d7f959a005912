"""What a model's shape means for planning and for the choice of kernel."""

from typing import Any

from llamafactory_sp.config.options import ParallelOptions
from llamafactory_sp.sharding.planner import Planner


def head_width(config: Any) -> int:
    text = config.get_text_config()
    return getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads


def planner_for(config: Any, options: ParallelOptions) -> Planner:
    text = config.get_text_config()
    query_width = text.num_attention_heads * head_width(config)
    key_width = (getattr(text, "num_key_value_heads", None) or text.num_attention_heads) * head_width(config)
    mlp_width = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
    weights = text.hidden_size * (2 * query_width + 2 * key_width + 3 * mlp_width)
    # For n tokens, a layer's weights cost 8 operations each a token: forward, recomputation and a double backward.
    # Causal attention costs 2 n^2 for each unit of query width forward, and 2.5 times that backward.
    return Planner(
        size=options.sequence_parallel_size,
        crossover=8 * weights / (7 * query_width),
        split_all=options.sequence_parallel_split == "all",
    )
