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
    """What one rank encodes and exchanges.

    A feature is one vector of the tower's output, and takes the place of one token.
    """

    batches: list[TowerInputs]
    """The inputs of each call of the tower."""
    dummy: TowerInputs
    """The input of any further calls, since all ranks must make equally many."""
    piece_count: int
    outgoing: Tensor
    """The indices of this rank's features, in the order of the ranks that need them."""
    sent: list[int]
    received: list[int]
    """The counts for each rank. Both are empty if the micro-batch has no media."""
    arrangement: Tensor
    """Indexing the received features with this puts them into the order of the shard."""


def route_media(vision: MediaProcessor, media: Sequence[MediaItem], needed: Sequence[np.ndarray], rank: int) -> Route:
    """Assign the media to the ranks, and decode this rank's share.

    `needed` has, for each rank, the features in its shard, numbered through `media`. One may occur many times.
    """
    pieces = [Piece(item, number) for item in media for number in range(item.grid[0])]
    if not pieces:
        nothing = torch.arange(0)
        return Route([], vision.dummy, 0, outgoing=nothing, sent=[], received=[], arrangement=nothing)
    sizes = [vision.tokens_per_slice(piece.item) for piece in pieces]
    encoders = _assign_to_ranks(sizes, len(needed))
    encoder_of_feature = np.repeat(encoders, sizes)
    place_of_feature = np.cumsum(encoder_of_feature == rank) - 1  # among this rank's own

    outgoing = [place_of_feature[features[encoder_of_feature[features] == rank]] for features in needed]
    sources = encoder_of_feature[needed[rank]]

    own_pieces = [piece for piece, encoder in zip(pieces, encoders, strict=True) if encoder == rank]
    at_once = vision.pieces_at_once or len(pieces)
    return Route(
        batches=[_decoded(vision, own_pieces[start : start + at_once]) for start in range(0, len(own_pieces), at_once)],
        dummy=vision.dummy,
        piece_count=len(own_pieces),
        outgoing=torch.from_numpy(np.concatenate(outgoing)),
        sent=[len(places) for places in outgoing],
        received=np.bincount(sources, minlength=len(needed)).tolist(),
        arrangement=torch.from_numpy(np.argsort(sources, kind="stable").argsort()),
    )


def _assign_to_ranks(sizes: list[int], num_ranks: int) -> list[int]:
    """Return the rank that encodes each piece. From the largest down, each goes to the rank with the least load."""
    loads = [(0, rank) for rank in range(num_ranks)]  # a heap
    encoders = [0] * len(sizes)
    for piece in sorted(range(len(sizes)), key=lambda piece: -sizes[piece]):
        load, rank = loads[0]
        encoders[piece] = rank
        heapq.heapreplace(loads, (load + sizes[piece], rank))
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
