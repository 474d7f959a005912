"""The haystacks as one evaluation of the real trainer, so that they are sharded like training."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from transformers import PreTrainedConfig

from llamafactory_sp.config.limits import MAX_TOKENS
from llamafactory_sp.config.options import DataOptions, ExportOptions, Options
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError
from llamafactory_sp.families import decoder_of
from llamafactory_sp.models.loading.description import describe_model
from llamafactory_sp.tools.needle.haystacks import Grid, Haystacks
from llamafactory_sp.tools.needle.report import Results, Trial, check_writable
from llamafactory_sp.training.estimate.hardware import GIB, Cluster
from llamafactory_sp.training.reporting.out_of_memory import advising_on_memory
from llamafactory_sp.training.run import build_trainer, job
from llamafactory_sp.training.setup.arguments import compute_dtype
from llamafactory_sp.training.setup.layout import lay_out
from llamafactory_sp.training.stages import STAGES

logger = logging.getLogger(__name__)

_SAVED_WEIGHTS = {"adapter_config.json": "adapter_name_or_path", "config.json": "model_name_or_path"}
_LEAST_HIDDEN_STATES = 4
"""Any layer holds this many at once: its input, the normalised input, its output, and the sum."""


def needle(options: Options, grid: Grid, haystack: Path | None, path: Path) -> None:
    """All ranks call this together."""
    given = options
    with tempfile.TemporaryDirectory() as folder, job(options := _for_scoring(options, folder)) as world:
        with world.together():
            if world.rank == 0:
                check_writable(path)
                _point_out_trained_weights(given)
            description = describe_model(options, STAGES[options.run.stage])
            _check_length(max(grid.lengths), description.config, options, world)
            haystacks = Haystacks(grid, description.tokenisation, haystack, options.trainer.seed)
        layout, data = lay_out(description, options, world), PreparedData(None, Packs.one_sample_each(haystacks), [])
        with advising_on_memory(options, layout, data, []):
            trainer = build_trainer(data, options, layout, None)
        with advising_on_memory(options, layout, data, trainer.shards_in_work):
            totals = trainer.score()
        trials = []
        for index in range(len(haystacks.lengths)):
            own = totals[haystacks.origin(index)[0]]
            tokens, probability = int(own.tokens.sum()), float(np.exp(-own.losses.sum()))
            trials.append(Trial(haystacks.answer(index), tokens, own.hits, probability))
        with world.together():
            if world.rank == 0:
                results = Results(options.model.model_name_or_path, options.lora.adapter_name_or_path, grid, trials)
                print(*results.lines(), sep="\n", flush=True)
                logger.info("The scores are in %s, and the heat map in %s.", *results.write(path))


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
    """Nothing is trained, none of the config's data is read, and the loss is the plain cross-entropy."""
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
    of_format = ("template", "cutoff_len", "default_system", "enable_thinking")
    return replace(
        options,
        trainer=trainer,
        run=replace(options.run, stage="sft") if STAGES[options.run.stage].takes_pairs else options.run,
        data=DataOptions(eval_dataset=("haystacks",), **{name: getattr(options.data, name) for name in of_format}),
        model=replace(options.model, moe_aux_loss_coef=0.0, train_from_scratch=False),
        export=ExportOptions(),
    )


def _point_out_trained_weights(options: Options) -> None:
    folder, scored = options.trainer.folder, (options.model.model_name_or_path, *options.lora.adapter_name_or_path)
    if not options.trainer.output_dir or any(
        Path(one).expanduser().resolve().is_relative_to(folder.resolve()) for one in scored
    ):
        return
    for file, option in _SAVED_WEIGHTS.items():
        if (folder / file).exists():
            logger.warning("This scores the model before training. For the trained one, add %s=%s.", option, folder)
            return
