"""Finding damage in version 1, whose record lists no files."""

import json
from collections.abc import Iterator
from pathlib import Path

from llamafactory_sp.training.checkpoints.file_checks import opens
from llamafactory_sp.training.checkpoints.record import RunIdentity


def faults_of_unlisted_files(checkpoint: Path, run: RunIdentity) -> Iterator[str]:
    """Look for the files that the run's engine wrote, and at how each file ends."""
    for pattern in _expected_files(checkpoint, run):
        if not any(checkpoint.glob(pattern)):
            yield f"{pattern} is missing"
    for path in sorted(checkpoint.rglob("*")):
        if not _is_stand_in(path) and not opens(path):
            yield f"{path.relative_to(checkpoint)} is cut short"


def _is_stand_in(path: Path) -> bool:
    """Without a shared folder, an empty file stands for the shard that another machine holds."""
    return path.name.endswith("optim_states.pt") and path.stat().st_size == 0


def _expected_files(checkpoint: Path, run: RunIdentity) -> Iterator[str]:
    yield "trainer_state.json"
    if not run.has_optimizer:
        return
    if run.engine.startswith("ZeRO"):
        yield from _zero_files(checkpoint, run)
        return
    yield "scheduler.pt"
    if run.engine == "DDP":
        yield from _ddp_files(checkpoint, run)
    elif any(checkpoint.glob("*_0/")):
        yield from ("pytorch_model_fsdp_0/.metadata", "optimizer_0/.metadata")
    else:
        yield from ("pytorch_model_fsdp.bin", "optimizer.bin")


def _zero_files(checkpoint: Path, run: RunIdentity) -> Iterator[str]:
    yield "latest"
    yield "global_step*/*model_states.pt"
    if run.engine != "ZeRO-0":
        for rank in range(run.world_size):
            yield f"global_step*/*zero_pp_rank_{rank}_*optim_states.pt"
    if run.engine == "ZeRO-3":  # where each shard of the optimizer has a shard of the model beside it
        for path in checkpoint.glob("global_step*/*optim_states.pt"):
            if not _is_stand_in(path):
                yield f"global_step*/{path.name.removeprefix('bf16_').replace('optim', 'model')}"


def _ddp_files(checkpoint: Path, run: RunIdentity) -> Iterator[str]:
    yield "optimizer.pt"
    index = checkpoint / "model.safetensors.index.json"
    if index.is_file() and opens(index):
        yield from sorted(set(json.loads(index.read_text())["weight_map"].values()))
    elif run.finetuning_type == "lora":
        yield "adapter_model.safetensors"
    else:
        yield "model.safetensors"
