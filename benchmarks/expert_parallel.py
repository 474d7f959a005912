"""Mixtures of experts on the traced H100: with expert parallelism, with gathered experts, and under TRL.

The method is that of benchmarks/roofline, except that we recompute every layer, as TRL does. Each machine's 8 ranks
share one sample, and share the experts. The benchmark fails if our experts multiply in float32, or if at 4k tokens a
rank we send over a third of the bytes that gathering sends.
"""

import argparse
import math
import sys
import tempfile
import warnings
from dataclasses import replace
from typing import NamedTuple

from benchmarks.roofline.cases import QWEN3_LARGE_MOE, QWEN3_MOE, Case
from benchmarks.roofline.comparison import optimizer_bytes
from benchmarks.roofline.samples import make_samples
from benchmarks.roofline.trainers import trace_ours, trace_trl

AIMED_SHARE = 1 / 3
AIMED_TOKENS = 4096
"""The aim for the bytes holds at this many tokens on each rank."""
LORA_DEPTHS = (4, 8)
"""With LoRA each layer adds the same to every count, so these depths are traced, and the counts are extended.

Training in full is traced at the real depth, because the moment of its peak moves as the gradients add up.
"""
PARALLEL = "Expert parallelism"
GATHERING = "Gathering"
STOCK = "TRL"
_STEPS = 2
_IN_A_MACHINE = {"sequence_parallel_size": 8, "expert_parallel_size": 8}
CASES = {
    "30b-32k": Case(QWEN3_MOE, 32768, ranks=8, **_IN_A_MACHINE),
    "30b-128k": Case(QWEN3_MOE, 131072, ranks=8, **_IN_A_MACHINE),
    "235b-32k": Case(QWEN3_LARGE_MOE, 32768, uses_lora=True, ranks=32, **_IN_A_MACHINE),
    "235b-128k": Case(QWEN3_LARGE_MOE, 131072, uses_lora=True, ranks=32, **_IN_A_MACHINE),
}


class Counts(NamedTuple):
    """The figures of one rank's step."""

    sent_bytes: float
    peak_bytes: float
    roofline_seconds: float
    exposed_seconds: float
    optimizer_bytes: float
    expert_flops: float
    expert_flops_in_float32: float

    @classmethod
    def of(cls, step):
        products = [kernel for kernel in step.kernels if kernel.name == "_grouped_mm"]
        return cls(
            sent_bytes=step.sent_bytes,
            peak_bytes=step.peak_bytes,
            roofline_seconds=step.roofline_seconds,
            exposed_seconds=step.exposed_seconds,
            optimizer_bytes=optimizer_bytes(step),
            expert_flops=sum(kernel.flops for kernel in products),
            expert_flops_in_float32=sum(kernel.flops for kernel in products if kernel.is_float32),
        )


class Comparison(NamedTuple):
    case: Case
    counts: dict[str, Counts]
    """By the setup's name."""

    @property
    def share_sent(self):
        return self.counts[PARALLEL].sent_bytes / self.counts[GATHERING].sent_bytes

    @property
    def tokens_on_a_rank(self):
        return self.case.tokens // self.case.sequence_parallel_size

    def lines(self):
        yield f"**{self.case.title}**\n"
        yield "| Setup | Sent, GB | Peak, GiB | Roofline, s | Transfers not hidden, s | Experts' products in bf16 |"
        yield "|---|---|---|---|---|---|"
        for name, counts in self.counts.items():
            in_bf16 = 1 - counts.expert_flops_in_float32 / counts.expert_flops
            yield (
                f"| {name} | {counts.sent_bytes / 1e9:,.0f} | {counts.peak_bytes / 2**30:.1f} "
                f"| {counts.roofline_seconds:.2f} | {counts.exposed_seconds:.2f} | {in_bf16:.0%} |"
            )
        yield f"\nAt {self.tokens_on_a_rank:,} tokens a rank, we send {self.share_sent:.2f} of gathering's bytes.\n"

    def failures(self):
        """Yield a sentence for each missed aim, and for work that is not the same."""
        title = self.case.title
        if self.tokens_on_a_rank == AIMED_TOKENS and self.share_sent > AIMED_SHARE:
            yield f"{title}: we send {self.share_sent:.2f} of gathering's bytes, and aim for a third."
        for name in (PARALLEL, GATHERING):
            counts = self.counts[name]
            if counts.expert_flops_in_float32:
                yield f"{title}: {name} multiplies some experts in float32."
            if not math.isclose(counts.optimizer_bytes, self.counts[STOCK].optimizer_bytes, rel_tol=0.002):
                yield f"{title}: {name} does not train the weights that {STOCK} trains."


def compare(case):
    if not case.uses_lora:
        return Comparison(case, _trace(case))
    shallow, deep = (_trace(replace(case, model=case.model.cut_to(depth))) for depth in LORA_DEPTHS)
    return Comparison(case, {name: extended(shallow[name], deep[name], case.model.layers) for name in shallow})


def extended(shallow, deep, layers):
    """Return the counts for this many layers, from those at the two `LORA_DEPTHS`."""
    fewer, more = LORA_DEPTHS
    factor = (layers - fewer) / (more - fewer)
    return Counts._make(low + factor * (high - low) for low, high in zip(shallow, deep, strict=True))


def _trace(case):
    with tempfile.TemporaryDirectory() as scratch:
        folder = case.model.save(scratch)
        rows = make_samples(case, folder, _STEPS).rows
        steps = {
            PARALLEL: trace_ours(case, folder, rows, activation_budget_gib=0),
            GATHERING: trace_ours(replace(case, expert_parallel_size=1), folder, rows, activation_budget_gib=0),
            STOCK: trace_trl(case, folder, rows),
        }
    return {name: Counts.of(step) for name, step in steps.items()}


def main(arguments=None):
    """Return the exit status."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.expert_parallel", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all of {', '.join(CASES)}")
    names = parser.parse_args(arguments).cases or list(CASES)
    unknown = [name for name in names if name not in CASES]
    if unknown:
        parser.error(f"There is no case {unknown[0]}. Choose among {', '.join(CASES)}.")

    warnings.filterwarnings("ignore", "Triton is not supported")  # outside the card, where no kernel runs
    failures = []
    for name in names:
        comparison = compare(CASES[name])
        print(*comparison.lines(), sep="\n", flush=True)
        failures += comparison.failures()
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
