"""A rough count of what a model computes and sends for a sample, from its config alone. Planning needs no more."""

import math
from collections import Counter
from typing import NamedTuple

from transformers import PreTrainedConfig

from llamafactory_sp.families import Family, decoder_of
from llamafactory_sp.families.family import BESIDE_ATTENTION

_LONG_WINDOW = 2**15
"""A sliding window of this length or more counts as full attention."""


class _Passes(NamedTuple):
    """How often each kind of work runs in a step, as a multiple of its forward pass."""

    weights: float
    attention: float
    sparse_attention: float
    transfers: float
    """This is a share of what travels in training."""


_TRAINED = _Passes(weights=4, attention=3.5, sparse_attention=5.5, transfers=1)
"""Recomputation repeats the products and sparse attention, but keeps the results of full attention."""
_FROZEN = _Passes(weights=1, attention=1, sparse_attention=1, transfers=0.25)


class Work(NamedTuple):
    """The sums over all layers. A width counts the values of one token."""

    per_token: float
    """The operations for each token, on the rank that holds it."""
    per_squared_length: float
    """The operations for a sample of n tokens, divided by n^2: those of full attention and of indexers."""
    ring_width: float
    """The keys and values of the layers in which a token attends to all before it."""
    traded_width: float
    """Those layers' queries and outputs too."""
    windowed_width: float
    gathered_width: float
    """The rows of the indexed layers."""
    in_recurrent_layers: float
    """The part of `per_token` that lies in layers with a recurrence."""

    @property
    def crossover(self) -> float:
        """The length of a sample whose quadratic work equals its linear work."""
        return self.per_token / self.per_squared_length

    def plus(self, other: "Work") -> "Work":
        return Work(*(own + added for own, added in zip(self, other, strict=True)))


def work_of(config: PreTrainedConfig, expert_parallel_size: int, *, is_frozen: bool = False) -> Work:
    """Return the work of a step, or with `is_frozen` that of a forward pass alone."""
    decoder = decoder_of(config)
    passes = _FROZEN if is_frozen else _TRAINED
    indexed = decoder.indexed_layers.values()
    kinds = _layer_kinds(decoder)
    full_layers = kinds["full_attention"] + kinds[BESIDE_ATTENTION]
    if not indexed:
        full_layers = max(full_layers, 1)  # which keeps the crossover finite
    query_width = decoder.text.num_attention_heads * decoder.head_dim
    key_value_width = 2 * decoder.num_kv_heads * decoder.head_dim

    in_products = passes.weights * 2 * (_attention_weights(decoder) + _mlp_weights(decoder, expert_parallel_size))
    in_sparse_attention = passes.sparse_attention * sum(spec.flops_per_pick * spec.rule.budget for spec in indexed)
    # A sample has n^2 / 2 pairs, and full attention takes 4 operations for each pair and each value of a query.
    in_pairs = passes.attention * full_layers * 4 * query_width + sum(spec.index_flops_per_pair for spec in indexed)
    return Work(
        per_token=kinds.total() * in_products + in_sparse_attention,
        per_squared_length=in_pairs / 2,
        ring_width=passes.transfers * full_layers * key_value_width,
        traded_width=passes.transfers * full_layers * (key_value_width + 2 * query_width),
        windowed_width=passes.transfers * (kinds["sliding_attention"] + kinds["chunked_attention"]) * key_value_width,
        gathered_width=passes.transfers * sum(spec.heads.token_width for spec in indexed),
        in_recurrent_layers=(kinds["linear_attention"] + kinds[BESIDE_ATTENTION]) * in_products,
    )


def _layer_kinds(decoder: Family) -> Counter[str]:
    if decoder.layer_types:
        return Counter(decoder.layer_types)
    window = getattr(decoder.text, "sliding_window", None) or math.inf
    kind = "sliding_attention" if window < _LONG_WINDOW else "full_attention"
    return Counter({kind: decoder.text.num_hidden_layers})


def _attention_weights(decoder: Family) -> int:
    text = decoder.text
    query_width = text.num_attention_heads * decoder.head_dim
    key_width = decoder.num_kv_heads * decoder.head_dim
    latent_dim = getattr(text, "kv_lora_rank", None)
    if not latent_dim:
        return text.hidden_size * (2 * query_width + 2 * key_width)
    # Latent attention makes its keys and values, and mostly its queries, by two narrow products each.
    output_width = text.num_attention_heads * decoder.value_dim
    query_rank = getattr(text, "q_lora_rank", None)
    to_queries = query_rank * (text.hidden_size + query_width) if query_rank else text.hidden_size * query_width
    return to_queries + latent_dim * (text.hidden_size + query_width + output_width) + output_width * text.hidden_size


def _mlp_weights(decoder: Family, expert_parallel_size: int) -> int:
    """Return the weights of the MLPs that one token passes on the rank that holds it."""
    if expert_parallel_size > 1 and decoder.has_experts:  # the exchange evens out their work, wherever the tokens are
        return 0
    text = decoder.text
    width = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None)
    if not isinstance(width, int):
        width = 4 * text.hidden_size
    return 3 * text.hidden_size * width * (getattr(text, "num_experts_per_tok", None) or 1)
