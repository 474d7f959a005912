"""The steps of one case side by side: their table, and the targets that ours misses."""

import math
from typing import NamedTuple

from benchmarks.roofline.cases import Case
from tests.support.traced.cuda import OUTSIDE_TORCH_BYTES, TOTAL_BYTES
from tests.support.traced.ledger import Step

OURS = "Ours"
PLAIN_TRL = "TRL"
FLOOR = "Floor"
_LIGER = {"use_liger_kernel": True}
PEERS = {
    PLAIN_TRL: {},
    "TRL + Liger": _LIGER,
    "TRL + Liger, selective": _LIGER | {"activation_checkpointing_kwargs": {"selective": True}},
}
"""What each adds to TRL's config. Selective checkpointing keeps attention's output, as we do."""
_ATTENTION_KINDS = ("cudnn", "flash", "efficient")
_SLACK = 0.002
"""For the few tokens by which templates differ, and for the padding of sharded weights."""


class Comparison(NamedTuple):
    case: Case
    steps: dict[str, Step]
    """By the column's heading."""

    def speed(self, name, against=PLAIN_TRL):
        return self.steps[against].roofline_seconds / self.steps[name].roofline_seconds

    def speed_with_transfers(self, name):
        return _seconds_with_transfers(self.steps[PLAIN_TRL]) / _seconds_with_transfers(self.steps[name])

    def flaws(self):
        """Return a sentence for each sign that a trainer's work was not counted, or was not the same work."""
        floor = self.steps[FLOOR]
        found = []
        for name in (OURS, *PEERS):
            step = self.steps[name]
            for work, kinds in (("products", ("product",)), ("attention", _ATTENTION_KINDS)):
                if step.flops(*kinds) < (1 - _SLACK) * floor.flops(*kinds):
                    found.append(f"{self.case.title}: {name} is under the floor in its {work}.")
            if not math.isclose(optimizer_bytes(step), optimizer_bytes(self.steps[OURS]), rel_tol=_SLACK):
                found.append(f"{self.case.title}: {name} does not train the same weights with the same optimizer.")
        return found

    def misses(self):
        """Return a sentence for each target that ours does not reach."""
        targets = dict.fromkeys(PEERS, 1.0) | {PLAIN_TRL: self.case.target}
        found = [
            f"{self.case.title}: we are at {self.speed(OURS, peer):.3f}x the speed of {peer}, and need {target}x."
            for peer, target in targets.items()
            if self.speed(OURS, peer) < target
        ]
        if not _fits(self.steps[OURS]):
            found.append(f"{self.case.title}: our step does not fit an H100.")
        return found

    def markdown(self):
        columns = [self._cells(name) for name in self.steps]
        lines = [f"**{self.case.title}.** {self.case.note}".strip(), ""]
        lines.append(_line(["Traced", *self.steps]))
        lines.append("|---" * (1 + len(columns)) + "|")
        lines += [_line([row, *(column.get(row, "") for column in columns)]) for row in columns[0]]
        return "\n".join(lines)

    def summary_row(self):
        """Return this case's row of the table in docs/performance.md."""
        against_fastest = min(self.speed(OURS, peer) for peer in PEERS)
        cells = [
            self.case.title,
            f"{self.steps[OURS].roofline_seconds:.2f}",
            f"{self.steps[FLOOR].roofline_seconds:.2f}",
            f"{self.speed(OURS):.2f}x",
            f"{against_fastest:.2f}x",
            _peak(self.steps[OURS]),
            _peak(self.steps[PLAIN_TRL]),
        ]
        return _line(cells)

    def _cells(self, name):
        step = self.steps[name]
        other_bytes = sum(kernel.bytes for kernel in step.kernels if kernel.kind == "memory")
        arithmetic = {
            "Products, TFLOP": f"{step.flops('product') / 1e12:,.0f}",
            "Attention, TFLOP": f"{step.flops(*_ATTENTION_KINDS) / 1e12:,.0f}",
        }
        overheads = {
            "Other kernels, TB": f"{other_bytes / 1e12:.2f}",
            "Launches": f"{len(step.kernels):,}",
            "Host waits": f"{len(step.waits):,}",
            "Sent, GB": f"{step.sent_bytes / 1e9:.0f}",
            "Transfers not hidden, s": f"{step.exposed_seconds:.3f}",
        }
        speed = f"{self.speed(name):.3f}x"
        times = {
            "Roofline, s": f"{step.roofline_seconds:.3f}",
            "Against TRL": f"**{speed}**" if name == OURS else speed,
            "With the transfers not hidden": f"{self.speed_with_transfers(name):.3f}x",
        }
        if name == FLOOR:
            return arithmetic | times
        return arithmetic | overheads | times | {"Peak, GiB": _peak(step)}


def _peak(step):
    gib = f"{step.peak_bytes / 2**30:.1f}"
    return gib if _fits(step) else f"{gib} (does not fit)"


def _seconds_with_transfers(step):
    return step.roofline_seconds + step.exposed_seconds


def optimizer_bytes(step):
    return sum(kernel.bytes for kernel in step.kernels if kernel.name == "_fused_adamw_")


def _fits(step):
    return step.peak_bytes <= TOTAL_BYTES - OUTSIDE_TORCH_BYTES


def _line(cells):
    return f"| {' | '.join(cells)} |"
