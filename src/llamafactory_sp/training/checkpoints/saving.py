"""Saving around the Trainer's own writes: marking, sealing and rotating."""

import errno
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import DataError, RankError, UserError, first_line
from llamafactory_sp.training.checkpoints import record
from llamafactory_sp.training.checkpoints.record import Record, checkpoint_folders, is_complete, seal
from llamafactory_sp.training.setup.layout import Layout


class Checkpointer(TrainerCallback):
    def __init__(
        self, layout: Layout, current: Callable[[], Record], limit: int | None, way_on: Callable[[str], str]
    ) -> None:
        """`limit` is `save_total_limit`, and `way_on` says how to continue from a checkpoint."""
        self._world, self._engine, self._current = layout.world, layout.engine, current
        self._limit, self._way_on = limit or 0, way_on
        self._writing: Path | None = None
        self._saved_step = -1

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._saved_step = state.global_step

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step == self._saved_step:
            control.should_save = False  # never write into a complete checkpoint

    def begin(self, checkpoint: Path, is_writer: bool) -> None:
        self._writing = checkpoint
        if is_writer:
            record.unseal(checkpoint)
        self._world.barrier()

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        assert self._writing is not None
        self._world.barrier()
        if args.should_save:
            if args.save_on_each_node:
                self._engine.make_loadable_alone(self._writing, self._world.size)
            seal(self._writing, self._current())
        folder, self._writing, self._saved_step = self._writing.parent, None, state.global_step
        self._world.barrier()  # every machine has the new one before any gives up an old one
        if args.should_save and self._limit > 0:
            _rotate(folder, self._limit, state.best_model_checkpoint)

    @contextmanager
    def saving_when_data_fails(self, save: Callable[[], None], step: Callable[[], int]) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            if 0 <= self._saved_step < step():
                save()
            way_on = f"\nNo step is lost. {self._way_on(f'checkpoint-{step()}')}" if self._saved_step > 0 else ""
            raise UserError(f"{error}{way_on}") from None

    @contextmanager
    def explaining_write_failures(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, SafetensorError, CheckpointException) as error:
            if (cause := _write_failure(error)) is None:
                raise
            if self._writing and not is_complete(self._writing):
                shutil.rmtree(self._writing, ignore_errors=True)
            kept = [path.name for path in checkpoint_folders(folder).values() if is_complete(path)]
            way_on = f"The earlier checkpoints are whole. {self._way_on(kept[-1])}" if kept else ""
            raise RankError(
                f"{self._writing or folder} could not be written: {cause}. Free some space. {way_on}".strip()
            ) from None


def _rotate(folder: Path, limit: int, best: str | None) -> None:
    complete = [path for path in checkpoint_folders(folder).values() if is_complete(path)]
    expendable = [path for path in complete[:-1] if not best or path.name != Path(best).name]
    for path in expendable[: max(len(complete) - limit, 0)]:
        # Renamed first, so that a kill cannot leave half of it looking like a checkpoint.
        doomed = path.with_name(f".deleting-{path.name}")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed))


def check_weights(weights: Iterable[Tensor], world: World, step: int) -> None:
    """A finite loss can still have had an infinite gradient."""
    if world.sum(sum(not weight.isfinite().all() for weight in weights))[0]:
        raise UserError(f"The weights are not finite after step {step}, and were not saved. Lower learning_rate.")


def _write_failure(error: BaseException) -> str | None:
    """Each library that writes has its own way to report a full disk."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return f"the disk is full ({cause.strerror})"
        cause = cause.__context__
    if any(sign in str(error) for sign in ("(os error", "[Errno 28]", "file write failed", "unexpected pos")):
        return f"the disk is full or failing ({first_line(error)})"
    return None
