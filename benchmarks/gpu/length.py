"""Qwen3-8B with LoRA: the memory of very long samples on one card, and the cost of offloading."""

from functools import partial
from statistics import median

from benchmarks.gpu.setting import K, train
from benchmarks.harness import OURS

PLAIN = OURS._replace(ranks=1).with_settings(activation_budget_gib=0)  # or kept layers would have nothing to offload
OFFLOADED = PLAIN.with_settings(use_unsloth_gc=True)


def one_step(model, length, note=""):
    if result := train(OFFLOADED.with_settings(tiled_mlp=True, keep_attention_results=False), model, [length]):
        memory = f"{result.peak / 1024:.1f} GiB on the card, {result.host_peak / 1024:.1f} GiB on the host"
        print(f"  {length:,} tokens: {result.seconds[0]:.0f} s, {memory}{note}")


def offloading():
    results = [train(contender, "8b", [32 * K] * 7) for contender in (PLAIN, OFFLOADED)]
    if all(results):
        plain, offloaded = (median(result.seconds[2:]) for result in results)
        peaks = " to ".join(f"{result.peak / 1024:.1f}" for result in results)
        print(f"  At {32 * K:,} tokens it costs {offloaded / plain - 1:.1%}, and takes the peak from {peaks} GiB.")


PARTS = {
    "length-256k": partial(one_step, "8b", 256 * K),
    # All 36 layers would take longer than a part may.
    "length-500k": partial(
        one_step, "8b-third", 500 * K, "; of 12 layers, so add 8.6 GiB of weights and triple the host's"
    ),
    "offloading": offloading,
}
