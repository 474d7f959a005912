"""A shard as runs of consecutive tokens: whole samples, and chunks of split ones. No kernel looks past a run's edge."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from llamafactory_sp.devices.upload import upload

TILE_TOKENS = 64
FLA_TILE_TOKENS = 64
"""What flash-linear-attention calls its chunk size."""


class Spacing(NamedTuple):
    """Where things lie once a gap of some rows is left before each run."""

    gaps: Tensor  # [runs, gap]
    tokens: Tensor  # [T], counted from the end of the first gap


class Runs:
    """Their indices are uploaded once, for all layers."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        self.device = device
        self.host_offsets = torch.tensor([0, *lengths]).cumsum(0)
        self._spacings: dict[int, Spacing] = {}

    @cached_property
    def offsets(self) -> Tensor:
        return upload(self.host_offsets, self.device)

    @cached_property
    def numbers(self) -> Tensor:
        """Of each token's run."""
        return upload(torch.repeat_interleave(self.host_offsets.diff()).int(), self.device)

    @cached_property
    def tiles(self) -> "Tiles":
        return Tiles(self.host_offsets, self.device)

    @cached_property
    def fla_tiles(self) -> Tensor:
        """Each tile's run and its number in that run. Left to itself, the library would wait for their upload."""
        counts = -(-self.host_offsets.diff() // FLA_TILE_TOKENS)
        run = torch.repeat_interleave(counts)
        firsts = counts.cumsum(0) - counts
        return upload(torch.stack([run, torch.arange(len(run)) - firsts[run]], 1), self.device)

    def spaced(self, gap: int) -> Spacing:
        if gap not in self._spacings:
            run = torch.repeat_interleave(self.host_offsets.diff())
            gap_starts = self.host_offsets[:-1] + gap * torch.arange(len(self.lengths))
            gaps = upload(gap_starts[:, None] + torch.arange(gap), self.device)
            self._spacings[gap] = Spacing(gaps, upload(torch.arange(len(run)) + gap * run, self.device))
        return self._spacings[gap]


class Tiles:
    """Runs cut into equal tiles, which plain torch computes side by side. Zeros fill each run's last."""

    def __init__(self, offsets: Tensor, device: torch.device) -> None:
        lengths = offsets.diff()
        self._size = min(TILE_TOKENS, int(lengths.max()))
        counts = -(-lengths // self._size)
        firsts, self._count = counts.cumsum(0) - counts, int(counts.sum())
        shifts = (firsts * self._size - offsets[:-1]).repeat_interleave(lengths)
        self._places = upload(torch.arange(len(shifts)) + shifts, device)
        self.firsts, self.lasts = upload(firsts, device), upload(firsts + counts - 1, device)

    def cut(self, tokens: Tensor) -> Tensor:
        """[T, ...] -> [tiles, L, ...]"""
        padded = tokens.new_zeros((self._count * self._size, *tokens.shape[1:]))
        return padded.index_put_((self._places,), tokens).unflatten(0, (self._count, self._size))

    def join(self, tiles: Tensor) -> Tensor:
        return tiles.flatten(0, 1).index_select(0, self._places)
