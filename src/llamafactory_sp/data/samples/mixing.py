"""Drawing, mixing and holding out samples, with the same random choices as LLaMA-Factory."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.samples.sample import Samples, Selection
from llamafactory_sp.errors import UserError

_STOPPING = {"interleave_under": "first_exhausted", "interleave_over": "all_exhausted"}
MAX_REPEATS = 100_000_000
"""The most samples that repeating rows may add. Every rank holds several numbers for each of them."""


def draw_rows(dataset: str, available: int, wanted: int, seed: int) -> np.ndarray:
    """Draw every row once before any is repeated."""
    if wanted - available > MAX_REPEATS:
        raise UserError(
            f"The dataset {dataset} has {available:,} rows, so num_samples={wanted} would add more than the limit of "
            f"{MAX_REPEATS:,} repeats. Lower it, and train for more epochs."
        )
    random = np.random.RandomState(seed)
    drawn = random.permutation(available)[:wanted]
    if 0 < available < wanted:
        repeats = random.choice(available, wanted - available)
        return np.concatenate([drawn, repeats])
    return drawn


def mix(parts: Sequence[Samples], options: DataOptions, seed: int) -> Selection:
    """Concatenate or interleave the datasets, as `mix_strategy` says."""
    if len(parts) == 1 or options.mix_strategy == "concat":
        return Selection(parts)
    if options.mix_strategy == "interleave_over":
        _check_repeats([len(part.lengths) for part in parts], options)
    from datasets import Dataset, interleave_datasets

    # Only the samples' indices go through the library, which makes the same choices for them as for LLaMA-Factory.
    edges = np.cumsum([0, *(len(part.lengths) for part in parts)])
    indices = [Dataset.from_dict({"index": np.arange(start, stop)}) for start, stop in pairwise(edges)]
    probabilities = list(options.interleave_probs) or None
    mixed = interleave_datasets(indices, probabilities, seed, stopping_strategy=_STOPPING[options.mix_strategy])
    return Selection(parts, np.concatenate([batch["index"] for batch in mixed.iter(10_000)]))


def _check_repeats(counts: Sequence[int], options: DataOptions) -> None:
    """Refuse a mixture that would have to draw too often before its last dataset runs out."""
    chances = options.interleave_probs or [1 / len(counts)] * len(counts)
    expected = max(count / chance for count, chance in zip(counts, chances, strict=True))
    if expected - sum(counts) > MAX_REPEATS:
        with_chances = f" with interleave_probs={list(chances)}" if options.interleave_probs else ""
        raise UserError(
            f"interleave_over{with_chances} would draw about {expected:,.0f} samples from {sum(counts):,}, which adds "
            f"more than the limit of {MAX_REPEATS:,} repeats. Bring interleave_probs nearer to the datasets' shares, "
            "or use streaming: true."
        )


class Lineage(NamedTuple):
    """Where each sample of a dataset comes from. Repeats of a sample agree in both."""

    row_ids: np.ndarray
    places: np.ndarray
    """Its place among the samples of its row. A packed row has several, as may a chat under `split_turns`."""


def hold_out(
    parts: Sequence[Samples], lineages: Sequence[Lineage], options: DataOptions, seed: int
) -> tuple[Samples, Samples]:
    """Return the mixed samples to train on, and those to evaluate on. No row is in both, however it is repeated."""
    mixed = mix(parts, options, seed)
    rows = np.concatenate([lineage.row_ids for lineage in lineages])[mixed.indices]
    places = np.concatenate([lineage.places for lineage in lineages])[mixed.indices]
    distinct = np.unique(rows)
    has_repeats = len(distinct) < np.count_nonzero(places == 0)
    has_related_samples = options.split_turns and places.any()  # the trees of one conversation share its history
    if not has_repeats and not has_related_samples:
        order, count = _shuffled_and_count(len(rows), options.val_size, seed)
        return Selection([mixed], order[count:]), Selection([mixed], order[:count])

    order, count = _shuffled_and_count(len(distinct), options.val_size, seed)
    candidates = distinct[order]
    # Every dataset keeps a row, or it could not be interleaved.
    reserved = [np.flatnonzero(np.isin(candidates, lineage.row_ids))[-1:] for lineage in lineages]
    held_rows = np.delete(candidates, np.concatenate(reserved))[:count]
    if len(held_rows) < count:
        raise UserError(f"val_size={options.val_size:g} leaves one of the datasets no row to train on. Lower it.")
    trained_parts = []
    for part, lineage in zip(parts, lineages, strict=True):
        is_trained = ~np.isin(lineage.row_ids, held_rows)
        trained_parts.append(Selection([part], np.flatnonzero(is_trained)))

    # A held-out sample is evaluated once, however often the mixture repeats it.
    held = np.flatnonzero(np.isin(rows, held_rows))
    _, first_copies = np.unique(np.column_stack([rows[held], places[held]]), axis=0, return_index=True)
    return mix(trained_parts, options, seed), Selection([mixed], held[np.sort(first_copies)])


def _shuffled_and_count(total: int, val_size: float, seed: int) -> tuple[np.ndarray, int]:
    """Return a random order of `total` items, and how many of its first are held out."""
    count = int(val_size) if val_size > 1 else math.ceil(val_size * total)
    if count >= total:
        raise UserError(f"val_size={val_size:g} leaves none of the {total:,} samples to train on. Lower it.")
    return np.random.default_rng(seed).permutation(total), count
