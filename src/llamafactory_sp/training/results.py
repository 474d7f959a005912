"""Running the loop, and writing down what came of it."""

import json
import logging
from contextlib import ExitStack
from pathlib import Path

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.training.checkpoints.best import choose_best_again
from llamafactory_sp.training.checkpoints.merged import save_merged_model
from llamafactory_sp.training.checkpoints.output_folder import claim_folder, hide_from_hub, shelving_stale_weights
from llamafactory_sp.training.checkpoints.record import STATE_FILE
from llamafactory_sp.training.engines.span import check_span
from llamafactory_sp.training.loop import Loop
from llamafactory_sp.training.reporting.comparable import comparable_log
from llamafactory_sp.training.reporting.comparison import compare_with_estimate
from llamafactory_sp.training.reporting.plots import save_plots
from llamafactory_sp.training.reporting.positions import write_positions
from llamafactory_sp.training.reporting.summary import sum_up

logger = logging.getLogger(__name__)


def train_and_record(loop: Loop, data: PreparedData, options: Options) -> dict[str, float]:
    """Train, save the final model and the results, and return those. All ranks call this together."""
    assert data.train is not None
    folder = options.trainer.folder
    world = loop.layout.world
    with loop.checkpointer.explaining_write_failures():
        _claim_output(loop, folder)
        if options.trainer.evaluates:
            choose_best_again(loop.state, loop.evaluator.packs, loop.checkpointer.resumed, options, loop.layout)
        with loop.signals.listening():  # until the end, so that a signal cannot cut the final save short
            metrics = loop.train(data.train)
            _save_final_model(loop, options)
            if world.rank == 0:
                loop.state.save_to_json(str(folder / STATE_FILE))
            if loop.reporter.throughput.steps == 0:
                logger.info("That checkpoint is at the last step, so nothing was left to train.")
                loop.checkpointer.delete_old_checkpoints()  # a kill may have come between its save and their deletion
            elif world.rank == 0:
                _write_results("train", metrics, folder)
    return metrics


def _claim_output(loop: Loop, folder: Path) -> None:
    """This is the point of no return. Until the model is wrapped and restored, an earlier run's files stay in place."""
    layout = loop.layout
    with layout.world.together():
        check_span(loop.prepared.wrapped, layout.engine, layout.world)
    with layout.world.together():
        if layout.arguments.should_save:
            claim_folder(folder, loop.checkpointer.resumed)
            if layout.arguments.push_to_hub:
                hide_from_hub(folder)


def _save_final_model(loop: Loop, options: Options) -> None:
    folder = options.trainer.folder
    is_base_folder = folder.resolve() == Path(options.model.model_name_or_path).resolve()
    holds_frozen_base = is_base_folder and options.run.finetuning_type == "lora"
    hub = loop.checkpointer.hub
    if hub:
        hub.wait()
    logger.info("Saving the model.")
    with ExitStack() as stack:
        if loop.layout.arguments.should_save and not holds_frozen_base:
            stack.enter_context(shelving_stale_weights(folder))
        loop.checkpointer.save_model(folder, is_final=True)
    if hub:
        hub.push_final_model()


def evaluate_and_record(loop: Loop, folder: Path) -> dict[str, float]:
    """Return and write the evaluation of the final weights. It runs only if training has not run it already."""
    step = _step_of_weights(loop)
    done = [entry for entry in comparable_log(loop.state) if "eval_loss" in entry and entry["step"] == step]
    if done:
        metrics = {name: value for name, value in done[-1].items() if name != "step"}
        if loop.layout.arguments.should_save:
            write_positions(loop.state, step, folder)
    else:
        metrics = loop.evaluate()
    if loop.layout.world.rank == 0:
        _write_results("eval", metrics, folder)
    return metrics


def conclude(loop: Loop, data: PreparedData, options: Options) -> None:
    """Save the merged model and the plots, and sum the run up. All ranks call this together."""
    folder = options.trainer.folder
    peaks = loop.reporter.throughput.peaks()
    compare_with_estimate(loop.reporter.throughput, loop.layout.world)
    if options.trainer.do_train:
        save_merged_model(loop.prepared, options, loop.layout)
    if loop.layout.world.rank > 0:
        return
    step = _step_of_weights(loop)
    plots = []
    if options.run.plot_loss:
        plots = save_plots(loop.state, step, loop.objective.charted, folder)
    sum_up(loop.state, step, peaks, plots, data, folder)
    logger.info("The %s in %s.", "model and the logs are" if options.trainer.do_train else "results are", folder)


def _write_results(split: str, metrics: dict[str, float], folder: Path) -> None:
    """Write the split's own file, and add its figures to all_results.json."""
    combined_path = folder / "all_results.json"
    earlier = json.loads(combined_path.read_text()) if combined_path.exists() else {}
    (folder / f"{split}_results.json").write_text(json.dumps(metrics, indent=4, sort_keys=True))
    combined_path.write_text(json.dumps(earlier | metrics, indent=4, sort_keys=True))


def _step_of_weights(loop: Loop) -> int:
    """Return the step that the final weights come from. The best step of all may be one that was not saved."""
    best = loop.state.best_model_checkpoint
    if best and loop.layout.arguments.load_best_model_at_end:
        return int(best.rpartition("-")[2])
    return loop.state.global_step
