"""How far a stream has come. Checkpoints store it under these names, so they must never change."""

from dataclasses import dataclass, field

from llamafactory_sp.data.reading.report import Report


@dataclass
class Cursor:
    """How far the stream has come in one dataset."""

    laps: int = 0
    """How often it has been read to its end, which decides the order of its files."""
    part: int = 0
    row: int = 0
    """The rows already read of that part."""
    rows: int = 0
    """The rows already read of all parts in this lap."""
    furthest: int = 0
    """The most that `rows` has been. Up to here, rows have been counted in the report."""
    has_ended: bool = False
    """Whether the dataset has been read to its end in this pass of the stream."""
    drawn: int = 0
    """The rows that this lap has given to training, which leaves out those that are held out."""
    expected: int | None = None
    """About how many it gives in all. Without that for every dataset, `concat` reads one after the other."""
    marks: list[int] = field(default_factory=list)
    """The digests of the first rows of the current part, as far as it has been read."""
    first_marks: list[int] = field(default_factory=list)
    """The digests of the first rows of the dataset."""


@dataclass
class Place:
    """Where a buffer starts. With the options and the files, it decides all that comes from here on."""

    cursors: list[Cursor]
    buffer: int = 0
    passes: int = 0
    turn: int = 0
    """The dataset that is next, where they alternate."""


@dataclass(frozen=True)
class Progress:
    """Where the stream stands after a step."""

    place: Place
    """The start of the buffer that the step's last pack came from."""
    packs: int
    """How many packs of that buffer have been trained on."""
    digest: str
    """A digest of that buffer's tokens, labels and order."""
    reports: list[Report]
    """The report of each dataset, before that buffer."""
