"""From the options to the kernels, the fused work and the recomputation of a run. All ranks call these together."""

import logging
from typing import cast

import torch
from transformers import PreTrainedConfig, TrainingArguments
from transformers.integrations.sonicmoe import is_sonicmoe_loadable

from llamafactory_sp.attention.kernels.interface import HeadSpec
from llamafactory_sp.config.options import Options
from llamafactory_sp.devices.offload import HostStore
from llamafactory_sp.distributed.world import World
from llamafactory_sp.families import Family, family_of
from llamafactory_sp.models.fused.choice import Fused, Sizes, choose_fused
from llamafactory_sp.models.fused.expert_activation import Gate
from llamafactory_sp.models.head import LossRule
from llamafactory_sp.models.memory.activation_budget import ActivationBudget
from llamafactory_sp.models.memory.recomputation import Recomputation
from llamafactory_sp.training.engines.engine import Engine

logger = logging.getLogger(__name__)

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def fused_work(
    choice: str, decoder: Family, heads: HeadSpec, arguments: TrainingArguments, world: World
) -> tuple[Fused, ...]:
    """Return the fused work that passes the self-check. `choice` is the `fused_kernels` option."""
    if choice == "false" or (choice == "auto" and not world.uses_gpu):
        return ()
    text = decoder.text
    has_experts = any(getattr(text, name, None) for name in _EXPERT_COUNTS)
    is_wanted = {
        Fused.GATED_NORM: decoder.has_recurrent_layers,
        Fused.SQUARED_RELU: getattr(text, "mlp_hidden_act", None) == "relu2",
        Fused.EXPERTS: has_experts,
        Fused.SONIC_MOE: has_experts and world.uses_gpu and heads.dtype != torch.float32 and is_sonicmoe_loadable(),
    }
    rule = LossRule(smoothing=arguments.label_smoothing_factor).for_decoder(decoder)
    is_gelu = "gelu" in str(getattr(text, "hidden_activation", None) or getattr(text, "hidden_act", None))
    expert_gate = Gate.GELU if is_gelu else Gate.SILU
    if hasattr(text, "swiglu_limit"):
        expert_gate = Gate.CLAMPED
    sizes = Sizes(heads, text.hidden_size, text.vocab_size, is_gelu, rule, decoder.recurrence, expert_gate)
    return choose_fused([work for work in Fused if is_wanted.get(work, True)], sizes, world)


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
        may_keep_products=not options.model.enable_liger_kernel,  # its rotation writes into them
    )


def _offloads(is_asked_for: bool, world: World) -> bool:
    if is_asked_for and not world.uses_gpu:
        logger.warning("Offloading checkpoints is passed over on the CPU, where they are in host memory already.")
    return is_asked_for and world.uses_gpu
