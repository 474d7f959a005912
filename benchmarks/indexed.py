"""One step of a small DeepSeek-V3.2 on ever longer samples: ours on two ranks, and stock transformers under TRL.

The model has two layers, and the published top-k of 2,048. Memory is the fullest process's peak resident size. What
lies beyond the weights is that, less what the process held before its step. Arguments choose `ours` or `stock`.
"""

import resource
import sys

from benchmarks.harness import FOR_MEMORY, OURS, TRL, Failed, check_losses, random_model, run, sample

SHAPE = {"num_hidden_layers": 2, "num_key_value_heads": 4, "head_dim": 16, "first_k_dense_replace": 1}
SHAPE |= {"q_lora_rank": 64, "kv_lora_rank": 48, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}
SHAPE |= {"index_topk": 2048, "index_n_heads": 16, "index_head_dim": 32}
SHAPE |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 256}
CONTENDERS = {"ours": OURS, "stock": TRL}
LENGTHS = (4096, 8192, 16384, 32768)
LIMIT_GIB = 16
"""A process that asks for more fails, and leaves the machine's other programs alone."""


def step(name, length):
    # Adam's state would count as memory beyond the weights that does not grow, and so flatter the ratio.
    contender = CONTENDERS[name].with_settings(optim="sgd")
    return run(
        contender, [[sample(length, length // 16, seed=length)]], FOR_MEMORY, random_model("deepseek_v32", **SHAPE)
    )


def measure(name):
    """Print a line for each length up to the first that fails, and return the results."""
    results = {}
    for length in LENGTHS:
        try:
            result = step(name, length)
        except Failed as failure:
            if "allocate memory" not in str(failure):
                raise
            print(f"{name}, {length:,} tokens: runs out of {LIMIT_GIB} GiB", flush=True)
            break
        results[length] = result
        memory = f"{result.peak:,.0f} MiB, {result.host_growth:,.0f} beyond the weights"
        print(f"{name}, {length:,} tokens: {memory}, {result.seconds[0]:.1f} s", flush=True)
    if {8192, 32768} <= results.keys():
        growth = results[32768].host_growth / results[8192].host_growth
        print(f"{name}: {growth:.2f} times the memory beyond the weights for 4 times the length")
    return results


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (LIMIT_GIB * 2**30, LIMIT_GIB * 2**30))
    by_name = {name: measure(name) for name in sys.argv[1:] or CONTENDERS}
    for length in set(LENGTHS).intersection(*by_name.values()):
        check_losses({name: results[length] for name, results in by_name.items()})
