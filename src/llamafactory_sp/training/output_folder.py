"""The output folder: whether a run resumes, and what becomes of an earlier run's files."""

import json
import logging
import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.cache import TokenisedDataset
from llamafactory_sp.errors import UserError
from llamafactory_sp.training.log_file import LOG_FILE

logger = logging.getLogger(__name__)

SKIPPED_FILE = "skipped_samples.jsonl"
_WEIGHTS = ("model*.safetensors", "adapter_model.safetensors", "pytorch_model*.bin")
_RESULTS = (LOG_FILE, "*_results.json", "trainer_state.json", "training_*.png")


def output_folder(options: Options) -> Path:
    return Path(options.trainer["output_dir"]).expanduser()


def checkpoints(folder: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in folder.glob("checkpoint-*") if path.is_dir())
    return dict(sorted((int(match[1]), folder / match[0]) for match in found if match))


def checkpoint_to_resume(options: Options) -> Path | None:
    folder, asked = output_folder(options), options.trainer["resume_from_checkpoint"]
    if not options.trainer["do_train"]:
        return None
    if asked and asked.lower() not in ("true", "false"):
        if not Path(asked, "trainer_state.json").is_file():
            raise UserError(f"resume_from_checkpoint={asked} is not a checkpoint. Name a checkpoint-N folder.")
        return Path(asked)
    finished = [path for path in checkpoints(folder).values() if (path / "trainer_state.json").is_file()]
    if asked and asked.lower() == "true" and not finished:
        raise UserError(f"resume_from_checkpoint is set, but {folder} holds no checkpoint. Remove the option.")
    if options.run.overwrite_output_dir and (asked or "").lower() != "true":
        return None
    if finished:
        return finished[-1]
    if any(any(folder.glob(pattern)) for pattern in _WEIGHTS):
        raise UserError(
            f"{folder} holds weights, but no checkpoint to resume from. "
            "Choose another output_dir, or set overwrite_output_dir: true."
        )
    return None


def claim_folder(folder: Path, resumed: Path | None) -> None:
    """Move the checkpoints that are not part of this run's past aside, where no resume or rotation finds them."""
    is_ours = resumed is not None and resumed.resolve().parent == folder.resolve()
    last_kept = next(
        (step for step, path in checkpoints(folder).items() if is_ours and resumed and path.name == resumed.name), -1
    )
    if others := [path for step, path in checkpoints(folder).items() if step > last_kept]:
        shelf = next(path for number in count(1) if not (path := folder / f"previous-run-{number}").exists())
        shelf.mkdir()
        for path in others:
            path.rename(shelf / path.name)
        logger.warning("Moved %d checkpoints of an earlier run to %s.", len(others), shelf)
    if not is_ours:
        for pattern in _RESULTS:
            for path in folder.glob(pattern):
                path.unlink(missing_ok=True)


def write_skipped(folder: Path, datasets: Sequence[TokenisedDataset]) -> None:
    skipped = [{"dataset": dataset.name, **skip._asdict()} for dataset in datasets for skip in dataset.report.skipped]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / SKIPPED_FILE).write_text("".join(json.dumps(line) + "\n" for line in skipped))
        if not skipped:
            (folder / SKIPPED_FILE).unlink()
    except OSError as error:
        raise UserError(f"output_dir {folder} cannot be written: {error.strerror}. Choose another.") from None
