"""Handing a loaded model to its engine, for training or for evaluation alone."""

import logging
import time
from functools import partial
from typing import cast

from transformers import PreTrainedTokenizerBase, ProcessorMixin, TrainingArguments, enable_full_determinism, set_seed
from transformers.debug_utils import DebugOption, DebugUnderflowOverflow
from transformers.trainer_utils import align_special_tokens, validate_quantization_for_training
from transformers.utils.logging import set_verbosity

from llamafactory_sp.distributed.joining import take_share_of_cores
from llamafactory_sp.models.anatomy import Model, language_body, without_adapter
from llamafactory_sp.models.parts import indexers_of
from llamafactory_sp.models.support import Support
from llamafactory_sp.training.engines.prepared import PreparedModel
from llamafactory_sp.training.setup.layout import Layout
from llamafactory_sp.training.setup.optimizer import make_optimizer

logger = logging.getLogger(__name__)


def fit_arguments(arguments: TrainingArguments, model: Model, support: Support) -> None:
    """Settle the arguments that depend on the loaded model."""
    model = without_adapter(model)
    # An adapter or an old checkpoint may hold weights of an indexer, which then go on with the others.
    indexer_weights = [weight for indexer in indexers_of(model).values() for weight in indexer.parameters()]
    if any(weight.requires_grad for weight in indexer_weights) or not support.is_tested:
        # DDP would wait in vain for a weight without a gradient, such as a router's bias, and sum nothing beside it.
        arguments.ddp_find_unused_parameters = True
    if getattr(language_body(model), "supports_gradient_checkpointing", False):
        model.supports_gradient_checkpointing = True  # some towers do not, and then the whole model says no
    elif arguments.activation_checkpointing and not model.supports_gradient_checkpointing:
        logger.warning("%s has no activation checkpointing, so it keeps all activations.", model.config.model_type)
        arguments.activation_checkpointing = False


def prepare_for_training(
    model: Model,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None,
    layout: Layout,
    total_steps: int,
    loraplus_rates: tuple[float, float] | None,
) -> PreparedModel:
    """Wrap the model, and give it an optimizer and a schedule. All ranks call this together."""
    arguments = layout.arguments
    engine = layout.engine
    base = without_adapter(model)
    _apply_common_settings(model, arguments)
    validate_quantization_for_training(model)
    if arguments.activation_checkpointing:
        settings = dict(cast(dict, arguments.activation_checkpointing_kwargs))
        every_n_layers = settings.pop("every_n_layers", 1)
        base.activation_checkpointing_enable(activation_checkpointing_kwargs=settings, every_n_layers=every_n_layers)
    # Checkpointing turns on a backward pass through frozen layers, which only reentrant checkpoints need.
    base.disable_input_require_grads()
    if tokenizer is not None:
        align_special_tokens(model, tokenizer)
    if DebugOption.UNDERFLOW_OVERFLOW in arguments.debug:
        DebugUnderflowOverflow(model)
    if engine.offloads_optimizer and layout.world.uses_gpu:
        take_share_of_cores(layout.world)

    new_optimizer = partial(make_optimizer, model, arguments, engine, loraplus_rates)
    prepared = engine.prepare_for_training(model, arguments, new_optimizer, total_steps)
    layout.recomputation.connect(base)
    return prepared


def prepare_for_evaluation(model: Model, layout: Layout) -> PreparedModel:
    """Wrap the model for a run that does not train. All ranks call this together."""
    _apply_common_settings(model, layout.arguments)
    start_time = time.time()
    prepared = layout.engine.prepare_for_evaluation(model, layout.arguments)
    prepared.preparation_seconds = round(time.time() - start_time, 4)
    return prepared


def _apply_common_settings(model: Model, arguments: TrainingArguments) -> None:
    if arguments.full_determinism:
        enable_full_determinism(arguments.seed)
    else:
        set_seed(arguments.seed)
    set_verbosity(arguments.get_process_log_level())
    without_adapter(model).config.use_cache = False
