"""The output folder: whether the machines share it, and what becomes of an earlier run's files."""

import json
import logging
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.cache import TokenisedDataset
from llamafactory_sp.errors import UserError
from llamafactory_sp.models.adapters import BASE_CHANGES
from llamafactory_sp.sharding.world import World
from llamafactory_sp.training.checkpoints.record import checkpoint_folders, was_cut_short
from llamafactory_sp.training.log_file import LOG_FILE

logger = logging.getLogger(__name__)

SKIPPED_FILE = "skipped_samples.jsonl"
_MODEL_FILES = (
    "model*.safetensors*",
    "pytorch_model*.bin*",
    "config.json",
    "adapter_model.*",
    "adapter_config.json",
    BASE_CHANGES,
)
_RESULTS = (LOG_FILE, "*_results.json", "trainer_state.json", "training_*.png")


def output_folder(options: Options) -> Path:
    return Path(options.trainer["output_dir"]).expanduser()


def is_folder_shared(folder: Path, world: World) -> bool:
    """Whether all machines see the same folder. Each leaves a file there, and looks for those of the others."""
    if sum(world.gather(world.local_rank == 0)) == 1:
        return True
    names = world.gather(f".probe-{uuid.uuid4().hex}" if world.local_rank == 0 else None)
    mine = names[world.rank]
    with world.together(), _writing(folder):
        if mine:
            (folder / mine).touch()
    seen = set(world.gather(sum((folder / name).exists() for name in names if name)))
    if mine:
        (folder / mine).unlink()
    if seen not in ({1}, {sum(map(bool, names))}):
        raise UserError(f"Only some machines share output_dir {folder}. Choose one that all of them share, or none.")
    return seen != {1}


def claim_folder(folder: Path, resumed: Path | None) -> None:
    """Move the checkpoints that are not part of this run's past aside, where no resume or rotation finds them."""
    for path in (*folder.glob(".deleting-checkpoint-*"), *filter(was_cut_short, checkpoint_folders(folder).values())):
        shutil.rmtree(path)
    checkpoints = checkpoint_folders(folder)
    own = [step for step, path in checkpoints.items() if resumed and path.samefile(resumed)]
    if others := [path for step, path in checkpoints.items() if step > max(own, default=-1)]:
        logger.warning("Moved %d checkpoints of an earlier run to %s.", len(others), _shelve(folder, others))
    if not own:
        for pattern in _RESULTS:
            for path in folder.glob(pattern):
                path.unlink(missing_ok=True)


@contextmanager
def shelving_stale_weights(options: Options, is_writer: bool) -> Iterator[None]:
    """An earlier run's files that the save leaves in place, such as an adapter, would be loaded with the new ones."""
    folder = output_folder(options)

    def stamps() -> set[tuple[Path, int]]:
        return {(path, path.stat().st_mtime_ns) for pattern in _MODEL_FILES for path in folder.glob(pattern)}

    holds_base = (
        options.run.finetuning_type == "lora" and folder.resolve() == Path(options.model.model_name_or_path).resolve()
    )
    before = stamps() if is_writer and not holds_base else set()
    yield
    stale = [path for path, _ in before & stamps()] if before else []
    if any(path.name != "config.json" for path in stale):  # on its own, that may be the user's
        logger.warning("Moved the weights of an earlier run to %s.", _shelve(folder, stale))


def _shelve(folder: Path, paths: Sequence[Path]) -> Path:
    shelf = next(path for number in count(1) if not (path := folder / f"previous-run-{number}").exists())
    shelf.mkdir()
    for path in paths:
        path.rename(shelf / path.name)
    return shelf


def write_skipped(folder: Path, datasets: Sequence[TokenisedDataset]) -> None:
    skipped = [{"dataset": dataset.name, **skip._asdict()} for dataset in datasets for skip in dataset.report.skipped]
    with _writing(folder):
        (folder / SKIPPED_FILE).write_text("".join(json.dumps(line) + "\n" for line in skipped))
        if not skipped:
            (folder / SKIPPED_FILE).unlink()


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UserError(f"output_dir {folder} cannot be written: {error.strerror}. Choose another.") from None
