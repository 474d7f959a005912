"""skipped_samples.jsonl: a line for each row that does not train."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.data.reading.report import Skip
from llamafactory_sp.data.storage.folders import writing_to
from llamafactory_sp.data.stream.dealing import Stream

SKIPPED_FILE = "skipped_samples.jsonl"


def list_skipped(data: PreparedData, folder: Path) -> None:
    """Write the file anew as a run starts. A resumed stream keeps the lines of the buffers that it has passed."""
    path = folder / SKIPPED_FILE
    draft = folder / f".{SKIPPED_FILE}"
    with writing_to(folder, "output_dir"):
        with draft.open("w") as file:
            for dataset, report in data.whole_reports():
                file.writelines(_line(dataset, skip) for skip in report.skipped)
            if isinstance(data.train, Stream):
                if data.train.progress and path.exists():
                    file.writelines(_lines_before(path, data.train.progress.place.buffer))
                file.writelines(_new_lines(data.train))
        draft.replace(path)
        if path.stat().st_size == 0:
            path.unlink()


def add_skipped(stream: Stream, folder: Path) -> None:
    if lines := _new_lines(stream):
        with (folder / SKIPPED_FILE).open("a") as file:
            file.writelines(lines)


def _new_lines(stream: Stream) -> list[str]:
    return [_line(row.dataset, row.skip, buffer=row.buffer) for row in stream.take_skipped()]


def _lines_before(path: Path, buffer: int) -> Iterator[str]:
    with path.open() as file:
        for line in file:
            with suppress(ValueError):  # cut short by a kill
                if json.loads(line).get("buffer", buffer) < buffer:
                    yield line


def _line(dataset: str, skip: Skip, **more: int) -> str:
    return json.dumps({"dataset": dataset, **skip._asdict(), **more}) + "\n"
