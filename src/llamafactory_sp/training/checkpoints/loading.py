"""Restoring a run from a checkpoint: its step and log, its weights, its optimizer and its schedule."""

import logging
import math
from pathlib import Path

import torch
from transformers import TrainerState

from llamafactory_sp.config.options import ModelOptions
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.stream.dealing import Stream
from llamafactory_sp.training.checkpoints.formats.accelerate_fsdp import (
    has_accelerate_state,
    has_only_weight_shards,
    load_accelerate_state,
    load_accelerate_weights,
)
from llamafactory_sp.training.checkpoints.record import SCALER_FILE, SCHEDULER_FILE, STATE_FILE
from llamafactory_sp.training.checkpoints.resuming import explaining_read_failures
from llamafactory_sp.training.checkpoints.schedule import follow_schedule
from llamafactory_sp.training.checkpoints.weights_in import load_saved_weights
from llamafactory_sp.training.engines.prepared import PreparedModel
from llamafactory_sp.training.setup.layout import Layout

logger = logging.getLogger(__name__)


def starting_state(packs: Packs | Stream | None, layout: Layout, resumed: Path | None) -> TrainerState:
    """Return a new state or the checkpoint's, with this run's length and intervals. `packs` is the training data."""
    arguments = layout.arguments
    state = TrainerState.load_from_json(str(resumed / STATE_FILE)) if resumed else TrainerState()
    state.is_world_process_zero = layout.world.rank == 0
    state.is_local_process_zero = layout.world.local_rank == 0
    if packs is None:
        return state

    sampler = layout.sampler(packs, "train")
    state.max_steps = sampler.total_steps(arguments)
    state.num_train_epochs = 1 if isinstance(packs, Stream) else math.ceil(state.max_steps / sampler.steps_per_epoch)
    state.train_batch_size = arguments.per_device_train_batch_size
    state.compute_steps(arguments, state.max_steps)
    if state.best_model_checkpoint and not Path(state.best_model_checkpoint).is_dir():
        logger.warning("The best checkpoint is no longer at %s.", state.best_model_checkpoint)
        state.best_model_checkpoint = None
    return state


def load_checkpoint(prepared: PreparedModel, checkpoint: Path, layout: Layout, options: ModelOptions) -> None:
    """Load all that the next step depends on. All ranks call this together."""
    if not layout.engine.state_holds_weights:
        load_weights_alone(prepared, checkpoint, layout, options)
    with explaining_read_failures(checkpoint):
        if has_accelerate_state(checkpoint):
            load_accelerate_state(prepared, checkpoint)
        else:
            layout.engine.load_state(prepared, checkpoint, layout.world)
        if getattr(prepared.wrapped, "lr_scheduler", None) is None:  # or else DeepSpeed has loaded it
            prepared.scheduler.load_state_dict(torch.load(checkpoint / SCHEDULER_FILE, weights_only=True))
        scaler = prepared.accelerator.scaler
        if scaler is not None and (checkpoint / SCALER_FILE).is_file():
            scaler.load_state_dict(torch.load(checkpoint / SCALER_FILE, weights_only=True))
    follow_schedule(prepared.scheduler)


def load_weights_alone(prepared: PreparedModel, checkpoint: Path, layout: Layout, options: ModelOptions) -> None:
    """Load a checkpoint's weights, and leave the optimizer as it is. All ranks call this together."""
    if has_only_weight_shards(checkpoint):
        load_accelerate_weights(prepared, checkpoint)
        return
    with explaining_read_failures(checkpoint), layout.engine.between_passes(prepared):
        load_saved_weights(prepared.model, checkpoint, layout, options)
