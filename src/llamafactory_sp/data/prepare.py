"""The whole way from options to packs. One rank of each machine tokenises, and every rank maps the result."""

import logging
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llamafactory_sp.config.options import DataOptions, Options
from llamafactory_sp.data.batching.fingerprint import quick_fingerprint
from llamafactory_sp.data.batching.packing import (
    Packs,
    cut_for_evaluation,
    cut_into_blocks,
    pack_for_evaluation,
    pack_samples,
)
from llamafactory_sp.data.batching.sampler import order_seed
from llamafactory_sp.data.reading.catalog import DatasetEntry, find_dataset
from llamafactory_sp.data.reading.parts import RowIds, row_ids
from llamafactory_sp.data.reading.report import Report
from llamafactory_sp.data.reading.sources import Indexable, MemorySource, Source, open_source, without_evaluated_files
from llamafactory_sp.data.reading.stage import DataStage
from llamafactory_sp.data.samples.mixing import Lineage, hold_out, mix
from llamafactory_sp.data.samples.sample import Samples, Selection
from llamafactory_sp.data.storage.cache import SampleCache, TokenisedDataset
from llamafactory_sp.data.storage.tokenized_path import (
    MANIFEST,
    Recipe,
    load_tokenized,
    save_tokenized,
    upstream_sources,
)
from llamafactory_sp.data.stream.dealing import Stream
from llamafactory_sp.data.stream.opening import open_stream
from llamafactory_sp.data.templates.setup import Tokenisation
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedData:
    train: Packs | Stream | None
    eval: Packs | None
    datasets: list[TokenisedDataset]
    held_out: Report | None = None
    """The report of the rows that `val_size` takes out of a stream."""

    def whole_reports(self) -> list[tuple[str, Report]]:
        """Return the name and the report of all data that is not streamed."""
        reports = [(dataset.name, dataset.report) for dataset in self.datasets]
        if self.held_out:
            reports.append(("val_size", self.held_out))
        return reports

    def reports(self) -> list[tuple[str, Report]]:
        if isinstance(self.train, Stream):
            return self.train.reports + self.whole_reports()
        return self.whole_reports()

    def warnings(self) -> list[str]:
        return [f"{name}: {warning}" for name, report in self.reports() for warning in report.warnings()]


class _Tokenised(NamedTuple):
    splits: dict[str, list[TokenisedDataset]]
    is_finished: bool
    """Whether the samples are already mixed, split and cut into blocks, as those of a tokenized_path are."""
    row_ids: Sequence[RowIds] = ()
    """The row ids of each training dataset, if rows are to be held out."""


def prepare_data(
    options: Options, tokenisation: Tokenisation, world: World, in_memory: Mapping[str, Indexable] | None = None
) -> PreparedData:
    """Return the training and evaluation data. All ranks call this together.

    `in_memory` holds rows that take the place of the options' datasets, under the keys "train" and "eval".
    """
    data = options.data
    in_memory = in_memory or {}
    if not (data.streaming and (data.dataset or "train" in in_memory)):
        return _prepare_whole(options, tokenisation, world, in_memory)
    sources = partial(open_sources, "train", data, options.model.cache_dir, in_memory)
    stream, held_out, report = open_stream(
        sources, tokenisation, data, options.vision, world, seed=order_seed(options.trainer), shuffles=options.shuffles
    )
    if held_out is not None:
        return PreparedData(stream, pack_for_evaluation(held_out, tokenisation, data), [], report)
    if not (data.eval_dataset or "eval" in in_memory):
        return PreparedData(stream, None, [])
    for_eval = replace(options, data=replace(data, dataset=()))
    eval_rows = {split: rows for split, rows in in_memory.items() if split == "eval"}
    evaluated = _prepare_whole(for_eval, tokenisation, world, eval_rows)
    return replace(evaluated, train=stream)


def _prepare_whole(
    options: Options, tokenisation: Tokenisation, world: World, in_memory: Mapping[str, Indexable]
) -> PreparedData:
    """Tokenise and pack all the data before training, and check that every machine has the same."""
    job_id = world.gather(uuid.uuid4().hex)[0]
    tokenised = None
    # Rank 0 goes first. Where the disk is shared, the other machines then find its work done.
    for is_my_turn in (world.rank == 0, world.rank != 0 and world.local_rank == 0):
        with world.together():
            if is_my_turn:
                tokenised = _tokenise(options, tokenisation, in_memory, job_id)
    from_leaders = world.gather(tokenised and _for_other_ranks(tokenised))
    tokenised = tokenised or from_leaders[world.rank - world.local_rank]
    assert tokenised is not None

    with world.together():
        data = options.data
        splits = _assemble(tokenised, tokenisation.stage, data, options.trainer.seed)
        pack = {"train": pack_samples, "eval": pack_for_evaluation}
        packs = {split: pack[split](samples, tokenisation, data) for split, samples in splits.items()}
    fingerprints = {split: quick_fingerprint(samples) for split, samples in splits.items()}
    if any(other != fingerprints for other in world.gather(fingerprints)):
        raise UserError("The machines of this job hold different data. Copy the same files to each of them.")
    datasets = [dataset for split in tokenised.splits.values() for dataset in split]
    return PreparedData(packs.get("train"), packs.get("eval"), datasets)


def _tokenise(
    options: Options, tokenisation: Tokenisation, in_memory: Mapping[str, Indexable], job_id: str
) -> _Tokenised:
    data = options.data
    seed = options.trainer.seed
    cache_dir = options.model.cache_dir
    cache = SampleCache(tokenisation, data, options.vision, seed, cache_dir, job_id, not options.trainer.disable_tqdm)
    recipe = Recipe(tokenisation, data, options.model, options.vision)
    folder = Path(data.tokenized_path).expanduser() if data.tokenized_path else None
    if folder and _is_in_use(folder):
        if in_memory:
            raise UserError(f"tokenized_path {folder} would be loaded instead of the dataset passed in. Choose one.")
        logger.info("Loading samples from %s. The datasets' files are not read.", folder)
        if (folder / MANIFEST).exists():
            return _Tokenised(load_tokenized(folder, recipe, options.given), is_finished=True)
        logger.warning("LLaMA-Factory wrote %s, so its tokens cannot be checked against the data options.", folder)
        cache = replace(cache, data=replace(data, packing=False, neat_packing=False, max_samples=None))
        sources = upstream_sources(folder)
        return _Tokenised({split: list(map(cache.get, sources[split])) for split in sources}, is_finished=True)

    opened = {}
    for split in ("train", "eval"):
        split_sources = open_sources(split, data, cache_dir, in_memory)
        if split_sources:
            opened[split] = split_sources
    if not opened or (data.val_size and "train" not in opened):
        raise UserError("dataset is missing. Give a name from dataset_info.json, or the path of a file.")
    splits = {split: list(map(cache.get, opened[split])) for split in opened}
    ids = row_ids(opened["train"], data.max_samples) if data.val_size else ()
    tokenised = _Tokenised(splits, is_finished=False, row_ids=ids)
    if folder:
        save_tokenized(folder, _assemble(tokenised, tokenisation.stage, data, seed), recipe)
        logger.info("Saved the tokenised samples to %s.", folder)
    return tokenised


def _is_in_use(path: Path) -> bool:
    """Return whether anything but an empty folder is there."""
    if path.is_dir():
        return any(path.iterdir())
    return path.exists()


def open_sources(
    split: str, data: DataOptions, cache_dir: str | None, in_memory: Mapping[str, Indexable]
) -> list[Source]:
    """Return the sources of "train" or "eval". Only training data is streamed, and it loses the evaluated files."""
    if split in in_memory:
        return [MemorySource(DatasetEntry(name=f"{split}_dataset"), in_memory[split])]
    if split == "eval":
        return [open_source(find_dataset(name, data), cache_dir) for name in data.eval_dataset]
    entries = [find_dataset(name, data) for name in data.dataset]
    sources = []
    for entry in entries:
        source = open_source(entry, cache_dir, streaming=data.streaming)
        evaluated = (find_dataset(name, data) for name in data.eval_dataset)
        sources.append(without_evaluated_files(source, evaluated))
    return sources


def _for_other_ranks(tokenised: _Tokenised) -> _Tokenised:
    """Leave out the leases, and the reports: only rank 0 shows them, and their lists of skipped rows may be long."""
    splits = {
        split: [dataset._replace(report=Report(), lease=None) for dataset in datasets]
        for split, datasets in tokenised.splits.items()
    }
    return tokenised._replace(splits=splits)


def _assemble(tokenised: _Tokenised, stage: DataStage, data: DataOptions, seed: int) -> dict[str, Samples]:
    """Mix the datasets of each split, hold out `val_size`, and cut texts into blocks."""
    parts = {split: [dataset.samples() for dataset in datasets] for split, datasets in tokenised.splits.items()}
    splits: dict[str, Samples] = {split: Selection(parts[split]) for split in parts}
    if tokenised.is_finished:
        return splits
    if data.val_size:
        lineages = list(map(_lineage, tokenised.splits["train"], parts["train"], tokenised.row_ids))
        splits["train"], splits["eval"] = hold_out(parts["train"], lineages, data, seed)
    elif "train" in parts:
        splits["train"] = mix(parts["train"], data, seed)
    cut = {"train": cut_into_blocks, "eval": cut_for_evaluation}
    return {split: cut[split](samples, stage, data) for split, samples in splits.items()}


def _lineage(dataset: TokenisedDataset, samples: Samples, ids: RowIds) -> Lineage:
    rows = dataset.in_file_order().rows
    drawn = samples.indices if isinstance(samples, Selection) else slice(None)
    places_in_row = np.arange(len(rows)) - rows.searchsorted(rows)
    return Lineage(ids.of(rows)[drawn], places_in_row[drawn])
