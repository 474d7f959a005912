"""The ring's forward + backward time on two ranks of one thread, against the fused kernel alone on one thread."""

import os
import statistics
import time

import torch
import torch.distributed as dist
from torch.nn import functional

from llamafactory_sp.attention.kernels.interface import Qkv, Softmax
from llamafactory_sp.attention.micro_batch import AttentionSettings, MicroBatchAttention
from llamafactory_sp.sharding.nesting import GroupPlan
from llamafactory_sp.sharding.planner import Planner
from tests.support.ranks import run_group

SIZE, HEADS, KEY_HEADS, WIDTH, REPEATS = 2, 9, 3, 64, 9
PACK = [4096, 1500, 900, 620, 410, 300, 200, 101, 65]
CASES = [("one sample", [8192], False), ("mixed pack, planned", PACK, False), ("mixed pack, all split", PACK, True)]


def random_inputs(rows):
    return [torch.randn(rows, heads, WIDTH, requires_grad=True) for heads in (HEADS, KEY_HEADS, KEY_HEADS)]


def fused(samples):
    """The CPU kernel has no variable-length form, so a pack takes one call for each sample."""
    for inputs in samples:
        heads_first = (tensor.transpose(0, 1)[None] for tensor in inputs)
        output = functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
        torch.autograd.grad(output, inputs, torch.ones_like(output))


def ring(plan, group, inputs):
    output = MicroBatchAttention(GroupPlan.of(plan), group, AttentionSettings())(
        "layer", Qkv(*inputs), Softmax(WIDTH**-0.5)
    )
    torch.autograd.grad(output, inputs, torch.ones_like(output))


def seconds(function, *args):
    dist.barrier()
    start = time.perf_counter()
    function(*args)
    dist.barrier()
    return time.perf_counter() - start


def measure(group):
    torch.set_num_threads(1)
    results = []
    for name, lengths, split_all in CASES:
        # Attention alone is timed, so the planner is told that nothing else costs anything.
        plan = Planner(size=SIZE, crossover=1, split_all=split_all).plan(lengths)
        shard = random_inputs(plan.shard_length(group.rank))
        samples = [random_inputs(length) for length in lengths] if group.rank == 0 else []
        # Taking turns exposes both to the same drift in the machine's speed. The first round warms up.
        rounds = [(seconds(fused, samples), seconds(ring, plan, group, shard)) for _ in range(REPEATS + 1)][1:]
        results.append((name, rounds))
    return results


if __name__ == "__main__":
    print(f"8,192 tokens, {HEADS} heads, {KEY_HEADS} key heads of {WIDTH}, float32, P = {SIZE}, {os.cpu_count()} cores")
    print(f"{'':24}{'fused':>8}{'ring':>8}{'efficiency':>12}  (range of {REPEATS} rounds)")
    for name, rounds in run_group(SIZE, measure, timeout=900)[0]:
        alone, together = (statistics.median(times) for times in zip(*rounds, strict=True))
        ratios = [one / (SIZE * two) for one, two in rounds]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name:24}{alone:>7.2f}s{together:>7.2f}s{statistics.median(ratios):>12.3f}  ({spread})")
