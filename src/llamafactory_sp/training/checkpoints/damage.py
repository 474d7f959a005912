"""Telling whether a sealed checkpoint still has all its files, at their full length."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

from llamafactory_sp.training.checkpoints.record import RECORD, RunIdentity, read_record

_LISTED = 3
_NEVER_READ = ("README.md", "zero_to_fp32.py", "zero_to_torch.py")
"""PEFT's model card and DeepSpeed's scripts, which users may edit or delete."""


def damage_to(checkpoint: Path) -> str:
    """A sentence that names the files, or nothing."""
    faults = list(_faults(checkpoint))
    more = f", and {len(faults) - _LISTED} more" if len(faults) > _LISTED else ""
    return f"{checkpoint} is damaged: {', '.join(faults[:_LISTED])}{more}." if faults else ""


def _faults(checkpoint: Path) -> Iterator[str]:
    if not _opens(checkpoint / RECORD):
        yield f"{RECORD} is cut short"
        return
    record = read_record(checkpoint)
    if record.files is None:
        yield from _faults_without_sizes(checkpoint, record.run)
        return
    for name, size in record.files.items():
        if name in _NEVER_READ:
            continue
        path = checkpoint / name
        if not path.is_file():
            yield f"{name} is missing"
        elif path.stat().st_size != size and not (path.suffix == ".json" and _opens(path)):  # edited, but whole
            yield f"{name} has {path.stat().st_size:,} of its {size:,} bytes"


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
