"""On one GPU, in parts of under eight minutes. Arguments choose the parts by the start of their names.

`--list` names them, and `--rehearse` runs tiny sizes on the CPU.
"""

import sys

import torch

from benchmarks.gpu import attention, indexed, length, race
from benchmarks.gpu.setting import CARD, REHEARSAL

PARTS = attention.PARTS | indexed.PARTS | race.PARTS | length.PARTS

if __name__ == "__main__":
    starts = tuple(argument for argument in sys.argv[1:] if argument not in ("--list", "--rehearse")) or ("",)
    if unknown := [start for start in starts if not any(name.startswith(start) for name in PARTS)]:
        sys.exit(f"No part starts with {unknown[0]}. See --list.")
    chosen = [name for name in PARTS if name.startswith(starts)]
    if "--list" in sys.argv:
        print(*chosen, sep="\n")
        sys.exit()
    if not REHEARSAL and not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU. --rehearse runs it on the CPU.")
    print("A rehearsal on the CPU, whose figures mean nothing." if REHEARSAL else CARD)
    for name in chosen:
        print(f"\n{name}", flush=True)
        PARTS[name]()
        torch.cuda.empty_cache()
    race.report()
