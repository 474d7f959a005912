"""The error that each engine makes in adding gradients up under `bf16`, by ranks and micro-batches."""

import os
import tempfile
from pathlib import Path

os.environ |= {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}  # ranks are forked

from tests.support.engines import ENGINES
from tests.support.models import save_tiny_model
from tests.support.precision import summing_error

LAYOUTS = ((2, 1), (8, 1), (2, 64))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        options = {"model_name_or_path": str(save_tiny_model(Path(name, "model"), "llama")), "template": "chatml"}
        options |= {"output_dir": f"{name}/out", "do_train": True, "finetuning_type": "full", "save_strategy": "no"}
        options |= {"per_device_train_batch_size": 1, "disable_tqdm": True}
        print(
            "Engine", "gradient_dtype", *(f"{ranks} ranks x {steps}" for ranks, steps in LAYOUTS), sep=" | ", flush=True
        )
        for engine in ("ddp", "zero1", "zero2", "zero3", "fsdp2"):
            for dtype in ("float32", "bfloat16")[: 1 if engine == "ddp" else 2]:
                settings = options | ENGINES[engine] | {"gradient_dtype": dtype}
                print(
                    engine, dtype, *(f"{summing_error(settings, *one):.1e}" for one in LAYOUTS), sep=" | ", flush=True
                )


if __name__ == "__main__":
    main()
