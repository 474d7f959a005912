"""Version 1 under FSDP2, which accelerate wrote in its own layout: as whole files, or as a folder of shards."""

from pathlib import Path

from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils import load_fsdp_model, load_fsdp_optimizer

from llamafactory_sp.training.checkpoints.record import read_record
from llamafactory_sp.training.engines.fsdp import Fsdp
from llamafactory_sp.training.engines.fsdp_checkpoints import bare_optimizer
from llamafactory_sp.training.engines.prepared import PreparedModel

_WEIGHT_SHARDS = "pytorch_model_fsdp_0"


def has_accelerate_state(checkpoint: Path) -> bool:
    record = read_record(checkpoint)
    return record.version == 1 and record.run.engine == Fsdp.name


def has_only_weight_shards(checkpoint: Path) -> bool:
    """Under SHARDED_STATE_DICT, the weights were saved in no form that transformers reads."""
    return (checkpoint / _WEIGHT_SHARDS).is_dir()


def load_accelerate_weights(prepared: PreparedModel, checkpoint: Path) -> None:
    load_fsdp_model(_plugin(checkpoint), prepared.accelerator, prepared.wrapped, str(checkpoint), adapter_only=True)


def load_accelerate_state(prepared: PreparedModel, checkpoint: Path) -> None:
    """Load the weights and the optimizer's state."""
    load_accelerate_weights(prepared, checkpoint)
    optimizer = bare_optimizer(prepared)
    load_fsdp_optimizer(
        _plugin(checkpoint), prepared.accelerator, optimizer, prepared.wrapped, str(checkpoint), adapter_only=True
    )


def _plugin(checkpoint: Path) -> FullyShardedDataParallelPlugin:
    kind = "SHARDED_STATE_DICT" if has_only_weight_shards(checkpoint) else "FULL_STATE_DICT"
    return FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
