"""Which rank of a group encodes each image, and where its features go."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llamafactory_sp.data.conversations.conversation import InvalidRow
from llamafactory_sp.data.media.item import MediaItem
from llamafactory_sp.data.media.processor import MediaProcessor, Piece, TowerInputs
from llamafactory_sp.errors import UserError


class Route(NamedTuple):
    """One rank's part. A feature is one vector of the tower's output, and takes the place of one token."""

    batches: list[TowerInputs]
    """One for each call of the tower."""
    dummy: TowerInputs
    """For further calls, since all ranks must make equally many."""
    piece_count: int
    outgoing: Tensor
    """This rank's features, by the rank that needs them."""
    sent: list[int]
    received: list[int]
    """The counts for each rank. Both are empty if the micro-batch has no media."""
    arrangement: Tensor
    """From the order of arrival to the order of the shard."""


def route_media(vision: MediaProcessor, media: Sequence[MediaItem], needed: Sequence[np.ndarray], rank: int) -> Route:
    """`needed` has, for each rank, the features in its shard, numbered through `media`. One may occur many times."""
    pieces = [Piece(item, number) for item in media for number in range(item.grid[0])]
    if not pieces:
        nothing = torch.arange(0)
        return Route([], vision.dummy, 0, outgoing=nothing, sent=[], received=[], arrangement=nothing)
    sizes = [vision.tokens_per_slice(piece.item) for piece in pieces]
    encoders = _deal(sizes, len(needed))
    encoder_of_feature = np.repeat(encoders, sizes)
    place_of_feature = np.cumsum(encoder_of_feature == rank) - 1  # among this rank's own

    outgoing = [place_of_feature[features[encoder_of_feature[features] == rank]] for features in needed]
    sources = encoder_of_feature[needed[rank]]

    mine = [piece for piece, encoder in zip(pieces, encoders, strict=True) if encoder == rank]
    at_once = vision.pieces_at_once or len(pieces)
    return Route(
        batches=[_decoded(vision, mine[start : start + at_once]) for start in range(0, len(mine), at_once)],
        dummy=vision.dummy,
        piece_count=len(mine),
        outgoing=torch.from_numpy(np.concatenate(outgoing)),
        sent=[len(places) for places in outgoing],
        received=np.bincount(sources, minlength=len(needed)).tolist(),
        arrangement=torch.from_numpy(np.argsort(sources, kind="stable").argsort()),
    )


def _deal(sizes: list[int], ranks: int) -> list[int]:
    """From the largest down, each to the rank that has least."""
    loads, encoders = [(0, rank) for rank in range(ranks)], [0] * len(sizes)
    for piece in sorted(range(len(sizes)), key=lambda piece: -sizes[piece]):
        load, encoders[piece] = loads[0]
        heapq.heapreplace(loads, (load + sizes[piece], encoders[piece]))
    return encoders


def _decoded(vision: MediaProcessor, pieces: list[Piece]) -> TowerInputs:
    try:
        return vision.tower_inputs(vision.pixels(pieces))
    except InvalidRow:
        for piece in pieces:  # again one by one, to learn whose fault it is
            try:
                vision.pixels([piece])
            except InvalidRow as problem:
                raise UserError(f"{piece.item.origin}: {problem}. Mend or replace the file.") from None
        raise
