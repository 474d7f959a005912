"""Finding the checkpoint that a run continues."""

import logging
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from torch.distributed.checkpoint import CheckpointException

from llamafactory_sp.config.options import Options
from llamafactory_sp.config.trainer import TrainerOptions
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import RankError, UserError, first_line
from llamafactory_sp.training.checkpoints.damage import damage_to
from llamafactory_sp.training.checkpoints.identity import start_from
from llamafactory_sp.training.checkpoints.record import (
    RECORD,
    STATE_FILE,
    checkpoint_folders,
    is_complete,
    was_cut_short,
)
from llamafactory_sp.training.checkpoints.writing import root_error

logger = logging.getLogger(__name__)

_WEIGHTS = ("model*.safetensors", "adapter_model.safetensors", "pytorch_model*.bin")


def checkpoint_to_resume(options: Options, world: World) -> Path | None:
    """Return the named checkpoint, or the newest that is whole on every machine. All ranks call this together."""
    folder = options.trainer.folder
    if not options.trainer.do_train:
        return None
    if named := _named_path(options.trainer):
        _check_named_checkpoint(named, world)
        is_own = named.absolute().parent.resolve() == folder.resolve()
        with world.together():
            if not is_own and not options.run.overwrite_output_dir and _holds_weights(folder):
                raise UserError(
                    f"{folder} holds a finished model, which the run from {named} would overwrite. "
                    "Choose another output_dir, or set overwrite_output_dir: true."
                )
        return named
    is_required = str(options.trainer.resume_from_checkpoint).lower() == "true"
    if options.run.overwrite_output_dir and not is_required:
        return None
    return _newest_undamaged(_complete_checkpoints(folder, world, is_required=is_required), world)


def _named_path(trainer: TrainerOptions) -> Path | None:
    """Return the path in `resume_from_checkpoint`, unless that is unset or only says yes or no."""
    value = trainer.resume_from_checkpoint
    if not value or value.lower() in ("true", "false"):
        return None
    return Path(value).expanduser()


def _complete_checkpoints(folder: Path, world: World, *, is_required: bool) -> list[Path]:
    """Return those that every machine has sealed, newest first. Without any, refuse a folder that a run would harm."""
    found = {step: path for step, path in checkpoint_folders(folder).items() if not was_cut_short(path)}
    sealed_by_rank = world.gather({step for step, path in found.items() if is_complete(path)})
    complete = sorted(set.intersection(*sealed_by_rank), reverse=True)
    newest = max(complete, default=-1)
    unsealed = [path for step, path in found.items() if step > newest and not is_complete(path)]
    with world.together():
        if complete:
            for path in unsealed:
                logger.warning("%s has no %s. The run goes back to an earlier checkpoint.", path, RECORD)
        elif unsealed:
            raise UserError(f"{unsealed[-1]} was not written by llamafactory-sp. {start_from(unsealed[-1])}")
        elif is_required:
            raise UserError(f"resume_from_checkpoint is set, but {folder} holds no checkpoint. Remove the option.")
        elif set.union(*sealed_by_rank) - checkpoint_folders(folder).keys():
            # Every machine begins a save before any seals it, so a kill alone cannot leave one without the folder.
            raise UserError(
                "The checkpoints in output_dir are not on every machine. Copy the newest to each of them, "
                "or set overwrite_output_dir: true to start afresh."
            )
        elif _holds_weights(folder):
            raise UserError(
                f"{folder} holds weights, but no checkpoint to resume from. "
                "Choose another output_dir, or set overwrite_output_dir: true."
            )
    return [found[step] for step in complete]


def _holds_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _WEIGHTS)


def _newest_undamaged(checkpoints: list[Path], world: World) -> Path | None:
    findings: list[str] = []
    for checkpoint in checkpoints:
        logger.info("Checking the files of %s.", checkpoint)
        damage = damage_to(checkpoint, world)
        if not damage:
            for finding in findings:
                logger.warning("%s The run goes back to %s.", finding, checkpoint.name)
            return checkpoint
        findings.append(damage)
    if findings:
        remedy = "No checkpoint is whole. Restore those files, or set overwrite_output_dir: true to start afresh."
        raise UserError("\n".join([*findings, remedy]))
    return None


def _check_named_checkpoint(path: Path, world: World) -> None:
    with world.together():
        if not is_complete(path) and (not (path / STATE_FILE).is_file() or was_cut_short(path)):
            raise UserError(f"resume_from_checkpoint={path} is not a complete checkpoint. Name a checkpoint-N folder.")
        if not is_complete(path):
            raise UserError(f"{path} was not written by llamafactory-sp. {start_from(path)}")
    logger.info("Checking the files of %s.", path)
    if damage := damage_to(path, world):
        raise UserError(f"{damage} Restore it, or name another checkpoint in resume_from_checkpoint.")


def resume_hint(options: Options, checkpoint: str) -> str:
    """Return a sentence that tells the user how to continue from a checkpoint."""
    if options.trainer.save_only_model:
        return f"Under save_only_model, {checkpoint} cannot be resumed, but a new run can start from its weights."
    to_remove = []
    if options.run.overwrite_output_dir:
        to_remove.append("overwrite_output_dir")
    if _named_path(options.trainer):
        to_remove.append("resume_from_checkpoint")
    command = "The same command"
    if to_remove:
        command += f" without {' and '.join(to_remove)}"
    return f"{command} resumes from {checkpoint}."


@contextmanager
def explaining_read_failures(checkpoint: Path) -> Iterator[None]:
    """Explain a file that fails while it loads, as after damage to a checkpoint that has no checksums."""
    try:
        yield
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError, SafetensorError, CheckpointException) as error:
        if isinstance(error, RuntimeError) and "PytorchStreamReader" not in str(error):
            raise
        raise RankError(
            f"{checkpoint} could not be read: {first_line(root_error(error))}\n"
            "Restore it, or move it out of output_dir to resume from the one before."
        ) from None
