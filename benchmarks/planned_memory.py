"""`plan`'s peak against that of live tensors in real CPU runs. Arguments choose the cases that hold them all."""

import os
import sys
import tempfile

# Ranks are forked from this process, and neither CUDA nor a pool of threads survives a fork.
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

from tests.support.memory_cases import CASES, TOLERANCE, options_of
from tests.support.tensor_memory import measured_peak, planned_peak

if __name__ == "__main__":
    errors = []
    print(f"{'Model, ranks and settings':40} {'MiB':>7} {'planned':>8}")
    with tempfile.TemporaryDirectory() as folder:
        for case in (case for case in CASES if set(sys.argv[1:]) <= set(case.split())):
            run = options_of(case, folder)
            measured = measured_peak(*run, timeout=1800)
            errors.append(planned_peak(*run) / measured - 1)
            print(f"{case:40} {measured / 2**20:7.1f} {errors[-1]:+8.1%}", flush=True)
    print(f"{len(errors)} runs, from {min(errors):+.1%} to {max(errors):+.1%}.")
    sys.exit(max(map(abs, errors)) > TOLERANCE)
