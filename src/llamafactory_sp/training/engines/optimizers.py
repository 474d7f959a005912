"""Optimizers whose result depends on how an engine cuts the weights up."""

import logging
from collections.abc import Iterator

from llamafactory_sp.config.trainer import TrainerOptions
from llamafactory_sp.training.engines.engine import Engine

logger = logging.getLogger(__name__)

# By a part of the name. Every other optimizer treats each value on its own.
_DEPENDENCE = {
    "adafactor": "keeps its statistics by the rows and columns of each weight",
    "galore": "projects the gradient of each whole weight",
    "apollo": "projects the gradient of each whole weight",
    "lomo": "scales its steps tensor by tensor",
    "grokadamw": "scales its steps tensor by tensor",
    "stable_adamw": "scales its steps tensor by tensor",
    "lamb": "scales its steps tensor by tensor",
    "8bit": "quantises its state in blocks of neighbouring values",
    "4bit": "quantises its state in blocks of neighbouring values",
}
# bitsandbytes has no operators for sharded tensors.
_FOR_PLAIN_TENSORS = ("bnb", "32bit", "ademamix")
_FOR_SHARDED_TENSORS = ("adamw_torch_8bit", "adamw_torch_4bit")  # torchao's
_PLAIN_ADAMW = ("adamw_torch", "adamw_torch_fused", "paged_adamw_32bit")
_ONLY_FOR_GPUS = ("adamw_apex_fused",)


def is_plain_adamw(trainer: TrainerOptions) -> bool:
    """Return whether the optimizer is an AdamW with float32 state, and no setting beyond the `adam_` options."""
    return _name_of(trainer) in _PLAIN_ADAMW and not trainer.optim_args


def optimizer_problems(engine: Engine, trainer: TrainerOptions) -> Iterator[str]:
    if not (trainer.do_train and engine.shards_optimizer):
        return
    name = engine.own_optimizer or _name_of(trainer)
    if engine.offloads_optimizer and name in _ONLY_FOR_GPUS:
        yield f"The optimizer {name} has only GPU kernels, and {engine.name} offloads it. Use optim: adamw_torch."
    gets_sharded_tensors = not engine.keeps_master_weights  # master weights are plain, flat tensors
    reasons = [reason for part, reason in _DEPENDENCE.items() if part in name.lower()]
    if reasons:
        finding = f"The optimizer {name} {reasons[0]}, so under {engine.name} its result depends on the sharding."
        if engine.accepts_any_optimizer or (gets_sharded_tensors and name in _FOR_SHARDED_TENSORS):
            logger.warning("%s It differs from DDP's, and with the number of ranks.", finding)
        else:
            yield f"{finding} Use optim: adamw_torch, or DDP.{engine.any_optimizer_hint}"
    elif gets_sharded_tensors and any(part in name for part in _FOR_PLAIN_TENSORS):
        yield f"The optimizer {name} cannot step weights that {engine.name} shards. Use optim: adamw_torch, or ZeRO."


def _name_of(trainer: TrainerOptions) -> str:
    return str(getattr(trainer.optim, "value", trainer.optim))
