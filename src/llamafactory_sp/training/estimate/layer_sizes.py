"""Read the sizes of a decoder layer off its modules, without knowing the model's family."""

from collections.abc import Container, Iterator

from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from llamafactory_sp.attention.indexed.interface import IndexedSpec
from llamafactory_sp.families import Family, decoder_of, recurrent_forward
from llamafactory_sp.models.anatomy import is_transformers_code
from llamafactory_sp.models.expert_stacks import is_stock_experts
from llamafactory_sp.models.fused.hyper_connections import ConnectionKind
from llamafactory_sp.training.estimate.layers import (
    Attention,
    Connection,
    Experts,
    Indexing,
    Layer,
    NgramEmbedding,
    Projection,
)
from llamafactory_sp.training.estimate.weights import Weights


def describe_layer(layer: nn.Module, index: int, config: PreTrainedConfig, *, has_backward: bool) -> Layer:
    """Sort the layer's children into norms, the work on its streams, mixers and MLPs, and return their sizes."""
    decoder = decoder_of(config)
    text = config.get_text_config()
    hidden = decoder.text.hidden_size
    layer_family = Family(text.per_layer_config[index]) if text.is_heterogeneous else decoder

    norms = {name: child for name, child in layer.named_children() if _is_norm(child)}
    connections = [child for child in layer.children() if ConnectionKind.of(child)]
    ngrams = getattr(layer, "ple", None)
    parts = [child for child in layer.children() if child not in (*norms.values(), *connections, ngrams)]
    connection = describe_connection(connections[0]) if connections else None
    recurrences = [part for part in parts if recurrent_forward(part)]
    attentions = [part for part in parts if part not in recurrences and "Attention" in type(part).__name__]
    mixers = recurrences + attentions
    mlps = [part for part in parts if part not in mixers and list(part.parameters())]

    attention = None
    apart: list[nn.Module] = []
    if attentions:
        layer_type = decoder.layer_types[index] if index < len(decoder.layer_types) else None
        spec = decoder.indexed_layers.get(index) if is_transformers_code(layer) else None
        indexing = _indexing(attentions[0], spec) if spec else None
        attention = _attention(attentions[0], layer_family, _window(layer_family.text, layer_type), indexing)
        if indexing:
            apart = [child for name, child in attentions[0].named_children() if name in ("indexer", "kv_b_proj")]
    mlp_dropouts = [name for mlp in mlps for name, module in mlp.named_modules() if _drops_out(module)]
    has_gated_parts = any(name.endswith((".down_proj", "feed_forward.w2")) for name, _ in layer.named_modules())
    return Layer(
        weights=count_weights(layer),
        norms=len(norms),
        gated_norms=sum(any(_linear_layers(norm)) for norm in norms.values()),
        trains_norms=any(map(_trains_own_weights, [*norms.values(), *connections])),
        connection=connection,
        ngrams=_ngram_embedding(ngrams) if ngrams else None,
        attention=attention,
        recurrence=decoder.recurrence if recurrences else None,
        has_bounded_decay=any(map(_has_bounded_decay, recurrences)),
        mixer=_projections(mixers, hidden, without=apart),
        mlp=_projections(mlps, hidden),
        experts=_experts(mlps, layer_family.text),
        has_fusable_mlp=has_gated_parts and all("lora_dropout" in name for name in mlp_dropouts),
        has_clamped_mlp=any(hasattr(part, "gate_proj") and _clamps(part) for mlp in mlps for part in mlp.modules()),
        has_mlp_dropout=bool(mlp_dropouts),
        saves_mlp_result=bool(connections) or any(name.startswith(("post_feedforward", "post_mlp")) for name in norms),
        has_backward=has_backward,
    )


def describe_connection(module: nn.Module) -> Connection | None:
    """Return the sizes of a hyper-connection, or None if the module is none."""
    kind = ConnectionKind.of(module)
    return Connection(kind, tuple(_linear_layers(module)), _trains_own_weights(module)) if kind else None


def _ngram_embedding(module: nn.Module) -> NgramEmbedding:
    taps = next(part.kernel_size[0] for part in module.modules() if isinstance(part, nn.Conv1d))
    return NgramEmbedding(count_weights(module), tuple(_linear_layers(module)), taps, _trains_own_weights(module))


def _trains_own_weights(module: nn.Module) -> bool:
    return any(weight.requires_grad and "lora_" not in name for name, weight in module.named_parameters())


def count_weights(module: nn.Module) -> Weights:
    """Count a module's weights, and those among them that expert parallelism would share out."""
    experts = [part for part in module.modules() if is_stock_experts(part)]
    return Weights.of(module.parameters(), of_experts=[weight for part in experts for weight in part.parameters()])


def _attention(module: nn.Module, family: Family, window: int | None, indexing: Indexing | None) -> Attention:
    heads = family.text.num_attention_heads
    norms = [name for name, child in module.named_children() if _is_norm(child)]
    latents = [weight.numel() for name, weight in module.named_parameters() if name.endswith("_a_layernorm.weight")]
    if latents:
        normed_width = sum(latents)
    elif norms:
        normed_width = (heads + family.num_kv_heads) * family.head_dim
    else:
        normed_width = 0
    # The queries' projection is twice as wide if it also gives a gate.
    gated_width = 2 * heads * family.head_dim
    widest_output = max((projection.outputs for projection in _linear_layers(module)), default=0)
    has_wide_queries = widest_output == gated_width and gated_width > family.text.hidden_size
    gates_with_queries = hasattr(module, "q_gate_proj") or (hasattr(module, "q_proj") and has_wide_queries)
    own_gates = [child for name, child in module.named_children() if name in ("gate_proj", "g_proj")]
    gate_width = sum(projection.outputs for gate in own_gates for projection in _linear_layers(gate))
    indexer = getattr(module, "indexer", None)
    return Attention(
        heads=heads,
        kv_heads=family.num_kv_heads,
        head_dim=family.head_dim,
        value_dim=family.value_dim,
        window=window,
        normed_width=normed_width,
        norms_values="v_norm" in norms,
        stores_kv=getattr(module, "store_full_length_kv", False),
        gate_width=heads * family.value_dim if gates_with_queries else gate_width,
        gates_with_queries=gates_with_queries,
        index_heads=0 if indexing else getattr(indexer, "n_heads", getattr(indexer, "num_heads", 0)),
        indexing=indexing,
    )


def _indexing(module: nn.Module, spec: IndexedSpec) -> Indexing:
    indexer = tuple(_linear_layers(module.get_submodule("indexer"))) if spec.has_indexer else ()
    folded = next(_linear_layers(module.get_submodule("kv_b_proj"))) if spec.heads.is_latent else None
    return Indexing(spec, indexer, folded)


def _drops_out(module: nn.Module) -> bool:
    """Return whether the module applies dropout, as an `nn.Dropout` or through a rate that it keeps as a number."""
    if isinstance(module, nn.Dropout):
        return module.p > 0
    return any("dropout" in name and isinstance(rate, float) and rate > 0 for name, rate in vars(module).items())


def _clamps(module: nn.Module) -> bool:
    return hasattr(module, "swiglu_limit")


def _has_bounded_decay(recurrence: nn.Module) -> bool:
    gate = getattr(recurrence, "forget_gate", None)
    return bool(getattr(gate, "safe_gate", None) or getattr(gate, "safe_gate_lower_bound", None))


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def _window(text: PreTrainedConfig, layer_type: str | None) -> int | None:
    """Return how many keys a query sees, or None if it sees all earlier ones."""
    if layer_type == "chunked_attention":
        return text.attention_chunk_size // 2  # a token sees half of its chunk on average
    if layer_type in (None, "sliding_attention"):
        return getattr(text, "sliding_window", None)
    return None


def _projections(parts: list[nn.Module], hidden: int, without: Container[nn.Module] = ()) -> tuple[Projection, ...]:
    """Return the parts' linear layers. In each part, the last with `hidden` outputs leads to the residual stream."""
    projections = []
    for part in parts:
        found = list(_linear_layers(part, without))
        back_to_hidden = [index for index, projection in enumerate(found) if projection.outputs == hidden]
        if back_to_hidden:
            last = back_to_hidden[-1]
            found[last] = found[last]._replace(is_last=True)
        projections += found
    return tuple(projections)


def _linear_layers(module: nn.Module, without: Container[nn.Module] = ()) -> Iterator[Projection]:
    if module in without:
        return
    base = module
    rank = 0
    if isinstance(module, LoraLayer):
        base = module.get_base_layer()
        rank = max(module.r.values())
    if isinstance(base, nn.Linear):
        outputs, inputs = base.weight.shape
    elif isinstance(base, Conv1D):
        inputs, outputs = base.weight.shape
    else:
        for child in base.children():
            yield from _linear_layers(child, without)
        return
    has_dropout = rank > 0 and any(isinstance(part, nn.Dropout) for part in module.modules())
    yield Projection(inputs, outputs, base.weight.requires_grad, rank, is_last=False, has_dropout=has_dropout)


def _experts(parts: list[nn.Module], text: PreTrainedConfig) -> Experts | None:
    """Find routed experts by their three-dimensional weights. The smallest leads back to the residual stream."""
    modules = [module for part in parts for module in part.modules()]
    owners = [module for module in modules if any(weight.ndim == 3 for weight in module.parameters(recurse=False))]
    own_weights = [weight for owner in owners for weight in owner.parameters(recurse=False)]
    sizes = [weight.numel() for weight in own_weights if weight.ndim == 3]
    if not sizes:
        return None
    adapters = [module for module in modules if isinstance(module, LoraLayer) and module.get_base_layer() in owners]
    count = len(own_weights[0])
    per_width = count * text.hidden_size
    return Experts(
        total=count,
        top_k=getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 1,
        width=min(sizes) // per_width,
        first_width=(sum(sizes) - min(sizes)) // per_width,
        matrices=sum(sizes),
        weights=Weights.of(own_weights),
        has_biases=len(own_weights) > len(sizes),
        is_clamped=any(map(_clamps, owners)),
        adapter=sum(
            weight.numel() for layer in adapters for weight in (*layer.lora_A.parameters(), *layer.lora_B.parameters())
        ),
        has_dropout=any(_drops_out(module) for adapter in adapters for module in adapter.lora_dropout.modules()),
    )
