"""The Trainer's arguments that only the loaded model can settle."""

import logging

from transformers import TrainingArguments

from llamafactory_sp.models.anatomy import Model, language_body, without_adapter
from llamafactory_sp.models.checks.support import Support

logger = logging.getLogger(__name__)


def fit_arguments(arguments: TrainingArguments, model: Model, support: Support) -> None:
    model = without_adapter(model)
    arguments.use_liger_kernel = False  # it has been applied, and the Trainer would patch our own changes over
    if not support.is_tested:
        # DDP would wait in vain for a weight without a gradient, such as a router's bias, and sum nothing beside it.
        arguments.ddp_find_unused_parameters = True
    if getattr(language_body(model), "supports_gradient_checkpointing", False):
        model.supports_gradient_checkpointing = True  # some towers do not, and then the whole model says no
    elif arguments.activation_checkpointing and not model.supports_gradient_checkpointing:
        logger.warning("%s has no activation checkpointing, so it keeps all activations.", model.config.model_type)
        arguments.activation_checkpointing = False
