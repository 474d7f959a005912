"""Puts a shard's runs into another order, in pieces that each take one call, and back again."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from llamafactory_sp.devices.upload import upload


class Arrangement:
    """Pieces that together hold every run once. If the tokens lie so already, the pieces are views.

    First come the *batches* [runs, L, ...], in which zeros pad each run to the longest. In the *lines* [T, ...] after
    them, the runs lie end to end.
    """

    def __init__(
        self, lengths: np.ndarray, batches: Sequence[np.ndarray], lines: Sequence[np.ndarray], device: torch.device
    ) -> None:
        """`lengths` are those of the runs as they lie. Each batch and each line lists the numbers of its runs."""
        padded_lengths = lengths.copy()
        for runs in batches:
            padded_lengths[runs] = lengths[runs].max()
        pieces = [*batches, *lines]
        self._batch_sizes = list(map(len, batches))
        self._piece_lengths = [int(padded_lengths[runs].sum()) for runs in pieces]

        order = np.concatenate(pieces)
        new_starts = np.empty_like(lengths)
        new_starts[order] = padded_lengths[order].cumsum() - padded_lengths[order]
        shifts = new_starts - (lengths.cumsum() - lengths)
        self._places: Tensor | None = None
        """The index of each token among the pieces, laid end to end."""
        if shifts.any() or (padded_lengths != lengths).any():
            self._places = upload(torch.from_numpy(np.arange(lengths.sum()) + shifts.repeat(lengths)), device)

    def cut(self, tokens: Tensor) -> list[Tensor]:
        """Return the pieces of a tensor [T, ...]."""
        if self._places is not None:
            arranged = tokens.new_zeros((sum(self._piece_lengths), *tokens.shape[1:]))
            tokens = arranged.index_put_((self._places,), tokens)
        pieces = list(split_tokens(tokens, self._piece_lengths))
        for number, batch_size in enumerate(self._batch_sizes):
            pieces[number] = pieces[number].unflatten(0, (batch_size, -1))
        return pieces

    def join(self, pieces: Sequence[Tensor]) -> Tensor:
        """Undo `cut`."""
        num_batches = len(self._batch_sizes)
        batches = [batch.flatten(0, 1) for batch in pieces[:num_batches]]
        tokens = cat_tokens([*batches, *pieces[num_batches:]])
        return tokens if self._places is None else tokens.index_select(0, self._places)


def split_tokens(tokens: Tensor, lengths: list[int]) -> Sequence[Tensor]:
    """Split like torch, but leave a single piece alone, since the backward pass of a split copies the gradient."""
    return [tokens] if len(lengths) == 1 else tokens.split(lengths)


def cat_tokens(pieces: list[Tensor]) -> Tensor:
    """Concatenate like torch, but without copying a single piece."""
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
