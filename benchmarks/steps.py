"""Whole training steps of the real SmolLM2-135M, ours and the peers', on the same samples and the same two cores.

A step is one half-labelled sample, AdamW included. The contenders take turns, and each one's best turn counts.
"""

from benchmarks.harness import LLAMA_FACTORY, OURS, SMOLLM2, TRL, check_losses, run, sample

TURNS = 3
WARM_UP = [4096, 640]  # the heap grows to its size, and the optimizer's state is made
LENGTHS = [2304, 512, 4096, 1408, 3200]
CONTENDERS = {
    "ours": OURS.with_settings(fused_kernels=True, activation_budget_gib=2),
    "TRL": TRL,
    "LLaMA-Factory": LLAMA_FACTORY,
}

if __name__ == "__main__":
    steps = [[sample(length, length // 2)] for length in WARM_UP + LENGTHS]
    best = dict.fromkeys(CONTENDERS, 0.0)
    for turn in range(1, TURNS + 1):
        results = {}
        for name, contender in CONTENDERS.items():
            results[name] = result = run(contender, steps, model=SMOLLM2)
            speed = sum(LENGTHS) / sum(result.seconds[len(WARM_UP) :])
            best[name] = max(best[name], speed)
            print(f"Turn {turn}, {name:14}{speed:6.1f} tokens a second", flush=True)
        check_losses(results)
    ours, *peers = best.values()
    print(
        *(f"{name}: {speed:.1f}." for name, speed in best.items()), f"Against the faster peer: {ours / max(peers):.2f}x"
    )
