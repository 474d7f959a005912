"""A model that accelerate has prepared, with its optimizer and its schedule: the engine's side of a step."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from accelerate import Accelerator, DistributedDataParallelKwargs, FullyShardedDataParallelPlugin
from accelerate.utils import GradientAccumulationPlugin
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from transformers import TrainingArguments, get_scheduler
from transformers.optimization import GreedyLR

from llamafactory_sp.models.anatomy import Model

_SCHEDULES_BY_METRIC = (ReduceLROnPlateau, GreedyLR)


@dataclass(kw_only=True)
class PreparedModel:
    model: Model
    wrapped: nn.Module
    """What a training pass calls: DDP's or DeepSpeed's wrapper, or the model itself."""
    accelerator: Accelerator
    arguments: TrainingArguments
    optimizer: Any = None
    """accelerate's wrapper of it. A run that only evaluates has neither an optimizer nor a scheduler."""
    scheduler: Any = None
    preparation_seconds: float | None = None
    """How long the wrapping took. Only a run that does not train reports it."""
    _gradient_norm: Tensor | None = None

    @property
    def evaluated(self) -> nn.Module:
        """What an evaluation calls. Between training steps it bypasses the wrapper, which tracks training passes."""
        return self.wrapped if self.optimizer is None else self.model

    @property
    def was_step_skipped(self) -> bool:
        """Whether the last step overflowed in float16, and so left the weights as they were."""
        return self.accelerator.optimizer_step_was_skipped

    def set_training(self, is_training: bool) -> None:
        """Switch between training and evaluation. A schedule-free optimizer keeps other weights for each."""
        self.wrapped.train(is_training)
        if self.optimizer is None:
            return
        if is_training:
            self.optimizer.train()
        else:
            self.optimizer.eval()

    def accumulating(self, *, is_last: bool) -> AbstractContextManager[None]:
        """Surround both passes of a micro-batch. DDP reduces the gradients only in the last one of a step."""
        if is_last:
            return nullcontext()
        return self.accelerator.no_sync(self.wrapped)

    def backward(self, loss: Tensor) -> None:
        if self.accelerator.has_lomo_optimizer:  # which updates each weight as its gradient arrives
            self.accelerator.backward(loss, learning_rate=self.learning_rate())
        else:
            self.accelerator.backward(loss)

    def clip_gradients(self) -> None:
        """Clip to `max_grad_norm`. Without one, only measure the norm."""
        limit = self.arguments.max_grad_norm if self.arguments.max_grad_norm > 0 else math.inf
        self._gradient_norm = self.accelerator.clip_grad_norm_(self.wrapped.parameters(), limit)

    def step_optimizer(self) -> None:
        self.optimizer.step()

    def gradient_norm(self) -> float | None:
        """Return the last step's norm before clipping. This waits for the device."""
        return None if self._gradient_norm is None else self._gradient_norm.item()

    def learning_rate(self) -> float:
        if isinstance(self.scheduler, _SCHEDULES_BY_METRIC):
            return float(self.optimizer.param_groups[0]["lr"])
        return float(self.scheduler.get_last_lr()[0])

    def step_schedule(self) -> None:
        """Advance a schedule that follows the steps."""
        if not self.was_step_skipped and not isinstance(self.scheduler, _SCHEDULES_BY_METRIC):
            self.scheduler.step()

    def step_schedule_by_metric(self, value: float) -> None:
        """Advance a schedule that follows the evaluations."""
        if isinstance(self.scheduler, _SCHEDULES_BY_METRIC):
            self.scheduler.step(value)


def make_accelerator(arguments: TrainingArguments) -> Accelerator:
    ddp = DistributedDataParallelKwargs(find_unused_parameters=bool(arguments.ddp_find_unused_parameters))
    if arguments.ddp_bucket_cap_mb is not None:
        ddp.bucket_cap_mb = arguments.ddp_bucket_cap_mb
    if arguments.ddp_broadcast_buffers is not None:
        ddp.broadcast_buffers = arguments.ddp_broadcast_buffers
    fsdp_plugin = None
    if arguments.fsdp_plugin_args is not None:
        fsdp_plugin = FullyShardedDataParallelPlugin(**arguments.fsdp_plugin_args)
    accelerator = Accelerator(
        mixed_precision=arguments.mixed_precision,
        deepspeed_plugin=arguments.deepspeed_plugin,
        fsdp_plugin=fsdp_plugin,
        # The loop accumulates by itself. With any other number, accelerate would divide the loss by it.
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
        kwargs_handlers=[ddp],
    )
    accelerator.sync_gradients = True  # this state is global, and while it is false the optimizer takes no step
    accelerator.free_memory()  # collect what loading has left behind
    return accelerator


def make_scheduler(optimizer: Optimizer, arguments: TrainingArguments, total_steps: int) -> LRScheduler:
    return get_scheduler(
        arguments.lr_scheduler_type,
        optimizer,
        num_warmup_steps=arguments.get_warmup_steps(total_steps),
        num_training_steps=total_steps,
        scheduler_specific_kwargs=arguments.lr_scheduler_kwargs,  # type: ignore[arg-type]
    )
