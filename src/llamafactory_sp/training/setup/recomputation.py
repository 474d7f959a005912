"""From the options to what the layers of a run keep for the backward pass, and what they compute again."""

import logging
from typing import cast

from transformers import PreTrainedConfig

from llamafactory_sp.config.options import Options
from llamafactory_sp.config.trainer import TrainerOptions
from llamafactory_sp.devices.offload import HostStore
from llamafactory_sp.distributed.world import World
from llamafactory_sp.families import family_of
from llamafactory_sp.models.memory.activation_budget import ActivationBudget
from llamafactory_sp.models.memory.recomputation import Recomputation
from llamafactory_sp.training.engines.engine import Engine

logger = logging.getLogger(__name__)


def can_find_budget(options: Options, config: PreTrainedConfig) -> bool:
    """Return whether the first steps show how much memory is spare.

    They do not if memory outside the budget's layers grows with the data: in a trained vision tower, or in layers that
    are not checkpointed.
    """
    is_vision_frozen = options.vision.freeze_vision_tower and options.vision.freeze_multi_modal_projector
    trains_tower = family_of(config).media and not is_vision_frozen
    checkpoints_every_layer = _checkpointing_settings(options.trainer).get("every_n_layers", 1) == 1
    return checkpoints_every_layer and not trains_tower


def recomputation_for(
    options: Options, config: PreTrainedConfig, engine: Engine, world: World, *, is_on: bool, is_shardable: bool
) -> Recomputation:
    """Return the run's recomputation. `is_on` says whether it uses activation checkpointing at all."""
    budget_gib = options.model.activation_budget_gib
    is_budget_automatic = budget_gib is None and world.uses_gpu and can_find_budget(options, config)
    budget = None
    if is_on and is_shardable and (budget_gib or is_budget_automatic):
        budget = ActivationBudget(budget_gib, world, holds_steady=engine.replays_call_order)

    wants_offloading = options.model.use_unsloth_gc or bool(_checkpointing_settings(options.trainer).get("offload"))
    host = None
    if is_on and _offloads(wants_offloading, world):
        host = HostStore(world.device)

    return Recomputation(
        keeps_attention=is_on and options.parallel.keep_attention_results,
        host=host,
        budget=budget,
        may_keep_products=not options.model.enable_liger_kernel,  # Liger's RoPE writes into them
    )


def _checkpointing_settings(trainer: TrainerOptions) -> dict[str, object]:
    return cast(dict[str, object], trainer.activation_checkpointing_kwargs or {})


def _offloads(is_asked_for: bool, world: World) -> bool:
    if is_asked_for and not world.uses_gpu:
        logger.warning("Offloading checkpoints is ignored on the CPU, where they are in host memory already.")
    return is_asked_for and world.uses_gpu
