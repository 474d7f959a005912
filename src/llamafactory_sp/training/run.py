"""One run, from the options to the saved model. Everything that can be refused is refused before weights load."""

import logging
import os
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from llamafactory_sp.config.files import read_config
from llamafactory_sp.config.options import Options
from llamafactory_sp.config.parsing import parse_options
from llamafactory_sp.config.validation import launch_problems
from llamafactory_sp.data.fingerprint import full_fingerprint
from llamafactory_sp.data.packing import Packs
from llamafactory_sp.data.prepare import PreparedData, prepare_data
from llamafactory_sp.data.reading.sources import Indexable
from llamafactory_sp.data.sampler import training_sampler
from llamafactory_sp.errors import UserError, refuse
from llamafactory_sp.models.bridge import connect
from llamafactory_sp.models.cost import head_width, planner_for
from llamafactory_sp.models.support import check_model
from llamafactory_sp.sharding.heartbeat import heartbeat
from llamafactory_sp.sharding.world import World, join_world
from llamafactory_sp.training.arguments import attention_settings, training_arguments
from llamafactory_sp.training.assembly import assemble_model
from llamafactory_sp.training.checkpoints.record import RunIdentity
from llamafactory_sp.training.checkpoints.resuming import check_resumable, checkpoint_to_resume
from llamafactory_sp.training.console import rank_log, set_up_logging, show_sample
from llamafactory_sp.training.engines.choice import choose_engine, engine_problems, engines_reset_afterwards
from llamafactory_sp.training.log_file import LogFile
from llamafactory_sp.training.objective import NextToken
from llamafactory_sp.training.output_folder import claim_folder, is_folder_shared, output_folder, write_skipped
from llamafactory_sp.training.preparation import ModelDescription, data_warnings, describe_model
from llamafactory_sp.training.results import evaluate_and_record, report_closing, train_and_record
from llamafactory_sp.training.trainer import Layout, ShardTrainer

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
    world = join_world(use_cpu=options.trainer["use_cpu"], timeout=timedelta(seconds=options.trainer["ddp_timeout"]))
    with rank_log(options.run.log_dir, world), heartbeat(world), engines_reset_afterwards():
        with world.together():
            refuse(launch_problems(options, world.size))
        arguments, description, layout = lay_out(options, world)
        resumed = checkpoint_to_resume(options, world)
        tokenizer, folder = description.tokenisation.tokenizer, output_folder(options)

        data = prepare_data(options, description.tokenisation, world, in_memory)
        with world.together():
            _check_splits(data, options, layout.group.count)
        identity = _identity(data.train, options, layout) if data.train and arguments.do_train else None
        with world.together():
            if identity and resumed:
                check_resumable(resumed, identity, ignore_data=arguments.ignore_data_skip)
            if world.rank == 0:
                write_skipped(folder, data.datasets)
                _introduce(data, tokenizer)

        with world.together():
            model = assemble_model(description, options, layout.engine, world)
            connect(model)
        with world.together():
            if arguments.do_train and arguments.should_save:
                claim_folder(folder, resumed)
        trainer = ShardTrainer(
            options=options,
            layout=layout,
            objective=NextToken(),
            model=model,
            args=arguments,
            train_dataset=data.train,
            eval_dataset=data.eval,
            processing_class=tokenizer,
            callbacks=[LogFile()],
        )
        metrics = train_and_record(trainer, identity, resumed) if identity else {}
        if arguments.do_eval:
            metrics |= evaluate_and_record(trainer)
        report_closing(trainer, data)
        return metrics


def lay_out(options: Options, world: World) -> tuple[Any, ModelDescription, Layout]:
    """The Trainer's arguments, the model without its weights, and how the ranks will share the work."""
    is_shared = is_folder_shared(output_folder(options), world)
    with world.together():
        description = describe_model(options)
        check_model(description.config, options, len(description.tokenisation.tokenizer))
    config = description.config
    with world.together():
        engine = choose_engine(options, world)
        refuse(engine_problems(engine, config, options, is_shared))
        arguments = training_arguments(options, world, engine, is_shared)
        attention = attention_settings(options, arguments, world, head_width(config))
    group = world.form_groups(options.parallel.sequence_parallel_size)
    planner = planner_for(config, options.parallel)
    return arguments, description, Layout(world=world, group=group, planner=planner, attention=attention, engine=engine)


def _identity(packs: Packs, options: Options, layout: Layout) -> RunIdentity:
    sampler = training_sampler(packs.lengths, options, layout.group.count)
    order = "the files" if sampler.seed is None else f"seed {sampler.seed}"
    return RunIdentity(
        stage=options.run.stage,
        finetuning_type=options.run.finetuning_type,
        engine=layout.engine.name,
        world_size=layout.world.size,
        rows_per_step=sampler.rows_per_step,
        data=full_fingerprint(packs, layout.world),
        order=order + (" with dataloader_drop_last" if sampler.drop_last else ""),
        has_optimizer=not options.trainer["save_only_model"],
    )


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
            sizes = f"{len(packs.samples.lengths):,} samples in {len(packs):,} rows, {packs.lengths.sum():,} tokens"
            logger.info("%s data: %s.", purpose, sizes)
    first = data.train or data.eval
    assert first is not None
    print(
        f"First sample, with its labelled part between ⟦ and ⟧:\n{show_sample(first.samples[0], tokenizer)}", flush=True
    )
