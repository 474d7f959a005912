"""Building the model that the trainer gets: weights, adapter and our attention."""

from collections.abc import Sequence

import torch
from transformers import set_seed

from llamafactory_sp.config.options import Options
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import RankError, UserError
from llamafactory_sp.models.anatomy import Model, without_adapter
from llamafactory_sp.models.bridge import connect, connect_one_sample_at_a_time
from llamafactory_sp.models.description import ModelDescription
from llamafactory_sp.models.fused.choice import Fused, fuse_layers
from llamafactory_sp.models.loading import add_stop_tokens, grow_vocabulary, load_weights, quantisation
from llamafactory_sp.models.tiled_mlp import mlps_of
from llamafactory_sp.models.tuning import add_adapter, choose_layers
from llamafactory_sp.training.engines.engine import Engine
from llamafactory_sp.training.setup.arguments import compute_dtype
from llamafactory_sp.training.setup.layout import Layout


def assemble_model(description: ModelDescription, options: Options, engine: Engine, world: World) -> Model:
    config, tokenisation, vocabulary_size = description
    seed, narrow, method = options.trainer.seed, compute_dtype(options), options.run.finetuning_type
    trained = narrow if options.run.pure_bf16 or engine.keeps_master_weights else torch.float32
    # Frozen weights are held narrow, unless that would round weights which are saved again.
    stored = narrow if method == "lora" or (method == "freeze" and config.dtype == narrow) else trained

    set_seed(seed)  # new weights must be the same on every rank
    placement, on_meta = quantisation(options.lora, narrow, world.device), engine.loads_on_first_rank and world.rank > 0
    try:
        base = load_weights(config, options.model, stored, on_meta=on_meta, **placement)
    except UserError as error:
        if engine.loads_collectively:  # the ranks that can load them are waiting for this one
            raise RankError(str(error)) from None
        raise
    has_new_tokens = grow_vocabulary(base, vocabulary_size) or options.model.adds_tokens  # they may fill spare places
    add_stop_tokens(base, tokenisation)
    set_seed(seed)  # and under every engine
    if method == "lora":
        model = add_adapter(base, options.lora, options.vision, has_new_tokens=has_new_tokens)
    else:
        model = choose_layers(base, options.freeze if method == "freeze" else None, options.vision)
    if not (weights := [weight for weight in model.parameters() if weight.requires_grad]):
        raise UserError(f"finetuning_type={method} leaves no weight to train with these options.")
    for weight in weights:
        if weight.dtype != trained:
            weight.data = weight.data.to(trained)
    return model


def connect_model(model: Model, layout: Layout) -> Sequence[str]:
    """Returns what is fused."""
    model, smoothing = without_adapter(model), layout.arguments.label_smoothing_factor
    if not layout.support.is_shardable:
        connect_one_sample_at_a_time(model, smoothing=smoothing)
        return ()
    in_use = fuse_layers(model, layout.fused)  # first, since tiling wraps an MLP's forward
    coef, fuses_head = layout.support.aux_loss_coef, Fused.HEAD in in_use
    connect(model, smoothing=smoothing, aux_loss_coef=coef, tiles_mlp=layout.tiles_mlp, fuses_head=fuses_head)
    if layout.tiles_mlp:
        layout.engine.gather_once_a_pass(mlps_of(model))
    return in_use
