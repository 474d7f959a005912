"""Leaving a merged model beside an adapter that vLLM cannot load.

It comes last, when the adapter and the results are saved. So whatever stops it only earns a warning.
"""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from peft import PeftModel

from llamafactory_sp.config.options import Options
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError, first_line
from llamafactory_sp.models.anatomy import Model
from llamafactory_sp.models.loading.dequantising import dequantised_format, stored_quantisation
from llamafactory_sp.models.saving.merging import Merger, why_vllm_refuses
from llamafactory_sp.models.saving.trial_save import check_room
from llamafactory_sp.models.saving.writer import ModelWriter
from llamafactory_sp.training.checkpoints.output_folder import MERGED, MERGED_DRAFT, shelve
from llamafactory_sp.training.checkpoints.weights_out import split_by_layers, write_parts
from llamafactory_sp.training.checkpoints.writing import explain_write_failure
from llamafactory_sp.training.engines.prepared import PreparedModel
from llamafactory_sp.training.setup.layout import Layout

logger = logging.getLogger(__name__)

_PART_BYTES = 2**30
"""A rank holds about this much of the base at a time, or one layer if that is larger."""


def save_merged_model(prepared: PreparedModel, options: Options, layout: Layout) -> None:
    """Write the merged model if the run calls for one, and retire an earlier run's. All ranks call this together."""
    folder = options.trainer.folder / MERGED
    is_writer = layout.arguments.should_save
    is_own_base = folder.resolve() == Path(options.model.model_name_or_path).resolve()
    if _announce(prepared.model, options.lora.save_merged_model):
        try:
            if is_own_base:
                raise UserError(f"{folder} is this run's own base model.")
            _write(prepared, options, layout, folder)
            logger.info("The merged model is in %s.", folder)
            return
        except UserError as error:
            logger.warning(
                "No merged model was saved: %s\nThe adapter is whole. To merge it, run: llamafactory-sp export "
                "model_name_or_path=%s adapter_name_or_path=%s export_dir=FOLDER",
                error,
                options.model.model_name_or_path,
                ",".join([*options.lora.adapters_to_merge, str(folder.parent)]),
            )
            if is_writer:
                shutil.rmtree(folder.with_name(MERGED_DRAFT), ignore_errors=True)
    if is_writer and folder.exists() and not is_own_base:
        logger.warning("Moved the merged model of an earlier run to %s.", shelve(folder.parent, [folder]))


def _announce(model: Model, is_asked_for: bool | None) -> bool:
    """Return whether a merged model is due, and say why if the user did not ask for it."""
    if not isinstance(model, PeftModel):
        return False
    if is_asked_for is not None:
        return is_asked_for
    reason = why_vllm_refuses(model)
    if reason:
        logger.info("vLLM cannot load this adapter, as %s. So it is also saved merged into its base.", reason)
    return bool(reason)


def _write(prepared: PreparedModel, options: Options, layout: Layout, folder: Path) -> None:
    world = layout.world
    config = layout.description.config
    draft = folder.with_name(MERGED_DRAFT)
    if stored_quantisation(config) and not dequantised_format(config):
        raise UserError("the base is stored quantised, so `export` needs its 16-bit copy.")
    writer = None
    with _failing_together(draft, world), layout.engine.loading_whole(layout.arguments):
        merger = Merger(cast(PeftModel, prepared.model), options.model)
        if layout.arguments.should_save:
            shutil.rmtree(draft, ignore_errors=True)
            writer = ModelWriter(merger.plain, config, layout.description.tokenisation.to_save(), options)
            weights = writer.form.downcast(merger.plain, dict(merger.plain.named_parameters()))
            check_room(draft, sum(tensor.nbytes for tensor in (*weights.values(), *writer.carried_over.values())))

    parts = split_by_layers(merger.sources, layout.engine, _PART_BYTES)
    with layout.engine.between_passes(prepared):
        write_parts(
            merger.plain, parts, writer, draft, layout, is_final=True, convert=merger.merge, guard=_failing_together
        )
    with _failing_together(draft, world):
        if writer:
            writer.write_processing(draft)
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)


@contextmanager
def _failing_together(folder: Path, world: World) -> Iterator[None]:
    """Turn any rank's failure into a UserError on all of them. The block must not wait for another rank."""
    with world.together():
        try:
            yield
        except Exception as error:  # each library has its own, and none of them should fail a finished run
            raise UserError(explain_write_failure(error, folder) or first_line(error)) from None
