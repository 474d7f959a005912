"""Corpora as they are published: compressed, in shards and splits, as documents, and too large to hold."""

import csv
import io
import json
import os
import shutil
import signal
import time
import tracemalloc
from datetime import date
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from llamafactory_sp import UserError
from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.reading import arrow_rows, csv_rows, json_rows, lines, row
from llamafactory_sp.data.reading.catalog import find_dataset
from llamafactory_sp.data.reading.parts import parts_of
from llamafactory_sp.data.reading.sources import open_source
from llamafactory_sp.data.storage import cache, folders
from tests.support.data import Prepared, chat, json_lines, save, save_texts

CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/a*}
  - {split: test, path: en/b*}
- config_name: de
  data_files: de/*
---
"""


@pytest.fixture
def source(tmp_path):
    def open_entry(name, streaming=False, **entry):
        if entry:
            described = {"file_name": name, "columns": {"prompt": "text"}, **entry}
            (tmp_path / "dataset_info.json").write_text(json.dumps({name: described}))
        found = find_dataset(name, DataOptions(dataset_dir=str(tmp_path)))
        return open_source(found, str(tmp_path / ".cache"), streaming=streaming)

    return open_entry


def texts(source):
    return [one.problem or one.value["text"] for one in source.rows()]


@pytest.fixture
def corpus(tmp_path):
    """Each file holds one row, with the file's name."""

    def lay_out(names):
        for name in names.split():
            save_texts(tmp_path / "c" / name, [name])
        return tmp_path / "c"

    return lay_out


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json.zst", "a.csv.bz2", "a.txt.xz"])
def test_compressed_files_are_read_to_their_end_or_refused(source, tmp_path, name):
    written = [f"Grüße {number}" for number in range(3000)]
    save_texts(path := tmp_path / name, written)
    assert texts(source(name)) == written
    whole = path.read_bytes()
    for damaged in (whole[:-9], whole[:40] + b"?" * 9 + whole[49:], b"plain text"):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=f"{name}.*(damaged|invalid JSON)"):
            texts(source(name))


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.zst"])
def test_compressed_files_may_be_joined_with_cat(source, tmp_path, name):
    save_texts(path := tmp_path / name, ["one"])
    path.write_bytes(path.read_bytes() * 2)
    assert texts(source(name)) == ["one", "one"]


@pytest.mark.parametrize(
    ("names", "dataset", "entry", "read", "warning"),
    [
        ("b.jsonl a/2/x.csv a/1.json.gz", "c", {}, "a/1.json.gz a/2/x.csv b.jsonl", ""),
        ("a.jsonl .git/b.json README.md _SUCCESS", "c", {}, "a.jsonl", ""),
        ("a.jsonl b.xlsx _temporary/c.jsonl", "c", {}, "a.jsonl", "not data: _temporary, b.xlsx"),
        ("p-2.jsonl p-1.jsonl q.jsonl", "c/p-*.jsonl", {}, "p-1.jsonl p-2.jsonl", ""),
        ("a/b/x.txt y.txt z.csv", "c/**/*.txt", {"ranking": False}, "a/b/x.txt y.txt", ""),
        ("a/x.txt y.txt", "c/**", {}, "a/x.txt y.txt", ""),
        ("[a].txt a.txt", "c/[a].txt", {}, "[a].txt", ""),
        ("train.txt test.txt", "c/*", {}, "train.txt", "as held-out data: test.txt"),
        ("train.txt test.txt", "c/*", {"split": "test"}, "test.txt", "not in the split test: train.txt"),
        ("sums.jsonl test.jsonl", "c", {}, "sums.jsonl", "as held-out data: test.jsonl"),
        ("sums.jsonl test.jsonl", "c/test.jsonl", {}, "test.jsonl", ""),
        ("a.txt test-0.txt test-1.txt", "c/test-*", {}, "test-0.txt test-1.txt", ""),
        ("part-0.jsonl Dev.jsonl held_out.txt.gz", "c", {}, "part-0.jsonl", "Dev.jsonl, held_out.txt.gz"),
        ("dev_tools_train.txt training_data_dev.txt", "c/*", {}, "dev_tools_train.txt", "training_data_dev.txt"),
        ("train/a.txt train/val-00-of-01.txt", "c", {}, "train/a.txt", "val-00-of-01.txt"),
        ("test/a.txt test/b.txt", "c/test", {"split": "test"}, "test/a.txt test/b.txt", ""),
        ("en/a.txt de/a.txt", "c", {"subset": "de"}, "de/a.txt", ""),
        ("train-0.jsonl test-0.jsonl", "c", {}, "train-0.jsonl", "not in the split train: test-0.jsonl"),
        ("train-0.jsonl test-0.jsonl", "c", {"split": "test"}, "test-0.jsonl", "not in the split test"),
        ("train.txt dev.txt", "c", {"split": "validation"}, "dev.txt", "train.txt"),
        ("train_sft-0.txt train_gen-0.txt", "c", {"split": "train_sft"}, "train_sft-0.txt", "train_gen"),
        ("data/train-0.jsonl data/test-0.jsonl README.md", "c", {}, "data/train-0.jsonl", "test-0.jsonl"),
        ("train/test_cases.txt test/a.txt", "c", {}, "train/test_cases.txt", "test/a.txt"),
        ("test-0.txt test-1.txt", "c", {}, "test-0.txt test-1.txt", ""),
        ("trainset.txt testset.txt holdout.txt", "c", {}, "trainset.txt", "train: holdout.txt, testset.txt"),
        ("a.txt mathTest.txt GSMDev.txt", "c", {}, "a.txt", "as held-out data: GSMDev.txt, mathTest.txt"),
        ("trainData.txt testData.txt", "c", {}, "trainData.txt", "testData.txt"),
        ("LatestNews.txt myTestament.txt", "c", {}, "LatestNews.txt myTestament.txt", ""),
        ("DevOps.txt UnitTestCases.txt a.txt", "c", {}, "DevOps.txt UnitTestCases.txt a.txt", ""),
        ("trainSft.txt test.txt", "c", {"split": "trainSft"}, "trainSft.txt", "test.txt"),
        ("data/a.txt test/a.txt", "c", {}, "data/a.txt", "as held-out data: test/a.txt"),
        ("train.txt more.txt latest.txt", "c", {}, "latest.txt more.txt train.txt", ""),
        ("en/a.txt de/a.txt", "c", {"folder": "de"}, "de/a.txt", ""),
        (
            "data/train-00000-of-00001.parquet data/extra-00000-of-00001.parquet",
            "c",
            {},
            "data/train-00000-of-00001.parquet",
            "extra-00000",
        ),
    ],
)
def test_the_files_that_a_folder_or_a_glob_stands_for(corpus, source, caplog, names, dataset, entry, read, warning):
    corpus(names)
    assert texts(source(dataset, **entry)) == read.split()
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("names", "dataset", "entry", "message"),
    [
        ("data/test-0.jsonl", "c", {}, "no data in the split train. Its splits are test"),
        ("train.txt test.txt", "c", {"split": "tset"}, "no data in the split tset. Its splits are test, train"),
        ("dev.txt test.txt", "c", {}, "no data in the split train. Its splits are validation, test"),
        ("a.txt", "c/a.txt", {"split": "test"}, "no data in the split test. No file is named as a split"),
        ("a.txt", "c/a.txt", {"split": "train[:9]"}, "only a hub dataset can be sliced"),
        ("en/a.txt", "c", {"subset": "de"}, "has no subset de"),
        ("en/a.txt", "c", {"folder": "de"}, "has no folder de"),
        ("a.xlsx", "c", {}, "holds no data file, only a.xlsx.*Save a spreadsheet as CSV"),
        ("a.txt", "c/*.jsonl", {}, r"c/\*.jsonl matches no file"),
    ],
)
def test_what_is_not_there_is_named(corpus, source, names, dataset, entry, message):
    corpus(names)
    with pytest.raises(UserError, match=message):
        source(dataset, **entry)


def test_a_clone_is_split_as_its_card_says(corpus, source):
    folder = corpus("en/a.jsonl en/b.jsonl de/test.jsonl")
    (folder / "README.md").write_text(CARD)
    assert texts(source("c", subset="en")) == ["en/a.jsonl"]
    assert texts(source("c", subset="en", split="test")) == ["en/b.jsonl"]
    assert texts(source("c", subset="de")) == ["de/test.jsonl"]
    with pytest.raises(UserError, match=r"(?s)'en', 'de'.*Set `subset`"):
        source("c", split="train")
    (folder / "en" / "a.jsonl").write_text("version https://git-lfs.invalid/spec/v1\nsize 9\n")
    with pytest.raises(UserError, match="git lfs pull"):
        source("c", subset="en")


def test_a_card_that_takes_every_file_does_not_train_on_the_test_file(corpus, source):
    (corpus("en/a.jsonl en/b.jsonl de/a.jsonl de/unit_test.jsonl de/test.jsonl") / "README.md").write_text(CARD)
    assert texts(source("c", subset="de")) == ["de/a.jsonl", "de/unit_test.jsonl"]


def test_a_card_that_cannot_choose_the_files_is_refused(corpus, source):
    (corpus("a.jsonl b.jsonl") / "README.md").write_text(CARD.replace("en/", "").replace("de/", "b"))
    with pytest.raises(UserError, match="Set `subset`"):
        source("c")


@pytest.mark.parametrize("streaming", [False, True])
def test_what_is_evaluated_or_named_as_held_out_never_trains(corpus, data_options, streaming):
    corpus("a.txt test.txt mine/b.txt mine/b_test.txt")
    options = {"dataset": "c", "eval_dataset": "c/mine", "stage": "pt", "packing": False, "streaming": streaming}
    prepared = Prepared(data_options | options)
    samples = prepared.data.train.preview().samples if streaming else prepared.data.train.samples
    assert [prepared.tokenizer.decode(samples[index].input_ids[:-1]) for index in range(len(samples.lengths))] == [
        "a.txt"
    ]
    assert [text.partition("<")[0] for text in prepared.texts("eval")] == ["mine/b.txt", "mine/b_test.txt"]


def test_a_name_that_fits_two_files_is_refused(corpus, source, tmp_path, monkeypatch):
    save_texts(tmp_path / "a.txt", ["other"])
    monkeypatch.chdir(corpus("a.txt"))
    with pytest.raises(UserError, match="both in the working folder and in dataset_dir"):
        source("a.txt")
    assert texts(source("./a.txt")) == ["a.txt"]


def test_links_are_followed_but_not_in_circles(corpus, source, monkeypatch):
    folder = corpus("a/x.txt b/y.txt")
    (folder / "a" / "up").symlink_to(folder)
    (folder / "a" / "to").symlink_to(folder / "b")
    (folder / "b" / "fro").symlink_to(folder / "a")
    monkeypatch.chdir(folder / "b")
    assert texts(source("../a")) == ["b/y.txt", "a/x.txt"]


def test_what_datasets_saved_is_read_without_its_leftovers(source, tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": list(rows)}) for name, rows in (("train", "abc"), ("b", "d"))}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "c")
    datasets.load_from_disk(tmp_path / "c").map(lambda row: {"text": "?"})
    assert any(tmp_path.glob("c/train/cache-*.arrow"))
    assert [texts(source(name)) for name in ("c", "c/train", "c/train/*.arrow")] == [["a", "b", "c"]] * 3
    assert texts(source("c", split="b")) == ["d"]


def test_a_document_is_a_file(data_options, tmp_path, caplog):
    documents = {"a/README.md": "# A\n\nB", "__init__.py": "x\r\n", "test.py": "y", "train.txt.gz": "z\nz"}
    for name, content in (documents | {"logo.png": b"\x89PNG\0", "README.md": "About"}).items():
        save(tmp_path / "c" / name, content)
    options = {"dataset": "c", "stage": "pt", "template": None, "packing": False, "sample_by": "document"}
    expected = [f"{text}<|endoftext|>" for text in ("x\n", "# A\n\nB", "y", "z\nz")]
    assert Prepared(data_options | options).texts() == expected
    assert "not data: README.md, logo.png" in caplog.text
    (tmp_path / "dataset_info.json").write_text(json.dumps({"c": {"file_name": "c", "sample_by": "document"}}))
    assert Prepared(data_options | options | {"sample_by": "line"}).texts() == expected


def calling(arguments):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    return {"messages": [{"role": "user", "content": "?"}, call]}


@pytest.mark.parametrize("way", ["file", "hub", "stream"])
def test_calls_in_a_table_gain_no_nulls(data_options, tmp_path, way):
    arguments = [{"x": 1}, {"y": {"a": [{"b": 2}]}}, {"y": {"c": 3}}]
    (tmp_path / "c").mkdir()
    pq.write_table(pa.Table.from_pylist(list(map(calling, arguments))), tmp_path / "c" / "train.parquet")
    entry = {"file_name" if way == "file" else "hf_hub_url": str(tmp_path / "c"), "formatting": "openai"}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": entry}))
    prepared = Prepared(data_options | {"dataset": "mine", "template": "empty", "streaming": way == "stream"})
    samples = prepared.data.train.preview().samples if way == "stream" else prepared.data.train.samples
    written = [prepared.tokenizer.decode(samples[index].input_ids).partition("Input: ")[2] for index in range(3)]
    assert written == list(map(json.dumps, arguments))


@pytest.mark.parametrize("streaming", [False, True])
def test_json_columns_keep_their_own_nulls(source, tmp_path, streaming):
    values = [{"a": None}, {"b": 1}]
    dataset = datasets.Dataset.from_dict({"text": values}, datasets.Features({"text": datasets.Json()}))
    dataset.to_parquet(tmp_path / "c" / "train.parquet")
    assert texts(source("c")) == texts(source("c", streaming, hf_hub_url=str(tmp_path / "c"))) == values


def test_messages_may_be_arrow_maps(prepare):
    kind = pa.schema({"messages": pa.list_(pa.map_(pa.string(), pa.string()))})
    pq.write_table(pa.Table.from_pylist([chat("a", "b")], kind), sink := io.BytesIO())
    assert prepare(sink.getvalue(), "a.parquet", template="empty").texts() == ["ab"]


@pytest.mark.parametrize("suffix", ["jsonl.zst", "parquet"])
def test_a_hub_dataset_streams_file_by_file(corpus, source, suffix):
    folder = corpus(f"data/train-0.{suffix} data/train-1.{suffix} data/test-0.{suffix}")
    expected = [f"data/train-{number}.{suffix}" for number in range(2)]
    assert texts(source("c", hf_hub_url=str(folder))) == expected
    first, second = parts_of(source("c", streaming=True, hf_hub_url=str(folder)))
    assert texts(first.source) == expected[:1]
    (folder / expected[0]).unlink()
    assert [(one.file, one.value["text"]) for one in second.source.rows()] == [("c (file 2)", expected[1])]
    with pytest.raises(UserError, match="The dataset c could not be loaded"):
        texts(first.source)


@pytest.mark.parametrize("streaming", [False, True])
def test_held_out_files_of_a_hub_dataset_never_train(corpus, source, streaming):
    folder = corpus("a[1].jsonl holdout.jsonl Test.jsonl mathTest.jsonl more/sums_held-out.jsonl")
    assert texts(source("c", streaming, hf_hub_url=str(folder))) == ["a[1].jsonl"]


def test_the_card_of_a_hub_dataset_is_overruled_only_for_plain_names(corpus, source):
    folder = corpus("de/dev_tools.jsonl de/test.jsonl en/a.jsonl en/b.jsonl")
    (folder / "README.md").write_text(CARD)
    assert texts(source("c", hf_hub_url=str(folder), subset="de", split="train[:5]")) == ["de/dev_tools.jsonl"]


def test_a_hub_dataset_of_documents(source, tmp_path):
    save(tmp_path / "c" / "a.txt", "one\ntwo")
    assert texts(source("c", hf_hub_url=str(tmp_path / "c"), sample_by="document")) == ["one\ntwo"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.json.zst", "a.csv", "a.tsv", "a.txt", "a.parquet", "a.arrow"])
def test_no_format_is_held_in_memory(source, tmp_path, monkeypatch, name):
    monkeypatch.setattr(arrow_rows, "_BYTES_AT_A_TIME", 2**17)
    monkeypatch.setattr(json_rows, "_CHARACTERS_AT_A_TIME", 2**17)
    save_texts(tmp_path / name, ["x" * 2**15] * 256)
    rows, before = source(name).rows(), pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        in_arrow = [pa.total_allocated_bytes() - before for _ in rows]
        peak = tracemalloc.get_traced_memory()[1] + max(in_arrow)
    finally:
        tracemalloc.stop()
    assert len(in_arrow) == 256
    assert peak < 2**21  # a quarter of the rows


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json.gz", "a.csv.gz", "a.txt.gz", "a.parquet", "a.arrow"])
def test_a_row_above_the_limit_is_refused_without_reading_on(data_options, tmp_path, monkeypatch, name):
    for module in (arrow_rows, csv_rows, json_rows, lines, row):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 1000)
    save_texts(path := tmp_path / name, ["a", "b", "x" * 2**22])
    if name.endswith(".gz"):  # so that reading to the end of the row would give another error
        path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(UserError, match=rf"{name}:\d: the row is longer than the limit"):
        Prepared(data_options | {"dataset": name, "stage": "pt"})


@pytest.mark.parametrize(
    ("settings", "entry", "message"),
    [
        ({"streaming": True}, {}, "Mend them"),
        ({"streaming": True, "val_size": 5}, {}, "Mend them"),
        ({"streaming": True, "dataset": "mine, mine"}, {}, "Mend them"),
        ({}, {"num_samples": 1}, "Mend them"),
        ({"skip_invalid_samples": True}, {}, "too long even to be skipped"),
        ({"skip_invalid_samples": True, "streaming": True}, {}, "too long even to be skipped"),
    ],
    ids=str,
)
def test_no_way_of_reading_seeks_the_end_of_such_a_row(data_options, tmp_path, monkeypatch, settings, entry, message):
    monkeypatch.setattr(lines, "MAX_ROW_CHARACTERS", 1000)
    path = tmp_path / "a.jsonl.gz"
    save_texts(path, ["a", "b", "x" * 2**22])
    path.write_bytes(path.read_bytes()[:-99])  # so that reading to the end of the row would give another error
    described = {"file_name": path.name, "columns": {"prompt": "text"}} | entry
    (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": described}))
    with pytest.raises(UserError, match=f"(?s)a.jsonl.gz:3: the row is longer than the limit.*{message}"):
        Prepared(data_options | {"dataset": "mine", "stage": "pt"} | settings).data.train.preview()


def test_reading_leaves_the_csv_limit_of_the_process_alone(source, corpus):
    corpus("a.csv")
    before, rows = csv.field_size_limit(), source("c").rows()
    assert (next(rows).value, csv.field_size_limit()) == ({"text": "a.csv"}, before)


def test_tokenising_shows_its_progress(prepare, monkeypatch, capsys):
    monkeypatch.setattr(cache, "_QUIET_SECONDS", 0)
    prepare([chat("a", "b")] * 3)
    assert "3/3" in capsys.readouterr().err
    prepare([chat("a", "b")] * 4, disable_tqdm=True)
    assert "4/4" not in capsys.readouterr().err


@pytest.mark.parametrize(("tools", "times"), [([{"name": "f", "parameters": {}}], 2), (None, 1)])
def test_a_cache_that_holds_the_date_lasts_a_day(data_options, tmp_path, caplog, tools, times):
    save(tmp_path / "a.jsonl", json_lines([chat("a", "b") | {"tools": tools}]))
    options = data_options | {"dataset": "a.jsonl", "tool_format": "llama3"}
    for day in (1, 1, 2):
        assert (f"0{day} Jan 2030" in Prepared(options, day=date(2030, 1, day)).texts()[0]) == bool(tools)
    assert caplog.text.count("Tokenising") == times


def test_a_changed_template_changes_the_cache_key(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_PACKAGE", tmp_path)
    hashes = set()
    for name in ("a.py", "table.yaml", "chat.jinja"):
        (tmp_path / name).write_text(name)
        hashes.add(cache._code_hash.__wrapped__())
    assert len(hashes) == 3


def test_a_killed_writers_folder_is_deleted_and_a_living_ones_is_not(prepare, tmp_path):
    parent, (reading, writing) = tmp_path / "cache" / "llamafactory_sp", os.pipe()
    if not (writer := os.fork()):
        try:
            with folders.atomic_folder(parent / "other", ""):
                os.write(writing, b"!")
                signal.pause()
        finally:
            os._exit(1)
    try:
        os.close(writing)
        os.read(reading, 1)
        prepare([chat("a", "b")])
        (hidden,) = parent.glob(".other.*")
    finally:
        os.close(reading)
        os.kill(writer, signal.SIGKILL)
        os.waitpid(writer, 0)
    elsewhere = Path(shutil.copytree(hidden, parent / ".other.unfinished-elsewher"))
    (elsewhere / "writer").write_text("another machine")
    prepare([chat("a", "b")])
    assert list(parent.glob(".other.*")) == [elsewhere]
    for path in elsewhere.iterdir():
        os.utime(path, (time.time() - 7200,) * 2)
    prepare([chat("a", "b")])
    assert not elsewhere.exists()
