"""Our record in a checkpoint. It is written last, so a checkpoint that has one is complete."""

import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.data.stream.position import Progress
from llamafactory_sp.errors import UserError
from llamafactory_sp.training.checkpoints.formats.records import with_todays_keys

RECORD = "llamafactory_sp.json"
UNFINISHED = "UNFINISHED"
"""This file is written first. It tells a save that was cut short from another tool's checkpoint."""
# These files have the names and the content that transformers gives them.
STATE_FILE = "trainer_state.json"
ARGUMENTS_FILE = "training_args.bin"
SCHEDULER_FILE = "scheduler.pt"
SCALER_FILE = "scaler.pt"
FORMAT_VERSION = 3
"""`formats/` reads the earlier versions."""


class StartingWeights(NamedTuple):
    """A model or an adapter that a run was given."""

    name: str
    checksum: str


class RunIdentity(NamedTuple):
    """What a run must share with the checkpoint that it continues."""

    stage: str
    finetuning_type: str
    engine: str
    world_size: int
    packs_per_step: int
    data: str
    order: str
    has_optimizer: bool
    settings: dict[str, str]
    """Options that the saved weights and optimizer state depend on, or would overrule."""
    base: str
    """The names of what the run started from."""
    first_day: str = ""
    """The date that templates print, if the checkpoint has one."""
    weights: dict[str, StartingWeights] | None = None
    """What the run started from, by option, if the checkpoint knows it."""


class Record(NamedTuple):
    run: RunIdentity
    unlogged_steps: list[dict[str, float]]
    stream: Progress | None = None
    files: dict[str, int] | None = None
    """The files' sizes in bytes, by their paths in the checkpoint."""
    checksums: dict[str, str] | None = None
    """The files' checksums, by the same paths."""
    version: int = FORMAT_VERSION
    """The format version of this checkpoint."""
    first_version: int = FORMAT_VERSION
    """The format version of the run's first checkpoint. A run keeps the trained weights that it began with."""

    def continuing(self, earlier: "Record") -> "Record":
        """Return this record for a run that resumes from `earlier`."""
        return self._replace(first_version=earlier.first_version)


def checkpoint_folders(folder: Path) -> dict[int, Path]:
    """Return the checkpoints by step, oldest first, whether they are complete or not."""
    by_step = {}
    for path in folder.glob("checkpoint-*"):
        match = re.fullmatch(r"checkpoint-(\d+)", path.name)
        if match and path.is_dir():
            by_step[int(match[1])] = path
    return dict(sorted(by_step.items()))


def is_complete(checkpoint: Path) -> bool:
    return (checkpoint / RECORD).is_file()


def was_cut_short(checkpoint: Path) -> bool:
    if is_complete(checkpoint):
        return False
    is_empty = not any(checkpoint.iterdir())
    return is_empty or (checkpoint / UNFINISHED).exists()


def read_record(checkpoint: Path) -> Record:
    content = read_json_object(checkpoint / RECORD)
    if content.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise UserError(f"{checkpoint} comes from a newer llamafactory-sp. Upgrade to resume from it.")
    content = with_todays_keys(content)
    stream = None
    if "stream" in content:
        stream = TypeAdapter(Progress).validate_python(content["stream"])
    return Record(
        run=_run_from_json(content["run"]),
        unlogged_steps=content["unlogged_steps"],
        stream=stream,
        files=content["files"],
        checksums=content["checksums"],
        version=content["format_version"],
        first_version=content["first_version"],
    )


def _run_from_json(stored: dict[str, Any]) -> RunIdentity:
    values = stored | {"packs_per_step": stored["rows_per_step"]}
    if stored["weights"] is not None:
        values["weights"] = {option: StartingWeights(**fields) for option, fields in stored["weights"].items()}
    return RunIdentity(**{field: values[field] for field in RunIdentity._fields})


def _run_as_json(run: RunIdentity) -> dict[str, Any]:
    stored = run._asdict()
    stored["rows_per_step"] = stored.pop("packs_per_step")
    stored["frozen_base"] = run.base if run.finetuning_type == "lora" else ""
    stored["weights"] = {option: weights._asdict() for option, weights in (run.weights or {}).items()}
    return stored


def unseal(checkpoint: Path) -> None:
    """Mark a folder as being written, and take away any record that it has."""
    checkpoint.mkdir(parents=True, exist_ok=True)
    if is_complete(checkpoint):
        (checkpoint / RECORD).rename(checkpoint / UNFINISHED)
    (checkpoint / UNFINISHED).touch()


def flush(checkpoint: Path) -> dict[str, int]:
    """Put the files on the disk, so that a power cut cannot leave a record without them. Return their sizes."""
    sizes = {}
    for path in sorted(checkpoint.rglob("*")):
        if path.name == UNFINISHED:
            continue
        size = _flush(path)
        if path.is_file():
            sizes[str(path.relative_to(checkpoint))] = size
    return sizes


def seal(checkpoint: Path, record: Record) -> None:
    """Write the record into the marker, which then becomes the record in one rename."""
    content: dict[str, object] = {
        "format_version": FORMAT_VERSION,
        "first_version": record.first_version,
        "run": _run_as_json(record.run),
        "unlogged_steps": record.unlogged_steps,
        "files": record.files,
        "checksums": record.checksums,
    }
    if record.stream:
        content["stream"] = record.stream
    marker = checkpoint / UNFINISHED
    marker.write_text(json.dumps(content, indent=2, default=vars))
    _flush(marker)
    marker.rename(checkpoint / RECORD)
    _flush(checkpoint)
    _flush(checkpoint.parent)


def delete_checkpoint(checkpoint: Path) -> None:
    """Rename the folder first, so that a kill cannot leave half of it looking like a checkpoint."""
    renamed = checkpoint.with_name(f".deleting-{checkpoint.name}")
    shutil.rmtree(renamed, ignore_errors=True)
    with suppress(OSError):
        checkpoint.rename(renamed)
    # On a disk too full for a new name, it goes under its old one.
    shutil.rmtree(checkpoint if checkpoint.exists() else renamed, ignore_errors=True)


def _flush(path: Path) -> int:
    """Put a file or a folder on the disk, and return its size."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        return os.fstat(descriptor).st_size
    finally:
        os.close(descriptor)
