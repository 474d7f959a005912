"""Finding the checkpoint that a run continues."""

import logging
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from torch.distributed.checkpoint import CheckpointException

from llamafactory_sp.config.options import Options
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import RankError, UserError, first_line
from llamafactory_sp.training.checkpoints.damage import damage_to
from llamafactory_sp.training.checkpoints.identity import start_from
from llamafactory_sp.training.checkpoints.record import RECORD, checkpoint_folders, is_complete, was_cut_short

logger = logging.getLogger(__name__)

_WEIGHTS = ("model*.safetensors", "adapter_model.safetensors", "pytorch_model*.bin")


def checkpoint_to_resume(options: Options, world: World) -> Path | None:
    """The newest that is complete and undamaged on every machine. All ranks call this together."""
    folder, asked = options.trainer.folder, options.trainer.resume_from_checkpoint or "false"
    if not options.trainer.do_train:
        return None
    if asked.lower() not in ("true", "false"):
        checkpoint = _named_checkpoint(Path(asked).expanduser(), world)
        is_own = checkpoint.absolute().parent.resolve() == folder.resolve()
        with world.together():
            if not is_own and not options.run.overwrite_output_dir and _holds_weights(folder):
                raise UserError(
                    f"{folder} holds a finished model, which the run from {checkpoint} would overwrite. "
                    "Choose another output_dir, or set overwrite_output_dir: true."
                )
        return checkpoint
    if options.run.overwrite_output_dir and asked.lower() == "false":
        return None

    found = {step: path for step, path in checkpoint_folders(folder).items() if not was_cut_short(path)}
    sealed = world.gather({step for step, path in found.items() if is_complete(path)})
    complete = set.intersection(*sealed)
    # Every machine begins a save before any seals it, so a kill alone cannot leave one without the folder.
    is_lost_here = bool(set.union(*sealed) - checkpoint_folders(folder).keys())
    with world.together():
        newest = max(complete, default=-1)
        unsealed = [path for step, path in found.items() if step > newest and not is_complete(path)]
        if unsealed and not complete:
            raise UserError(f"{unsealed[-1]} was not written by llamafactory-sp. {start_from(unsealed[-1])}")
        for path in unsealed:
            logger.warning("%s has no %s. The run goes back to an earlier checkpoint.", path, RECORD)
        if not complete and asked.lower() == "true":
            raise UserError(f"resume_from_checkpoint is set, but {folder} holds no checkpoint. Remove the option.")
        if not complete and is_lost_here:
            raise UserError(
                "The checkpoints in output_dir are not on every machine. Copy the newest to each of them, "
                "or set overwrite_output_dir: true to start afresh."
            )
        if not complete and _holds_weights(folder):
            raise UserError(
                f"{folder} holds weights, but no checkpoint to resume from. "
                "Choose another output_dir, or set overwrite_output_dir: true."
            )
    return _newest_undamaged([found[step] for step in sorted(complete, reverse=True)], world)


def _holds_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _WEIGHTS)


def _newest_undamaged(checkpoints: list[Path], world: World) -> Path | None:
    damaged: list[str] = []
    for checkpoint in checkpoints:
        if not (damage := damage_to(checkpoint, world)):
            for one in damaged:
                logger.warning("%s The run goes back to %s.", one, checkpoint.name)
            return checkpoint
        damaged.append(damage)
    if damaged:
        way_on = "No checkpoint is whole. Restore those files, or set overwrite_output_dir: true to start afresh."
        raise UserError("\n".join([*damaged, way_on]))
    return None


def _named_checkpoint(path: Path, world: World) -> Path:
    with world.together():
        if not is_complete(path) and (not (path / "trainer_state.json").is_file() or was_cut_short(path)):
            raise UserError(f"resume_from_checkpoint={path} is not a complete checkpoint. Name a checkpoint-N folder.")
        if not is_complete(path):
            raise UserError(f"{path} was not written by llamafactory-sp. {start_from(path)}")
    if damage := damage_to(path, world):
        raise UserError(f"{damage} Restore it, or name another checkpoint in resume_from_checkpoint.")
    return path


def how_to_go_on(options: Options, checkpoint: str) -> str:
    if options.trainer.save_only_model:
        return f"Under save_only_model, {checkpoint} cannot be resumed, but a new run can start from its weights."
    hindrances = ["overwrite_output_dir"] if options.run.overwrite_output_dir else []
    if str(options.trainer.resume_from_checkpoint).lower() not in ("none", "true", "false"):
        hindrances.append("resume_from_checkpoint")
    without = f" without {' and '.join(hindrances)}" if hindrances else ""
    return f"The same command{without} resumes from {checkpoint}."


@contextmanager
def explaining_read_failures(checkpoint: Path) -> Iterator[None]:
    """For a file that fails while it loads, or for damage to a checkpoint that has no checksums."""
    try:
        yield
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError, SafetensorError, CheckpointException) as error:
        cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
        if isinstance(error, RuntimeError) and "PytorchStreamReader" not in str(error):
            raise
        raise RankError(
            f"{checkpoint} could not be read: {first_line(cause)}\n"
            "Restore it, or move it out of output_dir to resume from the one before."
        ) from None
