"""Writing the weights of a checkpoint or of the final model, without a whole copy on every rank."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from peft import PeftModel
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from llamafactory_sp.distributed.world import World
from llamafactory_sp.models.anatomy import Model
from llamafactory_sp.models.saving.form import State
from llamafactory_sp.models.saving.writer import ModelWriter
from llamafactory_sp.training.checkpoints.writing import writing_together
from llamafactory_sp.training.engines.engine import Engine
from llamafactory_sp.training.setup.layout import Layout

PART_BYTES = range(2**24, 2**32)
"""Smaller files would only add to their number. The upper end bounds what a rank holds."""
ONE_FILE_BYTES = 50 * 10**9
"""Up to this size a final model is one file, as transformers makes it."""

_LAYER = re.compile(r".*?\.\d+\.|[^.]*(\.[^.]*)?")  # or else the first two steps of a name


def save_weights(model: Model, writer: ModelWriter | None, folder: Path, layout: Layout, *, is_final: bool) -> None:
    """All ranks call this together. Those that save have a writer."""
    world, engine, weights = layout.world, layout.engine, layout.engine.weights_to_save(model)
    if isinstance(model, PeftModel):
        whole = _gather(weights, engine, keeps=writer is not None)
        with writing_together(folder, world):
            if writer:
                writer.write_adapter(folder, whole, is_final=is_final)
        return
    for name in model._keys_to_ignore_on_save or ():
        weights.pop(name, None)
    size = sum(_whole_bytes(weight, engine) for weight in {id(one): one for one in weights.values()}.values())
    if is_final and size <= ONE_FILE_BYTES:
        parts = [weights]
    else:
        part_bytes = min(max(math.ceil(size / world.size), PART_BYTES.start), PART_BYTES.stop)
        parts = split_by_layers(weights, engine, part_bytes)
    write_parts(model, parts, writer, folder, layout, is_final=is_final)


def write_parts(
    model: PreTrainedModel,
    parts: list[State],
    writer: ModelWriter | None,
    folder: Path,
    layout: Layout,
    *,
    is_final: bool,
    convert: Callable[[State], State] = dict,
    guard: Callable[[Path, World], AbstractContextManager[None]] = writing_together,
) -> None:
    """Write a file for each part, and then the model's settings. All ranks call this together.

    `convert` turns a gathered part into tensors of `model`. `guard` makes one rank's failure that of all.
    """
    world = layout.world
    form = world.broadcast(writer.form if writer else None)
    with guard(folder, world):
        if writer:
            if len(parts) > 1:
                (folder / SAFE_WEIGHTS_INDEX_NAME).unlink(missing_ok=True)  # or it would vouch for unfinished files
            folder.mkdir(parents=True, exist_ok=True)
    # The ranks write side by side, a file each at a time. Without a shared folder, each machine's first writes all.
    num_writers = 1 if layout.arguments.save_on_each_node else world.size
    place = world.local_rank if layout.arguments.save_on_each_node else world.rank
    written: dict[str, dict[str, int]] = {}
    for first in range(0, len(parts), num_writers):
        mine: State = {}
        for offset, part in enumerate(parts[first : first + num_writers]):
            mine |= _gather(part, layout.engine, keeps=offset == place)
        with guard(folder, world):
            if mine:
                mine = form.of(model, convert(mine), is_final=is_final)
                if writer and first == 0:
                    mine |= writer.carried_over
                file = f"model-{first + place + 1:05d}-of-{len(parts):05d}.safetensors"
                written[file] = _write(mine, folder / (file if len(parts) > 1 else SAFE_WEIGHTS_NAME))
    written = {file: sizes for theirs in world.gather(written) for file, sizes in theirs.items()}
    with guard(folder, world):
        if writer:  # last, so that a failed save leaves no earlier weights under the new config
            writer.write_settings(folder, is_final=is_final)
            if len(parts) > 1:
                _write_index(written, folder)


def split_by_layers(weights: State, engine: Engine, part_bytes: int) -> list[State]:
    """Cut the weights into parts of about this size.

    Layers stay whole, since saving may join their tensors, and tied weights stay together.
    """
    layers: dict[str, State] = defaultdict(dict)
    homes: dict[int, str] = {}
    sizes: Counter[str] = Counter()
    for name, weight in weights.items():
        if id(weight) not in homes:
            homes[id(weight)] = next(_LAYER.finditer(name))[0]
            sizes[homes[id(weight)]] += _whole_bytes(weight, engine)
        layers[homes[id(weight)]][name] = weight
    parts: dict[int, State] = defaultdict(dict)
    start = 0
    for home, layer in layers.items():
        parts[(start + sizes[home] // 2) // part_bytes] |= layer
        start += sizes[home]
    return list(parts.values())


def _whole_bytes(weight: Tensor, engine: Engine) -> int:
    return engine.whole_shape(weight).numel() * weight.element_size()


def _gather(weights: State, engine: Engine, *, keeps: bool) -> State:
    """All ranks call this together, and those that keep the weights get them in host memory, still tied."""
    copies = {}
    for key, weight in {id(weight): weight for weight in weights.values()}.items():
        with engine.gathered(weight) as whole:
            if keeps:
                copies[key] = whole.detach().to("cpu", copy=True)
    return {name: copies[id(weight)] for name, weight in weights.items() if keeps}


def _write(weights: State, path: Path) -> dict[str, int]:
    save_file({name: weight.contiguous() for name, weight in weights.items()}, path, {"format": "pt"})
    return {name: weight.nbytes for name, weight in weights.items()}


def _write_index(written: dict[str, dict[str, int]], folder: Path) -> None:
    index = {
        "metadata": {"total_size": sum(sum(sizes.values()) for sizes in written.values())},
        "weight_map": {name: file for file, sizes in written.items() for name in sizes},
    }
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
