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
# bitsandbytes has no operators for sharded tensors, and Adagrad makes its state before the weights are sharded.
_FOR_PLAIN_TENSORS = ("bnb", "32bit", "ademamix", "adagrad")
_FOR_SHARDED_TENSORS = ("adamw_torch_8bit", "adamw_torch_4bit")  # torchao's
_PLAIN_ADAMW = ("adamw_torch", "adamw_torch_fused", "paged_adamw_32bit")
_ONLY_FOR_GPUS = ("adamw_apex_fused",)


def is_plain_adamw(trainer: TrainerOptions) -> bool:
    """Whether the optimizer is an AdamW with float32 state, and no setting beyond the `adam_` options."""
    return _name_of(trainer) in _PLAIN_ADAMW and not trainer.optim_args


def optimizer_problems(engine: Engine, trainer: TrainerOptions) -> Iterator[str]:
    if not (trainer.do_train and engine.shards_optimizer):
        return
    name = engine.own_optimizer or _name_of(trainer)
    if engine.offloads_optimizer and name in _ONLY_FOR_GPUS:
        yield f"The optimizer {name} has only GPU kernels, and {engine.name} offloads it. Use optim: adamw_torch."
    gets_sharded_tensors = not engine.keeps_master_weights  # which are plain, flat ones
    if habit := next((habit for part, habit in _DEPENDENCE.items() if part in name.lower()), None):
        finding = f"The optimizer {name} {habit}, so under {engine.name} its result depends on the sharding."
        if engine.accepts_any_optimizer or (gets_sharded_tensors and name in _FOR_SHARDED_TENSORS):
            logger.warning("%s It differs from DDP's, and with the number of ranks.", finding)
        else:
            yield f"{finding} Use optim: adamw_torch, or DDP.{engine.way_to_any_optimizer}"
    elif gets_sharded_tensors and any(part in name for part in _FOR_PLAIN_TENSORS):
        yield f"The optimizer {name} cannot step weights that {engine.name} shards. Use optim: adamw_torch, or ZeRO."


def _name_of(trainer: TrainerOptions) -> str:
    return str(getattr(trainer.optim, "value", trainer.optim))
