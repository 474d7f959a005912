"""What happened to a dataset's rows on their way to samples."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from llamafactory_sp.data.reading.row import Row

LISTED_PROBLEMS = 20


class Skip(NamedTuple):
    file: str
    row: int
    line: int | None
    reason: str

    @classmethod
    def of(cls, row: Row, reason: str) -> Self:
        return cls(row.file, row.number_in_file, row.line, reason)

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line or self.row}"

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"


@dataclass
class Report:
    rows: int = 0
    samples: int = 0
    truncated: int = 0
    tokens_cut: int = 0
    dated: int = 0
    """Rows whose tokens hold the day's date."""
    skipped: list[Skip] = field(default_factory=list)
    fatal: list[Skip] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)
    """From the end of a sentence that begins "N rows" to that N."""

    def add(self, other: "Report") -> None:
        for name, value in vars(other).items():
            total = getattr(self, name)
            total += value  # in place, where it is a list or a counter
            setattr(self, name, total)

    def warnings(self) -> Iterator[str]:
        if self.truncated:
            yield f"{self.truncated:,} samples were cut to cutoff_len, losing {self.tokens_cut:,} tokens."
        if self.skipped:
            yield f"{len(self.skipped):,} rows were skipped. The first is {self.skipped[0]}."
        for note, count in self.notes.items():
            yield f"{count:,} rows {note}."
