"""Finding the checkpoint that a run continues, and loading the weights that the Trainer passes over."""

from functools import partial
from pathlib import Path

from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from llamafactory_sp.config.options import Options
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError
from llamafactory_sp.training.checkpoints.identity import start_from
from llamafactory_sp.training.checkpoints.record import checkpoint_folders, is_complete, was_cut_short
from llamafactory_sp.training.engines.engine import Engine

_WEIGHTS = ("model*.safetensors", "adapter_model.safetensors", "pytorch_model*.bin")


def checkpoint_to_resume(options: Options, world: World) -> Path | None:
    """The newest that is complete on every machine. All ranks call this together."""
    folder, asked = options.trainer.folder, options.trainer.resume_from_checkpoint or "false"
    if not options.trainer.do_train:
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
        newest = max(complete, default=-1)
        if foreign := [path for step, path in found.items() if step > newest and not is_complete(path)]:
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
    return found.get(newest)


def _named_checkpoint(path: Path, world: World) -> Path:
    with world.together():
        if not (path / "trainer_state.json").is_file() or was_cut_short(path):
            raise UserError(f"resume_from_checkpoint={path} is not a complete checkpoint. Name a checkpoint-N folder.")
        if not is_complete(path):
            raise UserError(f"{path} was not written by llamafactory-sp. {start_from(path)}")
    return path


def how_to_go_on(options: Options, checkpoint: str) -> str:
    if options.trainer.save_only_model:
        return f"Under save_only_model, {checkpoint} cannot be resumed, but a new run can start from its weights."
    hindrances = ["overwrite_output_dir"] if options.run.overwrite_output_dir else []
    if str(options.trainer.resume_from_checkpoint).lower() not in ("none", "true", "false"):
        hindrances.append("resume_from_checkpoint")
    without = f" without {' and '.join(hindrances)}" if hindrances else ""
    return f"The same command{without} resumes from {checkpoint}."


class SkippedWeights(TrainerCallback):
    """Lets the engine load what the Trainer has passed over."""

    def __init__(self, engine: Engine, model: nn.Module, resumed: Path | None) -> None:
        self._load, self._resumed = partial(engine.load_skipped_weights, model), resumed

    def on_train_begin(self, *args: object, **_: object) -> None:
        if self._resumed:
            self._load(self._resumed)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint:
            self._load(Path(state.best_model_checkpoint))
