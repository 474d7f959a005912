"""Cuts the visible part of an attention matrix into blocks that fused kernels can compute.

A fused kernel takes no arbitrary mask. It computes a full rectangle or a causal triangle, and some kernels also take a
sliding window. Every mask that we support is a union of those. Here is a window of 6, for the queries at the positions
6 to 8 (rows) against the keys at 1 to 8 (columns):

    r r r f f c . .      c: a causal block
    . r r f f c c .      f: a full block
    . . r f f c c c      r: the far edge of the window, which is a causal block once its tokens are reversed

Two kinds of index occur. *Tokens* are local: they index one rank's shard. *Positions* are global: they count along a
sample. A `Chunk` ties the two together.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from llamafactory_sp.sharding.mask import Mask


@dataclass(frozen=True)
class Block:
    """Some queries of one shard against some keys of one shard. A range with the step -1 takes its tokens reversed."""

    queries: range
    keys: range
    causal: bool
    """A causal block is square, so it does not matter which corner a kernel aligns its mask with."""
    window: int | None = None
    """Only a block of tokens against themselves has one. Each token sees itself and the `window` - 1 before it."""

    def cut(self, num_queries: int, num_keys: int) -> list["Block"]:
        """Return blocks that do the same work, starting with the corner of that many first queries and keys.

        If this block is causal, the corner must be square.
        """
        top = self.queries[:num_queries]
        bottom = self.queries[num_queries:]
        left = self.keys[:num_keys]
        right = self.keys[num_keys:]
        if not self.causal:
            rest = [Block(top, right, causal=False), Block(bottom, self.keys, causal=False)]
        elif self.window:
            rest = list(_window_blocks(Chunk(bottom, num_queries), Chunk(left, 0), self.window))
            rest.append(Block(bottom, right, causal=True, window=self.window))
        else:
            rest = [Block(bottom, left, causal=False), Block(bottom, right, causal=True)]
        corner = Block(top, left, self.causal, self.window)
        return [corner, *_non_empty(rest)]

    def without_window(self) -> Iterator["Block"]:
        """Return full and causal blocks that do the same work, for a kernel that has no window."""
        assert self.window
        return _window_blocks(Chunk(self.queries, 0), Chunk(self.keys, 0), self.window)


class Chunk(NamedTuple):
    """Consecutive tokens of a shard that hold consecutive positions of a sample."""

    tokens: range
    position: int
    """The position of the first token."""

    @property
    def end(self) -> int:
        """The position after the last token."""
        return self.position + len(self.tokens)

    def tokens_at(self, start: int, stop: int) -> range:
        """Return the tokens between two positions, neither of which lies before the chunk."""
        return self.tokens[start - self.position : stop - self.position]

    def before(self, position: int) -> "Chunk":
        """Return the part of the chunk that lies before a position. It may be empty."""
        return Chunk(self.tokens[: max(position - self.position, 0)], self.position)

    def inside(self, positions: range) -> range:
        """Return the tokens that lie at any of these positions, which may reach beyond the chunk."""
        start = max(positions.start - self.position, 0)
        stop = max(positions.stop - self.position, 0)
        return self.tokens[start:stop]


class Stair(NamedTuple):
    """One step of a staircase: queries that all see the first `seen` of some keys."""

    queries: range
    seen: int


def consecutive(lengths: Iterable[int], start: int = 0) -> list[range]:
    """Return ranges of these lengths, laid end to end from `start`."""
    bounds = accumulate(lengths, initial=start)
    return [range(first, stop) for first, stop in pairwise(bounds)]


def stair_blocks(stairs: Sequence[Stair], keys: range, covered: int = 0) -> Iterator[Block]:
    """Cover a staircase with full blocks, leaving out the first `covered` keys.

    The stairs' queries must adjoin, and each stair must see at least as many keys as the one before.

    A block for each stair would copy the keys once for each. Here the largest block goes first, and then the same is
    done on both sides of it. Blocks at one depth share no query or key, so n stairs need about log2(n) kernel calls.
    """
    stairs = [stair for stair in stairs if stair.seen > covered]
    if not stairs:
        return
    query_stop = stairs[-1].queries.stop
    areas = [(query_stop - queries.start) * (seen - covered) for queries, seen in stairs]
    largest = areas.index(max(areas))
    queries, seen = stairs[largest]
    yield Block(range(queries.start, query_stop), keys[covered:seen], causal=False)
    yield from stair_blocks(stairs[:largest], keys, covered)
    yield from stair_blocks(stairs[largest:], keys, seen)


def local_attention_blocks(queries: Chunk, keys: Chunk, mask: Mask) -> Iterator[Block]:
    """Yield the blocks of a mask that has a window or a period. The chunks are the same, or share no position."""
    if mask.period:
        yield from _period_blocks(queries, keys, mask.period)
    elif queries == keys:
        yield Block(queries.tokens, keys.tokens, causal=True, window=mask.window)
    else:
        assert mask.window
        yield from _window_blocks(queries, keys, mask.window)


def image_ahead_blocks(queries: Chunk, keys: Chunk, images: Iterable[range]) -> Iterator[Block]:
    """Yield what the queries see of later keys in their own image. `images` holds positions."""
    if queries.position > keys.position:
        return
    is_same_chunk = queries == keys
    for image in images:
        image_queries = queries.inside(image)
        image_keys = keys.inside(image)
        if is_same_chunk:
            # The triangle above the diagonal is a causal block once its tokens are reversed.
            image_queries = image_queries[:-1][::-1]
            image_keys = image_keys[1:][::-1]
        if image_queries and image_keys:
            yield Block(image_queries, image_keys, causal=is_same_chunk)


def image_behind_blocks(queries: Chunk, keys: Chunk, images: Iterable[range], window: int) -> Iterator[Block]:
    """Yield what the queries see of earlier keys in their own image, beyond the window. `images` holds positions."""
    # A key lies beyond the window if its position plus the window is at most the query's. So shifting the keys by the
    # window turns this into plain causal attention.
    shifted_keys = Chunk(keys.tokens, keys.position + window)
    for image in images:
        start = max(queries.position, image.start + window)
        stop = min(queries.end, image.stop)
        diagonal = range(max(start, shifted_keys.position), min(stop, shifted_keys.end))
        keys_before_queries = shifted_keys.inside(range(image.start + window, start))
        keys_on_diagonal = shifted_keys.inside(diagonal)
        queries_after_diagonal = queries.inside(range(max(start, diagonal.stop), stop))
        blocks = [
            Block(queries.inside(range(start, stop)), keys_before_queries, causal=False),
            Block(queries.inside(diagonal), keys_on_diagonal, causal=True),
            Block(queries_after_diagonal, keys_on_diagonal, causal=False),
        ]
        yield from _non_empty(blocks)


def _period_blocks(queries: Chunk, keys: Chunk, period: int) -> Iterator[Block]:
    """Yield one block for each period of chunked attention that holds some of the queries and some of the keys."""
    if keys.position > queries.position:
        return
    first_period = queries.position - queries.position % period
    for start in range(first_period, min(queries.end, keys.end), period):
        positions = range(start, start + period)
        visible_keys = keys.inside(positions)
        if visible_keys:
            yield Block(queries.inside(positions), visible_keys, causal=queries == keys)


def _window_blocks(queries: Chunk, keys: Chunk, window: int) -> Iterator[Block]:
    """Cover a sliding window with full and causal blocks alone, as in the module's picture."""
    # The positions of the queries that see any of these keys.
    first = max(queries.position, keys.position)
    end = min(queries.end, keys.end + window - 1)
    if first >= end or not keys.tokens:
        return

    # A row changes its shape at two positions: where the window loses the first key, and where the keys end.
    far_edge_start = keys.position + window
    cuts = {first, end}
    cuts.update(cut for cut in (far_edge_start, keys.end) if first < cut < end)

    for top, bottom in pairwise(sorted(cuts)):
        has_far_edge = top >= far_edge_start
        has_diagonal = top < keys.end
        strip_height = bottom - top
        if has_far_edge and has_diagonal:
            strip_height = max(window - 1, 1)  # in a taller strip, the two triangles would overlap
        for start in range(top, bottom, strip_height):
            stop = min(start + strip_height, bottom)
            strip = queries.tokens_at(start, stop)
            # Every query of the strip sees the keys between these two positions.
            full_start = stop - window + 1 if has_far_edge else keys.position
            full_stop = start if has_diagonal else keys.end
            if has_diagonal:
                yield Block(strip, keys.tokens_at(start, stop), causal=True)
            if full_start < full_stop:
                yield Block(strip, keys.tokens_at(full_start, full_stop), causal=False)
            if has_far_edge and window > 1:
                far_keys = keys.tokens_at(start - window + 1, full_start)
                yield Block(strip[::-1], far_keys[::-1], causal=True)


def _non_empty(blocks: Iterable[Block]) -> list[Block]:
    return [block for block in blocks if block.queries and block.keys]
