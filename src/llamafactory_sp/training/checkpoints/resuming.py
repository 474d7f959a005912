"""Finding the checkpoint that a run continues, and refusing one that it cannot continue exactly."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers import TrainerCallback

from llamafactory_sp.config.options import Options
from llamafactory_sp.errors import UserError
from llamafactory_sp.sharding.world import World
from llamafactory_sp.training.checkpoints.record import (
    RunIdentity,
    checkpoint_folders,
    is_complete,
    read_record,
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
    complete = set.intersection(*world.gather({step for step, path in found.items() if is_complete(path)}))
    with world.together():
        if foreign := [
            path for step, path in found.items() if not is_complete(path) and step > max(complete, default=-1)
        ]:
            raise UserError(f"{foreign[-1]} was not written by llamafactory-sp. {_start_from(foreign[-1])}")
        if not complete and asked.lower() == "true":
            raise UserError(f"resume_from_checkpoint is set, but {folder} holds no checkpoint. Remove the option.")
        if not complete and len(found) > 1:
            raise UserError(f"The checkpoints in {folder} are not on every machine. Copy the newest to each of them.")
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
            raise UserError(f"{path} was not written by llamafactory-sp. {_start_from(path)}")
    return path


def check_resumable(checkpoint: Path, run: RunIdentity, *, ignore_data: bool) -> None:
    saved = read_record(checkpoint).run
    problems = [*_state_differences(saved, run), *(() if ignore_data else _data_differences(saved, run))]
    if problems:
        raise UserError(
            "\n".join(
                [f"{checkpoint} cannot be resumed:", *(f"  {line}" for line in problems), _start_from(checkpoint)]
            )
        )


def _state_differences(saved: RunIdentity, run: RunIdentity) -> Iterator[str]:
    for name in ("stage", "finetuning_type", "engine"):
        if getattr(saved, name) != getattr(run, name):
            yield f"Its {name} is {getattr(saved, name)}, and this run's is {getattr(run, name)}."
    if saved.engine.startswith("ZeRO") and saved.world_size != run.world_size:
        yield f"{saved.engine} cut it up for {saved.world_size} ranks. Launch that many, at any sequence_parallel_size."
    if not saved.has_optimizer:
        yield "It has no optimizer state, because of save_only_model."


def _data_differences(saved: RunIdentity, run: RunIdentity) -> Iterator[str]:
    anyway = "Or set ignore_data_skip: true, which starts the epoch again."
    if saved.rows_per_step != run.rows_per_step:
        yield (
            f"It took {saved.rows_per_step} rows a step, and this run takes {run.rows_per_step} (batch x accumulation "
            f"x ranks / sequence_parallel_size). Adjust gradient_accumulation_steps. {anyway}"
        )
    if saved.data != run.data:
        yield f"The training data has changed. Restore the files and the data options. {anyway}"
    if saved.order != run.order:
        yield f"Its rows came in the order of {saved.order}, and now of {run.order}. Restore that. {anyway}"


def _start_from(checkpoint: Path) -> str:
    option = "adapter_name_or_path" if (checkpoint / "adapter_config.json").exists() else "model_name_or_path"
    return (
        f"To start a new run from its weights, set {option}: {checkpoint} and another output_dir. "
        "To start afresh, set overwrite_output_dir: true."
    )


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
        model.load_state_dict(type(model).from_pretrained(checkpoint).state_dict())
