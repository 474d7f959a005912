"""Writing a checkpoint whole or not at all: it is marked first, and sealed with its record last."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llamafactory_sp.training.checkpoints.checksums import file_checksums, files_of_this_machine
from llamafactory_sp.training.checkpoints.record import Record, delete_checkpoint, flush, seal, unseal
from llamafactory_sp.training.checkpoints.writing import WriteFailure, writing_together
from llamafactory_sp.training.setup.layout import Layout


@contextmanager
def writing_checkpoint(checkpoint: Path, record: Record, layout: Layout) -> Iterator[None]:
    """All ranks enter together, and write the checkpoint's files in the block. If a write fails, it is deleted."""
    world = layout.world
    is_writer = layout.arguments.should_save
    try:
        with writing_together(checkpoint, world):
            if is_writer:
                unseal(checkpoint)
        with writing_together(checkpoint, world):
            yield
        sizes = _flush_files(checkpoint, layout)
        checksums = _checksums(checkpoint, sizes, layout)
        with writing_together(checkpoint, world):
            if is_writer:
                seal(checkpoint, record._replace(files=sizes, checksums=checksums))
    except WriteFailure:
        if is_writer:
            delete_checkpoint(checkpoint)
        world.barrier()
        raise


def _flush_files(checkpoint: Path, layout: Layout) -> dict[str, int]:
    """Put the files on the disk, and return their sizes."""
    world = layout.world
    is_shared = not layout.arguments.save_on_each_node
    sizes: dict[str, int] = {}
    with writing_together(checkpoint, world):
        if world.local_rank == 0:  # a machine can flush only its own writes
            if not is_shared:
                layout.engine.make_loadable_alone(checkpoint, world.size)
            sizes = flush(checkpoint)
    if not is_shared:
        return sizes
    # A machine may be slow to see what the others wrote, so the largest size is the true one.
    largest: dict[str, int] = {}
    for of_rank in world.gather(sizes):
        for name, size in of_rank.items():
            largest[name] = max(size, largest.get(name, 0))
    return largest


def _checksums(checkpoint: Path, sizes: dict[str, int], layout: Layout) -> dict[str, str]:
    world = layout.world
    is_shared = not layout.arguments.save_on_each_node
    own_files = files_of_this_machine(sizes, world) if is_shared else sizes
    with writing_together(checkpoint, world):
        checksums = file_checksums(checkpoint, own_files)
    if is_shared:
        for of_rank in world.gather(checksums):
            checksums = checksums | of_rank
    return checksums
