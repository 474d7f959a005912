"""Loading the model and putting a loop together around it."""

import logging
from collections.abc import Sequence
from pathlib import Path

from transformers import TrainerCallback

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.training.checkpoints.formats.reference_file import read_reference
from llamafactory_sp.training.checkpoints.formats.trained_weights import token_layer_rule_of
from llamafactory_sp.training.checkpoints.loading import starting_state
from llamafactory_sp.training.checkpoints.record import RunIdentity, read_record
from llamafactory_sp.training.checkpoints.saving import Checkpointer
from llamafactory_sp.training.evaluation import Evaluator
from llamafactory_sp.training.feeding import Feeder
from llamafactory_sp.training.loop import Loop
from llamafactory_sp.training.reporting.callbacks import Callbacks
from llamafactory_sp.training.reporting.overview import show_overview
from llamafactory_sp.training.reporting.reporter import Reporter
from llamafactory_sp.training.setup.assembly import assemble_model, connect_model, tested_writer
from llamafactory_sp.training.setup.check_arguments import check_module_names
from llamafactory_sp.training.setup.layout import Layout
from llamafactory_sp.training.setup.wrapping import fit_arguments, prepare_for_evaluation, prepare_for_training
from llamafactory_sp.training.stages import STAGES

logger = logging.getLogger(__name__)


def build_loop(
    data: PreparedData,
    options: Options,
    layout: Layout,
    resumed: Path | None = None,
    *,
    identity: RunIdentity | None = None,
    callbacks: Sequence[TrainerCallback] = (),
    with_tokenizer: bool = True,
) -> Loop:
    """Return a loop whose model is loaded, wrapped, and restored from `resumed`. All ranks call this together.

    Only a loop with an `identity` can save checkpoints. Without `with_tokenizer`, the model is neither fitted to the
    tokenizer's special tokens nor saved with it.
    """
    world = layout.world
    arguments = layout.arguments
    with world.together():
        stored_reference = read_reference(resumed, options)
    objective = STAGES[options.run.stage].objective(options, layout, data, stored_reference)

    logger.info("Loading the weights of %s.", options.model.model_name_or_path)
    with world.together():
        rule = token_layer_rule_of(resumed)
        model = assemble_model(
            layout.description,
            options,
            layout.engine,
            world,
            token_layer_rule=rule,
            with_indexers=layout.support.unfreezes_indexers,
        )
        fused = connect_model(model, layout)
        fit_arguments(arguments, model, layout.support)
        check_module_names(arguments, model)
        writer = tested_writer(model, options, layout)
    show_overview(model, fused, data, options, layout)
    layout.engine.take_over(model)
    objective.connect(model)
    if arguments.should_save:
        options.trainer.folder.mkdir(parents=True, exist_ok=True)

    tokenizer = layout.description.tokenisation.to_save() if with_tokenizer else None
    train_packs = data.train if arguments.do_train else None
    state = starting_state(train_packs, layout, resumed)
    if train_packs is None:
        prepared = prepare_for_evaluation(model, layout)
    else:
        logger.info("Setting up the optimizer and %s.", layout.engine.name if world.size > 1 else "the schedule")
        if resumed:
            layout.engine.prepare_to_load(arguments, resumed, world)
        prepared = prepare_for_training(model, tokenizer, layout, state.max_steps, options.loraplus_rates)

    events = Callbacks(callbacks, prepared, tokenizer, state, world)
    reporter = Reporter(
        train_packs, model, options.run, options.trainer, options.sharding, layout, events, objective.charted
    )
    checkpointer = Checkpointer(prepared, objective, writer, options, layout, events, identity)
    if resumed:
        logger.info("Resuming from %s.", resumed)
        checkpointer.resume(resumed)
        reporter.losses.unlogged = read_record(resumed).unlogged_steps

    feeder = Feeder(world)
    evaluator = Evaluator(
        data.eval,
        prepared=prepared,
        objective=objective,
        layout=layout,
        feeder=feeder,
        callbacks=events,
        with_accuracy=options.run.compute_accuracy,
    )
    return Loop(
        prepared=prepared,
        objective=objective,
        layout=layout,
        feeder=feeder,
        evaluator=evaluator,
        checkpointer=checkpointer,
        reporter=reporter,
        callbacks=events,
        patience=options.run.early_stopping_steps,
    )
