"""From the plans alone: what prefix trees cost to plan, how evenly they load the ranks, and their kernel calls."""

import random
import time
from itertools import accumulate

import numpy as np
import torch
from transformers import Qwen3Config

from llamafactory_sp.attention.kernels.flash import TorchFlashKernel
from llamafactory_sp.attention.kernels.interface import HeadSpec
from llamafactory_sp.attention.schedule import Schedule
from llamafactory_sp.config.options import ParallelOptions
from llamafactory_sp.models.cost import planner_for
from llamafactory_sp.sharding.ring_blocks import RankBlocks

QWEN3_8B = Qwen3Config(hidden_size=4096, intermediate_size=12288, num_attention_heads=32, num_key_value_heads=8)
HEADS = HeadSpec(torch.device("cpu"), torch.bfloat16, 32, 8, 128)
REPEATS = 5


def trajectory(turns):
    history, answers = ([random.randint(*bounds) for _ in range(turns)] for bounds in ((100, 900), (200, 3000)))
    apart = sum(accumulate(history)) + sum(answers)
    return [*history, *answers], [None, *range(turns - 1), *range(turns)], apart


def fan(start, count, shortest, longest):
    branches = [random.randint(shortest, longest) for _ in range(count)]
    return [start, *branches], [None, *[0] * count], start * count + sum(branches)


def milliseconds(function, *arguments):
    """Of CPU time, the least of a few runs."""
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        function(*arguments)
        times.append(time.process_time() - start)
    return 1000 * min(times)


def schedule(planner, lengths, parents):
    return Schedule(planner.plan(lengths, parents), planner.size // 2, HEADS, [TorchFlashKernel()])


def waiting(plan, crossover):
    """How much longer than the mean the ranks take, if each ring step waits for its slowest rank."""
    steps = np.zeros((plan.size, plan.size))
    by_rank = [RankBlocks(plan, rank) for rank in range(plan.size)]
    for rank, distance in np.ndindex(steps.shape):
        blocks = by_rank[rank].against((rank - distance) % plan.size)
        steps[rank, distance] = sum(len(one.queries) * len(one.keys) * (2 - one.causal) for one in blocks) / crossover
    steps[:, 0] += [plan.shard_length(rank) for rank in range(plan.size)]
    return steps.max(0).sum() / steps.mean(0).sum() - 1


if __name__ == "__main__":
    random.seed(0)
    forests = {
        "20 turns": trajectory(20),
        "200 turns": trajectory(200),
        "16 questions on 100k tokens": fan(100_000, 16, 50, 400),
        "16 long answers to 8k": fan(8000, 16, 2000, 16_000),
        "a system prompt of 1,000": fan(1000, 300, 200, 2000),
        "a system prompt of 30": fan(30, 300, 200, 2000),
    }
    print(f"{'':28}   P  trained/computed  slowest rank  with waiting  planning  and scheduling  calls a layer")
    for name, (lengths, parents, apart) in forests.items():
        for size in (2, 8, 64):
            planner = planner_for(QWEN3_8B, ParallelOptions(sequence_parallel_size=size))
            plan, made = planner.plan(lengths, parents), schedule(planner, lengths, parents)
            costs, calls = planner.rank_costs(plan), sum(map(len, (made.diagonal, made.local, *made.remote)))
            print(
                f"{name:28}{size:>4}{apart / sum(plan.lengths):>18.1f}{max(costs) / np.mean(costs) - 1:>+14.1%}"
                f"{waiting(plan, planner.crossover):>+14.1%}{milliseconds(planner.plan, lengths, parents):>7.1f} ms"
                f"{milliseconds(schedule, planner, lengths, parents):>13.1f} ms{calls:>15}"
            )
