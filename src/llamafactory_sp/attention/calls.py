"""Gathers blocks into kernel calls. A variable-length kernel takes many blocks at once, which saves launches."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.attention.kernels.interface import AttentionResult, HeadSpec, Kernel, Qkv, Softmax
from llamafactory_sp.sharding.blocks import Block

MAX_BLOCKS = 65_535
"""Flash kernels launch a grid with one dimension for the blocks, and CUDA limits that."""
MAX_ELEMENTS = 2**31 - 1
"""Flash kernels index their tensors with 32 bits."""
PADDING_PER_BLOCK = 128
"""Their backward pass pads each block by up to this many tokens."""
HEAD_DIM_MULTIPLE = 64
"""It also pads head_dim to a multiple of this."""
MAX_COPIED_TOKENS = 8192
"""Blocks with gaps between them are copied for a call. This many tokens fill a GPU, so more would gain nothing."""

Assignment = tuple[Kernel, Block]
"""A block, with the kernel that is to compute it."""


class Call(NamedTuple):
    """One call of a kernel. Its methods take tensors of whole shards, and return those of the call's tokens alone."""

    kernel: Kernel
    blocks: BlockBatch

    def forward(self, shard: Qkv, softmax: Softmax) -> AttentionResult:
        """Return the result for the call's queries. `shard` holds this rank's queries, and the keys of any rank."""
        return self.kernel.forward(self._take(shard), self.blocks, softmax)

    def backward(self, dout: Tensor, shard: Qkv, merged: AttentionResult, softmax: Softmax) -> Qkv:
        """Return the gradients of the call's queries, keys and values."""
        queries = self.blocks.queries
        taken_result = AttentionResult(queries.take(merged.output), queries.take(merged.lse))
        return self.kernel.backward(queries.take(dout), self._take(shard), taken_result, self.blocks, softmax)

    def _take(self, shard: Qkv) -> Qkv:
        return Qkv(
            query=self.blocks.queries.take(shard.query),
            key=self.blocks.keys.take(shard.key),
            value=self.blocks.keys.take(shard.value),
        )


def max_call_tokens(heads: HeadSpec) -> int:
    """Return the most tokens, with padding, that a call can index."""
    padded_dim = -(-heads.max_dim // HEAD_DIM_MULTIPLE) * HEAD_DIM_MULTIPLE
    return MAX_ELEMENTS // (heads.num_heads * padded_dim)


def gather_calls(assignments: Iterable[Assignment], heads: HeadSpec) -> list[Call]:
    """Gather blocks into few calls, without cutting any.

    They are taken in the order of their queries, so that most calls take a slice of the shard and copy nothing.
    """
    max_tokens = max_call_tokens(heads)
    drafts: list[_DraftCall] = []
    for kernel, block in sorted(assignments, key=_query_order):
        for draft in reversed(drafts):
            if draft.has_room_for(kernel, block, max_tokens):
                draft.add(block)
                break
        else:
            drafts.append(_DraftCall(kernel, block))
    return [Call(draft.kernel, BlockBatch(draft.blocks, heads.device)) for draft in drafts]


def join_results(calls: Sequence[Call], compute: Callable[[Call], Sequence[Tensor]], length: int) -> list[Tensor]:
    """Compute calls whose queries cover each of `length` tokens once, and return contiguous tensors for all tokens."""
    if len(calls) == 1:
        return [part.contiguous() for part in compute(calls[0])]
    totals: list[Tensor] = []
    for call in calls:
        parts = compute(call)
        if not totals:
            totals = [part.new_empty(length, *part.shape[1:]) for part in parts]
        for total, part in zip(totals, parts, strict=True):
            call.blocks.queries.put(total, part)
    return totals


class _DraftCall:
    """A call that is still collecting its blocks."""

    def __init__(self, kernel: Kernel, first: Block) -> None:
        self.kernel = kernel
        self.blocks = [first]
        self._tokens = _longer_side(first)
        self._longest_block = self._tokens
        self._has_gaps = False

    def has_room_for(self, kernel: Kernel, block: Block, max_tokens: int) -> bool:
        last = self.blocks[-1]
        if kernel != self.kernel or not kernel.is_varlen:
            return False
        if block.causal != last.causal or block.window != last.window:
            return False
        if _lowest_query(block) <= _highest_query(last):  # a call gives each query one result
            return False

        length = _longer_side(block)
        tokens = self._tokens + length
        if tokens > MAX_COPIED_TOKENS and (self._has_gaps or _leave_a_gap(last, block)):
            return False

        # The grid gives every block the room of the longest, so blocks of very different lengths would waste it.
        num_blocks = len(self.blocks) + 1
        grid = num_blocks * max(self._longest_block, length)
        if grid > kernel.max_grid_per_token * tokens:
            return False
        return num_blocks <= MAX_BLOCKS and tokens + num_blocks * PADDING_PER_BLOCK <= max_tokens

    def add(self, block: Block) -> None:
        if _leave_a_gap(self.blocks[-1], block):
            self._has_gaps = True
        length = _longer_side(block)
        self.blocks.append(block)
        self._tokens += length
        self._longest_block = max(self._longest_block, length)


def _query_order(assignment: Assignment) -> tuple[bool, int]:
    """Order blocks by their queries, with the reversed ones last, since those have to be copied anyway."""
    _, block = assignment
    is_reversed = block.queries.step < 0
    return is_reversed, _lowest_query(block)


def _leave_a_gap(before: Block, after: Block) -> bool:
    return before.queries.stop != after.queries.start or before.keys.stop != after.keys.start


def _longer_side(block: Block) -> int:
    return max(len(block.queries), len(block.keys))


def _lowest_query(block: Block) -> int:
    return min(block.queries[0], block.queries[-1])


def _highest_query(block: Block) -> int:
    return max(block.queries[0], block.queries[-1])
