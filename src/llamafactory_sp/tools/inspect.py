"""Show what `train` would do with the data, without loading weights."""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedTokenizerFast

from llamafactory_sp.config.options import DataOptions, Options
from llamafactory_sp.config.trainer import TrainerOptions
from llamafactory_sp.config.validation import size_problems
from llamafactory_sp.data.batching.dealer import Dealer
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.sampler import StepSampler, training_sampler
from llamafactory_sp.data.batching.shards import ShardBuilder
from llamafactory_sp.data.prepare import prepare_data
from llamafactory_sp.data.reading.report import LISTED_PROBLEMS, Report
from llamafactory_sp.data.samples.sample import Sample, Samples
from llamafactory_sp.data.stream.buffers import Buffer
from llamafactory_sp.data.stream.dealing import Stream
from llamafactory_sp.data.templates.setup import Tokenisation
from llamafactory_sp.devices.hardware import Cluster, card_to_expect
from llamafactory_sp.distributed.placement import machines, may_start_ranks, number, ranks_to_expect
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError, counted
from llamafactory_sp.models.checks.support import check_model
from llamafactory_sp.models.checks.teacher import fit_to_teacher, with_teacher
from llamafactory_sp.models.cost import balancer_for, for_packing, planner_for, rings_for
from llamafactory_sp.models.loading.description import ModelDescription, describe_model
from llamafactory_sp.models.support import Support
from llamafactory_sp.tools.busy import Busy
from llamafactory_sp.training.reporting.console import printable, show_sample
from llamafactory_sp.training.setup.arguments import compute_dtype
from llamafactory_sp.training.stages import STAGES

logger = logging.getLogger(__name__)

_SAMPLES_SHOWN = 2


def inspect(options: Options, dump_path: Path | None) -> None:
    """Print the report. If `dump_path` is given, also write every sample there."""
    stage = STAGES[options.run.stage]
    description = describe_model(options.model, options.data, options.lora, stage)
    description = fit_to_teacher(description, options)
    config, tokenisation, vocabulary_size = description
    support = None
    refusal = None
    try:
        support = with_teacher(check_model(config, options, vocabulary_size, takes_pairs=stage.takes_pairs), options)
    except UserError as error:
        refusal = error  # the data is worth showing even if the model cannot be trained
    group_size = options.parallel.sequence_parallel_size
    gpus = 0 if options.trainer.use_cpu else torch.cuda.device_count()
    ranks = ranks_to_expect(gpus, group_size)
    if support:
        tokenisation = for_packing(tokenisation, config, support)
        description = description._replace(tokenisation=tokenisation)
    data = prepare_data(options, tokenisation, World())

    train = data.train
    train_title = "Training"
    datasets = [dataset.in_file_order() for dataset in data.datasets]
    to_dump: list[Samples] = list(datasets)
    if isinstance(train, Stream):
        buffer = train.preview()
        print(*_describe_stream(train, buffer, tokenisation.tokenizer), "", sep="\n")
        train = buffer.packs
        train_title = "Training: the first buffer"
        to_dump.insert(0, buffer.samples)
    if dump_path:
        _dump(to_dump, dump_path)

    for dataset, samples in zip(data.datasets, datasets, strict=True):
        print(f"== Dataset {printable(dataset.name)} ==", *_describe_rows(dataset.report), sep="\n")
        print(*_show(samples, range(len(samples.lengths)), tokenisation.tokenizer), "", sep="\n")
    capacity = options.data.cutoff_len if stage.packs(options.data) else None
    for title, packs in ((train_title, train), ("Evaluation", data.eval)):
        if packs is not None:
            print(f"== {title} ==", *_describe_lengths(packs, capacity), "", sep="\n")
    if train is not None:
        for line in _describe_training(train, options, description, support, _cluster(options, gpus, ranks)):
            print(line)

    for warning in (*tokenisation.notices, *data.warnings()):
        logger.warning("%s", warning)
    for problem in size_problems(group_size, ranks):
        logger.warning("`train` would stop: %s", problem)
    if refusal:
        logger.warning("`train` would stop: %s", refusal)


def _cluster(options: Options, gpus: int, ranks: int) -> Cluster:
    """Describe the job that `train` would start here, with as many ranks as fill whole groups."""
    group_size = options.parallel.sequence_parallel_size
    if may_start_ranks():
        ranks_per_machine = machines(gpus, group_size).ranks_on_each
    else:
        ranks_per_machine = number("LOCAL_WORLD_SIZE", gpus or Cluster.ranks_per_machine)
    return Cluster(
        card=card_to_expect(use_cpu=options.trainer.use_cpu),
        ranks=max(ranks // group_size, 1) * group_size,
        ranks_per_machine=ranks_per_machine,
    )


def _dump(datasets: Sequence[Samples], path: Path) -> None:
    try:
        with path.open("w", encoding="utf-8") as file:
            for samples in datasets:
                for record in _records(samples):
                    file.write(json.dumps(record) + "\n")
    except OSError as error:
        raise UserError(f"--dump {path} cannot be written: {error.strerror}.") from None


def _records(samples: Samples) -> Iterator[dict[str, object]]:
    """Yield the lines of `--dump`: one for a plain sample or a pair, and one for each path of a tree."""
    for index in range(len(samples.lengths)):
        dataset, row = samples.origin(index)
        sample = samples[index]
        if sample.rejected_from:
            lines = [_tokens(sample.sequence(0), "chosen_") | _tokens(sample.sequence(1), "rejected_")]
        else:
            lines = [_tokens(sequence) for sequence in sample.sequences()]
        for tokens in lines:
            record: dict[str, object] = {"dataset": dataset, "row": row, **tokens}
            if sample.is_weighted:
                record["weight"] = np.asarray(sample.weight).tolist()
            yield record


def _tokens(sequence: Sample, prefix: str = "") -> dict[str, list[int]]:
    return {f"{prefix}input_ids": sequence.input_ids.tolist(), f"{prefix}labels": sequence.labels.tolist()}


def _describe_stream(stream: Stream, buffer: Buffer, tokenizer: PreTrainedTokenizerFast) -> Iterator[str]:
    for name, report in stream.reports:
        yield f"== Dataset {printable(name)}, as far as the first buffer =="
        yield from _describe_rows(report)
    assert buffer.packs is not None
    yield "\n== The stream's first samples =="
    first = buffer.packs.members(buffer.order[:_SAMPLES_SHOWN].tolist())
    yield from _show(buffer.packs.samples, first, tokenizer, names_dataset=True)


def _describe_rows(report: Report) -> Iterator[str]:
    yield report.tally()
    yield from (f"  skipped {printable(str(skip))}" for skip in report.skipped[:LISTED_PROBLEMS])


def _show(
    samples: Samples, indices: Sequence[int], tokenizer: PreTrainedTokenizerFast, *, names_dataset: bool = False
) -> Iterator[str]:
    for index in indices[:_SAMPLES_SHOWN]:
        dataset, row = samples.origin(index)
        origin = f"{printable(dataset)} row {row}" if names_dataset else f"row {row}"
        yield f"-- {origin}, {samples.lengths[index]:,} tokens, labelled between ⟦ and ⟧"
        yield show_sample(samples[index], tokenizer)


def _describe_lengths(packs: Packs, capacity: int | None) -> Iterator[str]:
    lengths = packs.samples.lengths
    median = int(np.median(lengths))
    yield f"{counted(len(lengths), 'sample')}, {lengths.sum():,} tokens; median {median:,}, longest {lengths.max():,}."
    # The histogram has one bin for each power of two.
    counts = np.bincount(np.ceil(np.log2(lengths)).astype(int))
    for power in range(int(np.flatnonzero(counts)[0]), len(counts)):
        bar = "█" * math.ceil(40 * counts[power] / counts.max())
        yield f"  up to {2**power:>9,} {counts[power]:>10,} {bar}".rstrip()
    if capacity:
        fill = packs.lengths.clip(max=capacity).mean() / capacity
        longer = int((packs.lengths > capacity).sum())
        yield f"{counted(len(packs), 'pack')} of up to {capacity:,} tokens, {fill:.1%} full."
        if longer:
            yield f"The limit is exceeded in {counted(longer, 'pack')}, the longest of {packs.lengths.max():,} tokens."
    else:
        yield "Packing is off, so each sample is a pack of its own."


def _describe_training(
    train: Packs, options: Options, description: ModelDescription, support: Support | None, cluster: Cluster
) -> Iterator[str]:
    """Describe the steps, their load, and what sharing prefixes saves. `support` is None for a refused model."""
    group_size = options.parallel.sequence_parallel_size
    vision = description.tokenisation.vision
    groups = cluster.ranks // group_size
    sampler = training_sampler(train.lengths, options.trainer, groups, shuffles=options.shuffles)
    yield "== Steps =="
    yield from _describe_steps(sampler, options.trainer, group_size, is_streamed=options.data.streaming)

    shares_prefixes = support.shares_prefixes if support else options.parallel.share_prefixes
    if support and sampler.steps_per_epoch:
        config = description.config
        parallel = options.parallel
        dtype = compute_dtype(options)
        expert_size = options.sharding.expert_parallel_size
        planner = planner_for(
            config,
            parallel,
            is_shardable=support.is_shardable,
            expert_parallel_size=expert_size,
            teacher=support.teacher,
        )
        builder = ShardBuilder(planner=planner, vision=vision, shares_prefixes=shares_prefixes)
        balancer = balancer_for(config, parallel, support, cluster, dtype, expert_parallel_size=expert_size)
        dealer = Dealer(builder=builder, balancer=balancer)
        rings = rings_for(
            config,
            parallel,
            cluster,
            dtype,
            is_shardable=support.is_shardable,
            expert_parallel_size=expert_size,
            teacher=support.teacher,
        )
        yield from _describe_load(Busy.of(train, sampler, dealer, rings), cluster)
    if shares_prefixes and "group_by_prefix" not in STAGES[options.run.stage].refused_options:
        yield from _describe_grouping(train, options.data, description.tokenisation)


def _describe_steps(
    sampler: StepSampler, trainer: TrainerOptions, group_size: int, *, is_streamed: bool
) -> Iterator[str]:
    ranks = sampler.groups * group_size
    total = sampler.total_steps(trainer)
    yield (
        f"On {counted(ranks, 'rank')}, packs a step: {sampler.packs_per_step} "
        f"(batch {sampler.batch_size} x accumulation {sampler.accumulation} x {counted(sampler.groups, 'group')})."
    )
    if is_streamed:
        in_all = f"{total:,} in all" if trainer.max_steps > 0 else "and `train` needs max_steps"
        yield f"{len(sampler.lengths) / sampler.packs_per_step:,.1f} steps from this buffer, {in_all}."
    else:
        yield f"{counted(sampler.steps_per_epoch, 'step')} an epoch, {total:,} in all."
    yield "Set NPROC_PER_NODE and NNODES to count for another job size."


def _describe_load(busy: Busy, cluster: Cluster) -> Iterator[str]:
    tally = busy.as_run
    trained = tally.trained_tokens
    computed = tally.tokens_by_width.total()
    yield f"\n== Load in the first {counted(tally.steps, 'step')}, counted for {cluster.ranks} x {cluster.card.name} =="
    yield f"{trained:,} tokens are trained, and {computed:,} computed ({trained / computed:.2f}x)."
    yield "  ranks for a sample  computed tokens"
    for width, tokens in sorted(tally.tokens_by_width.items()):
        yield f"  {width:>18,}  {tokens / computed:>15.1%}"
    yield (
        f"The fullest rank holds {tally.most_tokens:,} tokens. "
        f"Micro-batches a step: {tally.micro_batches / tally.steps:,.3g}."
    )
    yield busy.sentence()


def _describe_grouping(packs: Packs, options: DataOptions, tokenisation: Tokenisation) -> Iterator[str]:
    grouped = packs
    if not options.group_by_prefix:
        grouped = Packs.grouped(packs.samples, options.cutoff_len, tokenisation.vision, tokenisation.state_cost)
    apart = packs.samples.lengths.sum()
    together = grouped.lengths.sum()
    verb = "saves" if options.group_by_prefix else "would save"
    yield "\n== Common starts =="
    yield (
        f"group_by_prefix: true {verb} {1 - together / apart:.0%}: the samples' {apart:,} tokens become "
        f"{together:,}, in {counted(len(grouped), 'pack')}."
    )
