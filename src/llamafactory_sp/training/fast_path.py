"""From the options to the kernels, the fused work and the recomputation of a run. All ranks call these together."""

import logging

from transformers import PreTrainedConfig, TrainingArguments

from llamafactory_sp.attention.kernels.interface import Heads, Kernel
from llamafactory_sp.attention.kernels.selection import BY_OPTION, choose_kernels, describe
from llamafactory_sp.attention.library_ring import load_zigzag_module
from llamafactory_sp.attention.merge import fused_merge, plain_merge
from llamafactory_sp.attention.micro_batch import AttentionSettings
from llamafactory_sp.config.options import Options
from llamafactory_sp.devices.offload import HostStore
from llamafactory_sp.errors import UserError
from llamafactory_sp.models.activation_budget import ActivationBudget
from llamafactory_sp.models.cost import head_width, key_heads
from llamafactory_sp.models.families import VISION_FAMILIES, loss_rule
from llamafactory_sp.models.fused.choice import Fused, Sizes, choose_fused
from llamafactory_sp.models.recomputation import Recomputation
from llamafactory_sp.sharding.world import World
from llamafactory_sp.training.arguments import compute_dtype
from llamafactory_sp.training.engines.choice import Engine

logger = logging.getLogger(__name__)

_LIGERS_WORK = (Fused.NORM, Fused.ROPE, Fused.ACTIVATION)


def fused_work(
    options: Options, arguments: TrainingArguments, config: PreTrainedConfig, world: World
) -> tuple[Fused, ...]:
    if options.model.fused_kernels == "false" or (options.model.fused_kernels == "auto" and not world.uses_gpu):
        return ()
    idle = [*_LIGERS_WORK] if arguments.use_liger_kernel else []
    idle += [] if options.run.finetuning_type == "lora" else [Fused.LORA]
    text = config.get_text_config()
    sizes = Sizes(
        _heads(options, config, world),
        text.hidden_size,
        text.vocab_size,
        is_gelu="gelu" in str(getattr(text, "hidden_activation", None) or getattr(text, "hidden_act", None)),
        rule=loss_rule(config, options.trainer["label_smoothing_factor"]),
    )
    return choose_fused([work for work in Fused if work not in idle], sizes, world)


def attention_settings(
    options: Options, config: PreTrainedConfig, fused: tuple[Fused, ...], world: World
) -> AttentionSettings:
    heads, engine, preference = _heads(options, config, world), options.parallel.ring_engine, options.model.flash_attn
    uses_library = engine == "ring-flash-attn"
    kernels = choose_kernels("fa2" if uses_library and preference == "auto" else preference, heads, world)
    if uses_library:
        with world.together():
            _check_library_ring(kernels)
    logger.info("Attention in %s: %s.", str(heads.dtype).removeprefix("torch."), describe(kernels))
    return AttentionSettings(kernels=kernels, merge=fused_merge if Fused.MERGE in fused else plain_merge, engine=engine)


def recomputation_for(
    options: Options,
    arguments: TrainingArguments,
    config: PreTrainedConfig,
    engine: Engine,
    world: World,
    *,
    is_shardable: bool,
) -> Recomputation:
    is_on, gib, vision = arguments.activation_checkpointing, options.model.activation_budget_gib, options.vision
    # The first steps are no guide to memory that grows with the data outside the budget's layers.
    trains_tower = config.model_type in VISION_FAMILIES and not (
        vision.freeze_vision_tower and vision.freeze_multi_modal_projector
    )
    is_foreseeable = not trains_tower and arguments.activation_checkpointing_kwargs.get("every_n_layers", 1) == 1
    has_budget = is_on and is_shardable and (world.uses_gpu and is_foreseeable if gib is None else gib > 0)
    return Recomputation(
        keeps_attention=is_on and options.parallel.keep_attention_results,
        host=HostStore(world.device) if is_on and _offloads(options, world) else None,
        budget=ActivationBudget(gib, world, holds_steady=engine.replays_call_order) if has_budget else None,
    )


def _offloads(options: Options, world: World) -> bool:
    is_asked_for = options.model.use_unsloth_gc or (options.trainer["activation_checkpointing_kwargs"] or {}).get(
        "offload"
    )
    if is_asked_for and not world.uses_gpu:
        logger.warning("Offloading checkpoints is passed over on the CPU, where they are in host memory already.")
    return bool(is_asked_for) and world.uses_gpu


def _heads(options: Options, config: PreTrainedConfig, world: World) -> Heads:
    text = config.get_text_config()
    has_softcap = bool(getattr(text, "attn_logit_softcapping", None))
    return Heads(
        world.device, compute_dtype(options), text.num_attention_heads, key_heads(text), head_width(config), has_softcap
    )


def _check_library_ring(kernels: tuple[Kernel, ...]) -> None:
    remedy = "Install the flash extra and train in bf16 on GPUs with flash_attn: fa2, or use ring_engine: native."
    if BY_OPTION["fa2"] not in kernels:
        raise UserError(
            f"ring_engine=ring-flash-attn needs the flash-attn kernel, but {kernels[-1].name} would run. {remedy}"
        )
    try:
        load_zigzag_module()
    except ImportError as error:
        raise UserError(f"ring_engine=ring-flash-attn could not be loaded: {error}. {remedy}") from None
