"""Building the model that the trainer gets: weights, adapter and our attention."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from transformers import set_seed

from llamafactory_sp.config.options import Options, VisionOptions
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import RankError, UserError
from llamafactory_sp.models.anatomy import Model, token_layers, without_adapter
from llamafactory_sp.models.fused.choice import Fused
from llamafactory_sp.models.fused.liger import apply_liger
from llamafactory_sp.models.fused.projection import reads_weights_of_parts
from llamafactory_sp.models.loading.description import ModelDescription
from llamafactory_sp.models.loading.pretrained import (
    add_stop_tokens,
    grow_vocabulary,
    has_foreign_code,
    load_weights,
    quantisation,
)
from llamafactory_sp.models.memory.tiled_mlp import mlps_of
from llamafactory_sp.models.saving.trial_save import try_saving
from llamafactory_sp.models.saving.writer import ModelWriter
from llamafactory_sp.models.tuning.lora_targets import choose_targets
from llamafactory_sp.models.tuning.methods import add_adapter, choose_layers
from llamafactory_sp.training.engines.engine import Engine
from llamafactory_sp.training.engines.repeated_calls import reduce_after_last_call
from llamafactory_sp.training.setup.arguments import compute_dtype
from llamafactory_sp.training.setup.layout import Layout

logger = logging.getLogger(__name__)


def check_lora_targets(options: Options, layout: Layout) -> None:
    """Try `lora_target` on a model without weights, since tokenising and loading can take hours."""
    if options.run.finetuning_type != "lora" or options.lora.continued_adapter:
        return
    if has_foreign_code(layout.description.config, options.model.trust_remote_code):
        return  # such code may not work without its weights
    with layout.world.together(), layout.engine.loading_whole(layout.arguments):
        model = load_weights(layout.description.config, options.model, compute_dtype(options), on_meta=True)
        choose_targets(model, options.lora, _vision_options(layout.description, options))


def _vision_options(description: ModelDescription, options: Options) -> VisionOptions:
    if description.tokenisation.vision is None:  # nothing will run the tower
        return replace(options.vision, freeze_vision_tower=True, freeze_multi_modal_projector=True)
    return options.vision


def assemble_model(
    description: ModelDescription, options: Options, engine: Engine, world: World, *, first_version: int | None = None
) -> Model:
    """A resumed run gives the format of its first checkpoint, as it must train the weights that it began with."""
    is_early = first_version == 1
    config, tokenisation, vocabulary_size = description
    seed, narrow, method = options.trainer.seed, compute_dtype(options), options.run.finetuning_type
    trained = narrow if options.run.pure_bf16 or engine.keeps_master_weights else torch.float32
    # Frozen weights are held narrow, unless that would round weights which are saved again.
    stored = narrow if method == "lora" or (method == "freeze" and config.dtype == narrow) else trained
    if options.run.gradient_dtype != "float32" and not (options.trainer.bf16 and engine.shards_optimizer):
        logger.warning("gradient_dtype has no effect without bf16, or without ZeRO 1 to 3 or FSDP2.")

    set_seed(seed)  # new weights must be the same on every rank
    placement, on_meta = quantisation(options.lora, narrow, world.device), engine.loads_on_first_rank and world.rank > 0
    try:
        base = load_weights(config, options.model, stored, on_meta=on_meta, **placement)
    except UserError as error:
        if engine.loads_collectively:  # the ranks that can load them are waiting for this one
            raise RankError(str(error)) from None
        raise
    has_grown, lora = grow_vocabulary(base, vocabulary_size), options.lora
    if is_early:
        is_open = method == "lora" and not lora.additional_target and not lora.continued_adapter
        has_new_tokens = is_open and (has_grown or options.model.may_grow_vocabulary)
    else:
        has_new_tokens = tokenisation.has_new_tokens or (first_version == 2 and options.model.resize_vocab)
    add_stop_tokens(base, tokenisation)
    set_seed(seed)  # and under every engine
    vision = _vision_options(description, options)
    if method == "lora":
        with engine.changing(token_layers(base).parameters()):
            model = add_adapter(base, lora, vision, has_new_tokens=has_new_tokens, may_tie=not is_early)
    else:
        model = choose_layers(base, options.freeze if method == "freeze" else None, vision)
        if has_new_tokens and not all(weight.requires_grad for weight in token_layers(base).parameters()):
            logger.info("There are new tokens, so the embeddings and the head are trained.")
            token_layers(base).requires_grad_()
    if not (weights := [weight for weight in model.parameters() if weight.requires_grad]):
        raise UserError(f"finetuning_type={method} leaves no weight to train with these options.")
    for weight in weights:
        if weight.dtype != trained:
            weight.data = weight.data.to(trained)
    return model


def rehearsed_writer(model: Model, options: Options, layout: Layout) -> ModelWriter | None:
    """For the ranks that save."""
    if not (options.trainer.do_train and layout.arguments.should_save):
        return None
    writer = ModelWriter(model, layout.description.config, layout.description.tokenisation.to_save(), options)
    try_saving(writer, layout.arguments)
    return writer


def connect_model(model: Model, layout: Layout) -> Sequence[str]:
    """Give the model our attention, our loss and the fused work. Return the names of what is fused."""
    model = without_adapter(model)
    # Liger also replaces transformers' classes, which would change a model that loads after a frozen reference.
    if layout.arguments.use_liger_kernel and any(weight.requires_grad for weight in model.parameters()):
        apply_liger(model)
    in_use = layout.prepare_model(model)
    # ZeRO-3 must gather a module as a whole if it runs in tiles, or if fused code reads its children's weights.
    if layout.tiles_mlp:
        layout.engine.gather_once_a_pass(mlps_of(model))
    if Fused.PROJECTION in in_use and layout.engine.gathers_by_module:
        adapted = [layer for layer in model.get_decoder().modules() if reads_weights_of_parts(layer)]
        layout.engine.gather_once_a_pass(adapted)
        for layer in adapted:
            reduce_after_last_call(layer)
    return in_use
