"""One run, from the options to the saved model. What can be told without the weights is refused before they load."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from llamafactory_sp.config.files import read_config
from llamafactory_sp.config.options import Options
from llamafactory_sp.config.validation import launch_problems, metric_problems
from llamafactory_sp.data.prepare import PreparedData, prepare_data
from llamafactory_sp.data.reading.sources import Indexable
from llamafactory_sp.data.stream.dealing import Stream
from llamafactory_sp.data.stream.steps import Start
from llamafactory_sp.distributed.heartbeat import heartbeat
from llamafactory_sp.distributed.joining import join_world
from llamafactory_sp.distributed.mesh import timeout_of_new_groups
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError, refuse
from llamafactory_sp.models.checks.teacher import fit_to_teacher
from llamafactory_sp.models.loading.description import describe_model
from llamafactory_sp.training.building import build_loop
from llamafactory_sp.training.checkpoints.base import identify_base
from llamafactory_sp.training.checkpoints.formats.changed_rows import upgraded_record
from llamafactory_sp.training.checkpoints.formats.indexers import with_indexers_of, with_towers_of
from llamafactory_sp.training.checkpoints.formats.packs import with_packing_of
from llamafactory_sp.training.checkpoints.formats.trained_weights import with_experts_of, with_targets_of
from llamafactory_sp.training.checkpoints.identity import check_resumable, first_day, identify, stream_start
from llamafactory_sp.training.checkpoints.lock import holding_folder
from llamafactory_sp.training.checkpoints.record import RunIdentity
from llamafactory_sp.training.checkpoints.resuming import checkpoint_to_resume
from llamafactory_sp.training.engines.choice import engines_reset_afterwards
from llamafactory_sp.training.estimate.fitting import fit_into_memory
from llamafactory_sp.training.options import parse_options
from llamafactory_sp.training.reporting.console import rank_log, set_up_logging
from llamafactory_sp.training.reporting.noise import quiet_libraries
from llamafactory_sp.training.reporting.out_of_memory import advising_on_memory
from llamafactory_sp.training.reporting.summary import introduce
from llamafactory_sp.training.results import conclude, evaluate_and_record, train_and_record
from llamafactory_sp.training.setup.assembly import check_named_modules, check_stored_experts
from llamafactory_sp.training.setup.check_arguments import check_schedule
from llamafactory_sp.training.setup.layout import Layout, lay_out
from llamafactory_sp.training.stages import STAGES

logger = logging.getLogger(__name__)


def train(
    options: Mapping[str, Any] | str | os.PathLike[str],
    *,
    train_dataset: Indexable | None = None,
    eval_dataset: Indexable | None = None,
    callbacks: Sequence[TrainerCallback] = (),
) -> dict[str, float]:
    """Train and evaluate as `llamafactory-sp train` does, and return the metrics of all_results.json.

    `options` is a mapping, or the path of a config file. The datasets take the place of the `dataset` and
    `eval_dataset` options: each is a `datasets.Dataset` or any indexable of conversations or of rows with `input_ids`.
    `callbacks` get transformers' usual events, and can stop, save or evaluate through `control`, from any one rank.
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
        is_indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not is_indexable or isinstance(dataset, str | Mapping):
            raise UserError(f"{split}_dataset must be a sequence of rows, not a {type(dataset).__name__}.")
        raw[option] = f"{split}_dataset"
        in_memory[split] = dataset
    _check_callbacks(callbacks)
    return run(parse_options(raw), in_memory, callbacks)


def run(
    options: Options, in_memory: Mapping[str, Indexable] | None = None, callbacks: Sequence[TrainerCallback] = ()
) -> dict[str, float]:
    stage = STAGES[options.run.stage]
    folder = options.trainer.folder
    with job(options) as world, ExitStack() as stack:
        logger.info("Reading the config and the tokenizer of %s.", options.model.model_name_or_path)
        with world.together():
            description = describe_model(options.model, options.data, options.lora, stage)
            description = fit_to_teacher(description, options)
            stage.check(options, description)
        stack.enter_context(holding_folder(folder, world))
        resumed = checkpoint_to_resume(options, world)
        options = with_experts_of(resumed, options, description.config)
        tokenisation = description.tokenisation._replace(day=first_day(resumed, world))

        logger.info("Checking the model, the options and the kernels.")
        layout = lay_out(description._replace(tokenisation=tokenisation), options, world)
        layout = with_indexers_of(resumed, layout)
        check_named_modules(with_targets_of(resumed, options, description.config), layout)
        check_stored_experts(options, layout)

        logger.info("Preparing the data.")
        data = prepare_data(options, with_packing_of(resumed, layout), world, in_memory)
        with world.together():
            _check_splits(data, options, layout)
        identity = stack.enter_context(_training_data_in_place(data, options, layout, resumed, in_memory or {}))
        with world.together():
            if world.rank == 0:
                introduce(data, tokenisation, folder)
        options = with_targets_of(resumed, options, description.config)
        options = with_towers_of(resumed, options, description.config)
        options, layout, estimated_job = fit_into_memory(options, layout, data, resumed)
        if identity:  # last of the checks, as it may have to download the weights
            identity = identity._replace(weights=identify_base(options, resumed, identity.base, world))

        with advising_on_memory(options, layout, data, []):
            loop = build_loop(data, options, layout, resumed, identity=identity, callbacks=callbacks)
        loop.reporter.throughput.job = estimated_job
        metrics: dict[str, float] = {}
        with advising_on_memory(options, layout, data, loop.feeder.shards_in_work):
            if options.trainer.do_train:
                metrics |= train_and_record(loop, data, options)
            if options.trainer.evaluates:
                metrics |= evaluate_and_record(loop, folder)
        conclude(loop, data, options)
        return metrics


@contextmanager
def job(options: Options) -> Iterator[World]:
    """Join the launched ranks, and set the process up for a run until the block ends."""
    trainer = options.trainer
    timeout = timedelta(seconds=trainer.ddp_timeout)
    world = join_world(use_cpu=trainer.use_cpu, timeout=timeout, carries_host_tensors=bool(trainer.fsdp))
    with (
        rank_log(options.run.log_dir, world),
        quiet_libraries(shows_bars=not trainer.disable_tqdm),
        heartbeat(world),
        timeout_of_new_groups(timeout),
        engines_reset_afterwards(),
    ):
        with world.together():
            refuse(launch_problems(options, world.size))
        yield world


def _check_callbacks(callbacks: object) -> None:
    if not isinstance(callbacks, list | tuple):
        raise UserError(f"callbacks must be a list of TrainerCallbacks, not a {type(callbacks).__name__}.")
    for callback in callbacks:
        kind = callback if isinstance(callback, type) else type(callback)
        if not issubclass(kind, TrainerCallback):
            raise UserError(f"callbacks holds a {kind.__name__}. Derive it from transformers.TrainerCallback.")


@contextmanager
def _training_data_in_place(
    data: PreparedData, options: Options, layout: Layout, resumed: Path | None, in_memory: Mapping[str, Indexable]
) -> Iterator[RunIdentity | None]:
    """Yield what a checkpoint records of this run, or None if it only evaluates. A stream is read meanwhile."""
    if not (data.train and options.trainer.do_train):
        yield None
        return
    identity = identify(data.train, options, layout)
    ignore_data = options.trainer.ignore_data_skip
    start = Start()
    if resumed:
        saved = upgraded_record(resumed, identity, data, options, layout, in_memory)
        with layout.world.together():
            check_resumable(resumed, saved.run, identity, layout, ignore_data=ignore_data)
        if isinstance(data.train, Stream):
            start = stream_start(resumed, saved, identity, ignore_data=ignore_data)
    with ExitStack() as stack:
        if isinstance(data.train, Stream):
            stack.enter_context(data.train.reading(start, layout.sampler(data.train, "train"), layout.dealer))
        yield identity


def _check_splits(data: PreparedData, options: Options, layout: Layout) -> None:
    if options.trainer.evaluates and data.eval is None:
        raise UserError(
            f"Evaluation is on, but {options.data.tokenized_path} holds no evaluation samples. Turn it off."
        )
    refuse(metric_problems(options, data.eval.datasets if data.eval else ()))
    if not options.trainer.do_train:
        return
    if data.train is None:
        raise UserError("dataset is missing. Give a name from dataset_info.json, or the path of a file.")
    sampler = layout.sampler(data.train, "train")
    if not isinstance(data.train, Stream) and sampler.steps_per_epoch == 0:
        raise UserError(
            f"dataloader_drop_last leaves no step, as {len(data.train)} packs do not fill one of "
            f"{sampler.packs_per_step}. Remove it, or lower the batch size."
        )
    check_schedule(layout.arguments, sampler.total_steps(layout.arguments))  # now that its length is known
