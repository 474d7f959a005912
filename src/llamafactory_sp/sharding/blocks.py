"""Cutting what some queries may see of some keys into blocks that fused kernels can compute."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from llamafactory_sp.sharding.mask import Mask


@dataclass(frozen=True)
class Block:
    """Tokens of one shard's queries against tokens of one shard's keys."""

    queries: range
    keys: range
    causal: bool
    """A causal block is square, so it does not matter which corner a kernel aligns its mask with."""
    window: int | None = None
    """In a block of tokens against themselves: each sees itself and the `window` - 1 tokens before it."""

    def cut(self, queries: int, keys: int) -> list["Block"]:
        """The same work, starting with a block of that many first queries and keys. Square, if this one is causal."""
        top, bottom = self.queries[:queries], self.queries[queries:]
        left, right = self.keys[:keys], self.keys[keys:]
        if not self.causal:
            beside = [Block(top, right, False), Block(bottom, self.keys, False)]
        elif self.window:
            beside = [
                *_edge_blocks(Chunk(bottom, queries), Chunk(left, 0), self.window),
                Block(bottom, right, True, self.window),
            ]
        else:
            beside = [Block(bottom, left, False), Block(bottom, right, True)]
        return [
            Block(top, left, self.causal, self.window),
            *(block for block in beside if block.queries and block.keys),
        ]

    def without_window(self) -> Iterator["Block"]:
        """The same work, for a kernel that has no window."""
        assert self.window
        return _edge_blocks(Chunk(self.queries, 0), Chunk(self.keys, 0), self.window)


class Chunk(NamedTuple):
    """Tokens of a shard that hold consecutive positions of a sample."""

    tokens: range
    position: int

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)

    def tokens_at(self, start: int, stop: int) -> range:
        return self.tokens[start - self.position : stop - self.position]

    def before(self, position: int) -> "Chunk":
        return Chunk(self.tokens[: max(position - self.position, 0)], self.position)

    def inside(self, positions: range) -> range:
        return self.tokens[max(positions.start - self.position, 0) : max(positions.stop - self.position, 0)]


class Stair(NamedTuple):
    """Queries that see the first `seen` of some keys."""

    queries: range
    seen: int


def consecutive(lengths: Iterable[int], start: int = 0) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(lengths, initial=start))]


def stair_blocks(stairs: Sequence[Stair], keys: range, taken: int = 0) -> Iterator[Block]:
    """For stairs that adjoin and never descend, beyond the first `taken` keys.

    A block for each stair would copy the keys once for each. Here the largest block goes first, and then the same is
    done on both sides of it. Blocks at one depth share no query or key, so n stairs need about log2(n) calls.
    """
    if not (stairs := [stair for stair in stairs if stair.seen > taken]):
        return
    stop = stairs[-1].queries.stop
    areas = [(stop - queries.start) * (seen - taken) for queries, seen in stairs]
    queries, seen = stairs[largest := areas.index(max(areas))]
    yield Block(range(queries.start, stop), keys[taken:seen], causal=False)
    yield from stair_blocks(stairs[:largest], keys, taken)
    yield from stair_blocks(stairs[largest:], keys, seen)


def local_blocks(queries: Chunk, keys: Chunk, mask: Mask) -> Iterator[Block]:
    """Under a window or a period. Two chunks are the same, or have no position in common."""
    if mask.period:
        yield from _period_blocks(queries, keys, mask.period)
    elif queries == keys:
        yield Block(queries.tokens, keys.tokens, True, mask.window)
    else:
        assert mask.window
        yield from _edge_blocks(queries, keys, mask.window)


def ahead_blocks(queries: Chunk, keys: Chunk, images: Iterable[range]) -> Iterator[Block]:
    """What queries see of later keys in their image. Within one chunk, that is a causal block with tokens reversed."""
    for positions in images if queries.position <= keys.position else ():
        ours, theirs = queries.inside(positions), keys.inside(positions)
        if queries == keys:
            ours, theirs = ours[:-1][::-1], theirs[1:][::-1]
        if ours and theirs:
            yield Block(ours, theirs, causal=queries == keys)


def behind_blocks(queries: Chunk, keys: Chunk, images: Iterable[range], window: int) -> Iterator[Block]:
    """What queries see of their image beyond the window. That is causal, once the keys are moved on by the window."""
    moved = Chunk(keys.tokens, keys.position + window)
    for image in images:
        start, stop = max(queries.position, image.start + window), min(queries.end, image.stop)
        level = range(max(start, moved.position), min(stop, moved.end))  # where both have tokens
        before = moved.inside(range(image.start + window, start))
        blocks = [
            Block(queries.inside(range(start, stop)), before, causal=False),
            Block(queries.inside(level), moved.inside(level), causal=True),
            Block(queries.inside(range(max(start, level.stop), stop)), moved.inside(level), causal=False),
        ]
        yield from (block for block in blocks if block.queries and block.keys)


def _period_blocks(queries: Chunk, keys: Chunk, period: int) -> Iterator[Block]:
    if keys.position > queries.position:
        return
    for start in range(queries.position - queries.position % period, min(queries.end, keys.end), period):
        positions = range(start, start + period)
        if seen := keys.inside(positions):
            yield Block(queries.inside(positions), seen, causal=queries == keys)


def _edge_blocks(queries: Chunk, keys: Chunk, window: int) -> Iterator[Block]:
    """Full and causal blocks alone. The far edge of a window is a causal block with its tokens reversed."""
    first, last = max(queries.position, keys.position), min(queries.end, keys.end + window - 1)
    if first >= last or not keys.tokens:
        return
    far_edge_moves_from = keys.position + window
    cuts = sorted({first, last, *(cut for cut in (far_edge_moves_from, keys.end) if first < cut < last)})
    for top, bottom in pairwise(cuts):
        has_far_edge, has_diagonal = top >= far_edge_moves_from, top < keys.end
        # Strips are low enough for the two triangles not to overlap.
        height = max(window - 1, 1) if has_far_edge and has_diagonal else bottom - top
        for start in range(top, bottom, height):
            stop = min(start + height, bottom)
            tokens = queries.tokens_at(start, stop)
            left = stop - window + 1 if has_far_edge else keys.position
            right = start if has_diagonal else keys.end
            if has_diagonal:
                yield Block(tokens, keys.tokens_at(start, stop), causal=True)
            if left < right:
                yield Block(tokens, keys.tokens_at(left, right), causal=False)
            if has_far_edge and window > 1:
                yield Block(tokens[::-1], keys.tokens_at(start - window + 1, left)[::-1], causal=True)
