"""The order in which a stream reads the rows of its datasets. Nothing here tokenises."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.reading.parts import Part, parts_of, rows_of
from llamafactory_sp.data.reading.row import Row
from llamafactory_sp.data.reading.sources import Source
from llamafactory_sp.data.stream.marks import MARKED_ROWS, is_same_file, mark_of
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
    """How many first rows of each part are held out, by the part's location."""


def hold_out_first_rows(sources: Sequence[Source], options: DataOptions) -> HeldOut:
    """Take the first `val_size` rows, shared among the datasets by `interleave_probs`, or else evenly."""
    weights = np.array(options.interleave_probs or [1] * len(sources))
    # Rounding the running total, and not each share, keeps the sum at `val_size`.
    running_totals = (weights.cumsum() / weights.sum() * options.val_size).round()
    shares = np.diff(running_totals, prepend=0).astype(int)
    rows: list[Drawn] = []
    counts: dict[str, int] = {}
    for dataset, (source, wanted) in enumerate(zip(sources, shares.tolist(), strict=True)):
        for part in parts_of(source):
            if not wanted:
                break
            location = part.location()
            before = counts.get(location, 0)
            taken = [Drawn(dataset, row) for row in islice(rows_of(part.source, options), before, before + wanted)]
            counts[location] = before + len(taken)
            wanted -= len(taken)
            rows += taken
    return HeldOut(rows, counts)


class DatasetRows:
    """Reads one dataset from its cursor on, and moves that cursor. No part before it is read."""

    def __init__(
        self,
        source: Source,
        cursor: Cursor,
        held_out: Mapping[str, int],
        options: DataOptions,
        seed: Sequence[int] | None,
    ) -> None:
        """With a `seed`, each lap takes the parts in another order."""
        self.cursor = cursor
        self._name = source.entry.name
        self._parts = parts_of(source)
        self._held_out = held_out
        self._options = options
        self._seed = None if options.max_samples else seed
        self._lap = self._rest_of_lap()

    def expect(self, rows: int) -> None:
        """Note how many rows a lap gives, if the files hold about so many."""
        read = min(rows, self._options.max_samples or rows)
        self.cursor.expected = max(read - sum(map(self._held_out_rows, self._parts)), 1)

    def mark_first_rows(self) -> None:
        self.cursor.first_marks = self._marks(self._parts[0])

    def has_same_part(self) -> bool:
        """Whether the cursor stands in the file that it has marked. It is false if it has marked none."""
        marks = self.cursor.marks
        return bool(marks) and is_same_file(marks, self._marks(self.parts_in_order()[self.cursor.part]))

    def has_same_start(self) -> bool:
        return is_same_file(self.cursor.first_marks, self._marks(self._parts[0]))

    def next_row(self) -> tuple[Row, bool] | None:
        """Return the next row and whether it is new. At the end, return None and begin the next lap."""
        cursor = self.cursor
        is_at_start = self.cursor.rows == 0
        row = next(self._lap, None)
        if row is not None:
            is_new = cursor.laps == 0 and cursor.rows > cursor.furthest
            cursor.furthest = max(cursor.furthest, cursor.rows)
            cursor.drawn += 1
            return row, is_new
        if is_at_start and cursor.rows:
            raise UserError(f"val_size leaves none of the {cursor.rows:,} rows of {self._name} to train on. Lower it.")
        if is_at_start:
            raise UserError(f"The dataset {self._name} is empty.")
        cursor.laps += 1
        cursor.has_ended = True
        self.rewind()
        return None

    def rewind(self) -> None:
        self.cursor.part = self.cursor.row = self.cursor.rows = self.cursor.drawn = 0
        self.cursor.marks = []
        self._lap = self._rest_of_lap()

    def _rest_of_lap(self) -> Iterator[Row]:
        cursor = self.cursor
        for part in self.parts_in_order()[cursor.part :]:
            held_out = self._held_out_rows(part)
            cursor.marks = []
            for number, row in enumerate(rows_of(part.source, self._options), 1):
                if number <= MARKED_ROWS:
                    cursor.marks.append(mark_of(row))
                if number <= cursor.row:  # it was read before the checkpoint
                    continue
                if cursor.rows == self._options.max_samples:
                    return
                cursor.row += 1
                cursor.rows += 1
                if cursor.row > held_out:
                    yield row
            cursor.part += 1
            cursor.row = 0

    def parts_in_order(self) -> list[Part]:
        """Return the parts as this lap reads them."""
        order = np.arange(len(self._parts))
        if self._seed is not None:
            np.random.default_rng([*self._seed, self.cursor.laps]).shuffle(order)
        return [self._parts[index] for index in order]

    def _held_out_rows(self, part: Part) -> int:
        return self._held_out.get(part.location(), 0) if self._held_out else 0

    def _marks(self, part: Part) -> list[int]:
        count = min(MARKED_ROWS, self._options.max_samples or MARKED_ROWS)
        return [mark_of(row) for row in islice(rows_of(part.source, self._options), count)]


class MixedRows:
    """Reads the datasets under `mix_strategy`, pass after pass, from a place on. It moves that place."""

    def __init__(self, datasets: Sequence[DatasetRows], place: Place, options: DataOptions, *, mixes: bool) -> None:
        """Unless it `mixes`, `concat` keeps the datasets in their order."""
        self._datasets = datasets
        self._place = place
        self._strategy = options.mix_strategy
        self._mixes = mixes
        self._chances = np.cumsum(options.interleave_probs)

    def take(self, count: int, random: np.random.Generator) -> list[Drawn]:
        """Return the next `count` rows, or fewer if the pass ends first."""
        drawn: list[Drawn] = []
        while len(drawn) < count:
            dataset = self._whose_turn(random)
            found = self._datasets[dataset].next_row()
            if found is None:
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
            return self._furthest_behind()
        if len(self._chances):
            return int(self._chances.searchsorted(random.random() * self._chances[-1]))
        return self._place.turn

    def _furthest_behind(self) -> int:
        """Choose the dataset that has given the smallest share of its rows, so that all end at about the same time."""
        cursors = self._place.cursors
        shares = {}
        for dataset, cursor in enumerate(cursors):
            if cursor.has_ended:
                continue
            if cursor.expected is None:
                return dataset
            shares[dataset] = (cursor.drawn + 0.5) / cursor.expected
        return min(shares, key=shares.__getitem__)

    def _start_pass(self) -> None:
        self._place.passes += 1
        for dataset in self._datasets:
            if self._mixes and dataset.cursor.has_ended:
                dataset.expect(dataset.cursor.furthest)
            dataset.cursor.has_ended = False
        if self._strategy == "interleave_under":
            self._place.turn = 0
            for dataset in self._datasets:
                dataset.rewind()
