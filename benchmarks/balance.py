"""From the plans alone: how evenly steps load the cards, beside fixed groups, and how long it takes to deal one."""

import tempfile
import time
from dataclasses import replace
from itertools import islice, product
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from transformers import Qwen2Config, Qwen3Config

from llamafactory_sp.config.options import ParallelOptions
from llamafactory_sp.data.batching.counting import count_steps
from llamafactory_sp.data.batching.dealer import Dealer
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.sampler import StepSampler
from llamafactory_sp.data.batching.shards import ShardBuilder
from llamafactory_sp.data.samples.sample import IGNORED, SCHEMA, Sample, SampleFile, Selection, record_batch
from llamafactory_sp.devices.hardware import CARDS, Cluster
from llamafactory_sp.models.cost import balancer_for, planner_for
from llamafactory_sp.models.support import Support

TOKENS = 2**17
GROUP_SIZE = 8
QWEN3_8B = Qwen3Config(
    num_hidden_layers=36, hidden_size=4096, intermediate_size=12288, num_attention_heads=32, num_key_value_heads=8
)
SUPPORT = Support(
    is_shardable=True, is_tested=True, can_share=True, shares_prefixes=True, sharing_notice="", aux_loss_coef=0
)
HOP_BYTES = 36 * 2 * 8 * 128 * (2 + 2 + 4)  # all layers' keys and values twice in bfloat16, and gradients in float32
NUM_SAMPLES = 60_000
PACKS_COUNTED = {True: 512, False: 2048}
"""How many packs each row counts, with packing and without it. Single samples vary far more."""
PACKS_FOR_A_RANK = 32
"""A small job counts at most this many, since it has many steps anyway."""
SAMPLES_IN_FILE = 4096

QWEN_7B = Qwen2Config(hidden_size=3584, intermediate_size=18944, num_attention_heads=28, num_key_value_heads=4)
TOKEN_BYTES = 2 * 4 * 128 * 2  # its keys and values in bfloat16


def long_lengths(random, count):
    """Log-normal around 16k."""
    return random.lognormal(np.log(2**14), 1, count)


def mixed_lengths(random, count):
    """97% log-normal around 1.5k, and 3% uniform up to 128k."""
    short = random.lognormal(np.log(1536), 1, count)
    return np.where(random.random(count) < 0.97, short, random.uniform(1, TOKENS, count))


CORPORA = {"16k": long_lengths, "mixed": mixed_lengths}


class MadeUpSamples:
    """Each is a window on one run of distinct tokens, so they share no start and take no memory."""

    def __init__(self, corpus, count):
        self.lengths = CORPORA[corpus](np.random.default_rng(0), count).clip(1, TOKENS).astype(int)
        self._tokens = np.arange(count + TOKENS, dtype=np.int32)
        self._labels = np.full(TOKENS, IGNORED, np.int32)

    def __getitem__(self, index):
        length = self.lengths[index]
        return Sample(self._tokens[index : index + length], self._labels[:length])


def dealer_for(ranks):
    options = ParallelOptions(sequence_parallel_size=GROUP_SIZE)
    balancer = balancer_for(QWEN3_8B, options, SUPPORT, Cluster(card=CARDS["h100"], ranks=ranks), torch.bfloat16)
    return Dealer(builder=ShardBuilder(planner=planner_for(QWEN3_8B, options)), balancer=balancer)


def steps_of(packs, ranks, accumulation, num_packs):
    """Return the lots of the first steps, which take this many packs, or else of one step."""
    groups = ranks // GROUP_SIZE
    sampler = StepSampler(lengths=packs.lengths, batch_size=1, accumulation=accumulation, groups=groups, seed=0)
    count = max(num_packs // sampler.packs_per_step, 1)
    return [sampler.lots(step) for step in islice(sampler.steps(epoch=0), count)]


def print_steps():
    print("Qwen3-8B at 128k, P = 8, on H100s in machines of 8. Each pair is fixed groups -> balanced.")
    print("even: the mean rank's cost over the slowest's, with exposed transfers. busy: its compute alone over that.")
    print("tokens: the fullest rank's, against fixed groups. across: sent between machines, by each rank in a step.")
    print("corpus  packed  ranks  micro-batches  steps          even          busy  speed-up  tokens     GiB across")
    for corpus, is_packed in product(CORPORA, (True, False)):
        samples = MadeUpSamples(corpus, NUM_SAMPLES)
        packs = Packs.fitted(samples, TOKENS) if is_packed else Packs.one_sample_each(samples)
        for ranks, accumulation in product((8, 64, 512), (1, 4)):
            steps = steps_of(packs, ranks, accumulation, min(PACKS_COUNTED[is_packed], PACKS_FOR_A_RANK * ranks))
            dealer = dealer_for(ranks)
            fixed = count_steps(packs, steps, replace(dealer, balancer=None), dealer.balancer.rings)
            balanced = count_steps(packs, steps, dealer, dealer.balancer.rings)
            gib_a_hop = HOP_BYTES / 2**30 / ranks / len(steps)
            print(
                f"{corpus:>6}  {'yes' if is_packed else 'no':>6}  {ranks:>5}  {accumulation:>13}  {len(steps):>5}"
                f"  {fixed.mean_cost / fixed.time:.2f} -> {balanced.mean_cost / balanced.time:.2f}"
                f"  {fixed.busy_share:.2f} -> {balanced.busy_share:.2f}"
                f"  {fixed.time / balanced.time:>7.2f}x  {balanced.most_tokens / fixed.most_tokens:>5.2f}x"
                f"  {fixed.hops_across_machines * gib_a_hop:>4.1f} -> {balanced.hops_across_machines * gib_a_hop:>5.1f}"
            )


def packs_in_file(path, num_samples):
    """Return packs of the mixed corpus, whose samples are read from an Arrow file. They repeat, to keep it small."""
    made_up = MadeUpSamples("mixed", SAMPLES_IN_FILE)
    with pa.ipc.new_file(path, SCHEMA) as file:
        for rows in np.arange(SAMPLES_IN_FILE).reshape(-1, 256).tolist():
            file.write(record_batch(rows, [made_up[row] for row in rows]))
    order = np.concatenate([np.arange(SAMPLES_IN_FILE)] * (num_samples // SAMPLES_IN_FILE))
    return Packs.fitted(Selection([SampleFile(path, "mixed")], order), TOKENS)


def print_dealing():
    print("\nProcess time for one rank to deal a step: packed, the mixed corpus, 4 micro-batches, from an Arrow file.")
    print("ranks  median ms  worst ms")
    with tempfile.TemporaryDirectory() as folder:
        packs = packs_in_file(Path(folder, "samples.arrow"), 4 * NUM_SAMPLES)
        for ranks in (64, 512, 4096):
            dealer = dealer_for(ranks)
            steps = steps_of(packs, ranks, 4, len(packs))[:12]
            milliseconds = []
            for lots, rank in product(steps, (0, ranks - 1)):
                start = time.process_time()
                list(dealer.deal(packs, lots, rank))
                milliseconds.append(1000 * (time.process_time() - start))
            print(f"{ranks:>5}  {np.median(milliseconds):>9.1f}  {max(milliseconds):>8.1f}")


def packs_of_one_group():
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


def print_one_group():
    print("\nWithin one group, for packs of 128k tokens.")
    print("   P  slowest rank, worst pack  planning, worst  MiB sent a layer  if all were split")
    for size in (2, 4, 8, 16, 32, 64):
        planner, splitter = (
            planner_for(QWEN_7B, ParallelOptions(sequence_parallel_size=size, sequence_parallel_split=split))
            for split in ("auto", "all")
        )
        excess, seconds, sent = [], [], []
        for lengths in packs_of_one_group():
            start = time.perf_counter()
            plan = planner.plan(lengths)
            seconds.append(time.perf_counter() - start)
            excess.append(max(costs := planner.rank_costs(plan)) / np.mean(costs) - 1)
            sent.append((sent_mib(plan), sent_mib(splitter.plan(lengths))))
        ours, everything = np.mean(sent, axis=0)
        print(
            f"{size:>4}  {max(excess):>+24.1%}  {1000 * max(seconds):>12.1f} ms  {ours:>16,.0f}  {everything:>17,.0f}"
        )


if __name__ == "__main__":
    print_steps()
    print_dealing()
    print_one_group()
