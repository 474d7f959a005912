"""The options that choose each engine."""

import os
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"
import deepspeed.runtime.zero.muon.muon_optimizer

# That import and this probe of the machine take seconds. Done here, they are spared every forked rank.
deepspeed.ops.__compatible_ops__  # noqa: B018

ROOT = Path(__file__).parents[2]
ENGINES = {
    "ddp": {},
    **{path.stem: {"deepspeed": str(path)} for path in sorted((ROOT / "configs" / "deepspeed").glob("*.json"))},
    "fsdp2": {"fsdp": True},
}
