"""Whole steps of the real SmolLM2-135M on two ranks at P = 1, balanced and with fixed groups.

A step is one unpacked, half-labelled sample for each rank, AdamW included. The lengths are evenly spaced on a
logarithmic scale from 256 to 4,096, and shuffled.
"""

import random

import numpy as np

from benchmarks.harness import OURS, SMOLLM2, check_losses, run, sample

WARM_UP = [4096, 256]  # the heap grows to its size, and the optimizer's state is made
LENGTHS = np.geomspace(256, 4096, 12).round().astype(int).tolist()
random.Random(6).shuffle(LENGTHS)  # its pairs are as uneven as random ones are on average

if __name__ == "__main__":
    samples = [sample(length, length // 2) for length in WARM_UP + LENGTHS]
    steps = [samples[start : start + 2] for start in range(0, len(samples), 2)]
    results = {}
    for name, is_balanced in (("fixed groups", False), ("balanced", True)):
        contender = OURS.with_settings(sequence_parallel_size=1, balance_across_groups=is_balanced)
        results[name] = run(contender, steps, model=SMOLLM2)
    check_losses(results)

    fixed, balanced = (result.seconds[1:] for result in results.values())
    print(f"{'lengths':>14}{'fixed groups':>14}{'balanced':>10}")
    for step, fixed_seconds, balanced_seconds in zip(steps[1:], fixed, balanced, strict=True):
        lengths = " + ".join(str(len(row["input_ids"])) for row in step)
        print(f"{lengths:>14}{fixed_seconds:>12.1f} s{balanced_seconds:>8.1f} s")
    print(f"Balanced steps are {sum(fixed) / sum(balanced):.2f}x as fast.")
