"""Running the trainer, and writing down what came of it."""

import logging
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from transformers import TrainerCallback

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.training.checkpoints.best import BestCheckpoint
from llamafactory_sp.training.checkpoints.early_stopping import EarlyStopping
from llamafactory_sp.training.checkpoints.merged import save_merged_model
from llamafactory_sp.training.checkpoints.output_folder import claim_folder, hide_from_hub, shelving_stale_weights
from llamafactory_sp.training.checkpoints.record import Record, RunIdentity, read_record
from llamafactory_sp.training.checkpoints.resuming import how_to_go_on
from llamafactory_sp.training.checkpoints.saving import Checkpointer
from llamafactory_sp.training.checkpoints.stopping import StopOnSignal
from llamafactory_sp.training.engines.span import check_span
from llamafactory_sp.training.reporting.comparable import comparable_log
from llamafactory_sp.training.reporting.comparison import compare_with_estimate
from llamafactory_sp.training.reporting.plots import save_plots
from llamafactory_sp.training.reporting.positions import write_positions
from llamafactory_sp.training.reporting.stream_log import StreamLog
from llamafactory_sp.training.reporting.summary import sum_up
from llamafactory_sp.training.stages import STAGES
from llamafactory_sp.training.trainer import ShardTrainer

logger = logging.getLogger(__name__)


class _PointOfNoReturn(TrainerCallback):
    """An earlier run's files stay as they are until the model is wrapped, and the optimizer made and loaded."""

    def __init__(self, trainer: ShardTrainer, folder: Path, resumed: Path | None) -> None:
        self._trainer, self._folder, self._resumed = trainer, folder, resumed

    def on_train_begin(self, *args: object, **_: object) -> None:
        layout = self._trainer.layout
        with layout.world.together():
            check_span(self._trainer.model_wrapped, layout.engine, layout.world)
        with layout.world.together():
            if layout.arguments.should_save:
                claim_folder(self._folder, self._resumed)
                if layout.arguments.push_to_hub:
                    hide_from_hub(self._folder)


def train_and_record(
    trainer: ShardTrainer, options: Options, run: RunIdentity, resumed: Path | None
) -> dict[str, float]:
    layout, folder, way_on = trainer.layout, options.trainer.folder, partial(how_to_go_on, options)

    def record() -> Record:
        return Record(run, trainer.losses.unlogged, trainer.stream.progress if trainer.stream else None)

    trainer.checkpointer = Checkpointer(layout, record, options.trainer.save_total_limit, way_on)
    trainer.model_options = options.model
    trainer.callback_handler.callbacks.insert(0, _PointOfNoReturn(trainer, folder, resumed))
    trainer.add_callback(stop := StopOnSignal(layout.world, way_on))
    if options.trainer.evaluates:
        trainer.add_callback(BestCheckpoint(trainer.eval_dataset, options, resumed, layout.world))
    if patience := options.run.early_stopping_steps:
        trainer.add_callback(EarlyStopping(patience))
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


def evaluate_and_record(trainer: ShardTrainer) -> dict[str, float]:
    state, step = trainer.state, _step_of_weights(trainer)
    if done := [entry for entry in comparable_log(state) if "eval_loss" in entry and entry["step"] == step]:
        metrics = {name: value for name, value in done[-1].items() if name != "step"}
        if trainer.args.should_save:
            write_positions(state, step, Path(trainer.args.output_dir or ""))
    else:
        metrics = trainer.evaluate()
    trainer.save_metrics("eval", metrics)
    return metrics


def conclude(trainer: ShardTrainer, data: PreparedData, options: Options) -> None:
    """All ranks call this together."""
    folder, peaks = options.trainer.folder, trainer.throughput.peaks()
    compare_with_estimate(trainer.throughput, trainer.layout.world)
    if options.trainer.do_train:
        save_merged_model(trainer, options)
    if trainer.layout.world.rank == 0:
        charted, step = STAGES[options.run.stage].charted, _step_of_weights(trainer)
        plots = save_plots(trainer.state, step, charted, folder) if options.run.plot_loss else []
        sum_up(trainer.state, step, peaks, plots, data, folder)
        logger.info("The %s in %s.", "model and the logs are" if options.trainer.do_train else "results are", folder)


def _step_of_weights(trainer: ShardTrainer) -> int:
    """After training. The best step of all may be one that was not saved."""
    best = trainer.state.best_model_checkpoint
    return int(best.rpartition("-")[2]) if best and trainer.args.load_best_model_at_end else trainer.state.global_step
