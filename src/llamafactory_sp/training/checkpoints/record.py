"""Our record in a checkpoint. It is written last, so a checkpoint that has one is complete."""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.data.stream.position import Progress
from llamafactory_sp.errors import UserError

RECORD = "llamafactory_sp.json"
UNFINISHED = "UNFINISHED"
"""Written first, which tells a save that was cut short from another tool's checkpoint."""
FORMAT_VERSION = 1
# From the keys under `run` to the fields of RunIdentity.
_KEYS = {key: key for key in ("stage", "finetuning_type", "engine", "world_size")} | {"rows_per_step": "packs_per_step"}
_KEYS |= {key: key for key in ("data", "order", "has_optimizer", "settings", "frozen_base", "first_day")}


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
    frozen_base: str
    """What a LoRA checkpoint's weights are added to. It may have moved, so a change is only noted."""
    first_day: str = ""
    """The date that templates print. Checkpoints from before thoughts and loss flags were read have none."""


class Record(NamedTuple):
    run: RunIdentity
    unlogged_steps: list[dict[str, float]]
    stream: Progress | None = None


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
    if content.get("format_version") != FORMAT_VERSION:
        raise UserError(f"{checkpoint} comes from a newer llamafactory-sp. Upgrade to resume from it.")
    run = RunIdentity(**{field: content["run"][key] for key, field in _KEYS.items() if key in content["run"]})
    stream = TypeAdapter(Progress).validate_python(content["stream"]) if "stream" in content else None
    return Record(run, content["unlogged_steps"], stream)


def unseal(checkpoint: Path) -> None:
    checkpoint.mkdir(parents=True, exist_ok=True)
    if is_complete(checkpoint):
        (checkpoint / RECORD).rename(checkpoint / UNFINISHED)
    (checkpoint / UNFINISHED).touch()


def seal(checkpoint: Path, record: Record) -> None:
    """The marker becomes the record in one rename."""
    marker = checkpoint / UNFINISHED
    run = {key: getattr(record.run, field) for key, field in _KEYS.items()}
    content = {"format_version": FORMAT_VERSION, "run": run, "unlogged_steps": record.unlogged_steps}
    if record.stream:
        content["stream"] = record.stream
    marker.write_text(json.dumps(content, indent=2, default=vars))
    for path in checkpoint.rglob("*"):
        _flush(path)  # so that a power cut cannot leave a record without its files
    marker.rename(checkpoint / RECORD)
    _flush(checkpoint)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
