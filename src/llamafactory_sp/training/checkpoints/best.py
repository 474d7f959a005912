"""Keeping track of the best checkpoint, also across a resume that changes the metric or the evaluation set."""

import logging
import math
from pathlib import Path

from transformers import TrainerState, TrainingArguments

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.batching.fingerprint import full_fingerprint
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.training.checkpoints.formats.evaluations import first_entry_with_these_labels
from llamafactory_sp.training.checkpoints.record import checkpoint_folders, is_complete
from llamafactory_sp.training.checkpoints.schedule import metric_name
from llamafactory_sp.training.reporting.comparable import comparable, comparable_log
from llamafactory_sp.training.reporting.plots import series
from llamafactory_sp.training.reporting.positions import by_step
from llamafactory_sp.training.setup.layout import Layout
from llamafactory_sp.training.stages import STAGES

logger = logging.getLogger(__name__)


def note_if_best(value: float, state: TrainerState, arguments: TrainingArguments) -> bool:
    """Return whether this step's metric is the best so far, and if so, put it into the state."""
    if state.best_metric is None:
        state.best_metric = -math.inf if arguments.greater_is_better else math.inf
    is_best = value > state.best_metric if arguments.greater_is_better else value < state.best_metric
    if is_best:
        state.best_metric = value
        if arguments.save_strategy != "no":
            state.best_global_step = state.global_step
    return is_best


def choose_best_again(
    state: TrainerState, eval_packs: Packs, resumed: Path | None, options: Options, layout: Layout
) -> None:
    """Choose among the saved steps whose evaluations can be compared with this run's. All ranks call this together.

    The stored `best_metric` cannot be trusted, as it may be a measure of something else.
    """
    arguments = layout.arguments
    identity = f"{full_fingerprint(eval_packs, layout.world)} {_loss_settings(options)}"
    _leave_out_other_evaluations(state, identity, eval_packs, takes_pairs=STAGES[options.run.stage].takes_pairs)
    if not (resumed and arguments.metric_for_best_model):
        return
    best_before = state.best_model_checkpoint
    saved = layout.world.broadcast(_saved_steps(resumed, best_before))
    logged = series(comparable_log(state), metric_name(arguments))
    candidates = {step: value for step, value in logged.items() if step in saved}

    state.best_global_step = None
    state.best_metric = None
    state.best_model_checkpoint = None
    if candidates:
        choose = max if arguments.greater_is_better else min
        best_step = choose(candidates, key=lambda step: candidates[step])
        state.best_global_step = best_step
        state.best_metric = candidates[best_step]
        state.best_model_checkpoint = str(saved[best_step])
    if best_before and Path(best_before).name != f"checkpoint-{state.best_global_step}":
        logger.warning(
            "%s no longer counts as the best, as the metric or the evaluation set has changed. "
            "save_total_limit may now delete it.",
            best_before,
        )


def _leave_out_other_evaluations(state: TrainerState, identity: str, packs: Packs, *, takes_pairs: bool) -> None:
    note = comparable(state)
    if not note["identity"]:
        note["first_entry"] = first_entry_with_these_labels(state, packs, takes_pairs=takes_pairs)
    elif note["identity"] != identity:
        note["first_entry"] = len(state.log_history)
    note["identity"] = identity
    comparable_steps = series(comparable_log(state), "eval_loss")
    positions = by_step(state)
    for step in list(positions):
        if int(step) not in comparable_steps:
            del positions[step]


def _loss_settings(options: Options) -> list[object]:
    """Return the options that change what `eval_loss` measures."""
    names = ["label_smoothing_factor", "moe_aux_loss_coef"]
    if STAGES[options.run.stage].takes_pairs:
        names = ["pref_loss", "pref_beta", "pref_ftx", "dpo_label_smoothing", "simpo_gamma"]
    values = options.by_name()
    return [values[name] for name in names]


def _saved_steps(resumed: Path, best: str | None) -> dict[int, Path]:
    """Return the run's checkpoints by step. Its best may lie in the folder of a still earlier run."""
    saved = {}
    if best:
        saved = {step: path for step, path in checkpoint_folders(Path(best).parent).items() if path == Path(best)}
    saved |= checkpoint_folders(resumed.parent)
    return {step: path for step, path in saved.items() if is_complete(path)}
