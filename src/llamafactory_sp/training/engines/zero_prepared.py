"""A step under DeepSpeed, whose engine scales the loss, clips the gradients and steps the optimizer by itself."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from accelerate import Accelerator
from accelerate.utils import DummyOptim, DummyScheduler
from torch import Tensor
from torch.optim import Optimizer
from transformers import TrainingArguments

from llamafactory_sp.models.anatomy import Model
from llamafactory_sp.training.engines.prepared import PreparedModel, make_accelerator, make_scheduler

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


class ZeroModel(PreparedModel):
    _is_last = True
    """Whether the current micro-batch ends its step."""

    @property
    def _engine(self) -> "DeepSpeedEngine":
        return cast("DeepSpeedEngine", self.wrapped)

    def accumulating(self, *, is_last: bool) -> AbstractContextManager[None]:
        self._is_last = is_last
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        self._engine.set_gradient_accumulation_boundary(self._is_last)
        self._engine.backward(loss, scale_wrt_gas=False)  # the loss is already a share of the whole step's

    def clip_gradients(self) -> None:
        """DeepSpeed clips inside its step."""

    def step_optimizer(self) -> None:
        self._engine.step()
        self.optimizer.step()  # this does nothing, but torch's schedulers warn unless they have seen it called

    def gradient_norm(self) -> float | None:
        norm = self._engine.get_global_grad_norm()
        return None if norm is None else float(norm)

    def learning_rate(self) -> float:
        try:
            return super().learning_rate()
        except AssertionError:  # DeepSpeed's schedules have no rate while every step so far has overflowed
            return 0.0


def prepare_for_training(
    model: Model, arguments: TrainingArguments, new_optimizer: Callable[[], Optimizer], total_steps: int
) -> ZeroModel:
    """Start DeepSpeed. An optimizer or a scheduler in its config wins over the options'."""
    accelerator = make_accelerator(arguments)
    config = _finished_config(accelerator, model, arguments, total_steps)
    new_scheduler = partial(make_scheduler, arguments=arguments, total_steps=total_steps)
    if "optimizer" in config:
        optimizer = DummyOptim([weight for weight in model.parameters() if weight.requires_grad])
    else:
        optimizer = new_optimizer()
        config["zero_allow_untested_optimizer"] = True  # we have refused those that sharding would change

    if "scheduler" in config:
        wrapped, optimizer, scheduler = accelerator.prepare(model, optimizer, DummyScheduler(optimizer))
    elif "optimizer" in config:
        placeholder = DummyScheduler(optimizer, lr_scheduler_callable=new_scheduler)
        wrapped, optimizer, scheduler = accelerator.prepare(model, optimizer, placeholder)
    else:
        wrapped, optimizer = accelerator.prepare(model, optimizer)
        scheduler = new_scheduler(optimizer)
    return ZeroModel(
        model=model,
        wrapped=wrapped,
        accelerator=accelerator,
        arguments=arguments,
        optimizer=optimizer,
        scheduler=scheduler,
    )


def prepare_for_evaluation(model: Model, arguments: TrainingArguments) -> ZeroModel:
    """Start ZeRO-3 without an optimizer, only to gather the weights."""
    accelerator = make_accelerator(arguments)
    config = _finished_config(accelerator, model, arguments, total_steps=0)
    config.pop("optimizer", None)
    return ZeroModel(model=model, wrapped=accelerator.prepare(model), accelerator=accelerator, arguments=arguments)


def _finished_config(
    accelerator: Accelerator, model: Model, arguments: TrainingArguments, total_steps: int
) -> dict[str, Any]:
    """Fill in the last "auto" values, which depend on the model and the number of steps, and return the config."""
    from deepspeed.utils import logger as deepspeed_logger

    deepspeed_logger.setLevel(arguments.get_process_log_level())
    holder = accelerator.state.deepspeed_plugin.hf_ds_config
    holder.trainer_config_finalize(arguments, model, total_steps)
    return holder.config
