"""From the options to the kernels, the fused work and the recomputation of a run. All ranks call these together."""

import logging
from typing import cast

import torch
from transformers import PreTrainedConfig, TrainingArguments

from llamafactory_sp.attention.kernels.interface import HeadSpec, Kernel
from llamafactory_sp.attention.kernels.selection import choose_kernels
from llamafactory_sp.attention.library_ring import load_zigzag_module
from llamafactory_sp.attention.merge import fused_merge, plain_merge
from llamafactory_sp.attention.micro_batch import AttentionSettings
from llamafactory_sp.config.options import Options, ParallelOptions
from llamafactory_sp.devices.offload import HostStore
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError
from llamafactory_sp.families import Family, family_of
from llamafactory_sp.models.activation_budget import ActivationBudget
from llamafactory_sp.models.fused.choice import Fused, Sizes, choose_fused
from llamafactory_sp.models.head import LossRule
from llamafactory_sp.models.recomputation import Recomputation
from llamafactory_sp.training.engines.engine import Engine

logger = logging.getLogger(__name__)

_LIGERS_WORK = (Fused.NORM, Fused.ROPE, Fused.ACTIVATION)


def head_spec(decoder: Family, dtype: torch.dtype, world: World) -> HeadSpec:
    heads = decoder.text.num_attention_heads, decoder.num_kv_heads
    return HeadSpec(world.device, dtype, *heads, decoder.head_dim, bool(decoder.attention_softcap))


def fused_work(
    choice: str, decoder: Family, heads: HeadSpec, arguments: TrainingArguments, world: World, *, has_adapter: bool
) -> tuple[Fused, ...]:
    """`choice` is the `fused_kernels` option."""
    if choice == "false" or (choice == "auto" and not world.uses_gpu):
        return ()
    idle = [*(_LIGERS_WORK if arguments.use_liger_kernel else ()), *(() if has_adapter else [Fused.LORA])]
    text, rule = decoder.text, LossRule(smoothing=arguments.label_smoothing_factor).for_decoder(decoder)
    is_gelu = "gelu" in str(getattr(text, "hidden_activation", None) or getattr(text, "hidden_act", None))
    sizes = Sizes(heads, text.hidden_size, text.vocab_size, is_gelu, rule)
    return choose_fused([work for work in Fused if work not in idle], sizes, world)


def attention_settings(
    preference: str, parallel: ParallelOptions, heads: HeadSpec, fused: tuple[Fused, ...], world: World
) -> AttentionSettings:
    uses_library = parallel.ring_engine == "ring-flash-attn"
    kernels = choose_kernels("fa2" if uses_library and preference == "auto" else preference, heads, world)
    if uses_library:
        with world.together():
            _check_library_ring(kernels)
    merge = fused_merge if Fused.MERGE in fused else plain_merge
    return AttentionSettings(kernels=kernels, merge=merge, uses_library_ring=uses_library)


def can_find_budget(options: Options, config: PreTrainedConfig) -> bool:
    """The first steps are no guide to memory that grows with the data outside the budget's layers."""
    settings, vision = cast(dict[str, object], options.trainer.activation_checkpointing_kwargs or {}), options.vision
    trains_tower = family_of(config).media and not (vision.freeze_vision_tower and vision.freeze_multi_modal_projector)
    return not trains_tower and settings.get("every_n_layers", 1) == 1


def recomputation_for(
    options: Options, config: PreTrainedConfig, engine: Engine, world: World, *, is_on: bool, is_shardable: bool
) -> Recomputation:
    gib, is_foreseeable = options.model.activation_budget_gib, can_find_budget(options, config)
    settings = cast(dict[str, object], options.trainer.activation_checkpointing_kwargs or {})
    has_budget = is_on and is_shardable and (world.uses_gpu and is_foreseeable if gib is None else gib > 0)
    offloads = is_on and _offloads(options.model.use_unsloth_gc or bool(settings.get("offload")), world)
    return Recomputation(
        keeps_attention=is_on and options.parallel.keep_attention_results,
        host=HostStore(world.device) if offloads else None,
        budget=ActivationBudget(gib, world, holds_steady=engine.replays_call_order) if has_budget else None,
    )


def _offloads(is_asked_for: bool, world: World) -> bool:
    if is_asked_for and not world.uses_gpu:
        logger.warning("Offloading checkpoints is passed over on the CPU, where they are in host memory already.")
    return is_asked_for and world.uses_gpu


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
