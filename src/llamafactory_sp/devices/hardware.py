"""The cards that `plan` knows, and the machines that hold them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import psutil
import torch

from llamafactory_sp.distributed.gpus import gpu_problem
from llamafactory_sp.distributed.placement import number
from llamafactory_sp.distributed.world import World

GIB = 2**30
USABLE_SHARE = 0.9
"""The share of a card that tensors can have. The rest is for CUDA's context, NCCL's buffers and fragmentation."""
_LINK_EFFICIENCY = 0.7
_MEMORY_EFFICIENCY = 0.8
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class Card(NamedTuple):
    name: str
    gib: float
    tflops: float
    """The data sheet's peak for dense 16-bit products."""
    float32_tflops: float
    memory_speed: float
    """The data sheet's memory bandwidth, in GB/s."""
    link: float
    """The GB/s to the other cards of a machine, in one direction."""
    host_link: float
    """The GB/s to the host, in one direction."""
    attention_share: float = 0.55
    """The share of `tflops` that the best attention kernel of torch reaches."""
    flash2_share: float = 0.55
    """The same for FlashAttention 2, which predates Hopper."""

    @property
    def is_known(self) -> bool:
        """Whether the speeds are this card's own."""
        return self.name in CARDS


CPU = Card("cpu", 0, 0.09, 0.09, 10, 2, 10)
"""A rank on the CPU, with one core."""
CARDS = {
    card.name: card
    for card in (
        Card("a100", 79.2, 312, 19.5, 2039, 300, 32),
        Card("a100-40gb", 39.4, 312, 19.5, 1555, 300, 32),
        Card("a800", 79.2, 312, 19.5, 2039, 200, 32),
        Card("h100", 79.2, 989, 67, 3350, 450, 64, flash2_share=0.34),
        Card("h100-pcie", 79.2, 756, 51, 2000, 32, 64, flash2_share=0.34),
        Card("h100-nvl", 93.1, 835, 60, 3900, 32, 64, flash2_share=0.34),
        Card("h800", 79.2, 989, 67, 3350, 200, 64, flash2_share=0.34),
        Card("h200", 139.8, 989, 67, 4800, 450, 64, flash2_share=0.34),
        Card("h200-nvl", 139.8, 835, 60, 4800, 32, 64, flash2_share=0.34),
        Card("h20", 95, 148, 44, 4000, 450, 64),
        Card("b200", 178.4, 2250, 75, 8000, 900, 64, attention_share=0.45, flash2_share=0.16),
        Card("l40s", 44.4, 362, 91, 864, 16, 32, attention_share=0.4, flash2_share=0.4),
        Card("a6000", 47.4, 155, 39, 768, 16, 32),
        Card("rtx4090", 23.6, 165, 83, 1008, 12, 32),
        Card("rtx5090", 31.4, 210, 105, 1792, 24, 64),
        Card("rtx-pro-6000", 95, 500, 120, 1792, 32, 64),
        CPU,
    )
}
DEFAULT_CARD = CARDS["h100"]


def card_named(name: str) -> Card | None:
    """Find a card by our name for it, or by a name that holds ours, such as `NVIDIA H100 80GB HBM3`."""
    given = name.lower().replace("-", " ").replace("_", " ").split()
    words = set()
    for word in given:
        words |= {word, f"rtx{word}", f"{word}b"}  # so that 4090 finds rtx4090, and 40g finds 40gb
    found = [card for card in CARDS.values() if set(card.name.split("-")) <= words]
    return max(found, key=lambda card: len(card.name), default=None)


def card_here(device: torch.device, ranks_per_machine: int = 1) -> Card:
    """Describe a device of this machine. A card that we do not know, or a slice of one, gets the default's speeds."""
    if device.type == "cpu":
        return CPU._replace(gib=host_bytes() / GIB / ranks_per_machine)
    properties = torch.cuda.get_device_properties(device)
    known = None if "MIG" in properties.name else card_named(properties.name)
    card = known or DEFAULT_CARD._replace(name=properties.name)
    return card._replace(gib=properties.total_memory / GIB)


def card_to_expect(*, use_cpu: bool) -> Card:
    """Return the card that a run would have here. Without a usable GPU it is taken to run elsewhere, on the default."""
    if use_cpu:
        return CPU
    if torch.cuda.device_count() and not gpu_problem():
        return card_here(torch.device("cuda", 0))
    return DEFAULT_CARD


def host_bytes() -> int:
    """Return the host memory that this job may use. A container or a scheduler may allow less than there is."""
    limits = [psutil.virtual_memory().total]
    for path in _memory_limit_files():
        with suppress(OSError, ValueError):  # without a limit, the file is missing or says "max"
            limits.append(int(path.read_text()))
    return min(limits)


def _memory_limit_files() -> Iterator[Path]:
    """Yield the memory limits' files of this process's cgroup and of all above it, in both versions of cgroups."""
    try:
        lines = _OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, place = line.split(":", 2)
        own = Path(place.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:
                yield _CGROUP_ROOT / group / "memory.max"
            elif "memory" in controllers.split(","):
                yield _CGROUP_ROOT / "memory" / group / "memory.limit_in_bytes"


@dataclass(frozen=True, kw_only=True)
class Cluster:
    card: Card
    ranks: int
    ranks_per_machine: int = 8
    network: float = 400
    """The Gbit/s between machines, for each card."""
    host_gib: float = 2048
    """The host memory of each machine."""

    @classmethod
    def here(cls, world: World) -> Self:
        """Describe the job as if all its machines were like this rank's."""
        ranks_per_machine = number("LOCAL_WORLD_SIZE", 1)
        card = card_here(world.device, ranks_per_machine)
        return cls(card=card, ranks=world.size, ranks_per_machine=ranks_per_machine, host_gib=host_bytes() / GIB)

    @classmethod
    def weakest(cls, views: Sequence[Self]) -> Self:
        """Join the ranks' views: the smallest card, in the machine with the least host memory for each rank."""
        card = min((view.card for view in views), key=lambda card: card.gib)
        machine = min(views, key=lambda view: view.host_gib / view.local_ranks)
        return replace(machine, card=card)

    @property
    def local_ranks(self) -> int:
        return min(self.ranks, self.ranks_per_machine)

    @property
    def usable_bytes(self) -> float:
        return USABLE_SHARE * self.card.gib * GIB

    @property
    def usable_host_bytes(self) -> float:
        """The host memory that tensors can have on each machine."""
        return USABLE_SHARE * self.host_gib * GIB

    def bandwidth(self, span: int, *, uses_all_ports: bool = False, stride: int = 1) -> float:
        """Return the bytes a second among `span` consecutive ranks.

        Collectives spread over all of a machine's network ports, where a ring uses one. If those that take part
        are `stride` apart, the ranks between them need their own ports at the same time.
        """
        gigabytes = self.card.link
        stays_in_machine = self.local_ranks % span == 0 or self.ranks == self.local_ranks
        if not stays_in_machine:
            ports = max(self.local_ranks // stride, 1) if uses_all_ports else 1
            gigabytes = min(gigabytes, ports * self.network / 8)
        return _LINK_EFFICIENCY * 1e9 * gigabytes

    @property
    def memory_bandwidth(self) -> float:
        """The bytes a second within a card."""
        return _MEMORY_EFFICIENCY * 1e9 * self.card.memory_speed

    @property
    def host_bandwidth(self) -> float:
        """The bytes a second between a card and the host. Cards usually share a PCIe switch in pairs."""
        return _LINK_EFFICIENCY * 1e9 * self.card.host_link / min(self.local_ranks, 2)
