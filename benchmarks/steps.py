"""Whole training steps, ours and the peers', on the same samples and the same two cores.

Each time is the median of four steps after two to warm up, AdamW included. Arguments name the rows to run.
"""

import sys
from statistics import median

from benchmarks.harness import LLAMA_FACTORY, OURS, SMOLLM2, TRL, TRL_ULYSSES, check_losses, run, sample, short_lengths

STEPS = 6  # the heap grows for a few steps, and the peers' far more than ours
CONTENDERS = {
    "ours": OURS,
    "TRL": TRL,
    "TRL + Ulysses": TRL_ULYSSES,
    "LLaMA-Factory": LLAMA_FACTORY,
    "with neat_packing": LLAMA_FACTORY.with_settings(neat_packing=True),
}


def one_sample(length, labelled):
    return [[sample(length, labelled)] for _ in range(STEPS)]


def mixed():
    """On gloo, Ulysses needs rows in equally long twos. So the short ones are doubled, and the long ones meet."""
    lengths = short_lengths(2048)
    steps = [[sample(length, length // 2) for length in lengths for _ in range(2)] for _ in range(STEPS)]
    for number, step in enumerate(steps):
        step.insert(0 if number % 2 else len(step), sample(4096, 256))
    return steps


ROWS = {
    "long": (one_sample(8192, 512), None),
    "mixed": (mixed(), None),
    "reasoning": (one_sample(8192, 7680), None),
    "SmolLM2-135M": (one_sample(2048, 128), SMOLLM2),
}

if __name__ == "__main__":
    print(f"{'seconds a step':16}", *(f"{name:>18}" for name in CONTENDERS), "  against the fastest peer")
    for name in sys.argv[1:] or ROWS:
        steps, model = ROWS[name]
        # Packing changes nothing for one sample, and Ulysses cannot halve SmolLM2's 9 heads.
        left_out = {"with neat_packing"} if len(steps[0]) == 1 else set()
        left_out |= {"TRL + Ulysses"} if model else set()
        results = {title: run(one, steps, model=model) for title, one in CONTENDERS.items() if title not in left_out}
        seconds = {title: median(result.seconds[2:]) for title, result in results.items()}
        ours, *peers = seconds.values()
        cells = (f"{seconds[title]:>18.2f}" if title in results else " " * 18 for title in CONTENDERS)
        print(f"{name:16}", *cells, f"  {min(peers) / ours:.2f}x", flush=True)
        if len(steps[0]) > 1:
            del results["TRL + Ulysses"]  # its loss is a mean of sample means, and not the token mean
        check_losses(results)
