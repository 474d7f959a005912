"""Before version 3, a checkpoint knew an evaluation's set only by the number of its labelled tokens."""

from transformers import TrainerState

from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.training.reporting.positions import by_step


def first_entry_with_these_labels(state: TrainerState, packs: Packs, *, takes_pairs: bool) -> int:
    """Return the index in the log after the last evaluation that had another number of labels than `packs`."""
    evaluations = {index: entry for index, entry in enumerate(state.log_history) if "eval_loss" in entry}
    if not evaluations:
        return 0
    labels_now = 0
    for index in range(len(packs.samples.lengths)):
        sample = packs.samples[index]
        scored = sample.sequence(0) if takes_pairs else sample  # of a pair, only the chosen answer is scored
        labels_now += scored.labelled_count

    first_entry = 0
    for index, entry in evaluations.items():
        buckets = by_step(state).get(str(entry["step"]), ())
        if sum(bucket["tokens"] for bucket in buckets) != labels_now:
            first_entry = index + 1
    return first_entry
