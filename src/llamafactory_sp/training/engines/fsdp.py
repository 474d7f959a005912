"""FSDP2, through the Trainer's own options."""

from pathlib import Path

from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch import Tensor
from torch.distributed.fsdp import StateDictType
from torch.distributed.tensor import DTensor
from transformers import Trainer

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.config.trainer import TrainerOptions
from llamafactory_sp.errors import UserError
from llamafactory_sp.training.engines.engine import Engine


class Fsdp(Engine):
    name = "FSDP2"
    shards_weights = needs_shared_folder = True

    def __init__(self, trainer: TrainerOptions, *, may_checkpoint: bool) -> None:
        given = trainer.fsdp_config or {}
        given = given if isinstance(given, dict) else read_json_object(Path(given).expanduser())
        config = {key.removeprefix("fsdp_"): value for key, value in given.items()}
        if str(config.get("version", 2)) != "2" or config.get("xla"):
            raise UserError("Only FSDP2 is supported. Remove `version` and `xla` from fsdp_config.")
        if config.pop("activation_checkpointing", False) and not may_checkpoint:
            raise UserError(
                "fsdp_config asks for activation checkpointing, and disable_gradient_checkpointing for none."
            )
        self.loads_on_first_rank = str(config.get("cpu_ram_efficient_loading")).lower() != "false"
        self.arguments = {"fsdp_config": config | {"cpu_ram_efficient_loading": self.loads_on_first_rank}}

    def adapt(self, trainer: Trainer) -> None:
        accelerator, arguments = trainer.accelerator, trainer.args
        # Otherwise every rank would hold whole gradients during accumulation.
        accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True
        if accelerator.distributed_type == DistributedType.MULTI_CPU:
            # accelerate picks FSDP for accelerators only, and would run DDP without a word.
            plugin = FullyShardedDataParallelPlugin(**arguments.fsdp_plugin_args)
            if arguments.mixed_precision != "no":
                plugin.set_mixed_precision(arguments.mixed_precision)
            accelerator.state.fsdp_plugin = plugin
            accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            trainer.is_fsdp_enabled = True

    def local_part(self, weight: Tensor) -> Tensor:
        return weight.to_local() if isinstance(weight, DTensor) else weight

    def save_whole(self, trainer: Trainer) -> None:
        trainer.accelerator.state.fsdp_plugin.state_dict_type = StateDictType.FULL_STATE_DICT
