"""Telling whether a sealed checkpoint still has all its files, as they were written."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError
from llamafactory_sp.training.checkpoints.checksums import file_checksums, files_of_this_machine
from llamafactory_sp.training.checkpoints.record import RECORD, Record, RunIdentity, read_record

_LISTED = 3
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
    more = f", and {len(faults) - _LISTED} more" if len(faults) > _LISTED else ""
    return f"{checkpoint} is damaged: {', '.join(faults[:_LISTED])}{more}." if faults else ""


def _of_all_machines(faults: list[str], world: World) -> list[str]:
    return list(dict.fromkeys(fault for theirs in world.gather(faults) for fault in theirs))


def _visible_faults(checkpoint: Path) -> Iterator[str]:
    """Yield the faults that show without reading the large files."""
    if not _opens(checkpoint / RECORD):
        yield f"{RECORD} is cut short"
        return
    record = read_record(checkpoint)
    if record.files is None:
        yield from _faults_without_sizes(checkpoint, record.run)
        return
    for name, size in _needed_files(record).items():
        path = checkpoint / name
        if not path.is_file():
            yield f"{name} is missing"
        elif path.stat().st_size != size and not _is_edited(path):
            yield f"{name} has {path.stat().st_size:,} of its {size:,} bytes"
        elif record.checksums is None and size and not _opens(path):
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
    return path.suffix == ".json" and _opens(path)


def _faults_without_sizes(checkpoint: Path, run: RunIdentity) -> Iterator[str]:
    """Version 1 lists no files, so look for those that its engine wrote, and at how each of them ends."""
    for name in _version_1_files(checkpoint, run):
        if not any(checkpoint.glob(name)):
            yield f"{name} is missing"
    for path in sorted(checkpoint.rglob("*")):
        stands_in = path.name.endswith("optim_states.pt") and not path.stat().st_size  # for another machine's
        if not stands_in and not _opens(path):
            yield f"{path.relative_to(checkpoint)} is cut short"


def _version_1_files(checkpoint: Path, run: RunIdentity) -> Iterator[str]:
    yield "trainer_state.json"
    if not run.has_optimizer:
        return
    if run.engine.startswith("ZeRO"):
        yield from ("latest", "global_step*/*model_states.pt")
        if run.engine != "ZeRO-0":
            yield from (f"global_step*/*zero_pp_rank_{rank}_*optim_states.pt" for rank in range(run.world_size))
        if run.engine == "ZeRO-3":
            own = (path for path in checkpoint.glob("global_step*/*optim_states.pt") if path.stat().st_size)
            yield from (f"global_step*/{path.name.removeprefix('bf16_').replace('optim', 'model')}" for path in own)
        return
    yield "scheduler.pt"
    if run.engine == "DDP":
        yield "optimizer.pt"
        index = checkpoint / "model.safetensors.index.json"
        if index.is_file() and _opens(index):
            yield from sorted(set(json.loads(index.read_text())["weight_map"].values()))
        else:
            yield "adapter_model.safetensors" if run.finetuning_type == "lora" else "model.safetensors"
    elif any(checkpoint.glob("*_0/")):
        yield from ("pytorch_model_fsdp_0/.metadata", "optimizer_0/.metadata")
    else:
        yield from ("pytorch_model_fsdp.bin", "optimizer.bin")


def _opens(path: Path) -> bool:
    """Each of these formats can tell a cut file from a whole one."""
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "pt")
    except (ValueError, SafetensorError):
        return False
    return path.suffix not in (".pt", ".pth", ".bin") or zipfile.is_zipfile(path)
