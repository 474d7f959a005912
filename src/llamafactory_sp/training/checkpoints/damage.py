"""Telling whether a sealed checkpoint still has all its files, as they were written."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError
from llamafactory_sp.training.checkpoints.checksums import file_checksums, files_of_this_machine
from llamafactory_sp.training.checkpoints.file_checks import opens
from llamafactory_sp.training.checkpoints.formats.unlisted_files import faults_of_unlisted_files
from llamafactory_sp.training.checkpoints.record import RECORD, Record, read_record

_FAULTS_LISTED = 3
_NEVER_READ = ("README.md", "zero_to_fp32.py", "zero_to_torch.py")
"""PEFT's model card and DeepSpeed's scripts, which users may edit or delete."""


def damage_to(checkpoint: Path, world: World) -> str:
    """Return a sentence that names the files that are damaged on any machine, or nothing.

    All ranks call this together.
    """
    faults = []
    with world.together():
        if world.local_rank == 0:
            faults = list(_visible_faults(checkpoint))
    faults = _of_all_machines(faults, world)
    if not faults:
        faults = _of_all_machines(_changed_files(checkpoint, world), world)
    if not faults:
        return ""
    listed = ", ".join(faults[:_FAULTS_LISTED])
    if len(faults) > _FAULTS_LISTED:
        listed += f", and {len(faults) - _FAULTS_LISTED} more"
    return f"{checkpoint} is damaged: {listed}."


def _of_all_machines(faults: list[str], world: World) -> list[str]:
    all_faults = chain.from_iterable(world.gather(faults))
    return list(dict.fromkeys(all_faults))


def _visible_faults(checkpoint: Path) -> Iterator[str]:
    """Yield the faults that show without reading the large files."""
    if not opens(checkpoint / RECORD):
        yield f"{RECORD} is cut short"
        return
    record = read_record(checkpoint)
    if record.files is None:
        yield from faults_of_unlisted_files(checkpoint, record.run)
        return
    for name, size in _needed_files(record).items():
        path = checkpoint / name
        if not path.is_file():
            yield f"{name} is missing"
        elif path.stat().st_size != size and not _is_edited(path):
            yield f"{name} has {path.stat().st_size:,} of its {size:,} bytes"
        elif record.checksums is None and size and not opens(path):
            yield f"{name} is unreadable"


def _changed_files(checkpoint: Path, world: World) -> list[str]:
    """Compare this machine's share of the files with their checksums. All ranks call this together."""
    record = read_record(checkpoint)
    status = (checkpoint / RECORD).stat()
    # Copies of a file differ in these, so equal ones mean that the machines share the folder.
    is_shared = len(set(world.gather((status.st_ino, status.st_ctime_ns)))) == 1
    sizes = _needed_files(record) if record.checksums else {}
    if is_shared:
        sizes = files_of_this_machine(sizes, world)
    with world.together():
        try:
            found = file_checksums(checkpoint, sizes if world.local_rank == 0 else {})
        except OSError as error:  # which may pass, so it is no reason to give the checkpoint up
            raise UserError(f"{checkpoint} could not be read: {error}. Check the storage, and run again.") from None
    stored = record.checksums or {}
    changed = [name for name in found if found[name] != stored[name] and not _is_edited(checkpoint / name)]
    return [f"{name} does not match its checksum" for name in changed]


def _needed_files(record: Record) -> dict[str, int]:
    return {name: size for name, size in (record.files or {}).items() if name not in _NEVER_READ}


def _is_edited(path: Path) -> bool:
    """Return whether a file that has changed is JSON that still parses. Users do edit those, and damage breaks them."""
    return path.suffix == ".json" and opens(path)
