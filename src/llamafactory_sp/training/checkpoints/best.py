"""Choosing the best checkpoint anew on a resume, where the metric or the evaluation set may have changed."""

import logging
from pathlib import Path

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.batching.fingerprint import full_fingerprint
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.distributed.world import World
from llamafactory_sp.training.checkpoints.record import checkpoint_folders, is_complete
from llamafactory_sp.training.checkpoints.schedule import metric_name
from llamafactory_sp.training.reporting.comparable import comparable, comparable_log
from llamafactory_sp.training.reporting.plots import series
from llamafactory_sp.training.reporting.positions import by_step
from llamafactory_sp.training.stages import STAGES

logger = logging.getLogger(__name__)


class BestCheckpoint(TrainerCallback):
    """The Trainer would go on comparing with the stored `best_metric`, whatever that was a measure of."""

    def __init__(self, packs: Packs, options: Options, resumed: Path | None, world: World) -> None:
        """`packs` are the evaluation's. All ranks make this together."""
        self._packs = packs
        self._takes_pairs = STAGES[options.run.stage].takes_pairs
        self._resumed = resumed
        self._world = world
        self._identity = f"{full_fingerprint(packs, world)} {_loss_settings(options)}"

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._leave_out_other_evaluations(state)
        if not (self._resumed and args.metric_for_best_model):
            return
        before = state.best_model_checkpoint
        saved = self._world.broadcast(_saved_steps(self._resumed, before))
        logged = series(comparable_log(state), metric_name(args))
        candidates = {step: value for step, value in logged.items() if step in saved}
        choose = max if args.greater_is_better else min
        best = choose(candidates, key=candidates.__getitem__, default=None)
        state.best_global_step = best
        state.best_metric = None if best is None else candidates[best]
        state.best_model_checkpoint = None if best is None else str(saved[best])
        if before and Path(before).name != f"checkpoint-{best}":
            logger.warning(
                "%s no longer counts as the best, as the metric or the evaluation set has changed. "
                "save_total_limit may now delete it.",
                before,
            )

    def _leave_out_other_evaluations(self, state: TrainerState) -> None:
        note = comparable(state)
        if not note["identity"]:
            note["first_entry"] = self._first_entry_with_our_labels(state)
        elif note["identity"] != self._identity:
            note["first_entry"] = len(state.log_history)
        note["identity"] = self._identity
        kept = series(comparable_log(state), "eval_loss")
        for step in [step for step in by_step(state) if int(step) not in kept]:
            del by_step(state)[step]

    def _first_entry_with_our_labels(self, state: TrainerState) -> int:
        """A checkpoint before version 3 knows an evaluation's set only by the number of its labelled tokens."""
        counts = {
            index: sum(bucket["tokens"] for bucket in by_step(state).get(str(entry["step"]), ()))
            for index, entry in enumerate(state.log_history)
            if "eval_loss" in entry
        }
        if not counts:
            return 0
        samples = (self._packs.samples[index] for index in range(len(self._packs.samples.lengths)))
        ours = sum((sample.sequence(0) if self._takes_pairs else sample).labelled_count for sample in samples)
        return max((index + 1 for index, count in counts.items() if count != ours), default=0)


def _loss_settings(options: Options) -> list[object]:
    """Return the options that change what `eval_loss` measures."""
    names = ["label_smoothing_factor", "moe_aux_loss_coef"]
    if STAGES[options.run.stage].takes_pairs:
        names = ["pref_loss", "pref_beta", "pref_ftx", "dpo_label_smoothing", "simpo_gamma"]
    return [options.by_name()[name] for name in names]


def _saved_steps(resumed: Path, best: str | None) -> dict[int, Path]:
    """Return the run's checkpoints by step. Its best may lie in the folder of a still earlier run."""
    saved = {}
    if best:
        saved = {step: path for step, path in checkpoint_folders(Path(best).parent).items() if path == Path(best)}
    saved |= checkpoint_folders(resumed.parent)
    return {step: path for step, path in saved.items() if is_complete(path)}
