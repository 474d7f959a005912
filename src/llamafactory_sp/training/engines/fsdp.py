"""FSDP2, set up through accelerate from the `fsdp` and `fsdp_config` options."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from transformers import TrainingArguments

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.config.trainer import TrainerOptions
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError
from llamafactory_sp.models.anatomy import Model
from llamafactory_sp.training.engines import fsdp_checkpoints
from llamafactory_sp.training.engines.engine import Engine, from_first_rank
from llamafactory_sp.training.engines.fsdp_frozen import shard_frozen
from llamafactory_sp.training.engines.prepared import PreparedModel, make_accelerator, make_scheduler
from llamafactory_sp.training.engines.ties import keep_ties


class Fsdp(Engine):
    name = "FSDP2"
    shards_weights = True
    shards_optimizer = True
    needs_shared_folder = True
    state_holds_weights = True
    _gradient_dtype: torch.dtype | None = None

    def __init__(self, trainer: TrainerOptions, *, may_checkpoint: bool) -> None:
        given = trainer.fsdp_config or {}
        if not isinstance(given, dict):
            given = read_json_object(Path(given).expanduser())
        config = {key.removeprefix("fsdp_"): value for key, value in given.items()}
        if str(config.get("version", 2)) != "2" or config.get("xla"):
            raise UserError("Only FSDP2 is supported. Remove `version` and `xla` from fsdp_config.")
        if config.pop("activation_checkpointing", False) and not may_checkpoint:
            raise UserError(
                "fsdp_config asks for activation checkpointing, and disable_gradient_checkpointing for none."
            )
        self.loads_on_first_rank = str(config.get("cpu_ram_efficient_loading")).lower() != "false"
        self.offloads_optimizer = bool(config.get("cpu_offload")) or "offload" in str(trainer.fsdp)
        self.arguments = {"fsdp_config": config | {"cpu_ram_efficient_loading": self.loads_on_first_rank}}

    def add_gradients_in(self, dtype: torch.dtype) -> None:
        self._gradient_dtype = dtype

    def take_over(self, model: Model) -> None:
        keep_ties(model)

    def prepare_for_training(
        self, model: Model, arguments: TrainingArguments, new_optimizer: Callable[[], Optimizer], total_steps: int
    ) -> PreparedModel:
        accelerator = self._accelerator(arguments)
        wrapped, optimizer = accelerator.prepare(model, new_optimizer())
        if hasattr(wrapped, "generate"):  # a repository's own code may have none
            register_fsdp_forward_method(wrapped, "generate")  # for callbacks that sample from the model
        return PreparedModel(
            model=wrapped,
            wrapped=wrapped,
            accelerator=accelerator,
            arguments=arguments,
            optimizer=optimizer,
            scheduler=make_scheduler(optimizer, arguments, total_steps),
            reduces_each_micro_batch=True,  # or every rank would hold whole gradients during accumulation
        )

    def prepare_for_evaluation(self, model: Model, arguments: TrainingArguments) -> PreparedModel:
        accelerator = self._accelerator(arguments)
        wrapped = accelerator.prepare(model)
        return PreparedModel(model=wrapped, wrapped=wrapped, accelerator=accelerator, arguments=arguments)

    def _accelerator(self, arguments: TrainingArguments) -> Accelerator:
        accelerator = make_accelerator(arguments)
        if accelerator.distributed_type == DistributedType.MULTI_CPU:
            # accelerate picks FSDP for accelerators only, and would run DDP without a word.
            plugin = FullyShardedDataParallelPlugin(**arguments.fsdp_plugin_args)
            if arguments.mixed_precision != "no":
                plugin.set_mixed_precision(arguments.mixed_precision)
            accelerator.state.fsdp_plugin = plugin
            accelerator.state.distributed_type = DistributedType.FSDP
            PartialState().distributed_type = DistributedType.FSDP
        if self._gradient_dtype:  # accelerate has no key for it, and would reduce in bfloat16
            plugin = accelerator.state.fsdp_plugin
            plugin.mixed_precision_policy = replace(plugin.mixed_precision_policy, reduce_dtype=self._gradient_dtype)
        return accelerator

    def shard_frozen(self, model: nn.Module, world: World) -> nn.Module:
        return shard_frozen(model, world, offloads=self.offloads_optimizer)

    def local_part(self, weight: Tensor) -> Tensor:
        return weight.to_local() if isinstance(weight, DTensor) else weight

    def gathered(self, weight: Tensor) -> AbstractContextManager[Tensor]:
        if not isinstance(weight, DTensor):
            return nullcontext(weight)
        on_device = weight.detach().to(weight.device_mesh.device_type)  # an offloaded weight is gathered there too
        return nullcontext(cast(DTensor, on_device).full_tensor())

    def assign(self, weight: Tensor, value: Tensor | None, world: World) -> None:
        whole = from_first_rank(value, weight.shape, weight.dtype, world)
        if isinstance(weight, DTensor):
            whole = distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
        self.local_part(weight.detach()).copy_(self.local_part(whole))

    def save_state(self, prepared: PreparedModel, checkpoint: Path, world: World) -> None:
        fsdp_checkpoints.save(prepared, self.weights_to_save(prepared.wrapped), checkpoint, world)

    def load_state(self, prepared: PreparedModel, checkpoint: Path, world: World) -> None:
        fsdp_checkpoints.load(prepared, self.weights_to_save(prepared.wrapped), checkpoint, world)
