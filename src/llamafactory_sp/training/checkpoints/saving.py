"""A run's checkpoints and its final model: what goes into them, and which are kept."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.stream.position import Progress
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import DataError, RankError, UserError
from llamafactory_sp.models.saving.writer import ModelWriter
from llamafactory_sp.training.checkpoints.damage import damage_to
from llamafactory_sp.training.checkpoints.hub import HubUploads
from llamafactory_sp.training.checkpoints.loading import load_checkpoint, load_weights_alone
from llamafactory_sp.training.checkpoints.record import (
    ARGUMENTS_FILE,
    SCALER_FILE,
    SCHEDULER_FILE,
    STATE_FILE,
    Record,
    RunIdentity,
    checkpoint_folders,
    delete_checkpoint,
    is_complete,
    read_record,
)
from llamafactory_sp.training.checkpoints.resuming import resume_hint
from llamafactory_sp.training.checkpoints.sealing import writing_checkpoint
from llamafactory_sp.training.checkpoints.weights_out import save_weights
from llamafactory_sp.training.checkpoints.writing import (
    WRITE_ERRORS,
    WriteFailure,
    explain_write_failure,
    writing_together,
)
from llamafactory_sp.training.engines.prepared import PreparedModel
from llamafactory_sp.training.reporting.callbacks import Callbacks
from llamafactory_sp.training.setup.layout import Layout
from llamafactory_sp.training.stages.stage import Objective


class Checkpointer:
    """All ranks call the methods that read or write together."""

    def __init__(
        self,
        prepared: PreparedModel,
        objective: Objective,
        writer: ModelWriter | None,
        options: Options,
        layout: Layout,
        callbacks: Callbacks,
        identity: RunIdentity | None,
    ) -> None:
        """Only the ranks that save have a `writer`, and only a run that may save checkpoints has an `identity`."""
        self._prepared = prepared
        self._objective = objective
        self._writer = writer
        self._options = options
        self._layout = layout
        self._arguments = layout.arguments
        self._callbacks = callbacks
        self._state = callbacks.state
        self._folder = options.trainer.folder
        self._record = Record(identity, []) if identity else None
        self.resumed: Path | None = None
        self.saved: Path | None = None
        """The checkpoint that was last written, or resumed from."""
        self.saved_step = 0
        self.hub: HubUploads | None = None
        if self._arguments.push_to_hub and writer and layout.world.rank == 0:
            self.hub = HubUploads(writer, self._arguments, callbacks)

    def resume(self, checkpoint: Path) -> None:
        assert self._record is not None
        load_checkpoint(self._prepared, checkpoint, self._layout, self._options.model)
        self._callbacks.restore_states()
        self._record = self._record.continuing(read_record(checkpoint))
        self.resumed = checkpoint
        self.saved = checkpoint
        self.saved_step = self._state.global_step

    def load_best_weights(self) -> None:
        world = self._layout.world
        best = world.broadcast(self._state.best_model_checkpoint)
        if best is None:
            return
        if damage := damage_to(Path(best), world):
            raise UserError(f"{damage} It is the best one. Restore it, or remove load_best_model_at_end.")
        load_weights_alone(self._prepared, Path(best), self._layout, self._options.model)

    def save(self, unlogged_steps: list[dict[str, float]], stream: Progress | None) -> None:
        """Write the checkpoint of this step, unless it exists, and delete those beyond `save_total_limit`."""
        assert self._record is not None
        step = self._state.global_step
        if step == self.saved_step:
            return
        self._check_weights()
        checkpoint = self._folder / f"checkpoint-{step}"
        record = self._record._replace(unlogged_steps=unlogged_steps, stream=stream)
        with writing_checkpoint(checkpoint, record, self._layout):
            self._write_model(checkpoint, is_final=False)
            if not self._arguments.save_only_model:
                self._write_optimizer(checkpoint)
            self._note_best_checkpoint()
            if self._arguments.should_save:
                self._callbacks.export_states()
                self._state.save_to_json(str(checkpoint / STATE_FILE))
                self._objective.save(checkpoint)
        self.saved = checkpoint
        self.saved_step = step
        if self.hub:
            self.hub.push_checkpoint(checkpoint)
        self.delete_old_checkpoints()  # by now every machine has the new one

    def save_model(self, folder: Path, *, is_final: bool) -> None:
        """Write the model alone. Only a final one is converted to `save_dtype`."""
        self._check_weights()
        self._write_model(folder, is_final=is_final)

    def _check_weights(self) -> None:
        """A finite loss can still have had an infinite gradient."""
        trained = [weight for weight in self._prepared.model.parameters() if weight.requires_grad]
        damaged = [weight for weight in trained if not self._layout.engine.local_part(weight).isfinite().all()]
        if self._layout.world.sum(len(damaged))[0] > 0:
            step = self._state.global_step
            raise UserError(f"The weights are not finite after step {step}, and were not saved. Lower learning_rate.")

    def _write_model(self, folder: Path, *, is_final: bool) -> None:
        with self._layout.engine.between_passes(self._prepared):
            save_weights(self._prepared.model, self._writer, folder, self._layout, is_final=is_final)
        with writing_together(folder, self._layout.world):
            if self._writer and self._callbacks.tokenizer is not None:
                self._writer.write_processing(folder)
                torch.save(self._arguments, folder / ARGUMENTS_FILE)

    def _write_optimizer(self, checkpoint: Path) -> None:
        prepared = self._prepared
        self._layout.engine.save_state(prepared, checkpoint, self._layout.world)
        if self._arguments.should_save:
            torch.save(prepared.scheduler.state_dict(), checkpoint / SCHEDULER_FILE)
            if prepared.accelerator.scaler is not None:
                torch.save(prepared.accelerator.scaler.state_dict(), checkpoint / SCALER_FILE)
        _write_random_state(checkpoint, self._layout.world)

    def _note_best_checkpoint(self) -> None:
        """The best step has a checkpoint only if it was saved, which may be happening now."""
        if self._state.best_global_step:
            best = self._folder / f"checkpoint-{self._state.best_global_step}"
            if best.exists():
                self._state.best_model_checkpoint = str(best)

    def delete_old_checkpoints(self) -> None:
        """Delete those beyond `save_total_limit`. The newest and the best are always kept."""
        limit = self._options.trainer.save_total_limit or 0
        if limit <= 0 or not self._arguments.should_save:
            return
        complete = [path for path in checkpoint_folders(self._folder).values() if is_complete(path)]
        best_name = Path(self._state.best_model_checkpoint or "").name
        expendable = [path for path in complete[:-1] if path.name != best_name]
        excess = max(len(complete) - limit, 0)
        for path in expendable[:excess]:
            delete_checkpoint(path)

    def explain_stop(self) -> str:
        name = f"checkpoint-{self.saved_step}"
        return f"Stopped after saving {name}. {resume_hint(self._options, name)}"

    def explain_data_error(self, error: DataError) -> UserError:
        if self.saved_step == 0:
            return UserError(str(error))
        hint = resume_hint(self._options, f"checkpoint-{self.saved_step}")
        return UserError(f"{error}\nNo step is lost. {hint}")

    @contextmanager
    def explaining_write_failures(self) -> Iterator[None]:
        """Turn a failed write in the block into a message that says what is left to resume from."""
        try:
            yield
        except WriteFailure as failure:
            raise UserError(f"{failure}{self._what_is_left()}") from None
        except WRITE_ERRORS as error:  # in a log, say, which one rank writes while the others go on
            message = explain_write_failure(error, self._folder)
            if not message:
                raise
            raise RankError(f"{message}{self._what_is_left()}") from None

    def _what_is_left(self) -> str:
        kept = [path.name for path in checkpoint_folders(self._folder).values() if is_complete(path)]
        if not kept:
            return ""
        return f" The earlier checkpoints are whole. {resume_hint(self._options, kept[-1])}"


def _write_random_state(checkpoint: Path, world: World) -> None:
    """Write the file that transformers' Trainer expects in a checkpoint. We seed each step, and never read it."""
    states = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if world.uses_gpu:
        states["cuda"] = torch.cuda.get_rng_state_all() if world.size > 1 else torch.cuda.get_rng_state()
    name = f"rng_state_{world.rank}.pth" if world.size > 1 else "rng_state.pth"
    checkpoint.mkdir(exist_ok=True)  # this machine may not yet see the folder that another has made
    torch.save(states, checkpoint / name)
