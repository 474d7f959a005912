"""Building the model that the loop gets: its weights, its adapter and our attention."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, set_seed

from llamafactory_sp.config.options import ModelOptions, Options, VisionOptions
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import RankError, UserError
from llamafactory_sp.models.anatomy import Model, learned_rotations, token_layers, without_adapter
from llamafactory_sp.models.checks.support import is_quantised
from llamafactory_sp.models.expert_stacks import expert_stacks, unknown_experts
from llamafactory_sp.models.fused.adapted_experts import outermost_wrappers
from llamafactory_sp.models.fused.choice import Fused
from llamafactory_sp.models.fused.liger import apply_liger
from llamafactory_sp.models.fused.projection import reads_weights_of_parts
from llamafactory_sp.models.loading.description import ModelDescription
from llamafactory_sp.models.loading.lazy import LazyTensor
from llamafactory_sp.models.loading.pretrained import has_foreign_code, load_weights, quantisation
from llamafactory_sp.models.loading.tokenizer import add_stop_tokens, grow_vocabulary
from llamafactory_sp.models.loading.weight_files import has_weight_files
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


def check_named_modules(options: Options, layout: Layout) -> None:
    """Try the options that name modules on a model without weights, since tokenising and loading can take hours."""
    method = options.run.finetuning_type
    is_new_adapter = method == "lora" and not options.lora.continued_adapter
    names_modules = method == "freeze" and "all" not in options.freeze.freeze_trainable_modules
    if not (is_new_adapter or names_modules):
        return
    if has_foreign_code(layout.description.config, options.model.trust_remote_code):
        return  # such code may not work without its weights
    vision = _vision_options(layout.description, options.vision)
    with_indexers = layout.support.unfreezes_indexers
    with layout.world.together(), layout.engine.loading_whole(layout.arguments):
        model = load_weights(layout.description.config, options.model, compute_dtype(options), on_meta=True)
        if is_new_adapter:
            choose_targets(model, options.lora, vision, with_indexers=with_indexers)
        else:
            choose_layers(model, options.freeze, vision, with_indexers=with_indexers)


def check_stored_experts(options: Options, layout: Layout) -> None:
    """Refuse a base that bitsandbytes has quantised without its routed experts, which are most of it."""
    config = layout.description.config
    is_stored_quantised = is_quantised(config, options.lora) and not options.lora.quantization_bit
    if not (is_stored_quantised and options.lora.quantize_experts):
        return
    if has_foreign_code(config, options.model.trust_remote_code):
        return  # such code holds its experts as linear layers
    with layout.world.together():
        model = load_weights(config, options.model, compute_dtype(options), on_meta=True)
        if expert_stacks(model) or unknown_experts(model):
            raise UserError(
                f"{options.model.model_name_or_path} is quantised, but its routed experts would stay in 16 bits. "
                "Name the 16-bit model and set quantization_bit, or set quantize_experts: false."
            )


def _vision_options(description: ModelDescription, vision: VisionOptions) -> VisionOptions:
    if description.tokenisation.vision is None:  # nothing will run the tower
        return replace(vision, freeze_vision_tower=True, freeze_multi_modal_projector=True)
    return vision


class TokenLayerRule:
    """Decides whether the embeddings and the head are trained beside what the options name."""

    may_tie = True
    """Whether an adapter's copies of the two stay tied, if the base's are."""

    def trains_token_layers(self, options: Options, *, has_new_tokens: bool, has_grown: bool) -> bool:
        return has_new_tokens


def assemble_model(
    description: ModelDescription,
    options: Options,
    engine: Engine,
    world: World,
    *,
    token_layer_rule: TokenLayerRule | None = None,
    with_indexers: bool = False,
) -> Model:
    """Load the weights, and choose or add the ones to train."""
    rule = token_layer_rule or TokenLayerRule()
    tokenisation = description.tokenisation
    method = options.run.finetuning_type
    trained_dtype = torch.float32
    if options.run.pure_bf16 or engine.keeps_master_weights:
        trained_dtype = compute_dtype(options)
    if options.run.gradient_dtype != "float32" and not (options.trainer.bf16 and engine.shards_optimizer):
        logger.warning("gradient_dtype has no effect without bf16, or without ZeRO 1 to 3 or FSDP2.")

    set_seed(options.trainer.seed)  # new weights must be the same on every rank
    base = load_under_engine(
        description.config,
        options.model,
        _loaded_dtype(description.config, options, trained_dtype),
        engine,
        world,
        **quantisation(description.config, options.lora, compute_dtype(options), world.device),
    )
    has_grown = grow_under_engine(base, description.vocabulary_size, world)
    trains_token_layers = rule.trains_token_layers(
        options, has_new_tokens=tokenisation.has_new_tokens, has_grown=has_grown
    )
    add_stop_tokens(base, tokenisation)

    set_seed(options.trainer.seed)  # and the same under every engine, whatever its loading drew
    vision = _vision_options(description, options.vision)
    if method == "lora":
        with engine.changing(token_layers(base).parameters()):
            model = add_adapter(
                base,
                options.lora,
                vision,
                has_new_tokens=trains_token_layers,
                may_tie=rule.may_tie,
                with_indexers=with_indexers,
            )
    else:
        model = choose_layers(base, options.freeze if method == "freeze" else None, vision, with_indexers=with_indexers)
        if trains_token_layers and not all(weight.requires_grad for weight in token_layers(base).parameters()):
            logger.info("There are new tokens, so the embeddings and the head are trained.")
            token_layers(base).requires_grad_()

    trained_weights = [weight for weight in model.parameters() if weight.requires_grad]
    if not trained_weights:
        raise UserError(f"finetuning_type={method} leaves no weight to train with these options.")
    frequencies = {weight for module in learned_rotations(model) for weight in module.parameters()}
    for weight in trained_weights:
        if weight.dtype != trained_dtype and weight not in frequencies:
            weight.data = weight.data.to(trained_dtype)
    return model


def load_under_engine(
    config: PreTrainedConfig, options: ModelOptions, dtype: torch.dtype, engine: Engine, world: World, **placement: Any
) -> PreTrainedModel:
    """Load the weights in the way that the engine takes them."""
    # A rank without the files is sent its shards by the first, as all are if the weights are drawn at random.
    on_meta = engine.loads_slices and world.rank > 0 and not has_weight_files(options)
    try:
        return load_weights(config, options, dtype, on_meta=on_meta, lazily=engine.loads_slices, **placement)
    except UserError as error:
        if engine.loads_collectively:  # the ranks that can load them are waiting for this one
            raise RankError(str(error)) from None
        raise


def grow_under_engine(model: PreTrainedModel, size: int, world: World) -> bool:
    """Grow the vocabulary as `grow_vocabulary` does.

    The new rows are drawn from all of the old ones. Of lazy weights, the first rank alone reads those and sends shards.
    """
    if world.rank > 0 and size > model.config.get_text_config().vocab_size:
        for weight in token_layers(model).parameters():
            if isinstance(weight, LazyTensor):
                weight.data = weight.data.to("meta")
    return grow_vocabulary(model, size)


def _loaded_dtype(config: PreTrainedConfig, options: Options, trained_dtype: torch.dtype) -> torch.dtype:
    """Frozen weights are held in the compute type, unless that would round weights which are saved again."""
    dtype = compute_dtype(options)
    method = options.run.finetuning_type
    if method == "lora" or (method == "freeze" and config.dtype == dtype):
        return dtype
    return trained_dtype


def tested_writer(model: Model, options: Options, layout: Layout) -> ModelWriter | None:
    """Return a writer that has passed a trial save, or None on a rank that does not save."""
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
    if layout.engine.gathers_by_module:
        adapted = outermost_wrappers(model)
        if Fused.PROJECTION in in_use:
            adapted += [layer for layer in model.get_decoder().modules() if reads_weights_of_parts(layer)]
        layout.engine.gather_once_a_pass(adapted)
        for layer in adapted:
            reduce_after_last_call(layer)
    return in_use
