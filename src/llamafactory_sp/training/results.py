"""Running the trainer, and writing and showing what came of it."""

import logging
from pathlib import Path

from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.training.checkpoints.record import RunIdentity, read_record
from llamafactory_sp.training.checkpoints.resuming import RenamedWeights
from llamafactory_sp.training.checkpoints.saving import CheckpointKeeper
from llamafactory_sp.training.console import muted
from llamafactory_sp.training.output_folder import SKIPPED_FILE, output_folder, shelving_stale_weights
from llamafactory_sp.training.plots import save_plots, series, sparkline
from llamafactory_sp.training.preparation import data_warnings
from llamafactory_sp.training.stopping import StopOnSignal
from llamafactory_sp.training.trainer import ShardTrainer

logger = logging.getLogger(__name__)


def train_and_record(trainer: ShardTrainer, run: RunIdentity, resumed: Path | None) -> dict[str, float]:
    options, world = trainer.options, trainer.layout.world
    trainer.keeper = CheckpointKeeper(world, run, trainer.ledger, options)
    stop = StopOnSignal(world, options)
    trainer.add_callback(trainer.keeper)
    trainer.add_callback(stop)
    if run.engine == "DDP":
        trainer.add_callback(RenamedWeights(resumed))
    skipped_weights = muted("transformers.trainer", "keys in the checkpoint model loaded")  # RenamedWeights loads them
    if resumed:
        logger.info("Resuming from %s.", resumed)
        trainer.ledger.unlogged = read_record(resumed).unlogged_steps
    with trainer.keeper.explaining_write_failures(output_folder(options)), stop.listening(), skipped_weights:
        metrics = trainer.train(resume_from_checkpoint=resumed and str(resumed)).metrics
        with shelving_stale_weights(options, trainer.args.should_save):
            trainer.save_model()
        trainer.save_state()
        if trainer.meter.steps:
            trainer.save_metrics("train", metrics)
        else:
            logger.info("That checkpoint is at the last step, so nothing was left to train.")
    return metrics


def evaluate_and_record(trainer: ShardTrainer) -> dict[str, float]:
    args, state = trainer.args, trainer.state
    done = [entry for entry in state.log_history if "eval_loss" in entry and entry["step"] == state.global_step]
    if done and not (args.load_best_model_at_end or args.bf16_full_eval or args.fp16_full_eval):
        metrics = {name: value for name, value in done[-1].items() if name != "step"}
    else:
        metrics = trainer.evaluate()
    trainer.save_metrics("eval", metrics)
    return metrics


def report_closing(trainer: ShardTrainer, data: PreparedData) -> None:
    peaks = trainer.meter.peaks()
    if trainer.layout.world.rank != 0:
        return
    folder, history = output_folder(trainer.options), trainer.state.log_history
    logger.info("Peak memory of each rank, in MiB: %s.", ", ".join(map(str, peaks)))
    if losses := list(series(history, "loss").values()):
        logger.info("Training loss: %.4f %s %.4f", losses[0], sparkline(losses), losses[-1])
    if held_out := series(history, "eval_loss"):
        last = held_out[max(held_out)]
        if 0 in held_out and len(held_out) > 1:
            logger.info("Held-out loss: %.4f before training, %.4f after.", held_out[0], last)
        else:
            logger.info("Held-out loss: %.4f.", last)
    if trainer.options.run.plot_loss:
        for path in save_plots(history, folder):
            logger.info("Plot: %s", path)
    for warning in data_warnings(data):
        logger.warning("%s", warning)
    if skipped := sum(len(dataset.report.skipped) for dataset in data.datasets):
        logger.warning("All %d skipped rows are listed in %s.", skipped, folder / SKIPPED_FILE)
    logger.info("The %s in %s.", "model and the logs are" if trainer.args.do_train else "results are", folder)
