"""DeepSpeed's own checkpoints: writing them to the end, and reading them on any number of ranks."""

import io
import logging
import shutil
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch

from llamafactory_sp.distributed.workers import WorkerPool
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import RankError, UserError, first_line

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

logger = logging.getLogger(__name__)

CONVERTED = ".universal-checkpoint"
"""A folder in the output folder, which holds a converted checkpoint for as long as it takes to load."""
_ADAM_STATE = {"exp_avg", "exp_avg_sq"}


def save(engine: "DeepSpeedEngine", checkpoint: Path, *, has_adapter: bool) -> None:
    """Write the engine's state. A failure is raised at the end, as the other ranks wait at DeepSpeed's barriers."""
    failures: list[Exception] = []

    def held_back(write: Callable[..., None], *args: object, **settings: object) -> None:
        try:
            write(*args, **settings)
        except (OSError, RuntimeError) as error:
            failures.append(error)

    writer = engine.checkpoint_engine
    is_whole = not engine.zero_optimization_partition_weights()
    with (
        _replacing(writer, "save", partial(held_back, writer.save)),
        _replacing(engine, "_copy_recovery_script", partial(held_back, engine._copy_recovery_script)),
        _replacing(engine, "_write_latest_tag", partial(held_back, engine._write_latest_tag)),
        # Under ZeRO-2 every rank would copy all frozen weights to the host, for the first to write them.
        _replacing(engine, "_get_param_fragment_func", torch.Tensor.detach) if is_whole else nullcontext(),
    ):
        try:
            engine.save_checkpoint(str(checkpoint), exclude_frozen_parameters=has_adapter)
        except OSError as error:
            raise RankError(f"{checkpoint} could not be written: {first_line(error)}") from None
    if failures:
        raise failures[0]


def load(engine: "DeepSpeedEngine", checkpoint: Path, scratch: Path, world: World, *, has_adapter: bool) -> None:
    """Load the engine's state. A checkpoint of another number of ranks is first converted in `scratch`."""
    optimizer = engine.optimizer
    clipping = engine.gradient_clipping()
    if len(_shards(checkpoint)) in (0, world.size):
        reader = engine.checkpoint_engine
        with _replacing(reader, "load", partial(_mapping_weights, reader.load)):
            found, _ = engine.load_checkpoint(str(checkpoint), load_module_strict=not has_adapter)
        assert found
    else:
        with _converted(checkpoint, scratch, world) as tag:
            _load_universal(engine, scratch, tag)
    if hasattr(optimizer, "clip_grad"):
        optimizer.clip_grad = clipping  # the checkpoint's would overrule max_grad_norm


def conversion_problem(checkpoint: Path, *, is_folder_shared: bool) -> str:
    """Return why a checkpoint cannot be resumed on another number of ranks, or nothing."""
    shards = _shards(checkpoint)
    if not shards:
        return ""
    if not is_folder_shared or not all(path.stat().st_size for path in shards):
        return "Converting it takes an output_dir that all machines share, with every rank's file."
    saved = _mapped(shards[0])["optimizer_state_dict"]
    inner = saved.get("base_optimizer_state", saved.get("optimizer_state_dict"))
    states = inner["state"].values() if isinstance(inner, dict) else ()
    if not states or not all(map(_is_adam_state, states)):
        return "DeepSpeed converts the state of Adam and AdamW alone."
    return ""


def _is_adam_state(state: dict[str, object]) -> bool:
    has_plain_moments = all(type(state.get(key)) is torch.Tensor for key in _ADAM_STATE)
    return has_plain_moments and state.keys() <= _ADAM_STATE | {"step"}


def saved_config(checkpoint: Path) -> dict[str, Any]:
    """Return the DeepSpeed config under which the optimizer's shards were written. It is empty if there are none."""
    shards = _shards(checkpoint)
    return _mapped(shards[0])["ds_config"] if shards else {}


def _mapped(path: Path | str) -> dict[str, Any]:
    from deepspeed.checkpoint.utils import torch_load_mmap

    return torch_load_mmap(path, map_location="cpu", weights_only=False)


def _shards(checkpoint: Path) -> list[Path]:
    return sorted(checkpoint.glob("global_step*/*zero_pp_rank_*_optim_states.pt"))


def _mapping_weights(stock: Callable[..., object], path: str, map_location: object = None) -> object:
    """Map the model's file. Below stage 3 it holds the whole model, and every rank would read it into memory twice."""
    return _mapped(path) if path.endswith("model_states.pt") else stock(path, map_location=map_location)


@contextmanager
def _converted(checkpoint: Path, scratch: Path, world: World) -> Iterator[str]:
    try:
        with world.together():
            if world.rank == 0:
                logger.info("Converting %s from %d to %d ranks.", checkpoint, len(_shards(checkpoint)), world.size)
                _convert(_shards(checkpoint)[0].parent, scratch, "universal")
        yield "universal"
        world.barrier()
    finally:
        if world.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)


def _convert(shards: Path, scratch: Path, tag: str) -> None:
    from deepspeed.checkpoint import ds_to_universal

    try:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        with (
            TemporaryDirectory() as plain,
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
            _replacing(ds_to_universal, "ProcessPoolExecutor", WorkerPool),
        ):
            # It reads its output's path as a regular expression, which a "+" in a run's name would break.
            link = Path(plain, "link")
            link.symlink_to(scratch.resolve())
            settings = {"num_extract_workers": 4, "num_merge_workers": 2, "keep_temp_folder": False}
            settings |= {"strict": True, "inject_missing_state": True}
            ds_to_universal.main(Namespace(input_folder=str(shards), output_folder=str(link / tag), **settings))
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"{shards.parent} could not be converted in {scratch}: {first_line(error)}\n"
            "That takes free space of twice its size. Free some, or launch as many ranks as wrote it."
        ) from None


def _load_universal(engine: "DeepSpeedEngine", folder: Path, tag: str) -> None:
    decays = [group.get("weight_decay") for group in engine.optimizer.param_groups]
    with _replacing(engine._config, "load_universal_checkpoint", True):
        engine.load_checkpoint(str(folder), tag)
    # ZeRO-3 gives every group the first one's settings, and one step counter, which each of them would advance.
    for group, decay in zip(engine.optimizer.param_groups, decays, strict=True):
        group["weight_decay"] = decay
    for state in engine.optimizer.state.values():
        if isinstance(state.get("step"), torch.Tensor):
            state["step"] = state["step"].clone()


@contextmanager
def _replacing(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
