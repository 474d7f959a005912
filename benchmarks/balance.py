"""From the plans alone: how evenly packs of 128k tokens load the ranks, and how much of them travels."""

import time

import numpy as np
from transformers import Qwen2Config

from llamafactory_sp.config.options import ParallelOptions
from llamafactory_sp.models.cost import planner_for

TOKENS = 2**17
QWEN_7B = Qwen2Config(hidden_size=3584, intermediate_size=18944, num_attention_heads=28, num_key_value_heads=4)
TOKEN_BYTES = 2 * 4 * 128 * 2  # keys and values in bfloat16


def packs():
    """Log-normal and Pareto lengths, of several spreads."""
    random = np.random.default_rng(0)
    for _ in range(20):
        for drawn in (
            *(random.lognormal(7, spread, 4000) for spread in (1, 1.5, 2)),
            200 * (1 + random.pareto(1.1, 4000)),
        ):
            lengths = drawn.clip(1, TOKENS // 2).astype(int)
            lengths = lengths[lengths.cumsum() < TOKENS].tolist()
            yield [*lengths, TOKENS - sum(lengths)]


def sent_mib(plan):
    """By all ranks, in one layer's forward pass."""
    return plan.ring_length * plan.size * (plan.size - 1) * TOKEN_BYTES / 2**20


if __name__ == "__main__":
    print("   P  slowest rank, worst pack  planning, worst  MiB sent a layer  if all were split")
    for size in (2, 4, 8, 16, 32, 64):
        planner, splitter = (
            planner_for(QWEN_7B, ParallelOptions(sequence_parallel_size=size, sequence_parallel_split=split))
            for split in ("auto", "all")
        )
        excess, seconds, sent = [], [], []
        for lengths in packs():
            start = time.perf_counter()
            plan = planner.plan(lengths)
            seconds.append(time.perf_counter() - start)
            excess.append(max(costs := planner.rank_costs(plan)) / np.mean(costs) - 1)
            sent.append((sent_mib(plan), sent_mib(splitter.plan(lengths))))
        ours, everything = np.mean(sent, axis=0)
        print(
            f"{size:>4}  {max(excess):>+24.1%}  {1000 * max(seconds):>12.1f} ms  {ours:>16,.0f}  {everything:>17,.0f}"
        )
