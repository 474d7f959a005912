"""Weights in transformers' own format, written and read without a whole copy on every rank."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME

from llamafactory_sp.config.options import ModelOptions
from llamafactory_sp.errors import UserError
from llamafactory_sp.models.anatomy import Model
from llamafactory_sp.models.loading import load_config, load_weights
from llamafactory_sp.training.checkpoints.writing import writing_together
from llamafactory_sp.training.engines.engine import Engine
from llamafactory_sp.training.setup.layout import Layout

Weights = dict[str, Tensor]

PART_BYTES = range(2**24, 2**32)
"""Smaller files would only add to their number. The upper end bounds what a rank holds."""


def gather(weights: Weights, engine: Engine, *, keeps: bool) -> Weights:
    """All ranks call this together, and those that keep the weights get them in host memory, still tied."""
    copies = {}
    for key, weight in {id(weight): weight for weight in weights.values()}.items():
        with engine.gathered(weight) as whole:
            if keeps:
                copies[key] = whole.detach().to("cpu", copy=True)
    return {name: copies[id(weight)] for name, weight in weights.items() if keeps}


def split_into_parts(weights: Weights, engine: Engine, ranks: int) -> list[Weights]:
    """Layers stay whole, and so does all that lies outside them: saving may join their tensors, or untie them."""
    layers: dict[str, Weights] = defaultdict(dict)
    homes: dict[int, str] = {}
    sizes: dict[str, int] = defaultdict(int)
    for name, weight in weights.items():
        if id(weight) not in homes:
            homes[id(weight)] = match[0] if (match := re.match(r".*?\.\d+\.", name)) else ""
            sizes[homes[id(weight)]] += engine.whole_shape(weight).numel() * weight.element_size()
        layers[homes[id(weight)]][name] = weight
    limit = min(max(sum(sizes.values()) // ranks, PART_BYTES.start), PART_BYTES.stop)
    parts: list[Weights] = []
    room = 0
    for home, layer in layers.items():
        if not parts or sizes[home] > room:
            parts.append({})
            room = limit
        parts[-1] |= layer
        room -= sizes[home]
    return parts


def write_parts(model: PreTrainedModel, parts: list[Weights], folder: Path, layout: Layout) -> None:
    """The ranks write side by side, a file each at a time. Without a shared folder, each machine's first writes all."""
    world, arguments = layout.world, layout.arguments
    writers, place = (1, world.local_rank) if arguments.save_on_each_node else (world.size, world.rank)
    files: dict[str, str] = {}
    sizes: dict[str, int] = {}
    for first in range(0, len(parts), writers):
        mine: Weights = {}
        for offset, part in enumerate(parts[first : first + writers]):
            mine |= gather(part, layout.engine, keeps=offset == place)
        with writing_together(folder, world):
            if mine:
                file = f"model-{first + place + 1:05d}-of-{len(parts):05d}.safetensors"
                mine = revert_weight_conversion(model, remove_tied_weights_from_state_dict(mine, model))
                save_file({name: one.contiguous() for name, one in mine.items()}, folder / file, {"format": "pt"})
                files |= dict.fromkeys(mine, file)
                sizes[file] = sum(one.nbytes for one in mine.values())
    for their_files, their_sizes in world.gather((files, sizes)):
        files, sizes = files | their_files, sizes | their_sizes
    with writing_together(folder, world):
        if arguments.should_save:
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
            (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def load_saved_weights(model: Model, checkpoint: Path, layout: Layout, options: ModelOptions) -> None:
    """All ranks call this together. The first reads the files, and deals out a tensor at a time."""
    world, engine, weights = layout.world, layout.engine, layout.engine.weights_to_save(model)
    stored: Weights = {}
    with world.together():
        if world.rank == 0:
            if isinstance(model, PeftModel):
                stored = _read_adapter(model, weights, checkpoint)
            else:
                stored = _read_model(model, checkpoint, layout, options)
            _check_fit(stored, weights, checkpoint, engine)
    for name in world.broadcast(list(stored)):
        engine.assign(weights[name], stored.pop(name, None), world)


def _read_model(model: PreTrainedModel, checkpoint: Path, layout: Layout, options: ModelOptions) -> Weights:
    """Through transformers, which saves some families under other names and in other shapes than it holds them."""
    options = replace(options, model_name_or_path=str(checkpoint), train_from_scratch=False, rope_scaling=None)
    dtype = max((weight.dtype for weight in model.parameters() if weight.requires_grad), key=lambda one: one.itemsize)
    with layout.engine.loading_whole(layout.arguments), torch.random.fork_rng([]):
        return load_weights(load_config(options, (), 0), options, dtype).state_dict()


def _read_adapter(model: PeftModel, weights: Weights, checkpoint: Path) -> Weights:
    """PEFT renames what it saves. Given numbers in place of the weights, it tells which became which."""
    names, stored = list(weights), load_file(checkpoint / ADAPTER_SAFE_WEIGHTS_NAME)
    numbers = {name: torch.tensor(number) for number, name in enumerate(names)}
    renamed = get_peft_model_state_dict(model, numbers, save_embedding_layers=False)
    return {names[int(number)]: stored[name] for name, number in renamed.items() if name in stored}


def _check_fit(stored: Weights, weights: Weights, checkpoint: Path, engine: Engine) -> None:
    fitting = {id(weights[name]) for name, one in stored.items() if one.shape == engine.whole_shape(weights[name])}
    for name, weight in weights.items():
        if isinstance(weight, nn.Parameter) and id(weight) not in fitting:
            raise UserError(
                f"{checkpoint} holds no {name} of shape {list(engine.whole_shape(weight))}. "
                "Restore the model and the options that it was trained with."
            )
