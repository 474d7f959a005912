"""The fullest rank's peak resident memory in one step. Arguments name the parts, and `longest` must be named."""

import sys

from benchmarks.harness import FOR_MEMORY, OURS, TRL_ULYSSES, check_losses, random_model, run, sample

TILED = OURS.with_settings(tiled_mlp=True)
DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}


def step(contender, length, labelled=None, model=None):
    return run(contender, [[sample(length, labelled or length // 16)]], FOR_MEMORY, model)


def growth(contender, model=None):
    """MiB for each further 1,024 tokens. Under SGD and on long shards, so that activations make the peak."""
    lengths = 4096 * contender.ranks, 8192 * contender.ranks
    small, large = (step(contender.with_settings(optim="sgd"), length, 16, model).peak for length in lengths)
    return (large - small) / (lengths[1] - lengths[0]) * 1024


def against_ulysses():
    steps = [[sample(24576, 1536)]]
    contenders = {"ours, tiled_mlp": TILED, "ours": OURS, "TRL + Ulysses": TRL_ULYSSES}
    results = {name: run(contender, steps, FOR_MEMORY) for name, contender in contenders.items()}
    check_losses(results)
    for name, result in results.items():
        print(f"24,576 tokens, {name}: {result.peak:,.0f} MiB, {result.peak / results['TRL + Ulysses'].peak:.2f}x")
    further = (step(TILED, 49152).peak - results["ours, tiled_mlp"].peak) / 24
    print(f"From there to 49,152, with tiled_mlp: {further:.1f} MiB for each 1,024")


def by_size():
    for name, model, sizes in (
        ("Llama", None, (1, 2, 4)),
        ("Qwen3.5", random_model("qwen3_5_text", **DELTA_NET), (1, 2)),
    ):
        slopes = [growth(OURS._replace(ranks=size), model) for size in sizes]
        for size, slope in zip(sizes, slopes, strict=True):
            print(f"Activations, {name}, P = {size}: {slope:.1f} MiB for each 1,024 tokens, {slope / slopes[0]:.2f}x")


def longest():
    result = step(TILED, 2**17)
    print(f"131,072 tokens, tiled_mlp: {result.peak:,.0f} MiB, loss {result.losses[0]:.3f}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("against_ulysses", "by_size"):
        {function.__name__: function for function in (against_ulysses, by_size, longest)}[part]()
