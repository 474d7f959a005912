"""Score the haystacks as `score` does rows, so that they are sharded as in training."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedConfig

from llamafactory_sp.config.limits import MAX_TOKENS
from llamafactory_sp.config.options import DataOptions, DistillationOptions, Options
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.devices.hardware import GIB, Cluster
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError
from llamafactory_sp.families import decoder_of
from llamafactory_sp.models.loading.description import describe_model
from llamafactory_sp.tools.needle.haystacks import Grid, Haystacks
from llamafactory_sp.tools.needle.report import Results, Trial, check_writable
from llamafactory_sp.tools.score.model import NO_DATA, load_for_scoring, point_out_trained_weights, scoring_job
from llamafactory_sp.training.evaluation import score_shard
from llamafactory_sp.training.feeding import Feeder
from llamafactory_sp.training.reporting.out_of_memory import advising_on_memory
from llamafactory_sp.training.reporting.progress import progress_bar
from llamafactory_sp.training.setup.arguments import compute_dtype
from llamafactory_sp.training.setup.layout import lay_out
from llamafactory_sp.training.stages import STAGES
from llamafactory_sp.training.stages.stage import Objective

logger = logging.getLogger(__name__)

_LEAST_HIDDEN_STATES = 4
"""Any layer holds this many at once: its input, the normalised input, its output, and the sum."""


def needle(options: Options, grid: Grid, haystack: Path | None, path: Path) -> None:
    """Score the model on the grid, and write the results to `path`. All ranks call this together."""
    with scoring_job(_without_data(options)) as (scoring_options, world):
        with world.together():
            if world.rank == 0:
                check_writable(path)
                point_out_trained_weights(options)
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
    loader = layout.loader(Packs.one_sample_each(haystacks), "eval")
    feeder = Feeder(world)
    objective = Objective()
    own_totals = np.zeros((len(haystacks.lengths), 3))  # each haystack's tokens, hits and summed loss
    with advising_on_memory(options, layout, NO_DATA, feeder.shards_in_work):
        prepared = load_for_scoring(options, layout, objective)
        with progress_bar("Scoring", len(loader), layout.arguments) as bar:
            for loaded in loader:
                (shard,) = feeder.agree_on([loaded])
                labels = score_shard(shard, prepared, objective, layout).labels()
                haystack_of_label = np.array(shard.members, int)[labels.sequences]
                by_label = np.column_stack([np.ones(len(labels.hits)), labels.hits, labels.figures["loss"]])
                np.add.at(own_totals, haystack_of_label, by_label)
                bar.update()

    trials = []
    for index, (tokens, hits, loss) in enumerate(world.add_up(torch.from_numpy(own_totals)).tolist()):
        trials.append(Trial(haystacks.answer(index), int(tokens), int(hits), float(np.exp(-loss))))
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


def _without_data(options: Options) -> Options:
    """Return the options with only those about data that also shape a haystack, and without a teacher."""
    data = DataOptions(
        template=options.data.template,
        cutoff_len=options.data.cutoff_len,
        default_system=options.data.default_system,
        enable_thinking=options.data.enable_thinking,
    )
    return replace(options, data=data, distillation=DistillationOptions())
