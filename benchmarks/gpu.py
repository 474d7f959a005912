"""On one GPU: a rank's whole block schedule against 1/P of one fused call, and a whole step against stock transformers.

Transfers are left out: a rank is handed its own keys again. `--rehearse` runs small sizes on the CPU.
"""

import copy
import statistics
import sys
import time

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from llamafactory_sp.attention.kernels.interface import Qkv, Scoring
from llamafactory_sp.attention.kernels.selection import select_kernel
from llamafactory_sp.attention.micro_batch import AttentionSettings, MicroBatchAttention
from llamafactory_sp.attention.ring import NativeRing
from llamafactory_sp.attention.schedule import Schedule
from llamafactory_sp.data.samples import Sample
from llamafactory_sp.data.shards import ShardBuilder, agree_on_shards
from llamafactory_sp.models.bridge import ShardTask, connect
from llamafactory_sp.sharding.planner import Planner
from llamafactory_sp.sharding.world import Group, World

REHEARSAL = "--rehearse" in sys.argv
DEVICE = torch.device("cpu" if REHEARSAL else "cuda")
TOKENS = 512 if REHEARSAL else 2**17
HEADS, KEY_HEADS, WIDTH = 28, 4, 128
CASES = {"one sample": [TOKENS], "packed": [TOKENS // part for part in (2, 4, 8, 16, 32, 64, 128, 128)]}


class Echo:
    def shift(self, tensor, hop):
        return lambda: tensor


def seconds(function):
    times = []
    for _ in range(4):
        torch.get_device_module(DEVICE).synchronize()
        start = time.perf_counter()
        function()
        torch.get_device_module(DEVICE).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def schedule_seconds(lengths, size, rank, kernel):
    plan = Planner(size=size, crossover=1).plan(lengths)
    rows, scoring = len(plan.token_index(rank)), Scoring(WIDTH**-0.5)
    inputs = Qkv(
        *(torch.randn(rows, heads, WIDTH, device=DEVICE).bfloat16() for heads in (HEADS, KEY_HEADS, KEY_HEADS))
    )
    ring = NativeRing(Schedule(plan, rank, DEVICE), Echo(), kernel)
    return seconds(lambda: ring.backward(inputs.query, inputs, ring.forward(inputs, scoring), scoring))


def schedules():
    kernel = select_kernel("auto", DEVICE, torch.bfloat16, WIDTH)
    print(f"{TOKENS:,} tokens, {kernel.name}; efficiency of the slower of the first and the last rank")
    for name, lengths in CASES.items():
        fused = schedule_seconds(lengths, 1, 0, kernel)
        for size in (2, 4, 8):
            slowest = max(schedule_seconds(lengths, size, rank, kernel) for rank in (0, size - 1))
            print(f"  {name:12} P = {size}: {fused / size / slowest:.3f}")


def whole_step():
    shape = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1000} if REHEARSAL else {"vocab_size": 152064}
    config = AutoConfig.for_model(
        "qwen2", **{"hidden_size": 1536, "intermediate_size": 8960} | shape, num_hidden_layers=8
    )
    config.num_attention_heads, config.num_key_value_heads = config.hidden_size // WIDTH, 2
    stock = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(DEVICE).train()
    connect(ours := copy.deepcopy(stock))
    ids = np.random.default_rng(0).integers(config.vocab_size, size=TOKENS // 8)
    shard = ShardBuilder(planner=Planner(size=1, crossover=1)).build([Sample(ids, ids)], 0)
    agree_on_shards([shard], World())
    shard = {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in shard.items()}

    def our_loss():
        attention = MicroBatchAttention(shard["plan"], Group(), AttentionSettings(keep_results=True))
        return ours(input_ids=shard["input_ids"], shard_task=ShardTask(shard, attention)) / (len(ids) - 1)

    def stock_loss():
        return stock(input_ids=shard["input_ids"], labels=shard["input_ids"], use_cache=False).loss

    print(f"Forward and backward of 8 layers on {len(ids):,} tokens, in bfloat16, with checkpointing")
    for name, model, loss in (("ours", ours, our_loss), ("stock", stock, stock_loss)):
        model.activation_checkpointing_enable()
        if not REHEARSAL:
            torch.cuda.reset_peak_memory_stats()
        taken = seconds(lambda loss=loss: loss().backward())
        memory = "" if REHEARSAL else f", {torch.cuda.max_memory_allocated() / 2**20:,.0f} MiB"
        print(f"  {name:6} {taken:.3f} s{memory}, loss {loss().item():.4f}")
        model.zero_grad()


if __name__ == "__main__":
    if not REHEARSAL and not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    print("A rehearsal on the CPU, whose figures mean nothing." if REHEARSAL else torch.cuda.get_device_name())
    schedules()
    whole_step()
