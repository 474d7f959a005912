"""How many of the last layers may keep their activations, and so skip recomputation."""

import logging
from typing import NamedTuple

import numpy as np
import torch

from llamafactory_sp.distributed.world import World

logger = logging.getLogger(__name__)

# The second step is the first to hold optimizer state, gradients and activations at once.
_STEPS_OBSERVED = 2
# The other half is for fragmentation, and for the larger temporaries of longer micro-batches.
_SHARE_OF_FREE_MEMORY = 0.5
_MEASURED_AGAIN_BEYOND = 1.25


class Footprint(NamedTuple):
    """The bytes that a layer leaves for the backward pass."""

    kept: int
    checkpointed: int


class ActivationBudget:
    """Covers the kept layers' activations and the other layers' checkpoints.

    Every answer goes by the largest shard of any rank, and so is the same on all of them. That matters, as
    recomputation may use the ring and gather weights.
    """

    def __init__(self, gib: float | None, world: World, *, holds_steady: bool = False) -> None:
        """Without `gib`, it is found on the GPU. `holds_steady` goes by the longest micro-batch so far."""
        self.bytes = None if gib is None else int(gib * 2**30)
        self._world, self._holds_steady = world, holds_steady
        self._measured: dict[int, list[Footprint]] = {}
        self._longest = self._steps = self._most_held = 0

    def layers_to_keep(self, tokens: int) -> int:
        self._longest = max(self._longest, tokens)
        if not self.bytes or not self._measured:
            return 0
        kept, checkpointed = self._estimate(self._longest if self._holds_steady else tokens).T
        totals = checkpointed.sum() + (kept - checkpointed)[::-1].cumsum()
        return int(np.argmax(np.append(totals > self.bytes, True)))

    def wants_measuring(self, tokens: int) -> bool:
        known, factor = self._measured, _MEASURED_AGAIN_BEYOND
        return not known or not min(known) / factor <= tokens <= max(known) * factor

    def record(self, tokens: int, footprints: list[Footprint]) -> None:
        """Of this rank's shard. All ranks call this together."""
        most_tokens, of_fullest = max(self._world.gather((tokens, footprints)))
        self._measured[most_tokens] = of_fullest

    def note_checkpoints(self, held: int) -> None:
        self._most_held = max(self._most_held, held)

    def finish_step(self, *, was_skipped: bool) -> None:
        """All ranks call this together. The first steps keep nothing, and so show what the run needs in any case."""
        if self.bytes is not None:
            return
        self._steps += not any(self._world.gather(was_skipped))  # after an fp16 overflow, there may be no state yet
        if self._steps == _STEPS_OBSERVED:
            unused = _unused_bytes(self._world.device)
            self.bytes = min(self._world.gather(self._most_held + int(_SHARE_OF_FREE_MEMORY * unused)))
            logger.info("Activation budget: %.1f GiB for each rank.", self.bytes / 2**30)
        self._most_held = 0

    def _estimate(self, tokens: int) -> np.ndarray:
        """[layers, 2]. Bytes are a fixed part plus a part a token, so beyond what was measured this errs high."""
        counts = sorted(self._measured)
        measured = np.array([self._measured[count] for count in counts], dtype=float)
        within = np.apply_along_axis(lambda sizes: np.interp(tokens, counts, sizes), 0, measured)
        return within * max(tokens / counts[-1], 1)


def _unused_bytes(device: torch.device) -> int:
    """What this process could have allocated on top of its peak."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return max(min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.max_memory_allocated(device), 0)
