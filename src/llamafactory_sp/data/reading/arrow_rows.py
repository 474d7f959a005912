"""Parquet and Arrow rows."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq

from llamafactory_sp.data.reading.row import Row
from llamafactory_sp.errors import UserError, first_line

if TYPE_CHECKING:
    from datasets import Dataset

_ROWS_AT_A_TIME = 256


def read_table(path: Path) -> Iterator[Row]:
    from datasets import Dataset

    try:
        for batch in _batches(path):
            # Through `datasets`, which decodes the columns that it stored as JSON.
            has_json = b"Json" in (batch.schema.metadata or {}).get(b"huggingface", b"")
            values = with_media_undecoded(Dataset(pa.Table.from_batches([batch]))) if has_json else batch.to_pylist()
            yield from (Row(value, size=batch.nbytes // len(batch)) for value in values)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged, or is not a {path.suffix[1:]} file: {first_line(error)}") from None


def with_media_undecoded(dataset: "Dataset") -> "Dataset":
    """Its images and videos then come as paths or bytes. A user's own transform keeps the input that it expects."""
    if dataset.format["type"] == "custom":
        return dataset
    dataset = copy.deepcopy(dataset)  # which shares the table
    pending = [dataset.info.features]
    while pending:
        feature = pending.pop()
        if isinstance(feature, dict):
            pending += feature.values()
        elif hasattr(feature, "feature"):
            pending.append(feature.feature)
        elif type(feature).__name__ in ("Image", "Video", "Audio"):
            feature.decode = False
    return dataset


def _batches(path: Path) -> Iterator[pa.RecordBatch]:
    if path.suffix.lower() == ".parquet":
        yield from pq.ParquetFile(path).iter_batches(_ROWS_AT_A_TIME)
        return
    with pa.memory_map(str(path)) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
        yield from reader.read_all().to_batches(_ROWS_AT_A_TIME)
