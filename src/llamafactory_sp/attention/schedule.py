"""A schedule lists the kernel calls that one rank makes at each step of the ring.

It is made from the sharding plan, on the host, in three stages:

1. The plan gives the blocks of this rank's queries against its own keys, and against those of each other rank.
2. Each block is assigned to the fastest kernel that takes it, and is cut up if a kernel takes only a part.
3. The blocks of one step that have the same kernel and mask are gathered into calls (see calls.py).

For one split sample on four ranks, rank 1 holds the chunks 1 and 6, and its schedule is:

    diagonal    chunks 1 and 6 against themselves, causally
    remote[0]   chunks 1 and 6 against chunk 0, from rank 0
    remote[1]   chunk 6 against chunks 3 and 4, from rank 3
    remote[2]   chunk 6 against chunks 2 and 5, from rank 2
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from llamafactory_sp.attention.block_batch import deepest_overlap
from llamafactory_sp.attention.calls import PADDING_PER_BLOCK, Assignment, gather_calls, max_call_tokens
from llamafactory_sp.attention.kernels.interface import HeadSpec, Kernel
from llamafactory_sp.sharding.blocks import Block
from llamafactory_sp.sharding.mask import CAUSAL, Mask
from llamafactory_sp.sharding.plan import ShardingPlan
from llamafactory_sp.sharding.ring_blocks import RankBlocks, ring_distances


class Schedule:
    """One rank's kernel calls. Layers with the same heads and mask share it, so that only the first uploads indices."""

    def __init__(
        self, plan: ShardingPlan, rank: int, heads: HeadSpec, kernels: Sequence[Kernel], mask: Mask = CAUSAL
    ) -> None:
        """`kernels` are ordered from the fastest to one that takes every block."""
        self.ring_length = plan.ring_length
        """The number of leading tokens of the shard that travel round the ring."""

        own_blocks = RankBlocks(plan, rank)
        on_diagonal = []
        off_diagonal = []
        for kernel, block in _assign_all(own_blocks.against(rank, mask), kernels, heads):
            if block.queries == block.keys:
                on_diagonal.append((kernel, block))
            else:
                off_diagonal.append((kernel, block))
        self.diagonal = gather_calls(on_diagonal, heads)
        """The calls of tokens against themselves. They cover each token once, as every token sees itself."""
        self.local = gather_calls(off_diagonal, heads)
        """The other calls on this rank's own keys. Windows, trees, images and cut blocks give rise to them."""
        self.max_key_additions = deepest_overlap(call.blocks.keys for call in self.local)
        """The most blocks of `local` that add to the gradient of one key."""

        distances = ring_distances(plan, mask)
        blocks_by_step = [own_blocks.against((rank - distance) % plan.size, mask) for distance in distances]
        # Most steps have the same blocks as others, and those share their calls.
        calls_by_blocks = {}
        for blocks, repeats in Counter(blocks_by_step).items():
            calls_by_blocks[blocks] = gather_calls(_assign_all(blocks, kernels, heads, repeats), heads)
        self.remote = [calls_by_blocks[blocks] for blocks in blocks_by_step]
        """The calls on other ranks' keys, in the order in which those arrive. It is empty if no sample is split."""
        self.hops = [after - before for before, after in pairwise([0, *distances, plan.size])]
        """How many ranks the keys move on before each remote step. One last hop takes their gradient home."""


def _assign_all(
    blocks: Iterable[Block], kernels: Sequence[Kernel], heads: HeadSpec, repeats: int = 1
) -> list[Assignment]:
    """Assign blocks to kernels. A layer computes these blocks `repeats` times."""
    max_length = max_call_tokens(heads) - PADDING_PER_BLOCK
    assignments: list[Assignment] = []
    for block in blocks:
        assignments += _assign(block, kernels, max_length, repeats)
    return assignments


def _assign(block: Block, kernels: Sequence[Kernel], max_length: int, repeats: int) -> Iterator[Assignment]:
    """Yield the parts of a block with their kernels. The first kernel takes what it can, and the others the rest."""
    if block.window and not any(kernel.has_window for kernel in kernels):
        for part in block.without_window():
            yield from _assign(part, kernels, max_length, repeats)
        return

    if len(block.queries) > max_length or len(block.keys) > max_length:
        for part in _halve_long_sides(block, max_length):
            yield from _assign(part, kernels, max_length, repeats)
        return

    fastest = kernels[0]
    takes_mask = fastest.has_window or not block.window
    corner = fastest.corner_of(block, repeats) if takes_mask else None
    remaining = [block]
    if corner:
        taken, *remaining = block.cut(*corner)
        yield fastest, taken
    for part in remaining:
        yield from _assign(part, kernels[1:], max_length, repeats)


def _halve_long_sides(block: Block, max_length: int) -> list[Block]:
    num_queries = len(block.queries)
    if num_queries > max_length:
        num_queries //= 2
    num_keys = len(block.keys)
    if num_keys > max_length:
        num_keys //= 2
    return block.cut(num_queries, num_keys)
