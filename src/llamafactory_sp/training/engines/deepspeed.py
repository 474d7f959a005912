"""DeepSpeed ZeRO, with the user's config fitted to the options and the devices."""

import copy
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState
from peft import PeftModel
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import TrainingArguments
from transformers.integrations.deepspeed import set_hf_deepspeed_config, unset_hf_deepspeed_config

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.config.trainer import TrainerOptions
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError, first_line, refuse
from llamafactory_sp.models.anatomy import Model
from llamafactory_sp.training.engines import zero_checkpoints, zero_prepared
from llamafactory_sp.training.engines.alignment import align_experts
from llamafactory_sp.training.engines.engine import Engine
from llamafactory_sp.training.engines.optimizers import is_plain_adamw
from llamafactory_sp.training.engines.prepared import PreparedModel

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

logger = logging.getLogger(__name__)

_ANY_OPTIMIZER = "zero_allow_untested_optimizer"
_FORCES_CPU_ADAM = "zero_force_ds_cpu_optimizer"
_OWN_PARALLELISM = ("sequence_parallel_size", "data_parallel_size", "tensor_parallel", "pipeline", "expert_parallel")


def read_deepspeed_config(given: dict[str, Any] | str | None) -> dict[str, Any] | None:
    """Return the config with our defaults filled in, so that a run and its estimate read the same values."""
    if not given:
        return None
    config = copy.deepcopy(given) if isinstance(given, dict) else read_json_object(Path(given).expanduser())
    for block in ("zero_optimization", "bf16", "fp16", "optimizer", "scheduler", "data_types"):
        if not isinstance(config.get(block, {}), dict):
            raise UserError(f"{block} in the DeepSpeed config must be an object, not {config[block]!r}.")
    stage = config.setdefault("zero_optimization", {}).setdefault("stage", 0)
    if stage not in range(4):
        raise UserError(f"zero_optimization.stage={stage!r} in the DeepSpeed config must be 0, 1, 2 or 3.")
    if stage == 2:
        # Otherwise the backward pass waits for each reduction. DeepSpeed turns this on only for ZeRO-3.
        config["zero_optimization"].setdefault("overlap_comm", True)
    return config


class ZeroTraits(Engine):
    """What a config says of ZeRO, without starting it."""

    keeps_master_weights = True
    state_holds_weights = True
    any_optimizer_hint = f' To accept that, write "{_ANY_OPTIMIZER}": true in the DeepSpeed config.'

    def __init__(self, config: dict[str, Any]) -> None:
        stage = config["zero_optimization"]["stage"]
        self.name = f"ZeRO-{stage}"
        self.shards_optimizer = stage > 0
        self.own_optimizer = config.get("optimizer", {}).get("type")
        self.sets_learning_rate = "optimizer" in config or "scheduler" in config
        self.accepts_any_optimizer = bool(config.get(_ANY_OPTIMIZER))
        self.offloads_optimizer = _offloads_optimizer(config["zero_optimization"])
        weights_device = (config["zero_optimization"].get("offload_param") or {}).get("device", "none")
        self.downcasts_every_weight = stage < 3 or weights_device != "none"


class Zero(ZeroTraits):
    def __init__(self, config: dict[str, Any], trainer: TrainerOptions, world: World) -> None:
        """Fit the config to the options, and connect DeepSpeed to the ranks."""
        refuse(_problems(config, trainer, world))
        super().__init__(config)
        _move_secret_to_environment(config)
        self._config = config
        self._uses_bf16 = trainer.bf16
        self._uses_fp16 = trainer.fp16
        self.arguments = {"deepspeed": config}
        # Where a key is missing, DeepSpeed's own default would win over the options.
        for key in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"):
            config.setdefault(key, "auto")
        for precision in ("bf16", "fp16"):
            config.setdefault(precision, {}).setdefault("enabled", "auto")
        offloads_optim = self.offloads_optimizer and not self.own_optimizer
        self._forbids_cpu_adam = offloads_optim and not _can_use_cpu_adam(config, trainer)
        if self._forbids_cpu_adam:
            config[_FORCES_CPU_ADAM] = False  # or accelerate would put Adam in its place, without a word
        if not world.uses_gpu:
            _avoid_compiling(config)
            _connect_on_cpu()
            given = trainer.accelerator_config or {}
            if isinstance(given, str):
                given = read_json_object(Path(given))
            self.arguments["accelerator_config"] = given | {"use_configured_state": True}

    def check_arguments(self, arguments: TrainingArguments) -> None:
        if mismatches := arguments.hf_deepspeed_config.mismatches:
            lines = [line.replace("- ds ", "  ").replace(" vs hf ", ", but ") for line in mismatches]
            raise UserError(
                "\n".join(["The DeepSpeed config contradicts the options:", *lines, 'Write "auto" for these.'])
            )

    def prepare_for_training(
        self, model: Model, arguments: TrainingArguments, new_optimizer: Callable[[], Optimizer], total_steps: int
    ) -> PreparedModel:
        prepared = zero_prepared.prepare_for_training(model, arguments, new_optimizer, total_steps)
        align_experts(model)
        return prepared

    def prepare_for_evaluation(self, model: Model, arguments: TrainingArguments) -> PreparedModel:
        return zero_prepared.prepare_for_evaluation(model, arguments)

    def save_state(self, prepared: PreparedModel, checkpoint: Path, world: World) -> None:
        zero_checkpoints.save(prepared.wrapped, checkpoint, has_adapter=isinstance(prepared.model, PeftModel))

    def prepare_to_load(self, arguments: TrainingArguments, checkpoint: Path, world: World) -> None:
        """Go on with the class of optimizer that wrote the checkpoint, since no other reads its state."""
        is_zero1_in_bf16 = self.name == "ZeRO-1" and arguments.bf16
        if not (is_zero1_in_bf16 or self._forbids_cpu_adam):
            return
        saved = world.broadcast(zero_checkpoints.saved_config(checkpoint) if world.rank == 0 else None)
        config = arguments.hf_deepspeed_config.config
        if is_zero1_in_bf16:
            _keep_accumulation_type(config, saved)
        if self._forbids_cpu_adam and _had_optimizer_swapped(saved):
            logger.warning(
                "DeepSpeed's optimizer for the host wrote %s in place of the one that optim names, so the run goes on "
                "with it. To change that, start from the checkpoint's weights with model_name_or_path.",
                checkpoint,
            )
            config[_FORCES_CPU_ADAM] = True

    def load_state(self, prepared: PreparedModel, checkpoint: Path, world: World) -> None:
        scratch = Path(prepared.arguments.output_dir or "", zero_checkpoints.CONVERTED)
        has_adapter = isinstance(prepared.model, PeftModel)
        zero_checkpoints.load(prepared.wrapped, checkpoint, scratch, world, has_adapter=has_adapter)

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
        """Add empty files for the other machines' shards. A rank reads only its own, but insists on seeing all."""
        for shards in checkpoint.glob("global_step*"):
            (checkpoint / "latest").write_text(shards.name)
            own = next(shards.glob("*zero_pp_rank_*_optim_states.pt"), None)
            if own is None:
                continue
            for rank in range(world_size):
                (shards / re.sub(r"pp_rank_\d+", f"pp_rank_{rank}", own.name)).touch()


class Zero3(Zero):
    shards_weights = True
    gathers_by_module = True
    replays_call_order = True
    loads_collectively = True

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
    def between_passes(self, prepared: PreparedModel) -> Iterator[None]:
        optimizer = cast("DeepSpeedEngine", prepared.wrapped).optimizer
        optimizer.checkpoint_event_prologue()
        yield
        optimizer.checkpoint_event_epilogue()

    @contextmanager
    def gathered(self, weight: Tensor) -> Iterator[Tensor]:
        from deepspeed import zero

        with zero.GatheredParameters([weight]):
            yield weight

    def _assign(self, weight: Tensor, value: Tensor | None, world: World) -> None:
        from deepspeed import zero

        with zero.GatheredParameters([weight], modifier_rank=0):
            super()._assign(weight, value, world)

    def shard_frozen(self, model: nn.Module, world: World) -> nn.Module:
        """Start an engine without an optimizer, which gathers the weights that were sharded as they loaded."""
        import deepspeed

        config: dict[str, Any] = {"train_micro_batch_size_per_gpu": 1}
        for block in ("bf16", "fp16", "zero_optimization"):
            config[block] = {key: value for key, value in self._config[block].items() if value != "auto"}
        config["zero_optimization"].pop("offload_optimizer", None)
        config["bf16"]["enabled"] = self._uses_bf16
        config["fp16"]["enabled"] = self._uses_fp16
        engine, *_ = deepspeed.initialize(model=model, config=config)
        return engine

    def release(self, frozen: nn.Module) -> None:
        cast("DeepSpeedEngine", frozen).destroy()

    def gather_once_a_pass(self, modules: Iterable[nn.Module]) -> None:
        from deepspeed.utils import set_z3_leaf_module

        for module in modules:
            set_z3_leaf_module(module, True)

    def prepare_for_training(
        self, model: Model, arguments: TrainingArguments, new_optimizer: Callable[[], Optimizer], total_steps: int
    ) -> PreparedModel:
        from deepspeed.utils import get_z3_leaf_modules

        prepared = super().prepare_for_training(model, arguments, new_optimizer, total_steps)
        # Beside our choice of modules, DeepSpeed gathers some families' blocks of experts as a whole.
        for module in get_z3_leaf_modules(model):
            if any(weight.requires_grad for weight in module.parameters()):
                module.register_forward_pre_hook(_with_gradient, prepend=True)
        return prepared


def _move_secret_to_environment(config: dict[str, Any]) -> None:
    """Hand Comet its key through the environment, because the config is saved with the model and its checkpoints."""
    comet = config.get("comet")
    if isinstance(comet, dict) and comet.get("api_key"):
        os.environ["COMET_API_KEY"] = str(comet.pop("api_key"))


def _offloads_optimizer(zero: dict[str, Any]) -> bool:
    offload = zero.get("offload_optimizer")
    has_device = isinstance(offload, dict) and offload.get("device", "none") != "none"
    return has_device or bool(zero.get("cpu_offload"))  # its older name


def _can_use_cpu_adam(config: dict[str, Any], trainer: TrainerOptions) -> bool:
    """Return whether accelerate can swap in DeepSpeed's faster Adam and leave the result as it is."""
    is_seen_by_accelerate = "offload_optimizer" in config["zero_optimization"]
    return is_seen_by_accelerate and is_plain_adamw(trainer)


def _had_optimizer_swapped(saved: dict[str, Any]) -> bool:
    is_offloaded = _offloads_optimizer(saved.get("zero_optimization", {}))
    return is_offloaded and "optimizer" not in saved and saved.get(_FORCES_CPU_ADAM, True)


def _keep_accumulation_type(config: dict[str, Any], saved: dict[str, Any]) -> None:
    """ZeRO-1 accumulates in float32 with another class of optimizer than in bfloat16."""
    saved_type = saved.get("data_types", {}).get("grad_accum_dtype") or "bf16"
    types = config.setdefault("data_types", {})
    if saved_type != (types.get("grad_accum_dtype") or "bf16"):
        logger.warning("Gradients go on being accumulated in %s, which ZeRO-1 cannot change on a resume.", saved_type)
        types["grad_accum_dtype"] = saved_type


def _with_gradient(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Make the input need a gradient. Otherwise ZeRO-3 reduces the module's gradients before they are computed."""
    if not inputs or inputs[0].requires_grad or not inputs[0].is_floating_point():
        return inputs
    return (inputs[0].detach().requires_grad_(), *inputs[1:])


def _problems(config: dict[str, object], trainer: TrainerOptions, world: World) -> Iterator[str]:
    if find_spec("deepspeed") is None:
        yield "deepspeed is set, but DeepSpeed is not installed. Install the deepspeed extra."
    for key in _OWN_PARALLELISM:
        if config.get(key, 1) != 1:
            yield f"{key} in the DeepSpeed config would lay the ranks out a second time. Remove it."
    batch = trainer.per_device_train_batch_size
    accumulation = trainer.gradient_accumulation_steps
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
    config.setdefault(_FORCES_CPU_ADAM, False)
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
