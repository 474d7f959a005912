"""The cache of tokenised datasets: a folder for each, named by a hash of all that decides its content.

The folder holds a summary, which names the current version of the samples. An earlier one stays while a job reads it.
"""

import filecmp
import json
import logging
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from pydantic import TypeAdapter
from tqdm import tqdm

from llamafactory_sp.config.options import DataOptions, VisionOptions
from llamafactory_sp.data.reading.parts import rows_of
from llamafactory_sp.data.reading.report import Report
from llamafactory_sp.data.reading.row import Row
from llamafactory_sp.data.reading.sources import HubStream, Source, StoredSource
from llamafactory_sp.data.samples.encoding import RowEncoder, encode_rows
from llamafactory_sp.data.samples.mixing import draw_rows
from llamafactory_sp.data.samples.sample import SCHEMA, SampleFile, Samples, Selection
from llamafactory_sp.data.storage.folders import draft_folder, remove_abandoned
from llamafactory_sp.data.storage.leases import Lease, remove_unless_leased
from llamafactory_sp.data.templates.setup import Tokenisation

logger = logging.getLogger(__name__)

_SAMPLES = "samples.arrow"
_DRAW = "draw.npy"
_SUMMARY = "summary.json"
_PACKAGE = Path(str(files("llamafactory_sp")))
_QUIET_SECONDS = 1
_NOT_ABOUT_CONTENT = (
    *("dataset", "eval_dataset", "dataset_dir", "val_size", "mix_strategy", "interleave_probs", "tokenized_path"),
    *("packing", "neat_packing", "overwrite_cache", "preprocessing_num_workers", "preprocessing_batch_size"),
    *("streaming", "buffer_size", "group_by_prefix", "eval_on_each_dataset"),
)


class TokenisedDataset(NamedTuple):
    """The files of a dataset's samples. It is small enough to send to other ranks, which open them themselves."""

    name: str
    samples_path: Path
    report: Report
    draw_path: Path | None = None
    lease: Lease | None = None
    """Keeps other jobs from deleting the files. It stays on the rank that has taken it."""

    def in_file_order(self) -> SampleFile:
        return SampleFile(self.samples_path, self.name)

    def samples(self) -> Samples:
        """Return the samples, in the order of the `num_samples` draw if there was one."""
        file = self.in_file_order()
        if self.draw_path is None:
            return file
        rows = np.load(self.draw_path)
        places = np.searchsorted(file.rows, rows).clip(max=len(file.rows) - 1)
        has_sample = file.rows[places] == rows  # a drawn row may have been skipped
        return Selection([file], places[has_sample])


class _Summary(NamedTuple):
    job_id: str
    size: int
    media: str
    day: str
    report: Report
    version: str
    """The subfolder that holds the samples."""


class _Cached(NamedTuple):
    summary: _Summary
    folder: Path
    """The subfolder of the current version."""
    lease: Lease


@dataclass(frozen=True)
class SampleCache:
    tokenisation: Tokenisation
    data: DataOptions
    vision: VisionOptions
    seed: int
    cache_dir: str | None
    job_id: str
    shows_progress: bool = True

    def get(self, source: Source) -> TokenisedDataset:
        """Return the source's samples, and tokenise them first unless the cache has them."""
        from datasets import config

        assert not isinstance(source, HubStream)
        entry = source.entry
        root = Path(self.cache_dir or config.HF_DATASETS_CACHE).expanduser().absolute()
        key = _hash(self._settings_hash, entry, entry.num_samples and self.seed, source.fingerprint())
        folder = root / "llamafactory_sp" / key
        remove_abandoned(folder.parent)
        cached = _open_current(folder)
        if cached is None or self._is_outdated(cached):
            del cached  # and with it the lease
            logger.info("Tokenising %s.", entry.name)
            with draft_folder(folder, "Free some space, or set cache_dir.") as draft:
                cached = _publish(self._build(source, draft), draft, folder)
        for samples_path in folder.glob(f"*/{_SAMPLES}"):
            if samples_path.parent != cached.folder:
                remove_unless_leased(samples_path)
        draw_path = cached.folder / _DRAW if entry.num_samples else None
        return TokenisedDataset(entry.name, cached.folder / _SAMPLES, cached.summary.report, draw_path, cached.lease)

    @cached_property
    def _settings_hash(self) -> str:
        tokenisation = self.tokenisation
        tokenizer = tokenisation.tokenizer
        return _hash(
            _code_hash(),
            (tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map),
            (tokenisation.content_key(), tokenisation.stage.joins_texts(self.data)),
            self._media_settings(),
            {name: value for name, value in vars(self.data).items() if name not in _NOT_ABOUT_CONTENT},
        )

    def _media_settings(self) -> object:
        """Return what decides the size of media, and where their relative paths lead."""
        vision = self.tokenisation.vision
        if vision is None:
            return None
        sizes = {name: value for name, value in vars(self.vision).items() if not name.startswith("freeze_")}
        return sizes, self.data.dataset_dir, Path.cwd(), vision.config.model_type, vision.processor.to_json_string()

    def _is_outdated(self, cached: _Cached) -> bool:
        summary = cached.summary
        if summary.job_id == self.job_id:  # another of its machines has just written a cache that we share with it
            return False
        if summary.report.dated and summary.day != self.tokenisation.day.isoformat():
            return True
        if self.data.overwrite_cache:
            return True
        if self.tokenisation.vision is None:
            return False
        # A row that was skipped for its media may have been mended.
        may_be_mended = bool(self.data.skip_invalid_samples and summary.report.skipped)
        return may_be_mended or summary.media != _media_stamp(cached.folder)

    def _build(self, source: StoredSource, folder: Path) -> _Summary:
        data = self.data
        report = Report()
        encoder = RowEncoder(source.entry, self.tokenisation, data, self.vision)
        rows, expected = self._chosen_rows(source, folder)
        progress = tqdm(
            desc="Tokenising", total=expected, unit=" rows", delay=_QUIET_SECONDS, disable=not self.shows_progress
        )
        with progress, pa.ipc.new_file(str(folder / _SAMPLES), SCHEMA) as writer:
            for batch in encode_rows(rows, encoder, data.preprocessing_batch_size, data.preprocessing_num_workers):
                writer.write_batch(batch.samples)
                report.add(batch.report)
                progress.update(batch.report.rows)
                if report.is_settled:
                    break
        report.check(source.entry.name)
        size = (folder / _SAMPLES).stat().st_size
        day = self.tokenisation.day.isoformat()
        return _Summary(self.job_id, size, _media_stamp(folder), day, report, version=uuid.uuid4().hex)

    def _chosen_rows(self, source: StoredSource, folder: Path) -> tuple[Iterator[Row], int | None]:
        """Return the rows that `max_samples` and `num_samples` choose, and about how many they are."""
        max_samples = self.data.max_samples
        num_samples = source.entry.num_samples
        if num_samples is None:
            return islice(rows_of(source, self.data), max_samples), max_samples or source.expected_rows()
        available = sum(1 for _ in rows_of(source, self.data))
        drawn = draw_rows(source.entry.name, available, num_samples, self.seed)[:max_samples] + 1
        np.save(folder / _DRAW, drawn)
        wanted = set(drawn[:available].tolist())  # only repeats follow
        return (row for row in source.rows() if row.number in wanted), len(wanted)


def _media_stamp(folder: Path) -> str:
    """Return a digest that changes when any file that the samples refer to does."""
    digest = xxhash.xxh3_128()
    for _, name in SampleFile(folder / _SAMPLES, "").media_files():
        with suppress(OSError):
            status = Path(name).stat()
            digest.update(repr((name, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()


def _open_current(folder: Path) -> _Cached | None:
    """Lease the current version, if there is a whole one. A power cut can leave a renamed folder with short files."""
    try:
        summary = TypeAdapter(_Summary).validate_python(json.loads((folder / _SUMMARY).read_text()))
        samples_path = folder / summary.version / _SAMPLES
        lease = Lease(samples_path)
        if samples_path.stat().st_size == summary.size:
            return _Cached(summary, samples_path.parent, lease)
    except (OSError, ValueError):
        pass
    return None


def _publish(summary: _Summary, draft: Path, folder: Path) -> _Cached:
    """Make the draft's samples the current version. If the current files are the same, they simply stay."""
    current = _open_current(folder)
    names = [path.name for path in draft.iterdir()]
    if current and filecmp.cmpfiles(draft, current.folder, names, shallow=False)[0] == names:
        summary = summary._replace(version=current.summary.version)
        lease = current.lease
    else:
        lease = Lease(draft / _SAMPLES)
        folder.mkdir(exist_ok=True)
        draft.rename(folder / summary.version)
        draft.mkdir()
    (draft / _SUMMARY).write_text(json.dumps(summary, default=vars))
    (draft / _SUMMARY).replace(folder / _SUMMARY)
    return _Cached(summary, folder / summary.version, lease)


@cache
def _code_hash() -> str:
    """Hash our own source, so that a changed template, stage or family is never served stale samples."""
    paths = sorted(path for path in _PACKAGE.rglob("*") if path.suffix in (".py", ".yaml", ".jinja"))
    return _hash(*(path.read_bytes() for path in paths))


def _hash(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())
