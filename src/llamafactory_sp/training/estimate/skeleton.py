"""The sizes of a model, read off a copy that is built without weights and tuned as the run would tune it."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from peft import PeftConfig, get_peft_model
from transformers import PreTrainedConfig, PreTrainedModel

from llamafactory_sp.config.options import LoraOptions, Options
from llamafactory_sp.families import decoder_of
from llamafactory_sp.models.anatomy import decoder_layers, is_plain_head, token_layers
from llamafactory_sp.models.checks.support import is_quantised
from llamafactory_sp.models.fused.hyper_connections import StreamSpec
from llamafactory_sp.models.loading.dequantising import forget_quantisation, stored_quantisation
from llamafactory_sp.models.loading.description import ModelDescription
from llamafactory_sp.models.loading.pretrained import model_class
from llamafactory_sp.models.loading.tokenizer import grow_vocabulary
from llamafactory_sp.models.memory.tiled_mlp import has_mlps
from llamafactory_sp.models.tuning.methods import add_adapter, choose_layers
from llamafactory_sp.training.engines.expert_parallel import ExpertSharing
from llamafactory_sp.training.estimate.layer_sizes import count_weights, describe_connection, describe_layer
from llamafactory_sp.training.estimate.layers import Connection, Layer
from llamafactory_sp.training.estimate.tower import Tower
from llamafactory_sp.training.estimate.weights import Weights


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
    """All that the estimates need to know about a model."""

    config: PreTrainedConfig
    hidden: int
    streams: int
    """The number of residual streams, which is 1 without hyper-connections."""
    last_connection: Connection | None
    """What mixes the streams for the head, unless that is their plain mean."""
    vocabulary: int
    has_new_tokens: bool
    layers: tuple[Layer, ...]
    embedding: Weights
    head: Weights
    is_tied: bool
    has_plain_head: bool
    """Whether the head has no adapter's wrapper, which would rule the fused loss out."""
    has_mlps: bool
    """Whether every layer has its MLP where `tiled_mlp` looks for it."""
    has_sdpa: bool
    """Whether its stock attention is fused."""
    activation: str
    tower: Tower | None
    weights: Weights
    """The weights of the whole model, towers included."""
    frozen_in_float32: int
    """The number of frozen values that transformers keeps in float32 in a model of 16 bits."""
    has_float32_head: bool
    quantised_bytes: float | None
    """The bytes of one value in the layers' projections, or None if they are not quantised."""
    quantises_experts: bool
    expert_sharing: ExpertSharing

    @cached_property
    def quantisable(self) -> int:
        """The number of values in the layers' projections, and in their experts if those are quantised too."""
        projections = [projection for layer in self.layers for projection in layer.projections]
        projections += [one for layer in self.layers if layer.indexing for one in layer.indexing.projections]
        values = sum(projection.inputs * projection.outputs for projection in projections)
        if self.quantises_experts:
            values += sum(layer.experts.matrices for layer in self.layers if layer.experts)
        return values

    @property
    def stream_width(self) -> int:
        return self.streams * self.hidden

    @property
    def head_values(self) -> int:
        """The size of the head's matrix, without any adapter."""
        return self.vocabulary * self.hidden

    @property
    def trains_head(self) -> bool:
        """Whether the head's own matrix is trained, rather than only an adapter on it."""
        return self.head.trained >= self.head_values


def skeleton_of(
    config: PreTrainedConfig,
    options: Options,
    vocabulary: Vocabulary,
    *,
    is_frozen: bool = False,
    with_indexers: bool = False,
) -> Skeleton:
    """Build the model on the meta device, tune it as the options say unless `is_frozen`, and read its sizes."""
    bare = copy.deepcopy(config)
    forget_quantisation(bare)
    with torch.device("meta"):
        model = model_class(bare).from_config(
            bare, dtype=torch.bfloat16, trust_remote_code=options.model.trust_remote_code
        )
        model.tie_weights()
        grow_vocabulary(model, vocabulary.size)
        head_weight = model.get_output_embeddings().weight
        in_float32 = [weight for weight in model.parameters() if weight.dtype == torch.float32]
        if is_frozen:
            model.requires_grad_(False)
        else:
            _tune(model, options, has_new_tokens=vocabulary.has_new_tokens, with_indexers=with_indexers)
    embedding_layer, head_layer = token_layers(model)
    embedding = set(embedding_layer.parameters())
    head = set(head_layer.parameters())
    tower = Tower.of(model)

    # The backward pass reaches a layer if that layer, or anything before it, is trained.
    has_backward = any(weight.requires_grad for weight in embedding)
    if tower and (tower.is_trained or tower.projector.trained):
        has_backward = True
    layers = []
    for index, module in enumerate(decoder_layers(model)):
        if any(weight.requires_grad for weight in module.parameters()):
            has_backward = True
        layers.append(describe_layer(module, index, config, has_backward=has_backward))
    stream_spec = StreamSpec.of(decoder_of(config).text)
    return Skeleton(
        config=config,
        hidden=decoder_of(config).text.hidden_size,
        streams=stream_spec.size if stream_spec and layers[0].connection else 1,
        last_connection=next(filter(None, map(describe_connection, model.get_decoder().children())), None),
        vocabulary=len(head_weight),
        has_new_tokens=vocabulary.has_new_tokens,
        layers=tuple(layers),
        embedding=Weights.of(embedding),
        head=Weights.of(head),
        is_tied=bool(embedding & head),
        has_plain_head=is_plain_head(model.get_output_embeddings()),
        has_mlps=has_mlps(model),
        has_sdpa=model.config.get_text_config()._attn_implementation != "eager",
        activation=_activation_name(decoder_of(config).text),
        tower=tower,
        weights=count_weights(model),
        frozen_in_float32=Weights.of(in_float32).frozen,
        has_float32_head=head_weight.dtype == torch.float32,
        quantised_bytes=_quantised_bytes(config, options.lora),
        quantises_experts=bool(options.lora.quantization_bit and options.lora.quantize_experts),
        expert_sharing=ExpertSharing.of(model),
    )


def _tune(model: PreTrainedModel, options: Options, *, has_new_tokens: bool, with_indexers: bool) -> None:
    """Choose the trained weights in place. Merged adapters change no size, and a continued one needs no weights."""
    lora = options.lora
    method = options.run.finetuning_type
    if method != "lora":
        choose_layers(
            model, options.freeze if method == "freeze" else None, options.vision, with_indexers=with_indexers
        )
        if has_new_tokens:
            token_layers(model).requires_grad_()
    elif lora.continued_adapter:
        get_peft_model(model, replace(PeftConfig.from_pretrained(lora.continued_adapter), inference_mode=False))
    else:
        lora = replace(lora, adapter_name_or_path=())
        add_adapter(model, lora, options.vision, has_new_tokens=has_new_tokens, with_indexers=with_indexers)


def _activation_name(text: PreTrainedConfig) -> str:
    for setting in ("mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function"):
        name = getattr(text, setting, None)
        if name:
            return str(name)
    return ""


def _quantised_bytes(config: PreTrainedConfig, lora: LoraOptions) -> float | None:
    if not is_quantised(config, lora):
        return None
    if lora.quantization_bit == 8 or stored_quantisation(config).get("load_in_8bit"):
        return 1
    scale_bytes = 1 if lora.double_quantization else 4
    return 0.5 + scale_bytes / 64  # a scale for each block of 64 values
