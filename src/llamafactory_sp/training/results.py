"""Running the trainer, and writing down what came of it."""

import logging
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from llamafactory_sp.config.options import Options
from llamafactory_sp.training.checkpoints.output_folder import shelving_stale_weights
from llamafactory_sp.training.checkpoints.record import Record, RunIdentity, read_record
from llamafactory_sp.training.checkpoints.resuming import how_to_go_on
from llamafactory_sp.training.checkpoints.saving import Checkpointer
from llamafactory_sp.training.checkpoints.stopping import StopOnSignal
from llamafactory_sp.training.reporting.stream_log import StreamLog
from llamafactory_sp.training.trainer import ShardTrainer

logger = logging.getLogger(__name__)


def train_and_record(
    trainer: ShardTrainer, options: Options, run: RunIdentity, resumed: Path | None
) -> dict[str, float]:
    layout, folder, way_on = trainer.layout, options.trainer.folder, partial(how_to_go_on, options)

    def record() -> Record:
        return Record(run, trainer.losses.unlogged, trainer.stream.progress if trainer.stream else None)

    trainer.checkpointer = Checkpointer(layout, record, options.trainer.save_total_limit, way_on)
    trainer.model_options = options.model
    trainer.add_callback(stop := StopOnSignal(layout.world, way_on))
    if trainer.stream and layout.world.rank == 0:
        trainer.add_callback(StreamLog(trainer.stream, folder))
    if resumed:
        logger.info("Resuming from %s.", resumed)
        trainer.losses.unlogged = read_record(resumed).unlogged_steps
    holds_base = run.finetuning_type == "lora" and folder.resolve() == Path(options.model.model_name_or_path).resolve()
    with trainer.checkpointer.explaining_write_failures(folder), stop.listening():
        with trainer.checkpointer.saving_when_data_fails(trainer.save_checkpoint, lambda: trainer.state.global_step):
            metrics = trainer.train(resume_from_checkpoint=str(resumed) if resumed else None).metrics
        with shelving_stale_weights(folder) if trainer.args.should_save and not holds_base else nullcontext():
            trainer.save_model()
        trainer.save_state()
        if trainer.throughput.steps:
            trainer.save_metrics("train", metrics)
        else:
            logger.info("That checkpoint is at the last step, so nothing was left to train.")
    return metrics


def step_of_weights(trainer: ShardTrainer) -> int:
    """After training. The best step of all may be one that was not saved."""
    best = trainer.state.best_model_checkpoint
    return int(best.rpartition("-")[2]) if best and trainer.args.load_best_model_at_end else trainer.state.global_step


def evaluate_and_record(trainer: ShardTrainer) -> dict[str, float]:
    args, state = trainer.args, trainer.state
    done = [entry for entry in state.log_history if "eval_loss" in entry and entry["step"] == state.global_step]
    if done and not (args.load_best_model_at_end or args.bf16_full_eval or args.fp16_full_eval):
        metrics = {name: value for name, value in done[-1].items() if name != "step"}
    else:
        trainer.is_logging = step_of_weights(trainer) == state.global_step  # or it would pass for the last step's
        metrics = trainer.evaluate()
    trainer.save_metrics("eval", metrics)
    return metrics
