"""DeepSpeed ZeRO, with the user's config fitted to the options and the devices."""

import copy
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState
from peft import PeftModel
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments
from transformers.integrations.deepspeed import set_hf_deepspeed_config, unset_hf_deepspeed_config

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.config.trainer import TrainerOptions
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError, first_line, refuse
from llamafactory_sp.training.engines import zero_checkpoints
from llamafactory_sp.training.engines.engine import Engine

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

logger = logging.getLogger(__name__)

_ANY_OPTIMIZER = "zero_allow_untested_optimizer"
_OWN_PARALLELISM = ("sequence_parallel_size", "data_parallel_size", "tensor_parallel", "pipeline", "expert_parallel")


def read_deepspeed_config(given: dict[str, Any] | str | None) -> dict[str, Any] | None:
    if not given:
        return None
    config = copy.deepcopy(given) if isinstance(given, dict) else read_json_object(Path(given).expanduser())
    for block in ("zero_optimization", "bf16", "fp16", "optimizer", "scheduler", "data_types"):
        if not isinstance(config.get(block, {}), dict):
            raise UserError(f"{block} in the DeepSpeed config must be an object, not {config[block]!r}.")
    if (stage := config.setdefault("zero_optimization", {}).setdefault("stage", 0)) not in range(4):
        raise UserError(f"zero_optimization.stage={stage!r} in the DeepSpeed config must be 0, 1, 2 or 3.")
    return config


class ZeroTraits(Engine):
    """What a config says of ZeRO, without starting it."""

    keeps_master_weights = True
    way_to_any_optimizer = f' To accept that, write "{_ANY_OPTIMIZER}": true in the DeepSpeed config.'

    def __init__(self, config: dict[str, Any]) -> None:
        stage = config["zero_optimization"]["stage"]
        self.name, self.shards_optimizer = f"ZeRO-{stage}", stage > 0
        self.own_optimizer = config.get("optimizer", {}).get("type")
        self.sets_learning_rate = "optimizer" in config or "scheduler" in config
        self.accepts_any_optimizer = bool(config.get(_ANY_OPTIMIZER))


class Zero(ZeroTraits):
    def __init__(self, config: dict[str, Any], trainer: TrainerOptions, world: World) -> None:
        """Also connects DeepSpeed to the ranks."""
        refuse(_problems(config, trainer, world))
        super().__init__(config)
        self._config, self._precisions = config, (trainer.bf16, trainer.fp16)
        self.arguments = {"deepspeed": config}
        # Where a key is missing, DeepSpeed's own default would win over the options.
        for key in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"):
            config.setdefault(key, "auto")
        for precision in ("bf16", "fp16"):
            config.setdefault(precision, {}).setdefault("enabled", "auto")
        if not world.uses_gpu:
            _avoid_compiling(config)
            _connect_on_cpu()
            given = trainer.accelerator_config or {}
            given = read_json_object(Path(given)) if isinstance(given, str) else given
            self.arguments["accelerator_config"] = given | {"use_configured_state": True}

    def check_arguments(self, arguments: TrainingArguments) -> None:
        if mismatches := arguments.hf_deepspeed_config.mismatches:
            lines = [line.replace("- ds ", "  ").replace(" vs hf ", ", but ") for line in mismatches]
            raise UserError(
                "\n".join(["The DeepSpeed config contradicts the options:", *lines, 'Write "auto" for these.'])
            )

    def save_state(self, trainer: Trainer, checkpoint: Path, world: World) -> None:
        zero_checkpoints.save(trainer.model_wrapped, checkpoint, has_adapter=isinstance(trainer.model, PeftModel))

    def prepare_to_load(self, arguments: TrainingArguments, checkpoint: Path, world: World) -> None:
        """ZeRO-1 accumulates in float32 with another optimizer class, and neither reads the other's state."""
        if self.name != "ZeRO-1" or not arguments.bf16:
            return
        saved = world.broadcast(None if world.rank else zero_checkpoints.accumulation_type(checkpoint))
        types = arguments.hf_deepspeed_config.config.setdefault("data_types", {})
        if saved != (types.get("grad_accum_dtype") or "bf16"):
            logger.warning("Gradients go on being accumulated in %s, which ZeRO-1 cannot change on a resume.", saved)
            types["grad_accum_dtype"] = saved

    def load_state(self, trainer: Trainer, checkpoint: Path, world: World) -> None:
        scratch = Path(trainer.args.output_dir or "", zero_checkpoints.CONVERTED)
        has_adapter = isinstance(trainer.model, PeftModel)
        zero_checkpoints.load(trainer.model_wrapped, checkpoint, scratch, world, has_adapter=has_adapter)

    def resizing_problem(self, checkpoint: Path, *, is_folder_shared: bool) -> str:
        return zero_checkpoints.conversion_problem(checkpoint, is_folder_shared=is_folder_shared)

    def add_gradients_in(self, dtype: torch.dtype) -> None:
        name = "fp32" if dtype == torch.float32 else "bf16"
        self._config.setdefault("communication_data_type", name)
        if self.shards_optimizer:
            self._config.setdefault("data_types", {}).setdefault("grad_accum_dtype", name)
        elif dtype == torch.float32:
            logger.warning("ZeRO-0 can accumulate gradients only in bfloat16. For float32, remove deepspeed.")

    def make_loadable_alone(self, checkpoint: Path, world_size: int) -> None:
        """A rank reads only its own shard, but insists on seeing all of them, and the file that names them."""
        for shards in checkpoint.glob("global_step*"):
            (checkpoint / "latest").write_text(shards.name)
            for own in list(shards.glob("*zero_pp_rank_*_optim_states.pt"))[:1]:
                for rank in range(world_size):
                    (shards / re.sub(r"pp_rank_\d+", f"pp_rank_{rank}", own.name)).touch()


class Zero3(Zero):
    shards_weights = gathers_by_module = replays_call_order = loads_collectively = True

    @contextmanager
    def loading_whole(self, arguments: TrainingArguments) -> Iterator[None]:
        unset_hf_deepspeed_config()
        try:
            yield
        finally:
            set_hf_deepspeed_config(arguments.hf_deepspeed_config)

    def changing(self, weights: Iterable[Tensor]) -> AbstractContextManager[None]:
        from deepspeed.runtime.zero import GatheredParameters

        return GatheredParameters(list(weights), modifier_rank=0)

    def local_part(self, weight: Tensor) -> Tensor:
        return getattr(weight, "ds_tensor", weight)

    def whole_shape(self, weight: Tensor) -> torch.Size:
        return getattr(weight, "ds_shape", weight.shape)

    @contextmanager
    def between_passes(self, trainer: Trainer) -> Iterator[None]:
        optimizer = cast("DeepSpeedEngine", trainer.model_wrapped).optimizer
        optimizer.checkpoint_event_prologue()
        yield
        optimizer.checkpoint_event_epilogue()

    @contextmanager
    def gathered(self, weight: Tensor) -> Iterator[Tensor]:
        from deepspeed import zero

        with zero.GatheredParameters([weight]):
            yield weight

    def assign(self, weight: Tensor, value: Tensor | None, world: World) -> None:
        from deepspeed import zero

        with zero.GatheredParameters([weight], modifier_rank=0):
            super().assign(weight, value, world)

    def shard_frozen(self, model: nn.Module, world: World) -> nn.Module:
        """It was cut up as it loaded. An engine without an optimizer gathers it, and offloads it if the policy is."""
        import deepspeed

        config = {name: self._config[name] for name in ("bf16", "fp16", "zero_optimization")}
        config = {name: {key: one for key, one in block.items() if one != "auto"} for name, block in config.items()}
        config["zero_optimization"].pop("offload_optimizer", None)
        config["bf16"]["enabled"], config["fp16"]["enabled"] = self._precisions
        return deepspeed.initialize(model=model, config=config | {"train_micro_batch_size_per_gpu": 1})[0]

    def release(self, frozen: nn.Module) -> None:
        cast("DeepSpeedEngine", frozen).destroy()

    def gather_once_a_pass(self, modules: Iterable[nn.Module]) -> None:
        from deepspeed.utils import set_z3_leaf_module

        for module in modules:
            set_z3_leaf_module(module, True)
            if any(weight.requires_grad for weight in module.parameters()):
                module.register_forward_pre_hook(_with_gradient)


def _with_gradient(module: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    """ZeRO-3 reduces such a module's gradients once its input has one, or else before they have been computed."""
    (hidden,) = inputs
    return (hidden if hidden.requires_grad else hidden.detach().requires_grad_(),)


def _problems(config: dict[str, object], trainer: TrainerOptions, world: World) -> Iterator[str]:
    if find_spec("deepspeed") is None:
        yield "deepspeed is set, but DeepSpeed is not installed. Install the deepspeed extra."
    for key in _OWN_PARALLELISM:
        if config.get(key, 1) != 1:
            yield f"{key} in the DeepSpeed config would lay the ranks out a second time. Remove it."
    batch, accumulation = trainer.per_device_train_batch_size, trainer.gradient_accumulation_steps
    arithmetic = f"batch {batch} x accumulation {accumulation} x {world.size} ranks"
    arithmetic += " (DeepSpeed counts every rank, whatever sequence_parallel_size)"
    for key, value, source in (
        ("train_micro_batch_size_per_gpu", batch, "per_device_train_batch_size"),
        ("gradient_accumulation_steps", accumulation, "the option of that name"),
        ("train_batch_size", batch * accumulation * world.size, arithmetic),
    ):
        if config.get(key, "auto") not in ("auto", value):
            yield f'{key} is {config[key]} in the DeepSpeed config, but {source} is {value}. Write "auto".'


def _avoid_compiling(config: dict[str, Any]) -> None:
    """On the CPU torch's Adam does the same work as DeepSpeed's, which needs a compiler."""
    config.setdefault("zero_force_ds_cpu_optimizer", False)
    optimizer = config.get("optimizer", {})
    if str(optimizer.get("type")).lower() in ("adam", "adamw"):
        optimizer.setdefault("params", {}).setdefault("torch_adam", True)


def _connect_on_cpu() -> None:
    """Under use_cpu, TrainingArguments would set accelerate up for DDP, so we set it up first."""
    os.environ |= {"DS_ACCELERATOR": "cpu", "ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_TORCH_DEVICE": "cpu"}
    os.environ.pop("ACCELERATE_USE_CPU", None)
    try:
        import deepspeed
    except (ImportError, OSError) as error:
        raise UserError(f"DeepSpeed could not be imported: {first_line(error)}") from None

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # minutes of compiling, for inference only
    deepspeed.init_distributed("gloo", verbose=False)
    AcceleratorState._reset_state(reset_partial_state=True)
    PartialState(backend="gloo")
