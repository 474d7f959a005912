"""Parquet and Arrow rows, from files and from `datasets`."""

import copy
import mmap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq

from llamafactory_sp.data.reading.row import MAX_ROW_CHARACTERS, Row, is_too_long, too_long
from llamafactory_sp.errors import UserError, first_line

if TYPE_CHECKING:
    from datasets import Dataset

_ROWS_AT_A_TIME = 256
_BYTES_AT_A_TIME = 4 * 2**20
_PAYLOADS = ("arguments", "args", "input", "parameters", "input_schema")
"""The keys under which vendors keep the arguments of a call, or the schema of a tool."""

Cleaner = Callable[[object], object]


def read_parquet(path: Path) -> Iterator[Row]:
    return _read(path, _parquet_tables(path))


def read_arrow(path: Path) -> Iterator[Row]:
    return _read(path, _arrow_tables(path))


def count_parquet_rows(path: Path) -> int:
    with _explaining_damage(path):
        return pq.read_metadata(path).num_rows


def table_rows(table: pa.Table) -> Iterator[Row]:
    """Yield the rows of a table. A large one is halved first, which bounds the memory of the Python objects."""
    size = table.nbytes
    if len(table) > 1 and (len(table) > _ROWS_AT_A_TIME or size > _BYTES_AT_A_TIME):
        yield from table_rows(table.slice(0, len(table) // 2))
        yield from table_rows(table.slice(len(table) // 2))
        return
    # `datasets` stores some columns as JSON text, and only it can decode them.
    if b"Json" in (table.schema.metadata or {}).get(b"huggingface", b""):
        from datasets import Dataset

        values = with_media_undecoded(Dataset(table, fingerprint="unused"))
    else:
        values = table.to_pylist(maps_as_pydicts="strict")
    for value in without_absent_keys(values, table.schema):
        if size > MAX_ROW_CHARACTERS and is_too_long(value):
            yield too_long()
        else:
            yield Row(value, size=size // len(table))


def without_absent_keys(rows: Iterable[dict[str, object]], schema: pa.Schema) -> Iterator[dict[str, object]]:
    """Remove the nulls that Arrow gives each object for the keys of all the others. A call must not learn those."""
    cleaners = {}
    for field in schema:
        cleaner = _cleaner(field.type, is_payload=False)
        if cleaner:
            cleaners[field.name] = cleaner
    for row in rows:
        yield row | {name: clean(row[name]) for name, clean in cleaners.items() if name in row}


def _cleaner(data_type: pa.DataType, *, is_payload: bool) -> Cleaner | None:
    """Return a function that removes the nulls from a value of that type, or None if it can hold no struct.

    Columns of JSON text hold none, so their nulls are kept.
    """
    if isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return _list_cleaner(data_type.value_type, is_payload=is_payload)
    if isinstance(data_type, pa.StructType):
        return _struct_cleaner(data_type, is_payload=is_payload)
    return None


def _list_cleaner(item_type: pa.DataType, *, is_payload: bool) -> Cleaner | None:
    clean_item = _cleaner(item_type, is_payload=is_payload)
    if clean_item is None:
        return None

    def clean_list(value: object) -> object:
        if not isinstance(value, list):
            return value
        return [clean_item(item) for item in value]

    return clean_list


def _struct_cleaner(struct: pa.StructType, *, is_payload: bool) -> Cleaner:
    cleaners = {field.name: _cleaner(field.type, is_payload=is_payload or field.name in _PAYLOADS) for field in struct}
    kept_key = None if is_payload else "arguments"  # a call without any still has the key

    def clean_struct(value: object) -> object:
        if not isinstance(value, dict):
            return value
        cleaned = {}
        for key, cell in value.items():
            if cell is not None or key == kept_key:
                clean_cell = cleaners.get(key)
                cleaned[key] = clean_cell(cell) if clean_cell else cell
        return cleaned

    return clean_struct


def with_media_undecoded(dataset: "Dataset") -> "Dataset":
    """Return the dataset with its images and videos as paths or bytes.

    One with a user's own transform is left alone, as that expects them decoded.
    """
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


def _read(path: Path, tables: Iterator[pa.Table]) -> Iterator[Row]:
    with _explaining_damage(path):
        for table in tables:
            yield from table_rows(table)


@contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise UserError(f"{path} is damaged, or is not a {path.suffix[1:]} file: {first_line(error)}") from None


def _parquet_tables(path: Path) -> Iterator[pa.Table]:
    batches = []
    size = 0
    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        # A row at a time: the sizes that a file states count a repeated text once, and say nothing of single rows.
        for batch in file.iter_batches(1, use_threads=False):
            batches.append(batch)
            size += batch.get_total_buffer_size()
            if size >= _BYTES_AT_A_TIME or len(batches) == _ROWS_AT_A_TIME:
                yield pa.Table.from_batches(batches)
                batches = []
                size = 0
    if batches:
        yield pa.Table.from_batches(batches)


def _arrow_tables(path: Path) -> Iterator[pa.Table]:
    # Mapped, since one record batch may be the whole file.
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if mapped[:6] == b"ARROW1":
        reader = pa.ipc.open_file(pa.py_buffer(mapped))
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pa.ipc.open_stream(pa.py_buffer(mapped))
    for batch in batches:
        for start in range(0, len(batch), _ROWS_AT_A_TIME):
            yield pa.Table.from_batches([batch.slice(start, _ROWS_AT_A_TIME)])
            mapped.madvise(mmap.MADV_DONTNEED)  # or the pages that were read would count as this process's memory
