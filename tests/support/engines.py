"""The options that choose each engine."""

import os
from pathlib import Path

import pytest
import torch

os.environ["DS_ACCELERATOR"] = "cuda" if torch.cuda.device_count() else "cpu"
import deepspeed.runtime.zero.muon.muon_optimizer

# That import and this probe of the machine take seconds. Done here, they are spared every forked rank.
deepspeed.ops.__compatible_ops__  # noqa: B018

ROOT = Path(__file__).parents[2]
ENGINES = {
    "ddp": {},
    **{path.stem: {"deepspeed": str(path)} for path in sorted((ROOT / "configs" / "deepspeed").glob("*.json"))},
    "fsdp2": {"fsdp": True},
}

EACH_ENGINE = [
    pytest.param(name, marks=[pytest.mark.on_gpus_too] * (name in ("ddp", "zero3", "fsdp2"))) for name in ENGINES
]
# As for a large model, whose weights neither stay gathered nor wait for their next use.
_RELEASING = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
AT_SCALE = {"ddp": {}, "zero3": {"deepspeed": {"zero_optimization": _RELEASING}}, "fsdp2": ENGINES["fsdp2"]}
