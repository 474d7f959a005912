"""Our record in a checkpoint. It is written last, so a checkpoint that has one is complete."""

import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.data.stream.position import Progress
from llamafactory_sp.errors import UserError

RECORD = "llamafactory_sp.json"
UNFINISHED = "UNFINISHED"
"""Written first, which tells a save that was cut short from another tool's checkpoint."""
FORMAT_VERSION = 3
"""Version 1 lists no files, and FSDP2 wrote it in accelerate's layout. Version 2 has no checksums."""
# From the keys under `run` to the fields of RunIdentity.
_KEYS = {key: key for key in ("stage", "finetuning_type", "engine", "world_size")} | {"rows_per_step": "packs_per_step"}
_KEYS |= {key: key for key in ("data", "order", "has_optimizer", "settings", "base", "first_day")}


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
    """The names of what the run started from. Version 1 has it under LoRA alone."""
    first_day: str = ""
    """The date that templates print. Checkpoints from before thoughts and loss flags were read have none."""
    weights: dict[str, StartingWeights] | None = None
    """What the run started from, by option. Versions 1 and 2 have only `base`."""


class Record(NamedTuple):
    run: RunIdentity
    unlogged_steps: list[dict[str, float]]
    stream: Progress | None = None
    files: dict[str, int] | None = None
    """Their sizes in bytes, by their paths in the checkpoint."""
    checksums: dict[str, str] | None = None
    """By the same paths."""
    version: int = FORMAT_VERSION
    """The format version of this checkpoint."""
    first_version: int = FORMAT_VERSION
    """The format version of the run's first checkpoint. A run keeps the trained weights that it began with."""


def checkpoint_folders(folder: Path) -> dict[int, Path]:
    """Complete or not, by step, oldest first."""
    found = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in folder.glob("checkpoint-*") if path.is_dir())
    return dict(sorted((int(match[1]), folder / match[0]) for match in found if match))


def is_complete(checkpoint: Path) -> bool:
    return (checkpoint / RECORD).is_file()


def was_cut_short(checkpoint: Path) -> bool:
    return not is_complete(checkpoint) and ((checkpoint / UNFINISHED).exists() or not any(checkpoint.iterdir()))


def read_record(checkpoint: Path) -> Record:
    content = read_json_object(checkpoint / RECORD)
    version = content.get("format_version", 0)
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(f"{checkpoint} comes from a newer llamafactory-sp. Upgrade to resume from it.")
    stored = {"base": content["run"]["frozen_base"]} | content["run"]
    run = RunIdentity(**{field: stored[key] for key, field in _KEYS.items() if key in stored})
    if "weights" in stored:
        run = run._replace(weights={option: StartingWeights(**one) for option, one in stored["weights"].items()})
    stream = TypeAdapter(Progress).validate_python(content["stream"]) if "stream" in content else None
    first_version = content.get("first_version", 1 if content.get("is_early") else version)
    return Record(
        run, content["unlogged_steps"], stream, content.get("files"), content.get("checksums"), version, first_version
    )


def unseal(checkpoint: Path) -> None:
    checkpoint.mkdir(parents=True, exist_ok=True)
    if is_complete(checkpoint):
        (checkpoint / RECORD).rename(checkpoint / UNFINISHED)
    (checkpoint / UNFINISHED).touch()


def flush(checkpoint: Path) -> dict[str, int]:
    """So that a power cut cannot leave a record without its files. Gives their sizes."""
    sizes = {path: _flush(path) for path in sorted(checkpoint.rglob("*")) if path.name != UNFINISHED}
    return {str(path.relative_to(checkpoint)): size for path, size in sizes.items() if path.is_file()}


def seal(checkpoint: Path, record: Record) -> None:
    """The marker becomes the record in one rename."""
    marker = checkpoint / UNFINISHED
    run = {key: getattr(record.run, field) for key, field in _KEYS.items()}
    run["frozen_base"] = record.run.base if record.run.finetuning_type == "lora" else ""  # as in version 1
    run["weights"] = {option: one._asdict() for option, one in (record.run.weights or {}).items()}
    content = {"format_version": FORMAT_VERSION, "run": run, "unlogged_steps": record.unlogged_steps}
    if record.stream:
        content["stream"] = record.stream
    content["first_version"] = record.first_version
    marker.write_text(
        json.dumps(content | {"files": record.files, "checksums": record.checksums}, indent=2, default=vars)
    )
    _flush(marker)
    marker.rename(checkpoint / RECORD)
    _flush(checkpoint)
    _flush(checkpoint.parent)


def delete_checkpoint(checkpoint: Path) -> None:
    """Renamed first, so that a kill cannot leave half of it looking like a checkpoint."""
    doomed = checkpoint.with_name(f".deleting-{checkpoint.name}")
    shutil.rmtree(doomed, ignore_errors=True)
    with suppress(OSError):
        checkpoint.rename(doomed)
    # On a disk too full for a new name, it goes under its old one.
    shutil.rmtree(checkpoint if checkpoint.exists() else doomed, ignore_errors=True)


def _flush(path: Path) -> int:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        return os.fstat(descriptor).st_size
    finally:
        os.close(descriptor)
