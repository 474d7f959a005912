"""Attention's forward and backward pass in Qwen3-8B's shape, against the best single call of any kernel.

Transfers are left out: a rank is handed its own keys again.
"""

import statistics
import time
from functools import cache

import torch

from benchmarks.gpu.setting import DEVICE, REHEARSAL, K, config_of
from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.attention.kernels.interface import HeadSpec, Qkv, Softmax
from llamafactory_sp.attention.kernels.selection import BY_OPTION, FASTEST_FIRST, choose_kernels, describe, is_installed
from llamafactory_sp.attention.merge import fused_merge
from llamafactory_sp.attention.ring import NativeRing
from llamafactory_sp.attention.schedule import Schedule
from llamafactory_sp.config.options import ParallelOptions
from llamafactory_sp.distributed.world import World
from llamafactory_sp.models.cost import planner_for
from llamafactory_sp.models.fused.choice import Fused, Sizes, choose_fused
from llamafactory_sp.sharding.blocks import Block

CONFIG, WORLD = config_of("8b"), World(uses_gpu=not REHEARSAL)
HEADS = HeadSpec(DEVICE, torch.bfloat16, CONFIG.num_attention_heads, CONFIG.num_key_value_heads, CONFIG.head_dim)
SOFTMAX = Softmax(HEADS.head_dim**-0.5)
PACK = [int(share * K) for share in (61.3, 30.1, 17.7, 9.2, 4.9, 2.6, 1.3, 0.6, 0.3)]


class Echo:
    """Fills each buffer once, so that the timed rounds copy nothing."""

    def __init__(self):
        self._filled = set()

    def shift(self, outgoing, incoming, hop):
        if incoming.data_ptr() not in self._filled:
            self._filled.add(incoming.data_ptr())
            incoming.copy_(outgoing)
        return lambda: None


def seconds(function, repeats=3):
    """The median, after one call to warm up."""
    times = []
    for _ in range(repeats + 1):
        torch.get_device_module(DEVICE).synchronize()
        start = time.perf_counter()
        function()
        torch.get_device_module(DEVICE).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def random_inputs(tokens):
    counts = HEADS.num_heads, HEADS.num_kv_heads, HEADS.num_kv_heads
    return Qkv(*(torch.randn(tokens, count, HEADS.head_dim, device=DEVICE, dtype=HEADS.dtype) for count in counts))


@cache
def best_single_call(length):
    inputs, blocks = random_inputs(length), BlockBatch([Block(range(length), range(length), True)], DEVICE)

    def both_passes(kernel):
        kernel.backward(inputs.query, inputs, kernel.forward(inputs, blocks, SOFTMAX), blocks, SOFTMAX)

    usable = [kernel for kernel in FASTEST_FIRST if is_installed(kernel.package) and kernel.fits(HEADS)]
    return min(seconds(lambda kernel=kernel: both_passes(kernel)) for kernel in usable)


def share_of_ideal(lengths, size, kernels):
    """Of the slowest rank."""
    plan = planner_for(CONFIG, ParallelOptions(sequence_parallel_size=size)).plan(lengths)

    def of_rank(rank):
        inputs = random_inputs(plan.shard_length(rank))
        ring = NativeRing(Schedule(plan, rank, HEADS, kernels), Echo(), fused_merge)
        return seconds(lambda: ring.backward(inputs.query, inputs, ring.forward(inputs, SOFTMAX), SOFTMAX))

    return sum(map(best_single_call, lengths)) / size / max(map(of_rank, range(size)))


def attention():
    BY_OPTION["cudnn"].area_worth_a_plan = 0  # as late in a run
    kernels = choose_kernels("auto", HEADS, WORLD)
    print(f"  {describe(kernels)}")
    for lengths, size in (
        *(([length], 1) for length in (32 * K, 31 * K - 5, 8 * K + 70)),
        *(([128 * K], size) for size in (2, 8)),
        ([128 * K - 333], 8),
        (PACK, 8),
    ):
        name = f"{sum(lengths):,} tokens" + (", packed" if len(lengths) > 1 else "")
        print(f"  {name:24} P = {size}: {share_of_ideal(lengths, size, kernels):.3f} of ideal", flush=True)


def self_check():
    def check():
        return choose_kernels("auto", HEADS, WORLD), choose_fused(dense, sizes, WORLD)

    dense = (Fused.HEAD, Fused.NORM, Fused.ROPE, Fused.ACTIVATION, Fused.MERGE, Fused.PROJECTION)
    sizes = Sizes(HEADS, CONFIG.hidden_size, CONFIG.vocab_size)
    print(f"  {seconds(check, repeats=1):.2f} s once compiled; fused: {', '.join(check()[1])}")


PARTS = {"attention": attention, "self-check": self_check}
