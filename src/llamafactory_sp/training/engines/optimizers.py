"""Optimizers whose result depends on how an engine cuts the weights up."""

import logging
from collections.abc import Iterator

from llamafactory_sp.config.trainer import TrainerOptions
from llamafactory_sp.training.engines.engine import Engine

logger = logging.getLogger(__name__)

# By a part of the name. Every other optimizer treats each value on its own.
_DEPENDENCE = {
    "adafactor": "keeps its statistics by the rows and columns of each weight",
    **dict.fromkeys(("galore", "apollo"), "projects the gradient of each whole weight"),
    **dict.fromkeys(("lomo", "grokadamw", "stable_adamw", "lamb"), "scales its steps tensor by tensor"),
    **dict.fromkeys(("8bit", "4bit"), "quantises its state in blocks of neighbouring values"),
}


def optimizer_problems(engine: Engine, trainer: TrainerOptions) -> Iterator[str]:
    if not (trainer.do_train and engine.shards_optimizer):
        return
    name = engine.own_optimizer or str(getattr(trainer.optim, "value", trainer.optim))
    if habit := next((habit for part, habit in _DEPENDENCE.items() if part in name.lower()), None):
        finding = f"The optimizer {name} {habit}, so under {engine.name} its result depends on how they are sharded."
        if engine.accepts_any_optimizer:
            logger.warning("%s It differs from DDP's, and with the number of ranks.", finding)
        else:
            yield f"{finding} Use optim: adamw_torch, or DDP.{engine.way_to_any_optimizer}"
