"""Runs of consecutive tokens, such as whole samples, chunks or branches. No kernel looks past a run's edge."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from llamafactory_sp.devices.upload import upload

TILE_TOKENS = 64
"""The length of a tile in the kernels of plain torch."""
FLA_TILE_TOKENS = 64
"""What flash-linear-attention calls its chunk size."""


class Spacing(NamedTuple):
    """Where things lie once a gap of some rows is left before each run."""

    gaps: Tensor  # [runs, gap]
    tokens: Tensor  # [T], counted from the end of the first gap


class Runs:
    """The runs of a shard, with the indices that kernels need. Each index is uploaded once, for all layers."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        self.device = device
        self.host_offsets = torch.tensor([0, *lengths]).cumsum(0)
        self._spacings: dict[int, Spacing] = {}

    @cached_property
    def offsets(self) -> Tensor:
        """Where each run begins, and where the last ends. Libraries call this `cu_seqlens`."""
        return upload(self.host_offsets, self.device)

    @cached_property
    def numbers(self) -> Tensor:
        """The number of each token's run."""
        return upload(torch.repeat_interleave(self.host_offsets.diff()).int(), self.device)

    @cached_property
    def tiles(self) -> "Tiles":
        return Tiles(self.host_offsets, self.device)

    @cached_property
    def fla_tiles(self) -> Tensor:
        """Each tile's run and its number in that run. Left to itself, the library would wait for their upload."""
        tiles_per_run = -(-self.host_offsets.diff() // FLA_TILE_TOKENS)
        run_of_tile = torch.repeat_interleave(tiles_per_run)
        first_tiles = tiles_per_run.cumsum(0) - tiles_per_run
        number_in_run = torch.arange(len(run_of_tile)) - first_tiles[run_of_tile]
        return upload(torch.stack([run_of_tile, number_in_run], 1), self.device)

    def spaced(self, gap: int) -> Spacing:
        """Return where the tokens and the gaps lie, once `gap` rows are left before each run."""
        if gap not in self._spacings:
            run_of_token = torch.repeat_interleave(self.host_offsets.diff())
            gap_starts = self.host_offsets[:-1] + gap * torch.arange(len(self.lengths))
            gaps = upload(gap_starts[:, None] + torch.arange(gap), self.device)
            tokens = upload(torch.arange(len(run_of_token)) + gap * run_of_token, self.device)
            self._spacings[gap] = Spacing(gaps, tokens)
        return self._spacings[gap]


class Tiles:
    """Runs cut into equal tiles, which plain torch computes side by side. Zeros fill each run's last tile."""

    def __init__(self, offsets: Tensor, device: torch.device) -> None:
        lengths = offsets.diff()
        self._tile_length = min(TILE_TOKENS, int(lengths.max()))
        tiles_per_run = -(-lengths // self._tile_length)
        self._num_tiles = int(tiles_per_run.sum())
        firsts = tiles_per_run.cumsum(0) - tiles_per_run
        padding_before_token = (firsts * self._tile_length - offsets[:-1]).repeat_interleave(lengths)
        self._padded_index = upload(torch.arange(len(padding_before_token)) + padding_before_token, device)
        self.firsts = upload(firsts, device)
        """The number of each run's first tile."""
        self.lasts = upload(firsts + tiles_per_run - 1, device)
        """The number of each run's last tile."""

    def cut(self, tokens: Tensor) -> Tensor:
        """Lay tokens out in tiles: [T, ...] -> [tiles, L, ...]."""
        padded = tokens.new_zeros((self._num_tiles * self._tile_length, *tokens.shape[1:]))
        padded.index_put_((self._padded_index,), tokens)
        return padded.unflatten(0, (self._num_tiles, self._tile_length))

    def join(self, tiles: Tensor) -> Tensor:
        """Undo `cut`: [tiles, L, ...] -> [T, ...]."""
        return tiles.flatten(0, 1).index_select(0, self._padded_index)
