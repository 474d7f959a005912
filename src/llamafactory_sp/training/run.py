"""One run, from the options to the saved model. Everything that can be refused is refused before weights load."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from llamafactory_sp.config.files import read_config
from llamafactory_sp.config.options import Options
from llamafactory_sp.config.parsing import parse_options
from llamafactory_sp.config.validation import launch_problems
from llamafactory_sp.data.prepare import PreparedData, prepare_data
from llamafactory_sp.data.reading.sources import Indexable
from llamafactory_sp.data.sampler import training_sampler
from llamafactory_sp.errors import UserError, counted, refuse
from llamafactory_sp.sharding.heartbeat import heartbeat
from llamafactory_sp.sharding.world import World, join_world
from llamafactory_sp.training.assembly import assemble_model, connect_model
from llamafactory_sp.training.checkpoints.identity import check_resumable, identify
from llamafactory_sp.training.checkpoints.resuming import checkpoint_to_resume
from llamafactory_sp.training.console import rank_log, set_up_logging, show_sample
from llamafactory_sp.training.engines.choice import engines_reset_afterwards
from llamafactory_sp.training.layout import Layout, lay_out
from llamafactory_sp.training.log_file import LogFile
from llamafactory_sp.training.objective import NextToken, Objective
from llamafactory_sp.training.out_of_memory import advising_on_memory
from llamafactory_sp.training.output_folder import claim_folder, output_folder, write_skipped
from llamafactory_sp.training.preferences.losses import Preferences
from llamafactory_sp.training.preferences.reference import Reference, check_reference
from llamafactory_sp.training.preparation import ModelDescription, data_warnings, describe_model
from llamafactory_sp.training.results import evaluate_and_record, report_closing, train_and_record
from llamafactory_sp.training.trainer import ShardTrainer

logger = logging.getLogger(__name__)


def train(
    options: Mapping[str, Any] | str | os.PathLike[str],
    *,
    train_dataset: Indexable | None = None,
    eval_dataset: Indexable | None = None,
) -> dict[str, float]:
    """Train and evaluate as `llamafactory-sp train` does, and return the metrics of all_results.json.

    `options` is a mapping, or the path of a config file. The datasets take the place of the `dataset` and
    `eval_dataset` options: each is a `datasets.Dataset` or any indexable of conversations or of rows with `input_ids`.
    Under a launcher, every rank calls this with the same arguments. Mistakes raise `UserError` on all of them.
    """
    set_up_logging()
    raw = dict(options) if isinstance(options, Mapping) else read_config(Path(options))
    in_memory = {}
    for split, option, dataset in (("train", "dataset", train_dataset), ("eval", "eval_dataset", eval_dataset)):
        if dataset is None:
            continue
        if raw.get(option):
            raise UserError(f"Both the option {option} and the argument {split}_dataset are given. Choose one.")
        if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__") or isinstance(dataset, str | Mapping):
            raise UserError(f"{split}_dataset must be a sequence of rows, not a {type(dataset).__name__}.")
        raw[option], in_memory[split] = f"{split}_dataset", dataset
    return run(parse_options(raw), in_memory)


def run(options: Options, in_memory: Mapping[str, Indexable] | None = None) -> dict[str, float]:
    with job(options) as world:
        with world.together():
            description = describe_model(options)
            tokenizer = description.tokenisation.tokenizer
            if options.run.stage == "dpo":
                check_reference(options, description.config, tokenizer)
        layout = lay_out(description, options, world)
        resumed = checkpoint_to_resume(options, world)
        data = prepare_data(options, description.tokenisation, world, in_memory)
        with world.together():
            _check_splits(data, options, layout.group.count)
        identity = identify(data.train, options, layout) if data.train and options.trainer["do_train"] else None
        with world.together():
            if identity and resumed:
                check_resumable(resumed, identity, ignore_data=options.trainer["ignore_data_skip"])
            if world.rank == 0:
                write_skipped(output_folder(options), data.datasets)
                _introduce(data, tokenizer)

        with advising_on_memory(options, layout, []):
            trainer = build_trainer(description, data, options, layout, resumed)
        with world.together():
            if identity and layout.arguments.should_save:
                claim_folder(output_folder(options), resumed)
        with advising_on_memory(options, layout, trainer.shards_in_work):
            metrics = train_and_record(trainer, identity, resumed) if identity else {}
            if options.evaluates:
                metrics |= evaluate_and_record(trainer)
        report_closing(trainer, data)
        return metrics


@contextmanager
def job(options: Options) -> Iterator[World]:
    trainer = options.trainer
    timeout = timedelta(seconds=trainer["ddp_timeout"])
    world = join_world(use_cpu=trainer["use_cpu"], timeout=timeout, carries_host_tensors=bool(trainer["fsdp"]))
    with rank_log(options.run.log_dir, world), heartbeat(world), engines_reset_afterwards():
        with world.together():
            refuse(launch_problems(options, world.size))
        yield world


def build_trainer(
    description: ModelDescription, data: PreparedData, options: Options, layout: Layout, resumed: Path | None
) -> ShardTrainer:
    objective: Objective = NextToken()
    callbacks: list[Any] = [LogFile()]
    reference = None
    if options.run.stage == "dpo":
        used = (("train", data.train, options.trainer["do_train"]), ("eval", data.eval, options.evaluates))
        reference = Reference({split: packs for split, packs, is_used in used if packs and is_used}, options, layout)
        objective = Preferences(options.preference, layout.group, reference)
        if options.preference.needs_reference:
            reference.prepare(resumed, description.vocabulary_size)
            callbacks.append(reference)
    with layout.world.together():
        model = assemble_model(description, options, layout.engine, layout.world)
        connect_model(model, options, layout)
    trainer = ShardTrainer(
        options=options,
        layout=layout,
        objective=objective,
        model=model,
        train_dataset=data.train,
        eval_dataset=data.eval,
        processing_class=description.tokenisation.to_save(),
        callbacks=callbacks,
    )
    if reference:
        reference.trainer = trainer
    return trainer


def _check_splits(data: PreparedData, options: Options, groups: int) -> None:
    if options.evaluates and data.eval is None:
        raise UserError(
            f"Evaluation is on, but {options.data.tokenized_path} holds no evaluation samples. Turn it off."
        )
    if not options.trainer["do_train"]:
        return
    if data.train is None:
        raise UserError("dataset is missing. Give a name from dataset_info.json, or the path of a file.")
    sampler = training_sampler(data.train.lengths, options, groups)
    if sampler.steps_per_epoch == 0:
        raise UserError(
            f"dataloader_drop_last leaves no step, as {len(data.train)} rows do not fill one of "
            f"{sampler.rows_per_step}. Remove it, or lower the batch size."
        )


def _introduce(data: PreparedData, tokenizer: Any) -> None:
    for warning in data_warnings(data):
        logger.warning("%s", warning)
    for purpose, packs in (("Training", data.train), ("Evaluation", data.eval)):
        if packs is not None:
            sizes = counted(len(packs.samples.lengths), "sample"), counted(len(packs), "row")
            logger.info("%s data: %s in %s, %s tokens.", purpose, *sizes, f"{packs.lengths.sum():,}")
    first = data.train or data.eval
    assert first is not None
    print(
        f"First sample, with its labelled part between ⟦ and ⟧:\n{show_sample(first.samples[0], tokenizer)}", flush=True
    )
