"""Score the haystacks as one evaluation of the real training code, so that they are sharded as in training."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from transformers import PreTrainedConfig

from llamafactory_sp.config.limits import MAX_TOKENS
from llamafactory_sp.config.options import DataOptions, ExportOptions, LoraOptions, ModelOptions, Options
from llamafactory_sp.config.trainer import TrainerOptions
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.devices.hardware import GIB, Cluster
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError
from llamafactory_sp.families import decoder_of
from llamafactory_sp.models.loading.description import describe_model
from llamafactory_sp.tools.needle.haystacks import Grid, Haystacks
from llamafactory_sp.tools.needle.report import Results, Trial, check_writable
from llamafactory_sp.training.building import build_loop
from llamafactory_sp.training.reporting.out_of_memory import advising_on_memory
from llamafactory_sp.training.run import job
from llamafactory_sp.training.setup.arguments import compute_dtype
from llamafactory_sp.training.setup.layout import lay_out
from llamafactory_sp.training.stages import STAGES

logger = logging.getLogger(__name__)

_SAVED_WEIGHTS = {"adapter_config.json": "adapter_name_or_path", "config.json": "model_name_or_path"}
_LEAST_HIDDEN_STATES = 4
"""Any layer holds this many at once: its input, the normalised input, its output, and the sum."""


def needle(options: Options, grid: Grid, haystack: Path | None, path: Path) -> None:
    """Score the model on the grid, and write the results to `path`. All ranks call this together."""
    with tempfile.TemporaryDirectory() as folder:
        scoring_options = _for_scoring(options, folder)
        with job(scoring_options) as world:
            with world.together():
                if world.rank == 0:
                    check_writable(path)
                    _point_out_trained_weights(options.model, options.lora, options.trainer)
            trials = _score(scoring_options, grid, haystack, world)
            with world.together():
                if world.rank == 0:
                    results = Results(options.model.model_name_or_path, options.lora.adapter_name_or_path, grid, trials)
                    print(*results.lines(), sep="\n", flush=True)
                    logger.info("The scores are in %s, and the heat map in %s.", *results.write(path))


def _score(options: Options, grid: Grid, haystack: Path | None, world: World) -> list[Trial]:
    with world.together():
        description = describe_model(options.model, options.data, options.lora, STAGES[options.run.stage])
        _check_length(max(grid.lengths), description.config, options, world)
        haystacks = Haystacks(grid, description.tokenisation, haystack, options.trainer.seed)
    layout = lay_out(description, options, world)
    data = PreparedData(None, Packs.one_sample_each(haystacks), [])
    with advising_on_memory(options, layout, data, []):
        loop = build_loop(data, options, layout)
    with advising_on_memory(options, layout, data, loop.feeder.shards_in_work):
        totals_by_dataset = loop.evaluator.totals_by_dataset()

    trials = []
    for index in range(len(haystacks.lengths)):
        dataset, _ = haystacks.origin(index)
        totals = totals_by_dataset[dataset]
        probability = float(np.exp(-totals.losses.sum()))
        trials.append(Trial(haystacks.answer(index), int(totals.tokens.sum()), totals.hits, probability))
    return trials


def _check_length(length: int, config: PreTrainedConfig, options: Options, world: World) -> None:
    """Refuse a length that cannot be scored, before minutes go into building its text."""
    decoder = decoder_of(config)
    if decoder.has_learned_positions and length > decoder.text.max_position_embeddings:
        raise UserError(
            f"The model has learned {decoder.text.max_position_embeddings} positions, and cannot go further. "
            "Lower --lengths."
        )
    if length > MAX_TOKENS:
        raise UserError(
            f"A length of {length:,} is more than the limit of {MAX_TOKENS:,} tokens. Lower --lengths, or cutoff_len."
        )
    size = options.parallel.sequence_parallel_size
    token_bytes = _LEAST_HIDDEN_STATES * decoder.text.hidden_size * compute_dtype(options).itemsize
    least_gib = length / size * token_bytes / GIB
    available_gib = Cluster.here(world).card.gib
    if least_gib > available_gib:
        raise UserError(
            f"A length of {length:,} cannot fit: at sequence_parallel_size={size}, a layer's activations take at least "
            f"{least_gib:,.1f} GiB on each rank, which has {available_gib:,.1f}. Lower --lengths, or use more ranks."
        )


def _for_scoring(options: Options, folder: str) -> Options:
    """Return options that train nothing, read none of the config's data, and use the plain cross-entropy."""
    trainer = replace(
        options.trainer,
        output_dir=folder,
        do_train=False,
        do_eval=True,
        per_device_eval_batch_size=1,
        label_smoothing_factor=0.0,
        load_best_model_at_end=False,
        report_to="none",
        push_to_hub=False,
    )
    run = options.run
    if STAGES[run.stage].takes_pairs:
        run = replace(run, stage="sft")
    data = DataOptions(
        eval_dataset=("haystacks",),
        template=options.data.template,
        cutoff_len=options.data.cutoff_len,
        default_system=options.data.default_system,
        enable_thinking=options.data.enable_thinking,
    )
    return replace(
        options,
        trainer=trainer,
        run=run,
        data=data,
        parallel=replace(options.parallel, balance_across_groups=False),  # a group's totals are those of one haystack
        model=replace(options.model, moe_aux_loss_coef=0.0, train_from_scratch=False),
        export=ExportOptions(),
    )


def _point_out_trained_weights(model: ModelOptions, lora: LoraOptions, trainer: TrainerOptions) -> None:
    """Warn if `output_dir` holds trained weights that are not the ones being scored."""
    if not trainer.output_dir:
        return
    folder = trainer.folder
    for scored in (model.model_name_or_path, *lora.adapter_name_or_path):
        if Path(scored).expanduser().resolve().is_relative_to(folder.resolve()):
            return
    for file, option in _SAVED_WEIGHTS.items():
        if (folder / file).exists():
            logger.warning("This scores the model before training. For the trained one, add %s=%s.", option, folder)
            return
