"""`early_stopping_steps`. It decides from the log alone, so a resumed run stops where an unbroken one would."""

import logging
import math

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from llamafactory_sp.training.checkpoints.schedule import metric_name
from llamafactory_sp.training.reporting.comparable import comparable_log
from llamafactory_sp.training.reporting.plots import series

logger = logging.getLogger(__name__)


class EarlyStopping(TrainerCallback):
    def __init__(self, patience: int) -> None:
        self._patience = patience

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self.on_evaluate(args, state, control)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        name = metric_name(args)
        sign = -1 if args.greater_is_better else 1
        best, best_step, waited = math.inf, 0, 0
        for step, value in series(comparable_log(state), name).items():
            if step and sign * value < best:  # the model as it started is never the one that is kept
                best, best_step, waited = sign * value, step, 0
            elif step:
                waited += 1
        if waited >= self._patience and not control.should_training_stop:
            logger.info(
                "Stopping early at step %d: %s has not improved since step %d.", state.global_step, name, best_step
            )
            control.should_training_stop = True
