"""Streams: their order, their place after a resume, and training on them."""

import json
import math
import multiprocessing
import os
import shutil
import signal
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import llamafactory_sp
from llamafactory_sp import UserError
from llamafactory_sp.cli.main import main
from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.reading.catalog import DatasetEntry
from llamafactory_sp.data.reading.report import Report
from llamafactory_sp.data.reading.sources import FileSource
from llamafactory_sp.data.samples.encoding import RowEncoder
from llamafactory_sp.data.stream import buffers, sizes
from llamafactory_sp.data.stream.position import Cursor, Place, Progress
from llamafactory_sp.data.stream.steps import Start, steps_by_buffer
from llamafactory_sp.training import run
from llamafactory_sp.training.setup.layout import Layout
from tests.support.data import Prepared, chat, json_lines, save_texts
from tests.support.engines import AT_SCALE
from tests.support.models import token_rows
from tests.support.sweep import swept
from tests.support.training import PLAIN_SGD, load_stock, logged, stock_sgd_losses, train_on_ranks
from tests.support.vision import save_images

SAVING = {"save_strategy": "steps", "save_steps": 2}


def texts(prefix, count):
    return [f"{prefix}{number}" for number in range(count)]


def write(path, words, extra=""):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json_lines(chat(word[0], word[1:]) for word in words) + extra)


@pytest.fixture
def options(run_options, tmp_path):
    """a.jsonl has 10 rows, b.jsonl 4, and the folder `shards` 6 in each of its 4 files."""
    write(tmp_path / "a.jsonl", texts("a", 10))
    write(tmp_path / "b.jsonl", texts("b", 4))
    for prefix in "wxyz":
        write(tmp_path / "shards" / f"{prefix}.jsonl", texts(prefix, 6))
    data = {"dataset": "a.jsonl", "dataset_dir": tmp_path, "template": "empty"}
    return run_options | data | {"streaming": True, "buffer_size": 4, "max_steps": 4}


class Followed:
    """A stream, read in this process."""

    def __init__(self, options):
        self.prepared = Prepared(options)

    def steps(self, count, start=None, packs_per_step=1):
        by_buffer = steps_by_buffer(self.prepared.data.train._buffers, start or Start(), packs_per_step)
        return list(islice((step for steps in by_buffer for step in steps), count))

    def packs(self, steps):
        decode = self.prepared.tokenizer.decode
        return [[decode(one.sample.input_ids) for one in pack] for step in steps for pack in step.packs]

    def texts(self, count):
        return [text for pack in self.packs(self.steps(count)) for text in pack]


def test_each_pass_holds_every_row_once_in_an_order_of_its_own(options):
    streamed = Followed(options | {"dataset": "shards"}).texts(72)
    passes = [streamed[start : start + 24] for start in (0, 24, 48)]
    assert all(sorted(one) == [text for prefix in "wxyz" for text in texts(prefix, 6)] for one in passes)
    assert len({tuple(one) for one in passes}) == 3
    assert len({one[0][0] for one in passes}) > 1  # the files are shuffled too
    assert Followed(options | {"dataset": "shards", "data_seed": 1}).texts(24) != passes[0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "a0 a1 a2 a3 a4 a5 a6 a7 a8 a9 b0 b1 b2 b3 a0"),
        ({"max_samples": 2}, "a0 a1 b0 b1 a0 a1 b0"),
        ({"mix_strategy": "interleave_under"}, "a0 b0 a1 b1 a2 b2 a3 b3 a4 a0 b0"),
        ({"mix_strategy": "interleave_over"}, "a0 b0 a1 b1 a2 b2 a3 b3 a4 b0 a5 b1 a6 b2 a7 b3 a8 b0 a9 b1 a0 b2"),
    ],
)
def test_mixing(options, settings, expected):
    followed = Followed(options | settings | {"dataset": "a.jsonl, b.jsonl", "disable_shuffling": True})
    assert followed.texts(len(expected.split())) == expected.split()


@pytest.mark.parametrize("settings", [{}, {"val_size": 40}, {"max_samples": 60}], ids=str)
def test_datasets_are_mixed_by_their_sizes_from_the_first_buffer_on(options, tmp_path, settings):
    write(tmp_path / "a.jsonl", texts("a", 90))
    write(tmp_path / "b.jsonl", texts("b", 30))
    held_out = settings.get("val_size", 0) // 2
    of_a = texts("a", settings.get("max_samples", 90))[held_out:]
    of_b = texts("b", 30)[held_out:]
    total = len(of_a + of_b)
    streamed = Followed(options | settings | {"dataset": "a.jsonl, b.jsonl", "buffer_size": 32}).texts(2 * total)
    for one_pass in (streamed[:total], streamed[total:]):
        assert sorted(one_pass) == sorted(of_a + of_b)
        for buffer in (one_pass[:32], one_pass[32:64]):
            assert sum(text in of_b for text in buffer) == pytest.approx(32 * len(of_b) / total, abs=1)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "jsonl.gz", "jsonl.zst", "csv", "txt.xz", "parquet", "arrow"])
def test_a_datasets_rows_are_estimated_from_its_start(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(sizes, "_SAMPLED_ROWS", 50)
    random = np.random.default_rng(0)
    files = [tmp_path / f"{count}.{suffix}" for count in (100, 400)]
    for path, count in zip(files, (100, 400), strict=True):
        save_texts(path, ["".join(random.choice(list("aé語"), random.integers(150, 250))) for _ in range(count)])
    assert sizes.estimate_rows(FileSource(DatasetEntry(name="c"), files), DataOptions()) == pytest.approx(500, rel=0.1)


def test_a_place_from_before_datasets_were_mixed_finishes_its_pass_in_the_old_order(options):
    followed = Followed(options | {"dataset": "a.jsonl, b.jsonl"})
    stored = {"laps": 0, "part": 0, "row": 4, "rows": 4, "furthest": 4, "has_ended": False}
    place = Place([Cursor(**stored), Cursor()], buffer=1)
    start = Start(Progress(place, 0, "", [Report(), Report()]), accepts_changes=True)
    streamed = [text for (text,) in followed.packs(followed.steps(14, start))]
    assert sorted(streamed[:4]) == ["a4", "a5", "a6", "a7"]
    assert sorted(streamed[4:10]) == ["a8", "a9", *texts("b", 4)]
    assert sorted(streamed[10:]) == ["a0", "a1", "a2", "b0"]


def test_datasets_are_drawn_by_their_chances(options):
    mixing = {"dataset": "a.jsonl, b.jsonl", "mix_strategy": "interleave_over", "interleave_probs": "0.2,0.8"}
    drawn = Counter(text[0] for text in Followed(options | mixing | {"buffer_size": 64}).texts(1000))
    assert drawn["b"] == pytest.approx(800, abs=40)


@pytest.mark.parametrize("stage", ["sft", "pt"])
def test_packs_are_full_and_lose_no_token_even_from_a_small_buffer(options, tmp_path, stage):
    rows = token_rows(*[(length, length) for length in np.random.default_rng(0).integers(2, 12, 500).tolist()])
    (tmp_path / "a.jsonl").write_text(json_lines(rows))
    followed = Followed(
        options | {"stage": stage, "template": None if stage == "pt" else "empty", "packing": True, "cutoff_len": 32}
    )
    steps = [step for step in followed.steps(120) if step.progress.place.passes == 0]
    packs = [[token for one in step.packs[0] for token in one.sample.input_ids.tolist()] for step in steps]
    assert Counter(token for pack in packs for token in pack) == Counter(t for row in rows for t in row["input_ids"])
    assert max(map(len, packs)) == 32
    assert np.mean(list(map(len, packs))) > 0.96 * 32
    assert steps[-1].progress.place.buffer > 1


def test_workers_change_nothing(options, monkeypatch):
    monkeypatch.setattr(buffers, "_CHARACTERS_A_WORKER", 1)
    options |= {"buffer_size": 16}
    parallel = Followed(options | {"preprocessing_num_workers": 2, "preprocessing_batch_size": 3}).texts(10)
    assert parallel == Followed(options | {"preprocessing_num_workers": 0}).texts(10)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"mix_strategy": "interleave_under"},
        {"mix_strategy": "interleave_over", "val_size": 4},
        {"mix_strategy": "interleave_over", "interleave_probs": "0.7,0.3", "packing": True, "cutoff_len": 4},
    ],
)
def test_from_any_step_a_stream_goes_on_at_the_next_sample(options, tmp_path, settings):
    write(tmp_path / "b.jsonl", texts("b", 4), json_lines([chat("unanswered")]))
    followed = Followed(options | settings | {"dataset": "shards, b.jsonl"})
    steps = followed.steps(28, packs_per_step=3)
    for done in range(1, 25):
        resumed = followed.steps(3, Start(steps[done - 1].progress), packs_per_step=3)
        assert followed.packs(resumed) == followed.packs(steps[done : done + 3])
        assert resumed[-1].reports == steps[done + 2].reports
    assert steps[-1].progress.place.passes > 1
    assert steps[-1].reports[1].skipped_count == 1  # however often it was read


def test_a_resume_tokenises_one_buffer_and_opens_no_finished_file(options, monkeypatch):
    followed = Followed(options | {"dataset": "shards"})
    progress = followed.steps(21)[-1].progress
    encoded, opened, encode, rows = [], [], RowEncoder.__call__, FileSource.rows
    monkeypatch.setattr(RowEncoder, "__call__", lambda self, batch: encoded.extend(batch) or encode(self, batch))
    monkeypatch.setattr(FileSource, "rows", lambda self: opened.extend(self.files) or rows(self))
    followed.steps(1, Start(progress))
    assert (len(encoded), len(set(opened))) == (4, 1)


@pytest.mark.parametrize("dataset", ["shards, b.jsonl", "shards, shards/w.jsonl", "b.jsonl, a.jsonl, b.jsonl"])
def test_held_out_rows_never_train(options, dataset):
    followed = Followed(options | {"dataset": dataset, "mix_strategy": "interleave_over", "val_size": 4})
    held_out, trained = followed.prepared.texts("eval"), set(followed.texts(100))
    assert len(set(held_out) - trained) == 4
    assert trained | set(held_out) == set(Prepared(options | {"dataset": dataset, "streaming": False}).texts())


def test_the_losses_are_those_of_stock_transformers_on_the_same_rows(options):
    rows = token_rows(*((10 + 7 * number, 5) for number in range(5)))
    options |= PLAIN_SGD | {"dataset": None, "learning_rate": 0.1, "disable_shuffling": True, "buffer_size": 3}
    options |= {"gradient_accumulation_steps": 2}
    llamafactory_sp.train(options, train_dataset=rows)
    steps = [(rows * 2)[start : start + 2] for start in range(0, 8, 2)]
    expected = stock_sgd_losses(load_stock(options["model_name_or_path"]), steps, 0.1)
    assert logged(options, "loss") == pytest.approx(expected, rel=1e-5)
    assert not multiprocessing.active_children()


def test_a_resume_under_any_layout_ends_with_the_weights_of_an_unbroken_run(options, tmp_path):
    write(tmp_path / "b.jsonl", texts("b", 4), json_lines([chat("unanswered"), chat("b" * 9, "cut")]))
    options |= SAVING | {"dataset": "shards, b.jsonl", "mix_strategy": "interleave_over", "cutoff_len": 8}
    options |= PLAIN_SGD | {"max_steps": 6, "learning_rate": 0.1, "val_size": 2, "do_eval": True}
    folder = Path(options["output_dir"])

    def outcome(ranks, **layout):
        metrics = train_on_ranks(ranks, options | layout)
        for later in (4, 6):
            shutil.rmtree(folder / f"checkpoint-{later}")
        skipped = [json.loads(line) for line in (folder / "skipped_samples.jsonl").read_text().splitlines()]
        assert [(line["dataset"], line["row"]) for line in skipped] == [("b.jsonl", 5)]
        return load_file(folder / "model.safetensors"), logged(options, "loss"), metrics["eval_loss"]

    two_groups = {"gradient_accumulation_steps": 3}
    unbroken = outcome(2, **two_groups, dataloader_num_workers=1)
    torch.testing.assert_close(outcome(2, **two_groups), unbroken, rtol=0, atol=0)
    one_group = outcome(2, sequence_parallel_size=2, per_device_train_batch_size=6)
    torch.testing.assert_close(one_group, unbroken, rtol=1e-5, atol=1e-6)


def test_an_open_quote_in_a_streamed_csv_is_named(options, tmp_path):
    (tmp_path / "open.csv").write_text('instruction,output\na,b\n"c,d\n')
    with pytest.raises(llamafactory_sp.UserError, match=r"open.csv:3: invalid CSV"):
        llamafactory_sp.train(options | {"dataset": "open.csv", "max_steps": 1})


def test_changed_data_is_refused_and_ignore_data_skip_keeps_the_place(options, tmp_path):
    options |= SAVING | {"disable_shuffling": True, "per_device_train_batch_size": 3}
    llamafactory_sp.train(options | {"max_steps": 2})

    def refused(message, **settings):
        with pytest.raises(UserError, match=f"(?s){message}.*ignore_data_skip"):
            llamafactory_sp.train(options | settings)

    refused("buffer_size=4.* and now of .*buffer_size=5", buffer_size=5)
    refused("data has changed", dataset="b.jsonl")
    refused("under streaming.* and now of the files", streaming=False)
    write(tmp_path / "a.jsonl", ["a0", "a1", "a2", "a3", "a4", "mended", "a6", "a7"])
    refused("where the checkpoint left the stream, it now gives other samples")
    llamafactory_sp.train(options | {"max_steps": 3, "ignore_data_skip": True})
    stream = json.loads(Path(options["output_dir"], "checkpoint-3", "llamafactory_sp.json").read_text())["stream"]
    assert (stream["place"]["cursors"][0]["row"], stream["packs"]) == (4, 3)


@pytest.mark.parametrize(
    ("dataset", "done", "changes", "expected"),
    [
        ("a.jsonl", 6, {"a.jsonl": texts("c", 10)}, "c0 c1"),
        ("a.jsonl, b.jsonl", 6, {"a.jsonl": texts("c", 2)}, "c0 c1 b0"),
        ("b.jsonl, a.jsonl", 10, {"b.jsonl": texts("c", 2)}, "c0 c1 a4"),
        ("shards", 10, {"shards/x.jsonl": texts("c", 3)}, "c0 c1 c2 y0"),
        ("shards", 10, {f"shards/{name}.jsonl": texts(name.upper(), 6) for name in "wxyz"}, "W0 W1"),
    ],
)
def test_another_file_of_the_same_name_starts_at_its_beginning(options, tmp_path, dataset, done, changes, expected):
    options |= {"dataset": dataset, "disable_shuffling": True}
    progress = Followed(options).steps(done)[-1].progress
    for name, words in changes.items():
        write(tmp_path / name, words)
    followed = Followed(options)
    with pytest.raises(UserError, match=r"holds another file than the checkpoint read.*ignore_data_skip"):
        followed.steps(1, Start(progress))
    steps = followed.steps(len(expected.split()), Start(progress, accepts_changes=True))
    assert [text for (text,) in followed.packs(steps)] == expected.split()


def test_a_file_that_has_moved_grown_and_been_mended_keeps_its_place(options, tmp_path):
    options |= {"disable_shuffling": True}
    before = Followed(options)
    progress = before.steps(6)[-1].progress
    write(tmp_path / "moved" / "a.jsonl", ["mended", *texts("a", 12)[1:]])
    after = Followed(options | {"dataset": "moved/a.jsonl"})
    assert after.prepared.data.train.fingerprint == before.prepared.data.train.fingerprint
    assert after.packs(after.steps(2, Start(progress))) == [["a6"], ["a7"]]


def test_a_broken_row_far_ahead_saves_first_and_can_be_skipped(options, tmp_path, caplog):
    write(tmp_path / "a.jsonl", texts("a", 9), "{broken\n" + json_lines([chat("a" * 200, "cut")]))
    options |= {"per_device_train_batch_size": 4, "dataloader_num_workers": 1}
    with pytest.raises(UserError, match=r"(?s)a.jsonl:10: .*skip_invalid_samples.*resumes from checkpoint-2"):
        llamafactory_sp.train(options)
    llamafactory_sp.train(options | {"skip_invalid_samples": True})
    assert "a.jsonl, so far: 11 rows gave 10 samples: 1 cut, 1 skipped." in caplog.text
    assert "step 3 is in pass 2" in caplog.text
    assert len(logged(options, "loss")) == 4


def test_a_reader_that_is_killed_costs_no_step(options, monkeypatch):
    fill = buffers.Buffers._fill

    def dying(self, rows, place):
        return os.kill(os.getpid(), signal.SIGKILL) if place.buffer else fill(self, rows, place)

    monkeypatch.setattr(buffers.Buffers, "_fill", dying)
    with pytest.raises(UserError, match=r"(?s)has died.*lower buffer_size.*resumes from checkpoint-2"):
        llamafactory_sp.train(options | {"per_device_train_batch_size": 2})


def test_a_loss_that_is_not_finite_names_the_file_and_the_row(options, monkeypatch):
    run_model = Layout.run_model
    monkeypatch.setattr(Layout, "run_model", lambda *arguments: run_model(*arguments) * math.nan)
    with pytest.raises(UserError, match=r"nan at step 1, on .*shards/w.jsonl row 1\. "):
        llamafactory_sp.train(options | {"dataset": "shards", "disable_shuffling": True})


@pytest.mark.parametrize(
    ("method", "engine"),
    [("lora", "ddp"), ("full", "zero3"), swept("full", "fsdp2")],
)
def test_streamed_pairs_give_the_losses_of_a_stored_reference(options, method, engine):
    pairs = [{"instruction": f"Count to {n}.", "chosen": "1" * n, "rejected": "no"} for n in range(1, 5)]
    options |= PLAIN_SGD | {"stage": "dpo", "dataset": None, "finetuning_type": method, "disable_shuffling": True}
    options |= {"learning_rate": 0.5, "per_device_train_batch_size": 2, "do_eval": True, "overwrite_output_dir": True}
    datasets = {"train_dataset": pairs, "eval_dataset": pairs[:1]}
    metrics = llamafactory_sp.train(options | {"streaming": False}, **datasets)
    expected = [*logged(options, "loss"), metrics["eval_loss"]]
    metrics = train_on_ranks(2, options | AT_SCALE[engine] | {"sequence_parallel_size": 2}, **datasets)
    assert [*logged(options, "loss"), metrics["eval_loss"]] == pytest.approx(expected, rel=1e-4)
    assert expected[-2] < math.log(2) - 1e-3


@pytest.mark.sweep
@pytest.mark.parametrize("streaming", [False, True])
def test_an_image_that_fails_to_decode_saves_first(options, tiny_model, tmp_path, streaming):
    images = save_images(tmp_path, (56, 56), (56, 84), (84, 56))
    (tmp_path / "a.jsonl").write_text(json_lines(chat("<image>?", "That.") | {"images": [one]} for one in images))
    options |= {"model_name_or_path": tiny_model("qwen2_vl"), "template": "qwen2_vl", "cutoff_len": 256}
    options |= {"streaming": streaming, "disable_shuffling": True, "max_steps": 3}
    whole = Path(images[2]).read_bytes()
    Path(images[2]).write_bytes(whole.replace(b"IDATx", b"IDAT?"))
    with pytest.raises(UserError, match=r"(?s)a.jsonl:3: .*cannot be read.*resumes from checkpoint-2"):
        llamafactory_sp.train(options)
    Path(images[2]).write_bytes(whole)
    llamafactory_sp.train(options)
    unbroken = options | {"output_dir": tmp_path / "unbroken", "streaming": False}
    llamafactory_sp.train(unbroken)
    assert logged(options, "loss") == logged(unbroken, "loss")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_steps": -1}, "streaming needs max_steps"),
        ({"val_size": 0.1}, "val_size=0.1 is a fraction"),
        ({"val_size": 10}, "val_size leaves none of the 10 rows of a.jsonl"),
        ({"tokenized_path": "kept"}, "tokenized_path holds all of the data"),
        ({"save_strategy": "epoch"}, "save_strategy: epoch cannot work with streaming"),
        ({"packing": True, "cutoff_len": 10**9}, "fills its packs to cutoff_len=1000000000, which is more than"),
        ({"dataset": "drawn"}, "drawn has num_samples"),
        ({"dataset": "a.jsonl, empty.jsonl"}, "empty.jsonl is empty"),
        ({"dataset": "unanswered.jsonl"}, "No row of the dataset unanswered.jsonl is left"),
        ({"dataset": "broken.jsonl"}, "broken.jsonl:2: "),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(options, tmp_path, monkeypatch, settings, message):
    monkeypatch.setattr(run, "build_loop", None)
    (tmp_path / "dataset_info.json").write_text(json.dumps({"drawn": {"file_name": "a.jsonl", "num_samples": 3}}))
    (tmp_path / "unanswered.jsonl").write_text(json_lines([chat("?")] * 9))
    write(tmp_path / "empty.jsonl", [])
    write(tmp_path / "broken.jsonl", ["a0"], "{broken\n")
    with pytest.raises(UserError, match=message):
        llamafactory_sp.train(options | settings)


def test_inspect_shows_the_first_samples_and_reads_one_buffer(options, tmp_path, capsys):
    write(tmp_path / "a.jsonl", texts("a", 8), "{broken\n")
    dump = tmp_path / "dump.jsonl"
    assert main(["inspect", *(f"{name}={value}" for name, value in options.items()), "--dump", str(dump)]) == 0
    out = capsys.readouterr().out
    first, second = (out.index(f"a⟦{text[1]}⟧") for text in Followed(options).texts(2))
    assert out.index("4 rows gave 4 samples") < first < second
    assert [json.loads(line)["row"] for line in dump.read_text().splitlines()] == [1, 2, 3, 4]
