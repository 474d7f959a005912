"""Turns an indexer's queries and keys into each query's picks. Only a tile's scores exist at a time.

The picks are first found as positions along each query's own path, and become rows of the table at the end.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llamafactory_sp.attention.indexed.interface import NO_PICK, SCORE_TILE_QUERIES, PickRule, ScoreKernel
from llamafactory_sp.devices.upload import upload
from llamafactory_sp.sharding.blocks import Chunk
from llamafactory_sp.sharding.key_table import KeyTable, Path

CPU_TILE_SCORES = 2**21
GPU_TILE_SCORES = 2**26


class _Contest(NamedTuple):
    """The queries of one chain that see more than they may pick, and the pools that they choose among."""

    pools: list[slice]
    """The runs of the table's pools that lie on the chain's path, in the order of their positions."""
    tiles: list[Chunk]


class Picker:
    """Picks by one rule, for one rank and one micro-batch."""

    def __init__(self, layout: KeyTable, rule: PickRule, kernel: ScoreKernel, device: torch.device) -> None:
        self._rule = rule
        self._kernel = kernel
        self._positions = upload(torch.from_numpy(layout.token_positions()).int(), device)
        self._rows = _RowLookup(layout, device)
        members = layout.pools(rule.pool_size)
        # A spare pool keeps the model's own modules from getting an empty tensor.
        self.pool_members = upload(torch.from_numpy(np.pad(members, ((0, 1), (0, 0)))), device)
        """The rows [pools, pool size] of each pool."""
        last_rows = np.ascontiguousarray(members[:, -1])
        self._contests = []
        for path in layout.paths:
            tiles = [tile for chunk in path.chunks for tile in _tiles_to_score(chunk, rule, device)]
            if tiles:
                pools = [slice(*last_rows.searchsorted([run.start, run.stop])) for run in path.runs]
                self._contests.append(_Contest(pools, tiles))

    def pick(self, query: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
        """Return the picks [T/P, S] for queries [T/P, H, D], their heads' weights [T/P, H] and all pools' keys."""
        # A query that sees no more than it may pick takes everything up to itself.
        places = torch.arange(self._rule.most_picks, dtype=torch.int32, device=query.device)
        picks = torch.where(places <= self._positions[:, None], places, NO_PICK)
        for contest in self._contests:
            runs = [keys[pools] for pools in contest.pools]
            path_keys = runs[0] if len(runs) == 1 else torch.cat(runs)
            for tile in contest.tiles:
                tokens = slice(tile.tokens.start, tile.tokens.stop)
                seen_keys = path_keys[: tile.end // self._rule.pool_size]
                scores = self._kernel.scores(query[tokens], weights[tokens], seen_keys)
                picks[tokens] = self._best_positions(scores, tile)
        return self._rows.of(picks)

    def _best_positions(self, scores: Tensor, tile: Chunk) -> Tensor:
        """Return the positions [T, S] in each query's best pools, and then those of its tail."""
        pool_size = self._rule.pool_size
        positions = self._positions[tile.tokens.start : tile.tokens.stop, None]
        num_complete = (positions + 1) // pool_size
        seen_by_all = (tile.position + 1) // pool_size
        later_pools = torch.arange(seen_by_all, scores.shape[1], device=scores.device)
        scores[:, seen_by_all:].masked_fill_(later_pools >= num_complete, -torch.inf)
        best = scores.topk(self._rule.num_pools, sorted=False).indices
        if pool_size == 1:
            return best
        offsets = torch.arange(pool_size, device=scores.device)
        in_pools = (best[:, :, None] * pool_size + offsets).flatten(1)
        tail = num_complete * pool_size + offsets[:-1]
        return torch.cat([in_pools, tail.masked_fill(tail > positions, NO_PICK)], dim=1)


def _tiles_to_score(chunk: Chunk, rule: PickRule, device: torch.device) -> Iterator[Chunk]:
    """Cut those queries of a chunk into tiles that see more than they may pick."""
    first = max(rule.most_picks - chunk.position, 0)
    if first >= len(chunk.tokens):
        return
    num_pools = chunk.end // rule.pool_size
    if device.type == "cpu":
        length = max(CPU_TILE_SCORES // num_pools, 1)
    else:
        length = max(GPU_TILE_SCORES // num_pools // SCORE_TILE_QUERIES, 1) * SCORE_TILE_QUERIES
    for start in range(first, len(chunk.tokens), length):
        yield Chunk(chunk.tokens[start : start + length], chunk.position + start)


class _RowLookup:
    """Finds the row at a position of each token's path. Within one run of a path, the two differ by a constant."""

    def __init__(self, layout: KeyTable, device: torch.device) -> None:
        paths = [path for path in layout.paths if path.chunks]
        most_runs = max(len(path.runs) for path in paths)
        # Column 0 serves NO_PICK, which lies before every run and stays as it is.
        starts = np.full((len(paths), most_runs), np.iinfo(np.int32).max, np.int32)
        offsets = np.zeros((len(paths), 1 + most_runs), np.int32)
        for number, path in enumerate(paths):
            run_starts = _run_positions(path)
            starts[number, : len(path.runs)] = run_starts
            offsets[number, 1 : 1 + len(path.runs)] = np.subtract([run.start for run in path.runs], run_starts)
        tokens_by_path = [sum(len(chunk.tokens) for chunk in path.chunks) for path in paths]
        path_of_token = np.repeat(np.arange(len(paths)), tokens_by_path)
        self._starts = upload(torch.from_numpy(starts), device)
        self._offsets = upload(torch.from_numpy(offsets), device)
        self._path_of_token = upload(torch.from_numpy(path_of_token), device)

    def of(self, positions: Tensor) -> Tensor:
        """Turn positions [T/P, S] into rows, in place."""
        run_numbers = torch.searchsorted(self._starts[self._path_of_token], positions, right=True)
        return positions.add_(self._offsets[self._path_of_token].gather(1, run_numbers))


def _run_positions(path: Path) -> list[int]:
    """Return the position at which each run of a path starts."""
    return list(accumulate(map(len, path.runs[:-1]), initial=0))
