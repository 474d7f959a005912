"""`llamafactory-sp inspect`: what `train` would do with the data."""

import json
import logging
import math
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from llamafactory_sp.config.command_line import read_command_line
from llamafactory_sp.config.options import Options
from llamafactory_sp.config.parsing import parse_options
from llamafactory_sp.data.cache import TokenisedDataset
from llamafactory_sp.data.packing import Packs
from llamafactory_sp.data.prepare import prepare_data
from llamafactory_sp.data.report import LISTED_PROBLEMS
from llamafactory_sp.data.sampler import StepSampler, training_sampler
from llamafactory_sp.data.shards import ShardBuilder
from llamafactory_sp.errors import UserError, counted
from llamafactory_sp.models.cost import planner_for
from llamafactory_sp.models.support import check_model
from llamafactory_sp.sharding.world import World
from llamafactory_sp.training.console import printable, show_sample
from llamafactory_sp.training.preparation import data_warnings, describe_model

logger = logging.getLogger(__name__)

_SAMPLES_SHOWN = 2
_MICRO_BATCHES_PLANNED = 200


def main(arguments: list[str]) -> int:
    raw = read_command_line(arguments, own_flags={"dump": str})
    dump_path = raw.pop("dump", None)
    options = parse_options(raw)
    config, tokenisation, vocabulary_size = describe_model(options)
    data = prepare_data(options, tokenisation, World())
    try:
        support, refusal = check_model(config, options, vocabulary_size), None
    except UserError as error:
        support, refusal = None, error
    if dump_path:
        _dump(data.datasets, Path(dump_path))

    for dataset in data.datasets:
        print(*_describe_dataset(dataset, tokenisation.tokenizer), "", sep="\n")
    for title, packs in (("Training", data.train), ("Evaluation", data.eval)):
        if packs is not None:
            print(f"== {title} ==", *_describe_lengths(packs, options), "", sep="\n")
    if data.train is not None:
        sampler = training_sampler(data.train.lengths, options, _groups(options))
        print("== Steps ==", *_describe_steps(sampler, options), sep="\n")
        if support and sampler.steps_per_epoch:
            builder = ShardBuilder(planner=planner_for(config, options.parallel), shares_prompts=support.shares_prompts)
            print(*_describe_load(data.train, sampler, builder), sep="\n")
    for warning in data_warnings(data):
        logger.warning("%s", warning)
    if refusal:
        logger.warning("`train` would stop: %s", refusal)
    return 0


def _dump(datasets: list[TokenisedDataset], path: Path) -> None:
    try:
        with path.open("w", encoding="utf-8") as file:
            for dataset in datasets:
                samples = dataset.in_file_order()
                for index, row in enumerate(samples.rows.tolist()):
                    halves = samples[index].sequences()
                    tokens = {
                        prefix + name: getattr(half, name).tolist()
                        for prefix, half in zip(("chosen_", "rejected_") if halves[1:] else ("",), halves, strict=True)
                        for name in ("input_ids", "labels")
                    }
                    file.write(json.dumps({"dataset": dataset.name, "row": row, **tokens}) + "\n")
    except OSError as error:
        raise UserError(f"--dump {path} cannot be written: {error.strerror}.") from None


def _describe_dataset(dataset: TokenisedDataset, tokenizer: Any) -> Iterator[str]:
    report, samples = dataset.report, dataset.in_file_order()
    yield f"== Dataset {printable(dataset.name)} =="
    losses = f"{report.truncated:,} cut, {len(report.skipped):,} skipped"
    yield f"{counted(report.rows, 'row')} gave {counted(report.samples, 'sample')}: {losses}."
    yield from (f"  skipped {printable(str(skip))}" for skip in report.skipped[:LISTED_PROBLEMS])
    for index in range(min(_SAMPLES_SHOWN, report.samples)):
        yield f"-- row {samples.rows[index]}, {samples.lengths[index]:,} tokens, labelled between ⟦ and ⟧"
        yield show_sample(samples[index], tokenizer)


def _describe_lengths(packs: Packs, options: Options) -> Iterator[str]:
    lengths = packs.samples.lengths
    median = int(np.median(lengths))
    yield f"{counted(len(lengths), 'sample')}, {lengths.sum():,} tokens; median {median:,}, longest {lengths.max():,}."
    counts = np.bincount(np.ceil(np.log2(lengths)).astype(int))
    for power in range(int(np.flatnonzero(counts)[0]), len(counts)):
        bar = "█" * math.ceil(40 * counts[power] / counts.max())
        yield f"  up to {2**power:>9,} {counts[power]:>10,} {bar}".rstrip()
    if options.packs:
        capacity = options.data.cutoff_len
        yield f"{counted(len(packs), 'pack')} of up to {capacity:,} tokens, {packs.lengths.mean() / capacity:.1%} full."
    else:
        yield "Packing is off, so each sample is a row."


def _groups(options: Options) -> int:
    """As many as `train` would launch here, or in the job that NNODES and NPROC_PER_NODE describe."""
    import torch

    ranks = int(os.environ.get("NNODES", 1)) * int(os.environ.get("NPROC_PER_NODE", torch.cuda.device_count()))
    return max(ranks // options.parallel.sequence_parallel_size, 1)


def _describe_steps(sampler: StepSampler, options: Options) -> Iterator[str]:
    trainer, ranks = options.trainer, sampler.groups * options.parallel.sequence_parallel_size
    total = (
        trainer["max_steps"]
        if trainer["max_steps"] > 0
        else math.ceil(trainer["num_train_epochs"] * sampler.steps_per_epoch)
    )
    yield (
        f"On {counted(ranks, 'rank')}, rows a step: {sampler.rows_per_step} "
        f"(batch {sampler.batch_size} x accumulation {sampler.accumulation} x {counted(sampler.groups, 'group')})."
    )
    yield f"{counted(sampler.steps_per_epoch, 'step')} an epoch, {total:,} in all."
    yield "Set NPROC_PER_NODE and NNODES to count for another job size."


def _describe_load(packs: Packs, sampler: StepSampler, builder: ShardBuilder) -> Iterator[str]:
    planner = builder.planner
    micro_batches = islice(filter(None, sampler.micro_batches(epoch=0, group=0)), _MICRO_BATCHES_PLANNED)
    plans = [builder.plan([packs.samples[member] for member in packs.members(rows)]) for rows in micro_batches]
    tokens = np.array([[len(plan.token_index(rank)) for rank in range(plan.size)] for plan in plans])
    costs = np.array([planner.rank_costs(plan) for plan in plans]).sum(0)
    owners = [owner for plan in plans for owner in plan.owners]
    yield f"\n== Load over the first {len(plans)} micro-batches of a group =="
    yield f"{owners.count(None):,} of {len(owners):,} samples are split; the others stay whole on one rank."
    yield "  rank  mean tokens  most tokens  work against the mean"
    for rank in range(planner.size):
        held, share = tokens[:, rank], costs[rank] / costs.mean()
        yield f"  {rank:>4}  {held.mean():>11,.0f}  {held.max():>11,}  {share:>21.1%}"
