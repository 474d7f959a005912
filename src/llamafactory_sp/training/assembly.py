"""Building the model that the trainer gets: weights, adapter and our attention."""

import logging
from typing import Any

import torch
from transformers import set_seed

from llamafactory_sp.config.options import Options
from llamafactory_sp.errors import RankError, UserError
from llamafactory_sp.models.anatomy import decoder_layers, disable_dropout, without_adapter
from llamafactory_sp.models.bridge import connect, connect_one_sample_at_a_time
from llamafactory_sp.models.experts import balancing_weight
from llamafactory_sp.models.fused.choice import Fused, fuse_layers
from llamafactory_sp.models.loading import add_stop_tokens, grow_vocabulary, load_weights, quantisation
from llamafactory_sp.models.tuning import choose_trainable
from llamafactory_sp.sharding.world import World
from llamafactory_sp.training.arguments import compute_dtype
from llamafactory_sp.training.engines.choice import Engine
from llamafactory_sp.training.engines.deepspeed import gather_once_a_pass
from llamafactory_sp.training.layout import Layout
from llamafactory_sp.training.preparation import ModelDescription

logger = logging.getLogger(__name__)


def assemble_model(description: ModelDescription, options: Options, engine: Engine, world: World) -> Any:
    config, tokenisation, vocabulary_size = description
    seed, narrow = options.trainer["seed"], compute_dtype(options)
    # DeepSpeed keeps its own float32 copy of what it trains.
    trained = narrow if options.run.pure_bf16 or engine.is_deepspeed else torch.float32
    # Frozen weights are held narrow, unless that would round weights which are saved again.
    method = options.run.finetuning_type
    stored = narrow if method == "lora" or (method == "freeze" and config.dtype == narrow) else trained
    sent_from_first_rank = engine.name == "FSDP2" and engine.arguments["fsdp_config"]["cpu_ram_efficient_loading"]

    set_seed(seed)  # new weights must be the same on every rank
    placement = quantisation(options.lora, narrow, world.device)
    try:
        model = load_weights(config, options.model, stored, hollow=sent_from_first_rank and world.rank > 0, **placement)
    except UserError as error:
        if engine.name == "ZeRO-3":  # the ranks that can load them are waiting for this one in a collective
            raise RankError(str(error)) from None
        raise
    has_new_tokens = grow_vocabulary(model, vocabulary_size) or options.model.adds_tokens  # they may fill spare rows
    add_stop_tokens(model, tokenisation)
    set_seed(seed)  # and under every engine
    model = choose_trainable(model, options, has_new_tokens=has_new_tokens)
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.dtype != trained:
            parameter.data = parameter.data.to(trained)
    if options.run.stage == "dpo":
        disable_dropout(model)
    return model


def connect_model(model: Any, options: Options, layout: Layout) -> None:
    smoothing = options.trainer["label_smoothing_factor"]
    if layout.is_shardable:
        balancing = balancing_weight(model.config, options)
        in_use = fuse_layers(without_adapter(model), layout.fused)  # first, since tiling wraps an MLP's forward
        logger.info("Fused: %s.", ", ".join(in_use) or "nothing")
        tiles_mlp, fuses_head = options.model.tiled_mlp, Fused.HEAD in in_use
        connect(model, smoothing=smoothing, balancing=balancing, tiles_mlp=tiles_mlp, fuses_head=fuses_head)
        if tiles_mlp and layout.engine.replays_call_order:
            gather_once_a_pass(layer.mlp for layer in decoder_layers(without_adapter(model)))
    else:
        connect_one_sample_at_a_time(model, smoothing=smoothing)
