"""What a resumed run owes to its schedules: the right learning rate, and an evaluation that a stop has cut off."""

from accelerate.scheduler import AcceleratedScheduler
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import DefaultFlowCallback, TrainerControl, TrainerState, TrainingArguments

from llamafactory_sp.training.reporting.comparable import comparable_log


def follow_schedule(scheduler: LRScheduler | AcceleratedScheduler) -> None:
    """Set the learning rate again from this run's schedule.

    The saved optimizer holds the next rate of the old schedule, which ended at 0 if that run was shorter.
    """
    bare = scheduler.scheduler if isinstance(scheduler, AcceleratedScheduler) else scheduler
    if isinstance(bare, LambdaLR):
        bare.last_epoch -= 1
        bare.step()
    elif hasattr(bare, "last_batch_iteration"):  # one of DeepSpeed's
        bare.step(bare.last_batch_iteration)


def metric_name(args: TrainingArguments) -> str:
    """Return the name in the log of the figure that evaluations are compared by."""
    return "eval_" + (args.metric_for_best_model or "loss").removeprefix("eval_")


def is_evaluation_owed(args: TrainingArguments, state: TrainerState) -> bool:
    """Return whether the schedule has an evaluation at the state's step, and the log does not."""
    flow = DefaultFlowCallback()
    control = TrainerControl()
    flow.on_step_end(args, state, control)
    if control.should_training_stop or float(state.epoch or 0).is_integer():
        flow.on_epoch_end(args, state, control)
    is_done = any(metric_name(args) in entry and entry["step"] == state.global_step for entry in comparable_log(state))
    return control.should_evaluate and not is_done
