"""Finding the checkpoint that a run continues, and loading the weights that the Trainer passes over."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import TrainerCallback

from llamafactory_sp.config.options import Options
from llamafactory_sp.errors import UserError
from llamafactory_sp.sharding.world import World
from llamafactory_sp.training.checkpoints.identity import start_from
from llamafactory_sp.training.checkpoints.record import (
    checkpoint_folders,
    is_complete,
    was_cut_short,
)
from llamafactory_sp.training.output_folder import output_folder

_WEIGHTS = ("model*.safetensors", "adapter_model.safetensors", "pytorch_model*.bin")


def checkpoint_to_resume(options: Options, world: World) -> Path | None:
    """The newest that is complete on every machine. All ranks call this together."""
    folder, asked = output_folder(options), options.trainer["resume_from_checkpoint"] or "false"
    if not options.trainer["do_train"]:
        return None
    if asked.lower() not in ("true", "false"):
        return _named_checkpoint(Path(asked).expanduser(), world)
    if options.run.overwrite_output_dir and asked.lower() == "false":
        return None

    found = {step: path for step, path in checkpoint_folders(folder).items() if not was_cut_short(path)}
    sealed = world.gather({step for step, path in found.items() if is_complete(path)})
    complete = set.intersection(*sealed)
    # Every machine begins a save before any seals it, so a kill alone cannot leave one without the folder.
    is_lost_here = bool(set.union(*sealed) - checkpoint_folders(folder).keys())
    with world.together():
        if foreign := [
            path for step, path in found.items() if not is_complete(path) and step > max(complete, default=-1)
        ]:
            raise UserError(f"{foreign[-1]} was not written by llamafactory-sp. {start_from(foreign[-1])}")
        if not complete and asked.lower() == "true":
            raise UserError(f"resume_from_checkpoint is set, but {folder} holds no checkpoint. Remove the option.")
        if not complete and is_lost_here:
            raise UserError(
                "The checkpoints in output_dir are not on every machine. Copy the newest to each of them, "
                "or set overwrite_output_dir: true to start afresh."
            )
        if not complete and any(any(folder.glob(pattern)) for pattern in _WEIGHTS):
            raise UserError(
                f"{folder} holds weights, but no checkpoint to resume from. "
                "Choose another output_dir, or set overwrite_output_dir: true."
            )
    return found[max(complete)] if complete else None


def _named_checkpoint(path: Path, world: World) -> Path:
    with world.together():
        if not (path / "trainer_state.json").is_file() or was_cut_short(path):
            raise UserError(f"resume_from_checkpoint={path} is not a complete checkpoint. Name a checkpoint-N folder.")
        if not is_complete(path):
            raise UserError(f"{path} was not written by llamafactory-sp. {start_from(path)}")
    return path


class RenamedWeights(TrainerCallback):
    """transformers saves some families under their original weight names, and the Trainer skips those on loading."""

    def __init__(self, resumed: Path | None) -> None:
        self._resumed = resumed

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **unused: Any) -> None:
        if self._resumed:
            _load_renamed(model, self._resumed)

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any, **unused: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint:
            _load_renamed(model, Path(state.best_model_checkpoint))


def _load_renamed(model: Any, checkpoint: Path) -> None:
    names = set()
    for path in checkpoint.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            names |= set(file.keys())
    if not names <= model.state_dict().keys():
        model.load_state_dict(type(model).from_pretrained(checkpoint, dtype=torch.float32).state_dict())
