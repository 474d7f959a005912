"""What the layers may keep for the backward pass beyond their checkpoints, so that less is computed again."""

import logging
from typing import NamedTuple

import numpy as np
import torch

from llamafactory_sp.distributed.world import World
from llamafactory_sp.models.memory.kept_products import Product

logger = logging.getLogger(__name__)

# The second step is the first to hold optimizer state, gradients and activations at once.
_STEPS_OBSERVED = 2
SPARE_SHARE_OF_CARD = 0.1
"""The automatic budget leaves this free, for fragmentation and for what the libraries allocate later."""
# With its gradients and the ring's buffers, a layer's backward pass holds up to this many times what the layer saves.
_TEMPORARIES_PER_LAYER = 3
# A shard is measured again if its length lies outside the measured ones by more than this factor.
_MEASURED_AGAIN_BEYOND = 1.25


class Footprint(NamedTuple):
    """The bytes that a layer leaves for the backward pass."""

    whole: int
    """The bytes if the layer keeps all of its activations."""
    checkpointed: int
    """The bytes if it keeps only its checkpoint."""
    products: tuple[Product, ...] = ()
    """The products that its recomputation would compute, in their order."""


class Keeping(NamedTuple):
    """What one layer keeps."""

    is_whole: bool = False
    products: frozenset[int] = frozenset()
    """If it is checkpointed, the numbers of the products whose results it keeps."""


def choose_keeping(footprints: list[Footprint], budget: float, whole_layers: int | None = None) -> list[Keeping]:
    """Spend the budget where a byte saves the most time.

    That is on the results of products, the deepest first. The rest of a layer only saves passes over memory, so
    layers stay whole, from the last one down, once all products are kept. `whole_layers` fixes their count.
    """
    if whole_layers is None:
        whole_layers = count_whole_layers(footprints, budget)
    checkpointed = footprints[: len(footprints) - whole_layers]
    spare = budget - sum(layer.checkpointed for layer in checkpointed)
    spare -= sum(layer.whole for layer in footprints[len(checkpointed) :])

    candidates = []
    for layer_number, layer in enumerate(checkpointed):
        for number, product in enumerate(layer.products):
            candidates.append((product.depth, layer_number, number, product.bytes))
    chosen: list[set[int]] = [set() for _ in checkpointed]
    for _, layer_number, number, size in sorted(candidates, reverse=True):
        if size <= spare:
            chosen[layer_number].add(number)
            spare -= size
    keeping = [Keeping(products=frozenset(numbers)) for numbers in chosen]
    return keeping + [Keeping(is_whole=True)] * whole_layers


def count_whole_layers(footprints: list[Footprint], budget: float) -> int:
    """Return how many of the last layers can keep everything, while the others keep all of their products."""
    with_products = [layer.checkpointed + sum(product.bytes for product in layer.products) for layer in footprints]
    total = sum(with_products)
    count = 0
    for from_end in range(1, len(footprints) + 1):
        total += footprints[-from_end].whole - with_products[-from_end]
        if total <= budget:
            count = from_end
    return count


class ActivationBudget:
    """The memory of one rank for checkpoints and for all that is kept beside them.

    Every answer goes by the largest shard of any rank, and so is the same on all of them. That matters, as
    recomputation may use the ring and gather weights.
    """

    def __init__(self, gib: float | None, world: World, *, holds_steady: bool = False) -> None:
        """Without `gib`, the budget is found on the GPU.

        Under `holds_steady` the longest micro-batch so far decides which layers stay whole.
        """
        self.bytes = None if gib is None else int(gib * 2**30)
        self._world = world
        self._holds_steady = holds_steady
        self._measured: dict[int, list[Footprint]] = {}
        self._longest = 0
        self._steps = 0
        # These describe the step in which the automatic budget is found.
        self._observed_tokens = 0
        self._observed_checkpoints = 0

    def keeping(self, tokens: int) -> list[Keeping] | None:
        """Return what each layer keeps for a shard of this length, or None while that is not known."""
        self._longest = max(self._longest, tokens)
        if self.bytes is None:
            self._observed_tokens = max(self._observed_tokens, tokens)
        if not self.bytes or not self._measured:
            return None
        deciding_tokens = self._longest if self._holds_steady else tokens
        whole_layers = count_whole_layers(*self._estimate_with_budget(deciding_tokens))
        return choose_keeping(*self._estimate_with_budget(tokens), whole_layers)

    def wants_measuring(self, tokens: int) -> bool:
        """Return whether no shard of about this length has been measured yet."""
        if not self._measured:
            return True
        least = min(self._measured) / _MEASURED_AGAIN_BEYOND
        most = max(self._measured) * _MEASURED_AGAIN_BEYOND
        return not least <= tokens <= most

    def record(self, tokens: int, footprints: list[Footprint]) -> None:
        """Note the footprints of this rank's shard. All ranks call this together.

        The fullest rank counts. Under expert parallelism that need not be the one with the longest shard.
        """
        lengths, by_rank = zip(*self._world.gather((tokens, footprints)), strict=True)
        self._measured[max(lengths)] = max(by_rank, key=lambda layers: sum(layer.whole for layer in layers))

    def note_checkpoints(self, held: int) -> None:
        """Note how many bytes the checkpoints of a forward pass held."""
        self._observed_checkpoints = max(self._observed_checkpoints, held)

    def finish_step(self, *, was_skipped: bool) -> None:
        """Set the automatic budget once enough steps have been observed. All ranks call this together.

        The first steps keep nothing, and so show what the run needs in any case.
        """
        if self.bytes is not None:
            return
        if not any(self._world.gather(was_skipped)):  # after an fp16 overflow, there may be no optimizer state yet
            self._steps += 1
        if self._steps < _STEPS_OBSERVED:
            self._observed_tokens = 0
            self._observed_checkpoints = 0
            return
        self.bytes = min(self._world.gather(self._observed_checkpoints + _spare_bytes(self._world.device)))
        logger.info("Activation budget: %.1f GiB for each rank.", self.bytes / 2**30)

    def _estimate_with_budget(self, tokens: int) -> tuple[list[Footprint], float]:
        """Return the footprints at this length, and the bytes that they may take.

        A shard that is longer than the observed ones has larger temporaries, for which the budget makes room.
        """
        footprints = self._estimate(tokens)
        budget = float(self.bytes or 0)
        if 0 < self._observed_tokens < tokens:
            unobserved_share = 1 - self._observed_tokens / tokens
            budget -= _TEMPORARIES_PER_LAYER * max(layer.whole for layer in footprints) * unobserved_share
        return footprints, budget

    def _estimate(self, tokens: int) -> list[Footprint]:
        """Return each layer's footprint at this length, interpolated between the measured lengths.

        A footprint is a fixed part plus a part for each token. Past the longest measurement we scale both, and so err
        on the high side.
        """
        lengths = sorted(self._measured)
        longest = lengths[-1]
        growth = max(tokens / longest, 1)
        by_length = [self._measured[length] for length in lengths]
        footprints = []
        for layer_by_length in zip(*by_length, strict=True):
            whole = np.interp(tokens, lengths, [layer.whole for layer in layer_by_length]) * growth
            checkpointed = np.interp(tokens, lengths, [layer.checkpointed for layer in layer_by_length]) * growth
            products = tuple(
                product._replace(bytes=product.bytes * tokens // longest) for product in layer_by_length[-1].products
            )
            footprints.append(Footprint(int(whole), int(checkpointed), products))
        return footprints


def _spare_bytes(device: torch.device) -> int:
    """Return what this process could safely have allocated on top of its peak."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    reachable = min(free + torch.cuda.memory_reserved(device), allowed)
    return max(reachable - torch.cuda.max_memory_allocated(device) - int(SPARE_SHARE_OF_CARD * total), 0)
