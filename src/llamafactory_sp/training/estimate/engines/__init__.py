"""What each engine holds in memory and sends between ranks, as read from its source."""

from llamafactory_sp.training.estimate.engines.ddp import EngineModel
from llamafactory_sp.training.estimate.engines.fsdp import FsdpModel
from llamafactory_sp.training.estimate.engines.zero import ZeroModel
from llamafactory_sp.training.estimate.engines.zero3 import Zero3Model
from llamafactory_sp.training.estimate.job import Job


def engine_model(job: Job) -> EngineModel:
    """Return the model of the engine that the job's options choose."""
    if job.options.trainer.fsdp:
        return FsdpModel(job)
    if not job.deepspeed:
        return EngineModel(job)
    if job.deepspeed["zero_optimization"]["stage"] == 3:
        return Zero3Model(job)
    return ZeroModel(job)
