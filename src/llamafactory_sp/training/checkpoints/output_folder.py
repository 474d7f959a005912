"""What becomes of an earlier run's files in the output folder."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from llamafactory_sp.models.saving.companions import VOCABULARY_FILES
from llamafactory_sp.models.tuning.adapter_files import BASE_CHANGES
from llamafactory_sp.training.checkpoints.record import checkpoint_folders, delete_checkpoint, was_cut_short
from llamafactory_sp.training.engines.zero_checkpoints import CONVERTED
from llamafactory_sp.training.reporting.log_file import LOG_FILE
from llamafactory_sp.training.reporting.positions import POSITIONS_FILE
from llamafactory_sp.training.reporting.skipped import SKIPPED_FILE

logger = logging.getLogger(__name__)

MERGED = "merged-for-serving"
MERGED_DRAFT = f"_{MERGED}"  # push_to_hub ignores such names
_MODEL_FILES = ("model*.safetensors*", "pytorch_model*.bin*", "config.json")
_ADAPTER_FILES = ("adapter_model.*", "adapter_config.json", BASE_CHANGES)
_UNFINISHED_WEIGHTS = ".tmp" + "[0-9A-Za-z]" * 6  # what a kill leaves of a file of safetensors
_UNFINISHED_FOLDERS = (".deleting-checkpoint-*", CONVERTED, MERGED_DRAFT)
_RESULTS = (LOG_FILE, POSITIONS_FILE, "*_results.json", "trainer_state.json", "training_*.png")


def claim_folder(folder: Path, resumed: Path | None) -> None:
    """Move the checkpoints that are not part of this run's past aside, where no resume or rotation finds them."""
    for path in _matching(folder, _UNFINISHED_FOLDERS):
        shutil.rmtree(path)
    for path in filter(Path.is_file, folder.glob(_UNFINISHED_WEIGHTS)):
        path.unlink()
    for path in filter(was_cut_short, checkpoint_folders(folder).values()):
        delete_checkpoint(path)
    checkpoints = checkpoint_folders(folder)
    resumed_step = -1  # unless the run resumes from this very folder
    for step, path in checkpoints.items():
        if resumed and path.samefile(resumed):
            resumed_step = step
    others = [path for step, path in checkpoints.items() if step > resumed_step]
    if others:
        logger.warning("Moved %d checkpoints of an earlier run to %s.", len(others), shelve(folder, others))
    if resumed_step < 0:
        for path in _matching(folder, _RESULTS):
            path.unlink(missing_ok=True)


def hide_from_hub(folder: Path) -> None:
    """Write a .gitignore, as `push_to_hub` uploads all of the folder that it does not name.

    Earlier runs' weights must stay at home, and so must the list of skipped rows, which can quote the data.
    """
    path = folder / ".gitignore"
    lines = path.read_text().splitlines() if path.exists() else []
    lines += [pattern for pattern in ("previous-run-*/", SKIPPED_FILE) if pattern not in lines]
    path.write_text("\n".join(lines) + "\n")


@contextmanager
def shelving_stale_weights(folder: Path) -> Iterator[None]:
    """Move aside an earlier run's weights that the save in the block leaves in place, such as an adapter.

    They would be loaded with the new ones.
    """

    def modification_times() -> dict[Path, int]:
        paths = _matching(folder, _MODEL_FILES + _ADAPTER_FILES + VOCABULARY_FILES)
        return {path: path.stat().st_mtime_ns for path in paths}

    before = modification_times()
    yield
    stale = [path for path, time in modification_times().items() if before.get(path) == time]
    if any(path.name != "config.json" for path in stale):  # on its own, that may be the user's
        logger.warning("Moved the weights of an earlier run to %s.", shelve(folder, stale))


def shelve(folder: Path, paths: Sequence[Path]) -> Path:
    """Move the paths into a new `previous-run-N` in the folder, and return that."""
    candidates = (folder / f"previous-run-{number}" for number in count(1))
    shelf = next(path for path in candidates if not path.exists())
    shelf.mkdir()
    for path in paths:
        path.rename(shelf / path.name)
    return shelf


def _matching(folder: Path, patterns: Sequence[str]) -> list[Path]:
    paths: list[Path] = []
    for pattern in patterns:
        paths += folder.glob(pattern)
    return paths
