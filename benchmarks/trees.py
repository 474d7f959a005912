"""Steps of the real SmolLM2-135M on samples that start alike, against peers that compute each sample whole.

Every trainer gets the same separate samples, and the benchmark fails if their losses disagree.
"""

import random
import sys
import time

import numpy as np

from benchmarks.harness import LLAMA_FACTORY, OURS, SMOLLM2, TRL, check_losses, run, sample

CONTENDERS = {
    "ours": OURS.with_settings(fused_kernels=True, activation_budget_gib=2),
    "TRL": TRL,
    "LLaMA-Factory": LLAMA_FACTORY,
}
REPEATS = 9


def continued(start, prompt, answer):
    own = sample(prompt + answer, answer)
    return {"input_ids": start + own["input_ids"], "labels": [-100] * len(start) + own["labels"]}


def questions(document=2048, question=24, answer=40):
    start = sample(document, 0)["input_ids"]
    return [continued(start, question, answer) for _ in range(16)]


def trajectory(system=256, prompt=64, thought=64, answer=32):
    """Each turn's thought is trained, and then left out of the history."""
    history, rows = sample(system, 0)["input_ids"], []
    for _ in range(20):
        rows.append(continued(history, prompt, thought + answer))
        history = rows[-1]["input_ids"][: -thought - answer] + rows[-1]["input_ids"][-answer:]
    return rows


def race(name, rows):
    # The first step makes the optimizer's state and compiles. It is short, so that the peers are not kept for long.
    steps = [[sample(48, 24) for _ in rows], rows]
    results = {contender: run(CONTENDERS[contender], steps, model=SMOLLM2) for contender in CONTENDERS}
    check_losses(results)
    ours, *peers = (result.seconds[-1] for result in results.values())
    times = (f"{contender} {result.seconds[-1]:.1f}s." for contender, result in results.items())
    tokens = sum(len(row["labels"]) for row in rows)
    print(f"{name}, {tokens:,} tokens:", *times, f"Against the faster peer: {min(peers) / ours:.1f}x", flush=True)


def unshared():
    """Such samples get the same plan either way, so the search is all that is added. Steps vary by far more."""
    from llamafactory_sp.data.batching.shards import ShardBuilder
    from llamafactory_sp.data.samples.sample import Sample
    from llamafactory_sp.sharding.planner import Planner

    header = sample(3, 0)["input_ids"]
    for total, size in ((4096, 2), (131_072, 8)):
        lengths = np.diff([0, *sorted(random.sample(range(8, total, 8), total // 512)), total]).tolist()
        rows = [continued(header, length // 2 - len(header), length // 2) for length in lengths]
        samples = [Sample(*map(np.array, row.values())) for row in rows]
        planner = Planner(size=size, crossover=5000)
        builders = [ShardBuilder(planner=planner, shares_prefixes=on) for on in (True, False)]
        on, off = (builder.build(samples, 0) for builder in builders)
        if not (on.input_ids.equal(off.input_ids) and on.plan.parts[0].plan.owners == off.plan.parts[0].plan.owners):
            sys.exit("Samples that share nothing got another plan.")
        on, off = (min(seconds(builder.build, samples, 0) for _ in range(REPEATS)) for builder in builders)
        print(f"Unshared, {total:,} tokens at P = {size}: a shard takes {on * 1e3:.2f} ms, {off * 1e3:.2f} without.")
        if size == OURS.ranks:
            step = run(CONTENDERS["ours"], [rows] * 2, model=SMOLLM2).seconds[-1]
            print(f"The difference is {(on - off) / step:.4%} of a step of {step:.1f}s.")


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


if __name__ == "__main__":
    random.seed(0)
    race("16 questions", questions())
    race("20 turns", trajectory())
    unshared()
