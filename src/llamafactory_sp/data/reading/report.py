"""What happened to a dataset's rows on their way to samples."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from llamafactory_sp.data.reading.row import Row
from llamafactory_sp.errors import UserError, counted

LISTED_PROBLEMS = 20


class Skip(NamedTuple):
    """A row that gave no sample, and why."""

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
    """Each key ends a sentence that begins "N rows", and its count is that N."""
    unlisted: int = 0
    """Skipped rows that `shorten` has taken out of the list."""
    weighted: int = 0
    """Rows with a weight other than 1."""
    positive_scores: Counter[str] = field(default_factory=Counter)
    other_scores: Counter[str] = field(default_factory=Counter)
    """These two count the rows without a weight by the sign of their `reward` and the like, for each such column."""

    @property
    def skipped_count(self) -> int:
        return len(self.skipped) + self.unlisted

    @property
    def ambiguous_scores(self) -> list[str]:
        """The columns by which only some rows are good. Training all rows alike may then be a mistake."""
        return sorted(self.positive_scores & self.other_scores)

    @property
    def is_settled(self) -> bool:
        """Whether the dataset is refused, and more rows would add nothing to the message."""
        return len(self.fatal) > LISTED_PROBLEMS or bool(self.ambiguous_scores)

    def add(self, other: "Report") -> None:
        for name, value in vars(other).items():
            total = getattr(self, name)
            total += value  # in place, where it is a list or a counter
            setattr(self, name, total)

    def add_problem(self, row: Row, reason: str, *, is_fatal: bool = False) -> None:
        """Note that a row is skipped, or that it is going to stop the run."""
        problems = self.fatal if is_fatal else self.skipped
        problems.append(Skip.of(row, reason))

    def shorten(self) -> None:
        """Keep only the first skipped rows, and count the others. A stream's report must not grow with it."""
        self.unlisted += len(self.skipped[LISTED_PROBLEMS:])
        del self.skipped[LISTED_PROBLEMS:]

    def refuse_fatal(self, name: str) -> None:
        for column in self.ambiguous_scores:
            raise UserError(
                f"In the dataset {name}, `{column}` is positive in some rows and not in others, so it is unclear "
                f"whether all of them should be learned. Set weight_column: {column} to multiply each row's loss by "
                f"it, or ignored_columns: {column} to train them all alike."
            )
        if not self.fatal:
            return
        listed = [str(skip) for skip in self.fatal[:LISTED_PROBLEMS]]
        if len(self.fatal) > LISTED_PROBLEMS:
            listed.append("... and more.")
        remedy = "Mend them, or set skip_invalid_samples: true."
        if "overlong_samples" in self.fatal[0].reason:
            remedy = "Raise cutoff_len, or change overlong_samples."
        raise UserError("\n".join([f"The dataset {name} has rows that cannot be used:", *listed, remedy]))

    def check(self, name: str) -> None:
        """Refuse a dataset with a fatal row, or without a sample."""
        self.refuse_fatal(name)
        if not self.rows:
            raise UserError(f"The dataset {name} is empty.")
        if not self.samples:
            lines = [f"No row of the dataset {name} is left, as all {self.rows:,} were skipped:"]
            first_with_reason = {skip.reason: skip for skip in reversed(self.skipped)}
            for reason, count in Counter(skip.reason for skip in self.skipped).most_common(3):
                line = str(first_with_reason[reason])
                if not self.unlisted:  # or the count would be too low
                    line += f" ({count:,} rows)"
                lines.append(line)
            raise UserError("\n".join(lines))

    def tally(self) -> str:
        losses = f"{self.truncated:,} cut, {self.skipped_count:,} skipped"
        if self.weighted:
            losses += f", {self.weighted:,} weighted"
        return f"{counted(self.rows, 'row')} gave {counted(self.samples, 'sample')}: {losses}."

    def warnings(self) -> Iterator[str]:
        if self.truncated:
            yield f"{self.truncated:,} samples were cut to cutoff_len, losing {self.tokens_cut:,} tokens."
        if self.skipped:
            yield f"{self.skipped_count:,} rows were skipped. The first is {self.skipped[0]}."
        for note, count in self.notes.items():
            yield f"{count:,} rows {note}."
