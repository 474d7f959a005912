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
    """As a run starts. A resumed stream keeps the lines of the buffers that it will not read again."""
    path, draft = folder / SKIPPED_FILE, folder / f".{SKIPPED_FILE}"
    with writing_to(folder, "output_dir"):
        with draft.open("w") as file:
            file.writelines(_line(name, skip) for name, report in data.whole_reports() for skip in report.skipped)
            if isinstance(stream := data.train, Stream):
                if stream.progress and path.exists():
                    file.writelines(_lines_before(path, stream.progress.place.buffer))
                file.writelines(_new_lines(stream))
        if not draft.replace(path).stat().st_size:
            path.unlink()


def add_skipped(stream: Stream, folder: Path) -> None:
    if lines := _new_lines(stream):
        with (folder / SKIPPED_FILE).open("a") as file:
            file.writelines(lines)


def _new_lines(stream: Stream) -> list[str]:
    return [_line(one.dataset, one.skip, buffer=one.buffer) for one in stream.take_skipped()]


def _lines_before(path: Path, buffer: int) -> Iterator[str]:
    with path.open() as file:
        for line in file:
            with suppress(ValueError):  # cut short by a kill
                if json.loads(line).get("buffer", buffer) < buffer:
                    yield line


def _line(dataset: str, skip: Skip, **more: int) -> str:
    return json.dumps({"dataset": dataset, **skip._asdict(), **more}) + "\n"
