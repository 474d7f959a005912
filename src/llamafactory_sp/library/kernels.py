"""Choosing a model's attention kernels and fused work, by trying them on the device. All ranks do it together."""

from dataclasses import replace

import torch
from transformers import PreTrainedConfig
from transformers.integrations.sonicmoe import is_sonicmoe_loadable

from llamafactory_sp.attention.indexed.selection import choose_indexed_kernels
from llamafactory_sp.attention.kernels.interface import HeadShape, HeadSpec, Kernel
from llamafactory_sp.attention.kernels.selection import choose_kernels, describe
from llamafactory_sp.attention.library_ring import load_zigzag_module
from llamafactory_sp.attention.merge import fused_merge, plain_merge
from llamafactory_sp.attention.micro_batch import AttentionSettings
from llamafactory_sp.attention.recurrent.selection import choose_recurrent_kernels, describe_recurrent
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError
from llamafactory_sp.families import Family, decoder_of, family_of
from llamafactory_sp.models.fused.choice import Fused, Sizes, choose_fused
from llamafactory_sp.models.fused.expert_activation import Gate
from llamafactory_sp.models.fused.hyper_connections import StreamSpec
from llamafactory_sp.models.head import LossRule


def choose_fused_work(
    config: PreTrainedConfig, dtype: torch.dtype, world: World, fused_kernels: str, label_smoothing: float
) -> tuple[Fused, ...]:
    """Return the fused work that the model could use and that passes the self-check."""
    if fused_kernels == "false" or (fused_kernels == "auto" and not world.uses_gpu):
        return ()
    decoder = decoder_of(config)
    text = decoder.text
    has_experts = decoder.has_experts
    streams = StreamSpec.of(text)
    is_wanted = {  # every model wants the rest
        Fused.GATED_NORM: decoder.has_recurrent_layers,
        Fused.CONNECTIONS: streams is not None,
        Fused.SQUARED_RELU: getattr(text, "mlp_hidden_act", None) == "relu2",
        Fused.EXPERTS: has_experts,
        Fused.SONIC_MOE: has_experts and world.uses_gpu and dtype != torch.float32 and is_sonicmoe_loadable(),
    }
    activation = getattr(text, "hidden_activation", None) or getattr(text, "hidden_act", None)
    is_gelu = "gelu" in str(activation)
    if hasattr(text, "swiglu_limit"):
        expert_gate = Gate.CLAMPED
    elif is_gelu:
        expert_gate = Gate.GELU
    else:
        expert_gate = Gate.SILU
    sizes = Sizes(
        heads=_first_layers_heads(decoder, dtype, world),
        hidden=text.hidden_size,
        vocabulary=text.vocab_size,
        is_gelu=is_gelu,
        rule=LossRule(smoothing=label_smoothing).for_decoder(decoder),
        recurrence=decoder.recurrence,
        expert_gate=expert_gate,
        streams=streams,
    )
    return choose_fused([work for work in Fused if is_wanted.get(work, True)], sizes, world)


def _first_layers_heads(decoder: Family, dtype: torch.dtype, world: World) -> HeadSpec:
    """Return the first layer's heads, which stand for the model in the self-checks of other fast code."""
    return HeadSpec.of(decoder.head_shapes[0], world.device, dtype, has_softcap=bool(decoder.attention_softcap))


def choose_attention(
    config: PreTrainedConfig,
    dtype: torch.dtype,
    world: World,
    fused: tuple[Fused, ...] = (),
    *,
    flash_attn: str = "auto",
    ring_engine: str = "native",
) -> AttentionSettings:
    """Choose and self-check the kernels for each shape of heads that the model has, and for its recurrent layers."""
    decoder = decoder_of(config)
    uses_library = ring_engine == "ring-flash-attn"
    preference = flash_attn
    if uses_library and preference == "auto":
        preference = "fa2"

    by_shape: dict[HeadShape, tuple[Kernel, ...]] = {}
    for shape in decoder.ring_head_shapes:
        heads = HeadSpec.of(shape, world.device, dtype, has_softcap=bool(decoder.attention_softcap))
        by_shape[shape] = choose_kernels(preference, heads, world)
    first_kernels = next(iter(by_shape.values()), ())
    if uses_library and first_kernels:
        with world.together():
            _check_library_ring(first_kernels)

    settings = AttentionSettings(
        kernels=first_kernels,
        kernels_by_shape=by_shape,
        merge=fused_merge if Fused.MERGE in fused else plain_merge,
        uses_library_ring=uses_library,
    )
    tower_shape = family_of(config).tower_heads
    if tower_shape:
        # A tower's many short sequences of changing lengths would each take a call and a plan of cuDNN's.
        (kernel,) = choose_kernels(preference, HeadSpec.of(tower_shape, world.device, dtype), world, only_varlen=True)
        settings = replace(settings, tower_kernel=kernel)
    if decoder.has_recurrent_layers:
        recurrent = choose_recurrent_kernels(decoder.recurrence, _first_layers_heads(decoder, dtype, world), world)
        settings = replace(settings, recurrent=recurrent)
    if decoder.indexed_layers:
        indexed = choose_indexed_kernels(flash_attn, list(decoder.indexed_layers.values()), dtype, world)
        settings = replace(settings, indexed=indexed)
    return settings


def describe_attention(settings: AttentionSettings, config: PreTrainedConfig, dtype: torch.dtype) -> list[str]:
    """Return the log's lines on the kernels: one for each shape of heads, and any for a tower and recurrent layers."""
    title = f"Attention in {str(dtype).removeprefix('torch.')}"
    if not settings.kernels_by_shape and not settings.indexed:
        return [f"{title}: the model's own"]
    lines = []
    for shape, kernels in settings.kernels_by_shape.items():
        which = f", for {shape}" if len(settings.kernels_by_shape) > 1 else ""
        lines.append(f"{title}{which}: {describe(kernels)}")
    if settings.indexed:
        sparse_names = " and ".join(dict.fromkeys(kernel.name for kernel in settings.indexed.sparse.values()))
        lines.append(f"{title}, in indexed layers: {sparse_names}, with scores by {settings.indexed.score.name}")
    if settings.tower_kernel:
        lines.append(f"{title}, in the vision tower: {settings.tower_kernel.name}")
    decoder = decoder_of(config)
    if decoder.has_recurrent_layers and decoder.recurrence:
        lines.append(f"Recurrent layers: {describe_recurrent(settings.recurrent, decoder.recurrence)}")
    return lines


def _check_library_ring(kernels: tuple[Kernel, ...]) -> None:
    remedy = "Install the flash extra and train in bf16 on GPUs with flash_attn: fa2, or use ring_engine: native."
    if not any(kernel.serves_library_ring for kernel in kernels):
        raise UserError(
            f"ring_engine=ring-flash-attn needs the flash-attn kernel, but {kernels[-1].name} would run. {remedy}"
        )
    try:
        load_zigzag_module()
    except ImportError as error:
        raise UserError(f"ring_engine=ring-flash-attn could not be loaded: {error}. {remedy}") from None
