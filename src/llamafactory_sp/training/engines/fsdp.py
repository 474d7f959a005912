"""FSDP2, set up from `fsdp_config` and from the options of expert parallelism and hybrid sharding."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import cast

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.utils.fsdp_utils import fsdp2_prepare_auto_wrap_policy
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from transformers import PreTrainedConfig, TrainingArguments

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.config.options import Options
from llamafactory_sp.distributed.weight_meshes import WeightMeshes, form_weight_meshes
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError
from llamafactory_sp.models.anatomy import Model
from llamafactory_sp.models.loading.lazy import LazyTensor
from llamafactory_sp.models.loading.pretrained import load_weights
from llamafactory_sp.training.engines import fsdp_checkpoints
from llamafactory_sp.training.engines.engine import Engine
from llamafactory_sp.training.engines.expert_parallel import ExpertSharing
from llamafactory_sp.training.engines.fsdp_prepared import FsdpPrepared
from llamafactory_sp.training.engines.fsdp_sharding import Sharding, has_mesh_for_each_weight
from llamafactory_sp.training.engines.fsdp_weights import fill, gather_lazily, shard_and_fill
from llamafactory_sp.training.engines.prepared import PreparedModel, make_accelerator, make_scheduler
from llamafactory_sp.training.engines.span import fsdp_plugin_of
from llamafactory_sp.training.engines.ties import keep_ties


class Fsdp(Engine):
    name = "FSDP2"
    shards_weights = True
    shards_optimizer = True
    needs_shared_folder = True
    state_holds_weights = True
    _gradient_dtype: torch.dtype | None = None

    def __init__(self, options: Options, world: World) -> None:
        self._options = options
        self._world = world
        trainer = options.trainer
        given = trainer.fsdp_config or {}
        if not isinstance(given, dict):
            given = read_json_object(Path(given).expanduser())
        config = {key.removeprefix("fsdp_"): value for key, value in given.items()}
        if str(config.get("version", 2)) != "2" or config.get("xla"):
            raise UserError("Only FSDP2 is supported. Remove `version` and `xla` from fsdp_config.")
        if config.pop("activation_checkpointing", False) and options.model.disable_gradient_checkpointing:
            raise UserError(
                "fsdp_config asks for activation checkpointing, and disable_gradient_checkpointing for none."
            )
        if config.get("auto_wrap_policy") == "SIZE_BASED_WRAP" and config.get("min_num_params"):
            raise UserError(
                "SIZE_BASED_WRAP would wrap the list of layers, which FSDP2 cannot gather. "
                "Remove auto_wrap_policy and min_num_params from fsdp_config, and each layer is gathered on its own."
            )
        self.loads_slices = str(config.get("cpu_ram_efficient_loading")).lower() != "false"
        self.offloads_optimizer = bool(config.get("cpu_offload")) or "offload" in str(trainer.fsdp)
        # With that key on, transformers would leave the buffers empty on all ranks but a machine's first.
        self.arguments = {"fsdp_config": config | {"cpu_ram_efficient_loading": False}}

    def model_problems(self, configs: Sequence[PreTrainedConfig]) -> Iterator[str]:
        sharding = self._options.sharding
        if sharding.expert_parallel_size == 1:
            return
        if not has_mesh_for_each_weight():
            yield f"expert_parallel_size needs a later torch than {torch.__version__}. Install 2.14 or later."
        models = [load_weights(config, self._options.model, torch.float32, on_meta=True) for config in configs]
        sharing = ExpertSharing.together([ExpertSharing.of(model) for model in models])
        replica_ranks = self._world.size // sharding.dp_replicate_size
        yield from sharing.problems(sharding.expert_parallel_size, replica_ranks)

    def add_gradients_in(self, dtype: torch.dtype) -> None:
        self._gradient_dtype = dtype

    def take_over(self, model: Model) -> None:
        keep_ties(model)

    def prepare_for_training(
        self, model: Model, arguments: TrainingArguments, new_optimizer: Callable[[], Optimizer], total_steps: int
    ) -> PreparedModel:
        accelerator = self._accelerator(arguments)
        self._shard(model, accelerator)
        optimizer = accelerator.prepare_optimizer(new_optimizer())
        if hasattr(model, "generate"):  # a repository's own code may have none
            register_fsdp_forward_method(model, "generate")  # for callbacks that sample from the model
        return FsdpPrepared(
            model=model,
            wrapped=model,
            accelerator=accelerator,
            arguments=arguments,
            optimizer=optimizer,
            scheduler=make_scheduler(optimizer, arguments, total_steps),
            sizes=self._options.sharding,
        )

    def prepare_for_evaluation(self, model: Model, arguments: TrainingArguments) -> PreparedModel:
        accelerator = self._accelerator(arguments)
        self._shard(model, accelerator)
        return PreparedModel(model=model, wrapped=model, accelerator=accelerator, arguments=arguments)

    def _shard(self, model: Model, accelerator: Accelerator) -> None:
        plugin = fsdp_plugin_of(accelerator)
        plugin.set_auto_wrap_policy(model)
        sharding = Sharding(
            meshes=self._meshes,
            is_layer=fsdp2_prepare_auto_wrap_policy(plugin, model) or (lambda module: False),
            precision=plugin.mixed_precision_policy or MixedPrecisionPolicy(),
            offload=self._offload_policy(),
            reshards_layers=plugin.reshard_after_forward,
        )
        if accelerator.mixed_precision != "no":  # the optimizer then steps in float32, even under pure_bf16
            for weight in model.parameters():
                if weight.requires_grad:
                    weight.data = weight.data.float()
        shard_and_fill(model, sharding, self._world)
        accelerator.prepare(model)  # it finds the model sharded, and only notes it

    @cached_property
    def _meshes(self) -> WeightMeshes:
        """A second model shares them, since each NCCL communicator takes GPU memory."""
        sharding = self._options.sharding
        return form_weight_meshes(self._world, sharding.dp_replicate_size, sharding.expert_parallel_size)

    def _offload_policy(self) -> OffloadPolicy:
        if self.offloads_optimizer:
            return CPUOffloadPolicy(pin_memory=self._world.uses_gpu)
        return OffloadPolicy()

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

    def shard_frozen(self, model: Model, world: World) -> nn.Module:
        layer_classes = getattr(model, "_no_split_modules", None) or ()
        sharding = Sharding(
            meshes=self._meshes,
            is_layer=lambda module: type(module).__name__ in layer_classes,
            precision=MixedPrecisionPolicy(),
            offload=self._offload_policy(),
            is_frozen=True,
        )
        shard_and_fill(model, sharding, world)
        return model

    def local_part(self, weight: Tensor) -> Tensor:
        return weight.to_local() if isinstance(weight, DTensor) else weight

    def gathered(self, weight: Tensor) -> AbstractContextManager[Tensor]:
        if not isinstance(weight, DTensor):
            return nullcontext(weight)
        on_device = weight.detach().to(weight.device_mesh.device_type)  # an offloaded weight is gathered there too
        return nullcontext(cast(DTensor, on_device).full_tensor())

    def gathered_lazily(self, weight: Tensor, *, keeps: bool) -> LazyTensor:
        if not isinstance(weight, DTensor):
            return super().gathered_lazily(weight, keeps=keeps)
        return gather_lazily(weight, self._world, keeps=keeps)

    def fill(self, weights: dict[str, Tensor], values: dict[str, Tensor], world: World) -> None:
        fill(weights, values, world)

    def save_state(self, prepared: PreparedModel, checkpoint: Path, world: World) -> None:
        fsdp_checkpoints.save(prepared, self.weights_to_save(prepared.wrapped), checkpoint, world)

    def load_state(self, prepared: PreparedModel, checkpoint: Path, world: World) -> None:
        fsdp_checkpoints.load(prepared, self.weights_to_save(prepared.wrapped), checkpoint, world)
