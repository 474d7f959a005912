"""The sizes of a model, read off one that is built without weights and tuned as the run would tune it."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from peft import PeftConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from llamafactory_sp.attention.recurrent.selection import RecurrentSpec
from llamafactory_sp.config.options import Options
from llamafactory_sp.families import Family, decoder_of, recurrent_forward
from llamafactory_sp.models.anatomy import decoder_layers, is_plain_head, token_layers
from llamafactory_sp.models.dequantising import forget_quantisation, stored_quantisation
from llamafactory_sp.models.description import ModelDescription
from llamafactory_sp.models.loading import grow_vocabulary, model_class
from llamafactory_sp.models.support import is_quantised
from llamafactory_sp.models.tuning import add_adapter, choose_layers
from llamafactory_sp.training.planning.tower import Tower
from llamafactory_sp.training.planning.weights import Weights


class Projection(NamedTuple):
    inputs: int
    outputs: int
    is_trained: bool
    rank: int
    """Of its adapter, or 0."""
    is_last: bool
    """Whether it leads back to the residual stream."""
    has_dropout: bool = False
    """Before its adapter."""

    @property
    def needs_input(self) -> bool:
        return self.is_trained or self.rank > 0

    def multiplications(self, passes: int) -> int:
        """Return those for one token. What is trained takes one pass more, for its own gradient."""
        adapter = self.rank * (self.inputs + self.outputs)
        return self.inputs * self.outputs * (passes + self.is_trained) + adapter * (passes + 1)


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    window: int | None
    normed_width: int
    """Of the queries, keys or latents that go through a norm of its own."""
    norms_values: bool
    stores_kv: bool
    """Whether it leaves its keys and values where later layers could reuse them, as Gemma 4 does."""
    is_gated: bool
    """Whether the queries' projection also gives a gate for the output."""
    index_heads: int
    """Those of an indexer, which scores every pair of tokens to choose the keys."""

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def value_width(self) -> int:
        return self.kv_heads * self.value_dim

    @property
    def output_width(self) -> int:
        return self.heads * self.value_dim

    @property
    def flops_per_pair(self) -> int:
        """The operations of a forward pass, for a query and a key that it sees."""
        return 2 * (self.query_width + self.output_width)


class Experts(NamedTuple):
    total: int
    picks: int
    width: int
    first_width: int
    """Of the first product's result, which holds the gate too if there is one."""
    matrices: int
    """The values of both matrices of all experts."""
    weights: Weights
    has_biases: bool
    is_adapted: bool

    @property
    def has_gradients(self) -> bool:
        """Whether the backward pass forms those of the whole matrices, as PEFT's adapters need too."""
        return self.weights.trained > 0 or self.is_adapted

    def multiplications(self, passes: int) -> float:
        """Return those for one token. What is trained takes one pass more, for its own gradient."""
        return (passes + self.has_gradients) * self.matrices * self.picks / self.total


class Layer(NamedTuple):
    weights: Weights
    norms: int
    trains_norms: bool
    attention: Attention | None
    recurrence: RecurrentSpec | None
    mixer: tuple[Projection, ...]
    """Those of the attention or the recurrence."""
    mlp: tuple[Projection, ...]
    experts: Experts | None
    has_fusable_mlp: bool
    """Whether it has the parts that the fused activation looks for, and nothing else."""
    has_mlp_dropout: bool
    """Of the model's own, or before an adapter."""
    ends_in_norm: bool
    """Whether a norm follows its MLP, so that a recomputation must run all of that."""
    has_backward: bool
    """Whether it or anything before it is trained."""

    def frozen(self) -> "Layer":
        """Return the layer as a reference model runs it: without adapters, and without a backward pass."""
        mixer, mlp = (tuple(one._replace(is_trained=False, rank=0) for one in part) for part in (self.mixer, self.mlp))
        experts = self.experts and self.experts._replace(
            weights=Weights(frozen=self.experts.matrices), is_adapted=False
        )
        return self._replace(mixer=mixer, mlp=mlp, experts=experts, has_backward=False)

    @property
    def trained_in_mixer(self) -> int:
        return sum(projection.inputs * projection.outputs for projection in self.mixer if projection.is_trained)

    @property
    def has_gated_mlp(self) -> bool:
        inner = sum(projection.inputs for projection in self.mlp if projection.is_last)
        return sum(projection.outputs for projection in self.mlp if not projection.is_last) >= 2 * inner

    def recomputed_products(self, *, with_mlp: bool = True) -> list[tuple[int, int]]:
        """Return the width and the depth of each product that a recomputation reaches.

        It stops before the layer's last projection, unless a norm follows that.
        """
        projections = [*self.mixer, *self.mlp]
        if projections and not self.ends_in_norm and (self.mlp or not self.experts):
            last = max((number for number, one in enumerate(projections) if one.is_last), default=-1)
            del projections[last]
        if not with_mlp:
            projections = projections[: len(self.mixer)]
        products = [(projection.outputs, projection.inputs) for projection in projections]
        if with_mlp and (experts := self.experts):
            hidden = experts.matrices // experts.total // (experts.first_width + experts.width)
            products.append((experts.picks * experts.first_width, hidden))
            if self.mlp or self.ends_in_norm:
                products.append((hidden, experts.picks * experts.width))
        return products

    @property
    def state_multiplications(self) -> int:
        """Those of a recurrence for one token, which decays each head's state, reads it, adds to it and reads again."""
        spec = self.recurrence
        return 4 * spec.heads * spec.key_width * spec.value_width if spec and spec.rule else 0


class Vocabulary(NamedTuple):
    """What the tokenizer asks of the embeddings and the head."""

    size: int = 0
    """They grow to hold this many tokens."""
    has_new_tokens: bool = False
    """They are then trained in full, whatever the method."""

    @classmethod
    def of(cls, description: ModelDescription) -> "Vocabulary":
        return cls(description.vocabulary_size, description.tokenisation.has_new_tokens)


@dataclass(frozen=True, kw_only=True)
class Skeleton:
    config: PreTrainedConfig
    hidden: int
    vocabulary: int
    has_new_tokens: bool
    layers: tuple[Layer, ...]
    embedding: Weights
    head: Weights
    is_tied: bool
    has_plain_head: bool
    """Without an adapter's wrapper, which rules the fused loss out."""
    has_mlps: bool
    """Where `tiled_mlp` looks for them."""
    has_sdpa: bool
    """Whether its stock attention is fused."""
    activation: str
    tower: Tower | None
    weights: Weights
    """All of them, towers included."""
    quantised_bytes: float | None
    """For each value of the layers' projections."""

    @cached_property
    def quantisable(self) -> int:
        return sum(one.inputs * one.outputs for layer in self.layers for one in (*layer.mixer, *layer.mlp))


def skeleton_of(
    config: PreTrainedConfig, options: Options, vocabulary: Vocabulary, *, is_frozen: bool = False
) -> Skeleton:
    bare = copy.deepcopy(config)
    forget_quantisation(bare)
    with torch.device("meta"):
        model = model_class(bare).from_config(bare, trust_remote_code=options.model.trust_remote_code)
        model.tie_weights()
        grow_vocabulary(model, vocabulary.size)
        shape = model.get_output_embeddings().weight.shape
        if is_frozen:
            model.requires_grad_(False)
        else:
            _tune(model, options, has_new_tokens=vocabulary.has_new_tokens)
    embedding, head = (set(one.parameters()) for one in token_layers(model))
    tower = Tower.of(model)
    layers = []
    has_backward = any(one.requires_grad for one in embedding)
    if tower:
        has_backward |= tower.is_trained or tower.projector.trained > 0
    for number, module in enumerate(decoder_layers(model)):
        has_backward |= any(one.requires_grad for one in module.parameters())
        layers.append(_layer(module, number, config, has_backward=has_backward))
    return Skeleton(
        config=config,
        hidden=decoder_of(config).text.hidden_size,
        vocabulary=shape[0],
        has_new_tokens=vocabulary.has_new_tokens,
        layers=tuple(layers),
        embedding=Weights.of(embedding),
        head=Weights.of(head),
        is_tied=bool(embedding & head),
        has_plain_head=is_plain_head(model.get_output_embeddings()),
        has_mlps=all(hasattr(layer, decoder_of(config).mlp) for layer in decoder_layers(model)),
        has_sdpa=model.config.get_text_config()._attn_implementation != "eager",
        activation=_activation_name(decoder_of(config).text),
        tower=tower,
        weights=Weights.of(model.parameters()),
        quantised_bytes=_quantised_bytes(config, options),
    )


def _tune(model: PreTrainedModel, options: Options, *, has_new_tokens: bool) -> None:
    """In place. Adapters that are merged change no size, and one that goes on needs only its settings."""
    lora = options.lora
    method = options.run.finetuning_type
    if method != "lora":
        choose_layers(model, options.freeze if method == "freeze" else None, options.vision)
        if has_new_tokens:
            token_layers(model).requires_grad_()
    elif lora.continued_adapter:
        get_peft_model(model, replace(PeftConfig.from_pretrained(lora.continued_adapter), inference_mode=False))
    else:
        add_adapter(model, replace(lora, adapter_name_or_path=()), options.vision, has_new_tokens=has_new_tokens)


def _layer(layer: nn.Module, number: int, config: PreTrainedConfig, *, has_backward: bool) -> Layer:
    decoder, text = decoder_of(config), config.get_text_config()
    own = Family(text.per_layer_config[number]) if text.is_heterogeneous else decoder
    norms = [child for child in layer.children() if _is_norm(child)]
    parts = [child for child in layer.children() if child not in norms]
    recurrent = [part for part in parts if recurrent_forward(part)]
    attending = [part for part in parts if part not in recurrent and "Attention" in type(part).__name__]
    mixers, hidden, attention = recurrent + attending, decoder.text.hidden_size, None
    if attending:
        attention = _attention(attending[0], own, _window(own.text, decoder.layer_types[number:]))
    names = [name for name, child in layer.named_children() if child in norms]
    mlps = [part for part in parts if part not in mixers and list(part.parameters())]
    dropping = [name for part in mlps for name, module in part.named_modules() if _drops_out(module)]
    has_gated_parts = any(name.endswith((".down_proj", "feed_forward.w2")) for name, _ in layer.named_modules())
    return Layer(
        weights=Weights.of(layer.parameters()),
        norms=len(norms),
        trains_norms=any(one.requires_grad for norm in norms for one in norm.parameters()),
        attention=attention,
        recurrence=decoder.recurrence if recurrent else None,
        mixer=tuple(one for part in mixers for one in _projections(part, hidden)),
        mlp=tuple(one for part in mlps for one in _projections(part, hidden)),
        experts=_experts(mlps, own.text),
        has_fusable_mlp=has_gated_parts and all("lora_dropout" in name for name in dropping),
        has_mlp_dropout=bool(dropping),
        ends_in_norm=any(name.startswith(("post_feedforward", "post_mlp")) for name in names),
        has_backward=has_backward,
    )


def _attention(module: nn.Module, family: Family, window: int | None) -> Attention:
    heads = family.text.num_attention_heads
    norms = [name for name, child in module.named_children() if _is_norm(child)]
    latents = [weight.numel() for name, weight in module.named_parameters() if name.endswith("_a_layernorm.weight")]
    queries_and_keys = (heads + family.num_kv_heads) * family.head_dim
    widest_output = max((projection.outputs for projection in _linear_layers(module)), default=0)
    return Attention(
        heads=heads,
        kv_heads=family.num_kv_heads,
        head_dim=family.head_dim,
        value_dim=family.value_dim,
        window=window,
        normed_width=sum(latents) or queries_and_keys * bool(norms),
        norms_values="v_norm" in norms,
        stores_kv=getattr(module, "store_full_length_kv", False),
        is_gated=hasattr(module, "q_proj") and widest_output == 2 * heads * family.head_dim > family.text.hidden_size,
        index_heads=getattr(getattr(module, "indexer", None), "n_heads", 0),
    )


def _activation_name(text: PreTrainedConfig) -> str:
    settings = ("mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function")
    names = (getattr(text, setting, None) for setting in settings)
    return str(next(filter(None, names), ""))


def _drops_out(module: nn.Module) -> bool:
    """A model may also keep the rate as a number, and call the function."""
    if isinstance(module, nn.Dropout):
        return module.p > 0
    return any("dropout" in name and isinstance(rate, float) and rate > 0 for name, rate in vars(module).items())


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def _window(text: PreTrainedConfig, kinds: list[str]) -> int | None:
    """`kinds` starts with the layer's. A token sees half of its chunk on average."""
    if kinds[:1] == ["chunked_attention"]:
        return text.attention_chunk_size // 2
    return getattr(text, "sliding_window", None) if kinds[:1] in ([], ["sliding_attention"]) else None


def _projections(part: nn.Module, hidden: int) -> list[Projection]:
    found = list(_linear_layers(part))
    last = max((number for number, one in enumerate(found) if one.outputs == hidden), default=None)
    return [one._replace(is_last=number == last) for number, one in enumerate(found)]


def _linear_layers(module: nn.Module) -> Iterator[Projection]:
    base, rank = (module.get_base_layer(), max(module.r.values())) if isinstance(module, LoraLayer) else (module, 0)
    if isinstance(base, nn.Linear | Conv1D):
        outputs, inputs = base.weight.shape if isinstance(base, nn.Linear) else reversed(base.weight.shape)
        has_dropout = rank > 0 and any(isinstance(part, nn.Dropout) for part in module.modules())
        yield Projection(inputs, outputs, base.weight.requires_grad, rank, is_last=False, has_dropout=has_dropout)
    else:
        for child in base.children():
            yield from _linear_layers(child)


def _experts(parts: list[nn.Module], text: PreTrainedConfig) -> Experts | None:
    """Routed experts are tensors of three dimensions. The smallest leads back to the residual stream."""
    modules = [module for part in parts for module in part.modules()]
    owners = [module for module in modules if any(weight.ndim == 3 for weight in module.parameters(recurse=False))]
    own_weights = [weight for owner in owners for weight in owner.parameters(recurse=False)]
    sizes = [weight.numel() for weight in own_weights if weight.ndim == 3]
    if not sizes:
        return None
    count = len(own_weights[0])
    per_width = count * text.hidden_size
    return Experts(
        total=count,
        picks=next(filter(None, (getattr(text, name, None) for name in ("num_experts_per_tok", "top_k_experts"))), 1),
        width=min(sizes) // per_width,
        first_width=(sum(sizes) - min(sizes)) // per_width,
        matrices=sum(sizes),
        weights=Weights.of(own_weights),
        has_biases=len(own_weights) > len(sizes),
        is_adapted=any(isinstance(module, LoraLayer) and module.get_base_layer() in owners for module in modules),
    )


def _quantised_bytes(config: PreTrainedConfig, options: Options) -> float | None:
    if not is_quantised(config, options.lora):
        return None
    if options.lora.quantization_bit == 8 or stored_quantisation(config).get("load_in_8bit"):
        return 1
    return 0.5 + (1 if options.lora.double_quantization else 4) / 64  # a scale for each block of 64
