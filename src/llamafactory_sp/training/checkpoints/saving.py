"""Saving around the Trainer's own writes: marking, sealing and rotating."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor
from transformers import TrainerState

from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import DataError, RankError, UserError
from llamafactory_sp.training.checkpoints.checksums import file_checksums, files_of_this_machine
from llamafactory_sp.training.checkpoints.record import (
    FORMAT_VERSION,
    Record,
    checkpoint_folders,
    delete_checkpoint,
    flush,
    is_complete,
    read_record,
    seal,
    unseal,
)
from llamafactory_sp.training.checkpoints.writing import (
    WRITE_ERRORS,
    WriteFailure,
    explain_write_failure,
    writing_together,
)
from llamafactory_sp.training.setup.layout import Layout


class Checkpointer:
    def __init__(
        self, layout: Layout, current: Callable[[], Record], limit: int | None, way_on: Callable[[str], str]
    ) -> None:
        """`limit` is `save_total_limit`, and `way_on` says how to continue from a checkpoint."""
        self._world, self._engine, self._arguments = layout.world, layout.engine, layout.arguments
        self._current, self._limit, self._way_on = current, limit or 0, way_on
        self.saved: str | None = None
        """The checkpoint that was last written, or resumed from."""
        self.saved_step = 0
        self._first_version = FORMAT_VERSION

    def go_on_from(self, checkpoint: Path, step: int) -> None:
        self.saved = str(checkpoint)
        self.saved_step = step
        self._first_version = read_record(checkpoint).first_version

    @contextmanager
    def saving(self, checkpoint: Path, state: TrainerState) -> Iterator[None]:
        """All ranks enter together, and write the checkpoint's files in the block."""
        world, is_writer = self._world, self._arguments.should_save
        try:
            with writing_together(checkpoint, world):
                if is_writer:
                    unseal(checkpoint)
            with writing_together(checkpoint, world):
                yield
            self._seal(checkpoint)  # every machine has the new one before any gives up an old one
        except WriteFailure:
            if is_writer:
                delete_checkpoint(checkpoint)
            world.barrier()
            raise
        self.saved, self.saved_step = str(checkpoint), state.global_step
        if is_writer and self._limit > 0:
            _rotate(checkpoint.parent, self._limit, state.best_model_checkpoint)

    def _seal(self, checkpoint: Path) -> None:
        world, is_shared = self._world, not self._arguments.save_on_each_node
        sizes: dict[str, int] = {}
        with writing_together(checkpoint, world):
            if world.local_rank == 0:  # a machine can flush only its own writes, and may be slow to see the others'
                if not is_shared:
                    self._engine.make_loadable_alone(checkpoint, world.size)
                sizes = flush(checkpoint)
        for theirs in world.gather(sizes) if is_shared else ():
            sizes = sizes | {name: max(size, sizes.get(name, 0)) for name, size in theirs.items()}
        own = files_of_this_machine(sizes, world) if is_shared else sizes
        with writing_together(checkpoint, world):
            checksums = file_checksums(checkpoint, own)
        for their_checksums in world.gather(checksums) if is_shared else ():
            checksums = checksums | their_checksums
        with writing_together(checkpoint, world):
            if self._arguments.should_save:
                record = self._current()._replace(files=sizes, checksums=checksums, first_version=self._first_version)
                seal(checkpoint, record)

    @contextmanager
    def saving_when_data_fails(self, save: Callable[[], None], step: Callable[[], int]) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            if self.saved_step < step():
                save()
            way_on = f"\nNo step is lost. {self._way_on(f'checkpoint-{step()}')}" if self.saved_step > 0 else ""
            raise UserError(f"{error}{way_on}") from None

    @contextmanager
    def explaining_write_failures(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except WriteFailure as failure:
            raise UserError(f"{failure}{self._what_is_left(folder)}") from None
        except WRITE_ERRORS as error:  # in a log, say, which one rank writes while the others go on
            if not (message := explain_write_failure(error, folder)):
                raise
            raise RankError(f"{message}{self._what_is_left(folder)}") from None

    def _what_is_left(self, folder: Path) -> str:
        kept = [path.name for path in checkpoint_folders(folder).values() if is_complete(path)]
        return f" The earlier checkpoints are whole. {self._way_on(kept[-1])}" if kept else ""


def _rotate(folder: Path, limit: int, best: str | None) -> None:
    complete = [path for path in checkpoint_folders(folder).values() if is_complete(path)]
    expendable = [path for path in complete[:-1] if not best or path.name != Path(best).name]
    for path in expendable[: max(len(complete) - limit, 0)]:
        delete_checkpoint(path)


def check_weights(weights: Iterable[Tensor], world: World, step: int) -> None:
    """A finite loss can still have had an infinite gradient."""
    if world.sum(sum(not weight.isfinite().all() for weight in weights))[0]:
        raise UserError(f"The weights are not finite after step {step}, and were not saved. Lower learning_rate.")
