"""Writing the weights of a checkpoint or of the final model, without a whole copy on any rank."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import zip_longest
from pathlib import Path

from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from llamafactory_sp.distributed.world import World
from llamafactory_sp.models.anatomy import Model
from llamafactory_sp.models.saving.form import State
from llamafactory_sp.models.saving.streaming import file_header, file_pieces, write_file, write_tensors
from llamafactory_sp.models.saving.writer import ModelWriter
from llamafactory_sp.training.checkpoints.writing import writing_together
from llamafactory_sp.training.engines.engine import Engine
from llamafactory_sp.training.setup.layout import Layout

PART_BYTES = range(2**24, 2**32)
"""Smaller files would only add to their number. Larger ones would leave ranks idle while others write."""
ONE_FILE_BYTES = 50 * 10**9
"""Up to this size a final model is one file, as transformers makes it."""

_LAYER = re.compile(r".*?\.\d+\.|[^.]*(\.[^.]*)?")  # or else the first two parts of a name


def save_weights(model: Model, writer: ModelWriter | None, folder: Path, layout: Layout, *, is_final: bool) -> None:
    """Write the model or its adapter. All ranks call this together, and those that save have a writer."""
    world = layout.world
    engine = layout.engine
    weights = engine.weights_to_save(model)
    if isinstance(model, PeftModel):
        whole = _gather(weights, engine, keeps=writer is not None)
        with writing_together(folder, world):
            if writer:
                writer.write_adapter(folder, whole, is_final=is_final)
        return
    for name in model._keys_to_ignore_on_save or ():
        weights.pop(name, None)
    size = sum(_whole_bytes(weight, engine) for weight in _without_ties(weights))
    if is_final and size <= ONE_FILE_BYTES:
        parts = [weights]
    else:
        share_of_rank = math.ceil(size / world.size)
        part_bytes = min(max(share_of_rank, PART_BYTES.start), PART_BYTES.stop)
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
    convert: Callable[[State], State] | None = None,
    guard: Callable[[Path, World], AbstractContextManager[None]] = writing_together,
) -> None:
    """Write a file for each part, and then the model's settings. All ranks call this together.

    The tensors are gathered a piece at a time, as they are written. With `convert`, which turns a part into tensors of
    `model`, its writer holds that part whole. `guard` makes one rank's failure that of all.
    """
    world = layout.world
    form = world.broadcast(writer.form if writer else None)
    with guard(folder, world):
        if writer:
            if len(parts) > 1:
                (folder / SAFE_WEIGHTS_INDEX_NAME).unlink(missing_ok=True)  # or it would vouch for unfinished files
            folder.mkdir(parents=True, exist_ok=True)
    # The ranks write side by side, a file each at a time. Without a shared folder, each machine's first writes all.
    if layout.arguments.save_on_each_node:
        num_writers = 1
        own_turn = world.local_rank
    else:
        num_writers = world.size
        own_turn = world.rank
    # The first file takes these too. Only its writer has their values, but all ranks count their pieces.
    carried_over = world.broadcast(_on_meta(writer.carried_over) if writer else None)
    if writer:
        carried_over = writer.carried_over

    def stored(number: int, tensors: State) -> State:
        tensors = form.of(model, tensors, is_final=is_final)
        return tensors | carried_over if number == 0 else tensors

    own_files: dict[str, dict[str, int]] = {}
    for first in range(0, len(parts), num_writers):
        numbers = range(first, min(first + num_writers, len(parts)))
        own_number = first + own_turn
        path = folder / _file_name(own_number, len(parts))
        if convert is None:
            files = [stored(n, _gather_lazily(parts[n], layout.engine, keeps=n == own_number)) for n in numbers]
            if own_number in numbers:
                own_files[path.name] = _sizes(files[own_turn])
            with guard(folder, world):
                _write_side_by_side(files, own_turn, path)
            continue
        own_part: State = {}
        for number in numbers:
            own_part |= _gather(parts[number], layout.engine, keeps=number == own_number)
        with guard(folder, world):
            if own_part:
                own_part = stored(own_number, convert(own_part))
                own_files[path.name] = _sizes(own_part)
                write_tensors(path, own_part)
    written: dict[str, dict[str, int]] = {}
    for of_rank in world.gather(own_files):
        written |= of_rank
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
    layer_of_weight: dict[int, str] = {}
    sizes: Counter[str] = Counter()
    for name, weight in weights.items():
        if id(weight) not in layer_of_weight:
            layer_name = next(_LAYER.finditer(name))[0]
            layer_of_weight[id(weight)] = layer_name
            sizes[layer_name] += _whole_bytes(weight, engine)
        layers[layer_of_weight[id(weight)]][name] = weight

    # Laid end to end, each layer goes to the part in which its middle lies.
    parts: dict[int, State] = defaultdict(dict)
    start = 0
    for layer_name, layer in layers.items():
        middle = start + sizes[layer_name] // 2
        parts[middle // part_bytes] |= layer
        start += sizes[layer_name]
    return list(parts.values())


def _file_name(index: int, count: int) -> str:
    return f"model-{index + 1:05d}-of-{count:05d}.safetensors" if count > 1 else SAFE_WEIGHTS_NAME


def _without_ties(weights: State) -> list[Tensor]:
    by_identity = {id(weight): weight for weight in weights.values()}
    return list(by_identity.values())


def _whole_bytes(weight: Tensor, engine: Engine) -> int:
    return engine.whole_shape(weight).numel() * weight.element_size()


def _gather(weights: State, engine: Engine, *, keeps: bool) -> State:
    """Return whole copies in host memory, still tied, on a rank that `keeps` them. All ranks call this together."""
    copies = {}
    for weight in _without_ties(weights):
        with engine.gathered(weight) as whole:
            if keeps:
                copies[id(weight)] = whole.detach().to("cpu", copy=True)
    if not keeps:
        return {}
    return {name: copies[id(weight)] for name, weight in weights.items()}


def _gather_lazily(weights: State, engine: Engine, *, keeps: bool) -> State:
    """Return lazy tensors, still tied, that gather what is read of them."""
    lazy = {id(weight): engine.gathered_lazily(weight, keeps=keeps) for weight in _without_ties(weights)}
    return {name: lazy[id(weight)] for name, weight in weights.items()}


def _write_side_by_side(files: list[State], own_turn: int, path: Path) -> None:
    """Help to gather all of these files, and write the one whose turn is this rank's. All ranks call this together."""
    header = file_header(files[own_turn]) if own_turn < len(files) else None
    own_pieces = _own_pieces(files, own_turn)
    try:
        if header:
            write_file(path, header, own_pieces)
    finally:
        # Even if this rank has no file, or its disk is full, the others wait for its shards.
        for _ in own_pieces:
            pass


def _own_pieces(files: list[State], own_turn: int) -> Iterator[Tensor]:
    """Gather the next piece of every file and yield this rank's, again and again, so that all write at once."""
    for one_of_each in zip_longest(*map(file_pieces, files)):
        if own_turn < len(files) and one_of_each[own_turn] is not None:
            yield one_of_each[own_turn]


def _on_meta(tensors: State) -> State:
    return {name: tensor.to("meta") for name, tensor in tensors.items()}


def _sizes(tensors: State) -> dict[str, int]:
    return {name: tensor.nbytes for name, tensor in tensors.items()}


def _write_index(written: dict[str, dict[str, int]], folder: Path) -> None:
    """`written` holds the size of each tensor, by file."""
    total_size = 0
    weight_map: dict[str, str] = {}
    for file, sizes in written.items():
        total_size += sum(sizes.values())
        weight_map |= dict.fromkeys(sizes, file)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
