"""The options that choose each engine."""

import os
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"
import deepspeed  # noqa: F401 (imported once here, so that forked ranks need not)

ROOT = Path(__file__).parents[2]
ENGINES = {
    "ddp": {},
    **{path.stem: {"deepspeed": str(path)} for path in sorted((ROOT / "configs" / "deepspeed").glob("*.json"))},
    "fsdp2": {"fsdp": True},
}
