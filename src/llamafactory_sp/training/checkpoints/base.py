"""Knowing the weights that a run started from by their content, wherever they lie and however they are cut up."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME, cached_file

from llamafactory_sp.config.options import Options
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError, first_line
from llamafactory_sp.models.checks.teacher import teacher_options
from llamafactory_sp.models.loading.weight_files import weight_files
from llamafactory_sp.training.checkpoints.checksums import Block, blocks_of, combine, hash_blocks
from llamafactory_sp.training.checkpoints.formats.records import compare_base_by_name
from llamafactory_sp.training.checkpoints.identity import cannot_resume
from llamafactory_sp.training.checkpoints.record import StartingWeights, read_record
from llamafactory_sp.training.stages import STAGES
from llamafactory_sp.training.stages.reference import reference_options

logger = logging.getLogger(__name__)

_ANNOUNCED_BYTES = 2**30
"""Hashing more than this takes long enough to be worth a line in the log."""
_LONGEST_HEADER = 10**8  # the limit of safetensors itself


def identify_base(options: Options, resumed: Path | None, base: str, world: World) -> dict[str, StartingWeights]:
    """Return what the run starts from, by option, and refuse a checkpoint of other weights.

    All ranks call this together.
    """
    current = {
        option: StartingWeights(name, _checksum(name, find_files, world))
        for option, name, find_files in _starting_points(options)
    }
    if resumed is None:
        return current
    saved = read_record(resumed).run
    if saved.weights is None:
        compare_base_by_name(resumed, saved.base, base)
        return current
    for option in _replaced_by_checkpoint(options, resumed):
        current.pop(option, None)
        if option in saved.weights:
            current[option] = saved.weights[option]
    with world.together():
        if problems := list(_differences(saved.weights, current)):
            raise cannot_resume(resumed, problems)
    return current


def _starting_points(options: Options) -> Iterator[tuple[str, str, Callable[[], list[Path]]]]:
    """Yield each option that names weights, with its value and a function that finds their files."""
    model = options.model
    if not model.train_from_scratch:
        yield "model_name_or_path", model.model_name_or_path, partial(weight_files, model, downloads=True)
    for number, adapter in enumerate(options.lora.adapter_name_or_path):
        yield _adapter_option(number), adapter, partial(_adapter_files, adapter)
    if STAGES[options.run.stage].takes_pairs and (name := options.preference.ref_model):
        yield "ref_model", name, partial(weight_files, reference_options(options, name).model, downloads=True)
    if teacher := options.distillation.teacher_model:
        yield "teacher_model", teacher, partial(weight_files, teacher_options(options).model, downloads=True)
    if teacher_adapter := options.distillation.teacher_adapter:
        yield "teacher_adapter", teacher_adapter, partial(_adapter_files, teacher_adapter)


def _adapter_option(number: int) -> str:
    return f"adapter_name_or_path (number {number + 1})" if number else "adapter_name_or_path"


def _adapter_files(adapter: str) -> list[Path]:
    with suppress(OSError):
        return [Path(cached_file(adapter, ADAPTER_SAFE_WEIGHTS_NAME) or "")]
    return [Path(cached_file(adapter, ADAPTER_WEIGHTS_NAME) or "")]


def _replaced_by_checkpoint(options: Options, resumed: Path) -> Iterator[str]:
    """Yield the option that names the run's own output, if the checkpoint replaces all of those weights anyway."""
    if STAGES[options.run.stage].takes_pairs:  # whose reference is the model as it started
        return
    own_output = (resumed.resolve(), options.trainer.folder.resolve())
    adapter = options.lora.continued_adapter
    if adapter and Path(adapter).resolve() in own_output:
        yield _adapter_option(len(options.lora.adapter_name_or_path) - 1)
    if options.run.finetuning_type != "lora" and Path(options.model.model_name_or_path).resolve() in own_output:
        yield "model_name_or_path"


def _differences(saved: dict[str, StartingWeights], current: dict[str, StartingWeights]) -> Iterator[str]:
    for option in saved | current:
        before = saved.get(option)
        now = current.get(option)
        if before is None:
            yield f"It was trained without the weights that {option} now names. Remove them."
        elif now is None:
            yield f"It was trained with {option}: {before.name}. Restore that."
        elif before.checksum and now.checksum and before.checksum != now.checksum:
            yield (
                f"{option}={now.name} holds other weights than {before.name} did when the run began. "
                "Name the same weights, wherever they now lie."
            )


def _checksum(name: str, find_files: Callable[[], list[Path]], world: World) -> str:
    """Hash every byte of the weights once in the whole job. It is empty for files that will not load either."""
    blocks: list[Block] = []
    if world.rank == 0:
        with suppress(OSError, ValueError, KeyError, UserError):  # loading them explains what is wrong
            blocks = list(chain.from_iterable(map(_weight_blocks, find_files())))
    blocks = world.broadcast(blocks)
    if not blocks:
        return ""
    size = sum(block.size for block in blocks)
    if size > _ANNOUNCED_BYTES:
        logger.info("Taking the checksum of %s, %.1f GiB.", name, size / 2**30)

    # Under FSDP2 only the first machine needs the files, and the hub's cache may be local to each.
    paths = sorted({block.path for block in blocks})
    seen = world.gather(_sizes(paths) if world.local_rank == 0 else None)
    readers = [rank for rank, sizes in enumerate(seen) if sizes == seen[0]]
    share = 0
    with world.together():
        if world.rank in readers:
            own_blocks = blocks[readers.index(world.rank) :: len(readers)]
            try:
                share = sum(hash_blocks(own_blocks))
            except OSError as error:
                raise UserError(f"The weights of {name} could not be read: {first_line(error)}") from None
    return combine(world.gather(share))


def _sizes(paths: list[Path]) -> list[int]:
    return [path.stat().st_size for path in paths if path.is_file()]


def _weight_blocks(path: Path) -> list[Block]:
    """Cut a file into blocks. In safetensors they follow the tensors, so the number of files does not matter."""
    if path.suffix != ".safetensors":
        return blocks_of(path, 0, path.stat().st_size)
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        tensors = json.loads(file.read(min(header_size, _LONGEST_HEADER)))
    tensors.pop("__metadata__", None)
    data_start = 8 + header_size
    file_size = path.stat().st_size
    blocks = []
    for name, tensor in tensors.items():
        start = data_start + tensor["data_offsets"][0]
        stop = data_start + tensor["data_offsets"][1]
        if stop > file_size:
            raise ValueError(f"{path} is cut short")
        blocks += blocks_of(path, start, stop, f"{name} {tensor['dtype']} {tensor['shape']}")
    return blocks
