"""What the traced card counts in a step, and the rates that turn the counts into seconds."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

# Operations a second. The rates of attention are those that others report for an H100 on long causal blocks.
FLOP_RATES = {
    "product": 700e12,
    "cudnn forward": 605e12,
    "cudnn backward": 515e12,
    "flash forward": 365e12,
    "flash backward": 330e12,
    "efficient forward": 180e12,
    "efficient backward": 130e12,
    # Those of indexed attention are assumed: flash attention's, as they are ours and in Triton.
    "sparse forward": 365e12,
    "sparse backward": 330e12,
    "index scores": 365e12,
}
FLOAT32_FLOP_RATE = 50e12
# Bytes a second.
MEMORY_RATE = 2.8e12
LINK_RATE = 315e9
HOST_LINK_RATE = 45e9


class Kernel(NamedTuple):
    """One launch. Its `kind` is a key of FLOP_RATES, or "memory" if it does next to no arithmetic."""

    name: str
    place: str
    kind: str
    bytes: int
    flops: int = 0
    is_float32: bool = False
    is_in_layer: bool = False

    @property
    def compute_seconds(self):
        if not self.flops:
            return 0
        return self.flops / (FLOAT32_FLOP_RATE if self.is_float32 else FLOP_RATES[self.kind])

    @property
    def seconds(self):
        """Its roofline: the longer of its arithmetic and its memory traffic."""
        return max(self.compute_seconds, self.bytes / MEMORY_RATE)


class Wait(NamedTuple):
    """The host stands still until the device has caught up."""

    cause: str
    place: str
    is_in_layer: bool


@dataclass
class Step:
    """One optimizer step of one rank, with its logging."""

    kernels: list[Kernel] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    sent_bytes: int = 0
    exposed_seconds: float = 0
    """How long the compute stream stands still for transfers. Each process group has the link to itself."""
    peak_bytes: int = 0
    peak_place: str = ""
    held_at_peak: Counter = field(default_factory=Counter)
    """The bytes at the peak, by the place that allocated them."""

    @property
    def roofline_seconds(self):
        return sum(kernel.seconds for kernel in self.kernels)

    def flops(self, *kinds):
        """The operations of the kinds that start with one of these words."""
        return sum(kernel.flops for kernel in self.kernels if kernel.kind.startswith(kinds))

    def report(self, top=12):
        """Returns a profile for reading."""
        seconds_by_kind = Counter()
        seconds_by_place = Counter()
        launches_by_place = Counter()
        for kernel in self.kernels:
            seconds_by_kind[kernel.kind + " in float32" * kernel.is_float32] += kernel.seconds
            place = f"{kernel.name} {kernel.place}"
            seconds_by_place[place] += kernel.seconds - kernel.compute_seconds
            launches_by_place[place] += 1
        lines = [
            f"Roofline {self.roofline_seconds:.4f} s, {len(self.kernels):,} launches, {len(self.waits)} waits, "
            f"{self.sent_bytes / 1e9:.1f} GB sent, {self.exposed_seconds:.4f} s exposed.",
            *(f"  {seconds:8.4f} s  {kind}" for kind, seconds in seconds_by_kind.most_common()),
            "Time that goes to memory traffic:",
        ]
        for place, seconds in seconds_by_place.most_common(top):
            lines.append(f"  {seconds:8.4f} s  {launches_by_place[place]:5} x {place}")
        lines.append("Waits:")
        for wait, count in Counter(self.waits).items():
            lines.append(f"  {count:5} x {wait.cause} {wait.place}{' IN A LAYER' * wait.is_in_layer}")
        lines.append(f"Peak {self.peak_bytes / 2**30:.2f} GiB at {self.peak_place}:")
        for place, held in self.held_at_peak.most_common(top):
            lines.append(f"  {held / 2**30:8.2f} GiB  {place}")
        return "\n".join(lines)
