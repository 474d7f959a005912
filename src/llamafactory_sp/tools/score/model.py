"""A model that only scores: sharded as in training, but with nothing to train. `needle` uses it too."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from llamafactory_sp.config.options import ExportOptions, Options
from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.distributed.world import World
from llamafactory_sp.models.anatomy import Model
from llamafactory_sp.training.engines.prepared import PreparedModel
from llamafactory_sp.training.reporting.overview import show_overview
from llamafactory_sp.training.run import job
from llamafactory_sp.training.setup.assembly import assemble_model, connect_model
from llamafactory_sp.training.setup.layout import Layout
from llamafactory_sp.training.setup.wrapping import prepare_for_evaluation
from llamafactory_sp.training.stages import STAGES
from llamafactory_sp.training.stages.frozen import load_frozen_weights
from llamafactory_sp.training.stages.stage import Objective

logger = logging.getLogger(__name__)

NO_DATA = PreparedData(None, None, [])
_SAVED_WEIGHTS = {"adapter_config.json": "adapter_name_or_path", "config.json": "model_name_or_path"}


@contextmanager
def scoring_job(options: Options) -> Iterator[tuple[Options, World]]:
    """Join the launched ranks. Yield them with options that train nothing and leave the config's `output_dir` alone."""
    with tempfile.TemporaryDirectory() as own_folder, job(_for_scoring(options, own_folder)) as world:
        machine_folder = world.gather(own_folder)[world.rank - world.local_rank]
        yield _for_scoring(options, machine_folder), world


def _for_scoring(options: Options, folder: str) -> Options:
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
    run = replace(options.run, use_dft_loss=False)
    if STAGES[run.stage].takes_pairs:
        run = replace(run, stage="sft")
    return replace(
        options,
        trainer=trainer,
        run=run,
        data=replace(options.data, eval_dataset=("scored",)),  # it is never read, but evaluation must name some data
        model=replace(options.model, moe_aux_loss_coef=0.0, train_from_scratch=False),
        lora=replace(options.lora, create_new_adapter=False),
        export=ExportOptions(),
    )


def load_for_scoring(options: Options, layout: Layout, objective: Objective) -> PreparedModel:
    """Load the model under the config's engine, without an optimizer. All ranks call this together."""
    logger.info("Loading the weights of %s.", options.model.model_name_or_path)
    with layout.world.together():
        model = _load(options, layout)
        fused = connect_model(model, layout)
    show_overview(model, fused, NO_DATA, options, layout)
    layout.engine.take_over(model)
    objective.connect(model)
    prepared = prepare_for_evaluation(model, layout)
    prepared.set_training(False)
    return prepared


def _load(options: Options, layout: Layout) -> Model:
    """Hold the weights in the compute type, and add no new adapter, whatever `finetuning_type` would train."""
    description = layout.description
    world = layout.world
    if options.lora.adapter_name_or_path:
        return assemble_model(description, options, layout.engine, world)
    return load_frozen_weights(description.config, options, layout.engine, world, description.vocabulary_size, None)


def point_out_trained_weights(options: Options) -> None:
    """Warn if `output_dir` holds trained weights that are not the ones being scored."""
    if not options.trainer.output_dir:
        return
    folder = options.trainer.folder
    for scored in (options.model.model_name_or_path, *options.lora.adapter_name_or_path):
        if Path(scored).expanduser().resolve().is_relative_to(folder.resolve()):
            return
    # Of two names, the longer has the later step.
    checkpoints = sorted(folder.glob("checkpoint-*"), key=lambda path: (len(path.name), path.name), reverse=True)
    for saved in (folder, *checkpoints):
        for file, option in _SAVED_WEIGHTS.items():
            if (saved / file).exists():
                logger.warning("This scores the model before training. For the trained one, add %s=%s.", option, saved)
                return
