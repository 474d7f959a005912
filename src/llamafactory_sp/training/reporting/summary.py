"""What is said before the first step and after the last."""

import logging
from pathlib import Path

from transformers import TrainerState

from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.data.templates.setup import Tokenisation
from llamafactory_sp.training.reporting.comparable import comparable_log
from llamafactory_sp.training.reporting.console import show_sample
from llamafactory_sp.training.reporting.plots import series, sparkline
from llamafactory_sp.training.reporting.skipped import SKIPPED_FILE, list_skipped

logger = logging.getLogger(__name__)


def introduce(data: PreparedData, tokenisation: Tokenisation, folder: Path) -> None:
    """List the skipped rows, give the warnings about the data, and show the first sample."""
    list_skipped(data, folder)
    for warning in (*tokenisation.notices, *data.warnings()):
        logger.warning("%s", warning)
    for packs in (data.train, data.eval):
        if not packs:
            continue
        sample = packs.samples[0] if isinstance(packs, Packs) else packs.first_sample()
        if sample:
            shown = show_sample(sample, tokenisation.tokenizer)
            print(f"First sample, with its labelled part between ⟦ and ⟧:\n{shown}", flush=True)
            break


def sum_up(
    state: TrainerState, step: int, peaks: list[int], plots: list[Path], data: PreparedData, folder: Path
) -> None:
    """Log the outcome of a run. `step` is that of the saved weights."""
    history = state.log_history
    logger.info("Peak memory of each rank, in MiB: %s.", ", ".join(map(str, peaks)))
    if losses := list(series(history, "loss").values()):
        logger.info("Training loss: %.4f %s %.4f", losses[0], sparkline(losses), losses[-1])
    if held_out := series(comparable_log(state), "eval_loss"):
        last = held_out.get(step, held_out[max(held_out)])
        if 0 in held_out and len(held_out) > 1:
            logger.info("Held-out loss: %.4f before training, %.4f after.", held_out[0], last)
        else:
            logger.info("Held-out loss: %.4f.", last)
    if step != state.global_step:
        logger.info("The saved weights are those of step %d, which had the best evaluation.", step)
    for path in plots:
        logger.info("Plot: %s", path)
    for warning in data.warnings():
        logger.warning("%s", warning)
    if skipped := sum(report.skipped_count for _, report in data.reports()):
        logger.warning("All %d skipped rows are listed in %s.", skipped, folder / SKIPPED_FILE)
