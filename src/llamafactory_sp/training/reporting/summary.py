"""What is said before the first step and after the last."""

import json
import logging
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from llamafactory_sp.data.folders import writing_to
from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.errors import counted
from llamafactory_sp.training.reporting.console import show_sample
from llamafactory_sp.training.reporting.plots import series, sparkline

logger = logging.getLogger(__name__)

SKIPPED_FILE = "skipped_samples.jsonl"


def introduce(data: PreparedData, tokenizer: PreTrainedTokenizerFast, folder: Path) -> None:
    skipped = [
        {"dataset": dataset.name, "file": skip.file, "row": skip.row, "line": skip.line, "reason": skip.reason}
        for dataset in data.datasets
        for skip in dataset.report.skipped
    ]
    with writing_to(folder, "output_dir"):
        (folder / SKIPPED_FILE).write_text("".join(json.dumps(line) + "\n" for line in skipped))
        if not skipped:
            (folder / SKIPPED_FILE).unlink()
    for warning in data.warnings():
        logger.warning("%s", warning)
    for purpose, packs in (("Training", data.train), ("Evaluation", data.eval)):
        if packs is not None:
            sizes = counted(len(packs.samples.lengths), "sample"), counted(len(packs), "pack")
            logger.info("%s data: %s in %s, %s tokens.", purpose, *sizes, f"{packs.lengths.sum():,}")
    if first := data.train or data.eval:
        shown = show_sample(first.samples[0], tokenizer)
        print(f"First sample, with its labelled part between ⟦ and ⟧:\n{shown}", flush=True)


def sum_up(history: list[dict], peaks: list[int], plots: list[Path], data: PreparedData, folder: Path) -> None:
    logger.info("Peak memory of each rank, in MiB: %s.", ", ".join(map(str, peaks)))
    if losses := list(series(history, "loss").values()):
        logger.info("Training loss: %.4f %s %.4f", losses[0], sparkline(losses), losses[-1])
    if held_out := series(history, "eval_loss"):
        last = held_out[max(held_out)]
        if 0 in held_out and len(held_out) > 1:
            logger.info("Held-out loss: %.4f before training, %.4f after.", held_out[0], last)
        else:
            logger.info("Held-out loss: %.4f.", last)
    for path in plots:
        logger.info("Plot: %s", path)
    for warning in data.warnings():
        logger.warning("%s", warning)
    if skipped := sum(len(dataset.report.skipped) for dataset in data.datasets):
        logger.warning("All %d skipped rows are listed in %s.", skipped, folder / SKIPPED_FILE)
