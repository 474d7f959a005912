"""One run, from the options to the saved model. Everything that can be refused is refused before weights load."""

import logging
import os
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from llamafactory_sp.config.files import read_config
from llamafactory_sp.config.options import Options
from llamafactory_sp.config.parsing import parse_options
from llamafactory_sp.config.validation import launch_problems
from llamafactory_sp.data.prepare import PreparedData, prepare_data
from llamafactory_sp.data.reading.sources import Indexable
from llamafactory_sp.data.sampler import training_sampler
from llamafactory_sp.data.templates.setup import Tokenisation
from llamafactory_sp.errors import UserError, refuse
from llamafactory_sp.models.bridge import connect
from llamafactory_sp.models.cost import head_width, planner_for
from llamafactory_sp.models.loading import load_weights
from llamafactory_sp.models.support import check_model
from llamafactory_sp.sharding.world import join_world
from llamafactory_sp.training.arguments import attention_settings, training_arguments
from llamafactory_sp.training.console import set_up_logging, show_sample
from llamafactory_sp.training.log_file import LogFile
from llamafactory_sp.training.output_folder import checkpoint_to_resume, claim_folder, output_folder, write_skipped
from llamafactory_sp.training.preparation import data_warnings, describe_model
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
    with world.together():
        refuse(launch_problems(options, world.size))
        arguments = training_arguments(options, world)
        config, tokenisation = describe_model(options)
        tokenizer = tokenisation.tokenizer
        check_model(config, options, len(tokenizer))
        attention = attention_settings(options, arguments, world, head_width(config))
        resumed = checkpoint_to_resume(options)
    group = world.form_groups(options.parallel.sequence_parallel_size)

    data = prepare_data(options, tokenisation, world, in_memory)
    with world.together():
        _check_splits(data, options, group.count)
        if world.rank == 0:
            write_skipped(output_folder(options), data.datasets)
            _introduce(data, tokenizer)

    with world.together():
        set_seed(arguments.seed)  # new weights must be the same on every rank
        dtype = torch.bfloat16 if options.run.pure_bf16 else torch.float32
        model = load_weights(config, options.model, dtype, len(tokenizer))
        _add_stop_tokens(model, tokenisation)
        connect(model)
    with world.together():
        if arguments.do_train and arguments.should_save:
            claim_folder(output_folder(options), resumed)

    trainer = ShardTrainer(
        options=options,
        layout=Layout(world=world, group=group, planner=planner_for(config, options.parallel), attention=attention),
        model=model,
        args=arguments,
        train_dataset=data.train,
        eval_dataset=data.eval,
        processing_class=tokenizer,
        callbacks=[LogFile()],
    )
    metrics = train_and_record(trainer, resumed) if arguments.do_train else {}
    if arguments.do_eval:
        metrics |= evaluate_and_record(trainer)
    report_closing(trainer, data)
    return metrics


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


def _add_stop_tokens(model: Any, tokenisation: Tokenisation) -> None:
    tokenizer, _, chat_format = tokenisation
    known = model.generation_config.eos_token_id
    stop_ids = [known] if isinstance(known, int) else list(known or ())
    trained = tokenizer.convert_tokens_to_ids(list(chat_format.stop_tokens)) if chat_format else []
    if new := [token for token in trained if token not in stop_ids]:
        model.generation_config.eos_token_id = new + stop_ids
