"""The order in which a stream reads the rows of its datasets. Nothing here tokenises."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.parts import parts_of
from llamafactory_sp.data.reading.row import Row
from llamafactory_sp.data.reading.sources import Source
from llamafactory_sp.data.stream.position import Cursor, Place
from llamafactory_sp.errors import UserError


class Drawn(NamedTuple):
    dataset: int
    row: Row
    is_new: bool = True
    """False once the stream has come round to it again."""


class HeldOut(NamedTuple):
    rows: list[Drawn]
    counts: Mapping[str, int]
    """How many first rows they are of each part, by its location."""


def hold_out_first_rows(sources: Sequence[Source], options: DataOptions) -> HeldOut:
    """`val_size` rows, shared among the datasets by `interleave_probs`, or else evenly."""
    weights = np.array(options.interleave_probs or [1] * len(sources))
    shares = np.diff(np.r_[0, weights.cumsum() / weights.sum() * options.val_size].round()).astype(int)
    rows: list[Drawn] = []
    counts: dict[str, int] = {}
    for dataset, (source, wanted) in enumerate(zip(sources, shares.tolist(), strict=True)):
        for part in parts_of(source):
            if not wanted:
                break
            before = counts.get(location := part.location(), 0)
            taken = [Drawn(dataset, row) for row in islice(part.source.rows(), before, before + wanted)]
            counts[location], wanted = before + len(taken), wanted - len(taken)
            rows += taken
    return HeldOut(rows, counts)


class DatasetRows:
    """One dataset, from its cursor on, which it moves. Of the parts before the cursor, none is opened."""

    def __init__(
        self, source: Source, cursor: Cursor, held_out: Mapping[str, int], limit: int | None, seed: Sequence[int] | None
    ) -> None:
        """`limit` is `max_samples`. With a `seed`, each lap takes the parts in another order."""
        self.cursor, self._name, self._parts = cursor, source.entry.name, parts_of(source)
        self._held_out, self._limit, self._seed = held_out, limit, None if limit else seed
        self._lap = self._rest_of_lap()

    def next_row(self) -> tuple[Row, bool] | None:
        """And whether it is new. None at the end, after which the next lap begins."""
        cursor, is_at_start = self.cursor, self.cursor.rows == 0
        if (row := next(self._lap, None)) is not None:
            is_new = cursor.laps == 0 and cursor.rows > cursor.furthest
            cursor.furthest = max(cursor.furthest, cursor.rows)
            return row, is_new
        if is_at_start and cursor.rows:
            raise UserError(f"val_size leaves none of the {cursor.rows:,} rows of {self._name} to train on. Lower it.")
        if is_at_start:
            raise UserError(f"The dataset {self._name} is empty.")
        cursor.laps, cursor.has_ended = cursor.laps + 1, True
        self.rewind()
        return None

    def rewind(self) -> None:
        self.cursor.part = self.cursor.row = self.cursor.rows = 0
        self._lap = self._rest_of_lap()

    def _rest_of_lap(self) -> Iterator[Row]:
        cursor, order = self.cursor, np.arange(len(self._parts))
        if self._seed is not None:
            np.random.default_rng([*self._seed, cursor.laps]).shuffle(order)
        for part in (self._parts[index] for index in order[cursor.part :]):
            held_out = self._held_out.get(part.location(), 0) if self._held_out else 0
            for row in islice(part.source.rows(), cursor.row, None):
                if cursor.rows == self._limit:
                    return
                cursor.row, cursor.rows = cursor.row + 1, cursor.rows + 1
                if cursor.row > held_out:
                    yield row
            cursor.part, cursor.row = cursor.part + 1, 0


class MixedRows:
    """The datasets under `mix_strategy`, pass after pass, from a place on, which it moves."""

    def __init__(self, datasets: Sequence[DatasetRows], place: Place, options: DataOptions) -> None:
        self._datasets, self._place, self._strategy = datasets, place, options.mix_strategy
        self._chances = np.cumsum(options.interleave_probs)

    def take(self, count: int, random: np.random.Generator) -> list[Drawn]:
        """Fewer only where the pass ends."""
        drawn: list[Drawn] = []
        while len(drawn) < count:
            dataset = self._whose_turn(random)
            if (found := self._datasets[dataset].next_row()) is None:
                if self._strategy == "interleave_under" or all(cursor.has_ended for cursor in self._place.cursors):
                    self._start_pass()
                    break
                if self._strategy == "concat":
                    continue
                found = self._datasets[dataset].next_row()
            assert found is not None
            drawn.append(Drawn(dataset, *found))
            self._place.turn = (dataset + 1) % len(self._datasets)
        return drawn

    def _whose_turn(self, random: np.random.Generator) -> int:
        if self._strategy == "concat":
            return [cursor.has_ended for cursor in self._place.cursors].index(False)
        if len(self._chances):
            return int(self._chances.searchsorted(random.random() * self._chances[-1]))
        return self._place.turn

    def _start_pass(self) -> None:
        self._place.passes += 1
        for cursor in self._place.cursors:
            cursor.has_ended = False
        if self._strategy == "interleave_under":
            self._place.turn = 0
            for dataset in self._datasets:
                dataset.rewind()
