"""A second model that is only evaluated, such as a reference or a teacher. It is sharded like the trained one."""

from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig

from llamafactory_sp.config.options import Options
from llamafactory_sp.distributed.world import World
from llamafactory_sp.models.anatomy import Model, token_layers, without_adapter
from llamafactory_sp.models.checks.support import is_quantised
from llamafactory_sp.models.loading.pretrained import quantisation
from llamafactory_sp.models.memory.tiled_mlp import has_mlps
from llamafactory_sp.models.tuning.adapters import load_adapter, merge_adapters, read_base_changes
from llamafactory_sp.training.engines.ddp import Ddp
from llamafactory_sp.training.engines.engine import Engine
from llamafactory_sp.training.setup.arguments import compute_dtype
from llamafactory_sp.training.setup.assembly import connect_model, grow_under_engine, load_under_engine
from llamafactory_sp.training.setup.layout import Layout


class FrozenModel(NamedTuple):
    module: nn.Module
    """What to call."""
    engine: Engine
    """The engine that holds it."""

    @property
    def local_gib(self) -> float:
        """The size of this rank's part of the weights."""
        return sum(self.engine.local_part(weight).nbytes for weight in self.module.parameters()) / 2**30


def load_frozen(
    config: PreTrainedConfig, options: Options, layout: Layout, vocabulary_size: int, adapter: str | None = None
) -> FrozenModel:
    """Load the model that `options` name, prepare it for the layout, and shard it. All ranks call this together."""
    world = layout.world
    with world.together(), ExitStack() as stack:
        engine = layout.engine
        if is_quantised(config, options.lora):  # which no engine can shard
            stack.enter_context(engine.loading_whole(layout.arguments))
            engine = Ddp()
        model = load_frozen_weights(config, options, engine, world, vocabulary_size, adapter)
        tiles_mlp = layout.tiles_mlp and has_mlps(without_adapter(model))
        connect_model(model, replace(layout, engine=engine, tiles_mlp=tiles_mlp))
    module = engine.shard_frozen(model, world)
    module.eval()
    return FrozenModel(module, engine)


def load_frozen_weights(
    config: PreTrainedConfig, options: Options, engine: Engine, world: World, vocabulary_size: int, adapter: str | None
) -> Model:
    """Load the weights in the compute type. `adapter` stays unmerged, so it also fits sharded or quantised ones."""
    dtype = compute_dtype(options)
    torch.manual_seed(options.trainer.seed)
    placement = quantisation(config, options.lora, dtype, world.device)
    base = load_under_engine(config, options.model, dtype, engine, world, **placement)
    if adapter:  # it may have been trained with new tokens
        vocabulary_size = max(vocabulary_size, read_base_changes([adapter]).get("vocab_size", 0))
    grow_under_engine(base, vocabulary_size, world)
    base = merge_adapters(base, options.lora.adapters_to_merge)
    if not adapter:
        return base.requires_grad_(False)
    with engine.changing(token_layers(base).parameters()):
        return load_adapter(base, adapter).requires_grad_(False)


def autocast_for(options: Options, device: torch.device) -> torch.autocast:
    """Return the autocast for a frozen model's pass. No accelerator has wrapped it in one."""
    dtype = compute_dtype(options)
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
