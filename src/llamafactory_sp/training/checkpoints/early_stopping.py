"""`early_stopping_steps`. It decides from the log alone, so a resumed run stops where an unbroken one would."""

import logging
import math

from transformers import TrainerState, TrainingArguments

from llamafactory_sp.training.checkpoints.schedule import metric_name
from llamafactory_sp.training.reporting.comparable import comparable_log
from llamafactory_sp.training.reporting.plots import series

logger = logging.getLogger(__name__)


def has_stopped_improving(state: TrainerState, arguments: TrainingArguments, patience: int) -> bool:
    """Return whether `patience` evaluations have passed since the best one, and say so if they have."""
    name = metric_name(arguments)
    lowest_error = math.inf
    best_step = 0
    evaluations_since = 0
    for step, value in series(comparable_log(state), name).items():
        if step == 0:  # the model as it started is never the one that is kept
            continue
        error = -value if arguments.greater_is_better else value
        if error < lowest_error:
            lowest_error = error
            best_step = step
            evaluations_since = 0
        else:
            evaluations_since += 1
    if evaluations_since < patience:
        return False
    logger.info("Stopping early at step %d: %s has not improved since step %d.", state.global_step, name, best_step)
    return True
