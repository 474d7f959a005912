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
from llamafactory_sp.models.loading import model_class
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
    has_norms: bool

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.head_dim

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
    weights: Weights

    def multiplications(self, passes: int) -> float:
        """Return those for one token. What is trained takes one pass more, for its own gradient."""
        return (passes * self.weights.total + self.weights.trained) * self.picks / self.total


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
    has_backward: bool
    """Whether it or anything before it is trained."""

    def frozen(self) -> "Layer":
        """Return the layer as a reference model runs it: without adapters, and without a backward pass."""
        mixer, mlp = (tuple(one._replace(is_trained=False, rank=0) for one in part) for part in (self.mixer, self.mlp))
        experts = self.experts and self.experts._replace(weights=Weights(frozen=self.experts.weights.total))
        return self._replace(mixer=mixer, mlp=mlp, experts=experts, has_backward=False)

    @property
    def state_multiplications(self) -> int:
        """Those of a recurrence for one token, which decays each head's state, reads it, adds to it and reads again."""
        spec = self.recurrence
        return 4 * spec.heads * spec.key_width * spec.value_width if spec and spec.rule else 0


@dataclass(frozen=True, kw_only=True)
class Skeleton:
    config: PreTrainedConfig
    hidden: int
    vocabulary: int
    layers: tuple[Layer, ...]
    embedding: Weights
    head: Weights
    is_tied: bool
    has_plain_head: bool
    """Without an adapter's wrapper, which rules the fused loss out."""
    has_mlps: bool
    """Where `tiled_mlp` looks for them."""
    tower: Tower | None
    weights: Weights
    """All of them, towers included."""
    quantised_bytes: float | None
    """For each value of the layers' projections."""

    @cached_property
    def quantisable(self) -> int:
        return sum(one.inputs * one.outputs for layer in self.layers for one in (*layer.mixer, *layer.mlp))


def skeleton_of(config: PreTrainedConfig, options: Options, *, is_frozen: bool = False) -> Skeleton:
    bare = copy.deepcopy(config)
    forget_quantisation(bare)
    with torch.device("meta"):
        model = model_class(bare).from_config(bare, trust_remote_code=options.model.trust_remote_code)
        model.tie_weights()
        shape = model.get_output_embeddings().weight.shape
        if is_frozen:
            model.requires_grad_(False)
        else:
            _tune(model, options)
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
        layers=tuple(layers),
        embedding=Weights.of(embedding),
        head=Weights.of(head),
        is_tied=bool(embedding & head),
        has_plain_head=is_plain_head(model.get_output_embeddings()),
        has_mlps=all(hasattr(layer, decoder_of(config).mlp) for layer in decoder_layers(model)),
        tower=tower,
        weights=Weights.of(model.parameters()),
        quantised_bytes=_quantised_bytes(config, options),
    )


def _tune(model: PreTrainedModel, options: Options) -> None:
    """In place. Adapters that are merged change no size, and one that goes on needs only its settings."""
    lora, method, has_new_tokens = options.lora, options.run.finetuning_type, options.model.adds_tokens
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
        has_norms = any(map(_is_norm, attending[0].children()))
        heads = own.text.num_attention_heads, own.num_kv_heads, own.head_dim, own.value_dim
        attention = Attention(*heads, _window(own.text, decoder.layer_types[number:]), has_norms)
    return Layer(
        weights=Weights.of(layer.parameters()),
        norms=len(norms),
        trains_norms=any(one.requires_grad for norm in norms for one in norm.parameters()),
        attention=attention,
        recurrence=decoder.recurrence if recurrent else None,
        mixer=tuple(one for part in mixers for one in _projections(part, hidden)),
        mlp=tuple(one for part in parts if part not in mixers for one in _projections(part, hidden)),
        experts=_experts([part for part in parts if part not in mixers], own.text),
        has_backward=has_backward,
    )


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
    tensors = [one for part in parts for one in part.parameters() if one.ndim == 3]
    if not tensors:
        return None
    picks = next(filter(None, (getattr(text, name, None) for name in ("num_experts_per_tok", "top_k_experts"))), 1)
    count = len(tensors[0])
    return Experts(count, picks, min(one.numel() for one in tensors) // count // text.hidden_size, Weights.of(tensors))


def _quantised_bytes(config: PreTrainedConfig, options: Options) -> float | None:
    if not is_quantised(config, options.lora):
        return None
    if options.lora.quantization_bit == 8 or stored_quantisation(config).get("load_in_8bit"):
        return 1
    return 0.5 + (1 if options.lora.double_quantization else 4) / 64  # a scale for each block of 64
