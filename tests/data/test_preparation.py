"""Cutting, mixing, holding out, caching and storing samples."""

import errno
import fcntl
import json
import multiprocessing
import os
import shutil
import signal
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
from tokenizers import normalizers
from transformers import AutoTokenizer

from llamafactory_sp import UserError
from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.samples import encoding, mixing
from llamafactory_sp.data.storage import cache
from tests.support.data import Prepared, chat, json_lines
from tests.support.ranks import join_cpu_world, run_ranks, this_rank


def numbered(prefix, count):
    return [chat(prefix, str(number)) for number in range(count)]


@pytest.fixture
def plain(data_options, tmp_path):
    for name, count in (("a", 10), ("b", 4)):
        (tmp_path / f"{name}.jsonl").write_text(json_lines(numbered(name, count)))
    return data_options | {"template": "empty", "dataset": "a.jsonl"}


def test_overlong_samples_are_cut_dropped_or_refused(prepare):
    rows, options = [chat("a", "b"), chat("c" * 20, "dd")], {"template": "empty", "cutoff_len": 8}
    cut = prepare(rows, **options)
    assert (cut.texts(), cut.report.truncated, cut.report.tokens_cut) == (["ab", "ccccccdd"], 1, 14)
    dropped = prepare(rows, overlong_samples="drop", **options)
    assert (dropped.texts(), dropped.report.skipped[0].row) == (["ab"], 2)
    with pytest.raises(UserError, match=r"rows.jsonl:2: 22 tokens exceed cutoff_len=8"):
        prepare(rows, overlong_samples="error", **options)


@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({}, ["abcd", "e$f$", "gh$"]),
        ({"neat_packing": True}, ["abcd", "e$", "f$", "gh$"]),
        ({"packing": False}, ["abcd", "f$", "gh$"]),
    ],
)
def test_pretraining_blocks(prepare, options, blocks):
    prepared = prepare("abcde\nf\ngh", "data.txt", stage="pt", template=None, cutoff_len=4, **options)
    assert [text.replace("<|endoftext|>", "$") for text in prepared.labelled()] == blocks


@pytest.mark.parametrize("val_size", [0.25, 3])
def test_the_held_out_samples_are_those_that_datasets_picks(plain, val_size):
    prepared = Prepared(plain | {"val_size": val_size, "seed": 7, "packing": True})
    expected = datasets.Dataset.from_dict({"text": Prepared(plain).texts()}).train_test_split(val_size, seed=7)
    assert (prepared.texts(), prepared.texts("eval")) == (
        list(expected["train"]["text"]),
        list(expected["test"]["text"]),
    )


@pytest.mark.parametrize(
    ("options", "distinct"),
    [
        ({"dataset": "a.jsonl, b.jsonl", "mix_strategy": "interleave_over"}, 14),
        ({"dataset": "a.jsonl, b.jsonl", "mix_strategy": "interleave_over", "interleave_probs": "0.1,0.9"}, 14),
        ({"dataset": "a.jsonl, a.jsonl"}, 10),
        ({"dataset": "drawn"}, 10),
        ({"dataset": "drawn, a.jsonl"}, 10),
        ({"dataset": "both, b.jsonl"}, 14),
    ],
)
def test_a_held_out_row_never_trains_however_it_is_repeated(plain, tmp_path, options, distinct):
    drawn = {"file_name": "a.jsonl", "formatting": "openai", "num_samples": 35}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"drawn": drawn}))
    (tmp_path / "both").mkdir()
    for name in ("a.jsonl", "b.jsonl"):
        (tmp_path / "both" / name).symlink_to(tmp_path / name)
    prepared = Prepared(plain | options | {"val_size": 0.5})
    trained, held_out = set(prepared.texts()), prepared.texts("eval")
    assert len(held_out) == len(set(held_out) - trained) == len(trained) == distinct // 2


def test_holding_out_leaves_each_interleaved_dataset_a_row(plain, tmp_path):
    (tmp_path / "c.jsonl").write_text(json_lines(numbered("c", 1)))
    options = plain | {"dataset": "a.jsonl, c.jsonl", "mix_strategy": "interleave_over"}
    prepared = Prepared(options | {"val_size": 9})
    assert (len(prepared.texts("eval")), prepared.texts()[1:]) == (9, ["c0"])
    with pytest.raises(UserError, match="val_size=10 leaves one of the datasets no row"):
        Prepared(options | {"val_size": 10})


def test_without_repeats_the_mixture_is_split_as_datasets_splits_it(plain):
    options = plain | {"dataset": "a.jsonl, b.jsonl", "mix_strategy": "interleave_under"}
    expected = datasets.Dataset.from_dict({"text": Prepared(options).texts()}).train_test_split(3, seed=42)
    prepared = Prepared(options | {"val_size": 3})
    assert [prepared.texts(), prepared.texts("eval")] == [list(part["text"]) for part in expected.values()]


def test_mixing(plain):
    both = plain | {"dataset": "a.jsonl, b.jsonl"}
    assert Prepared(both | {"max_samples": 2}).texts() == ["a0", "a1", "b0", "b1"]
    assert " ".join(Prepared(both | {"mix_strategy": "interleave_under"}).texts()) == "a0 b0 a1 b1 a2 b2 a3 b3"
    over = Prepared(both | {"mix_strategy": "interleave_over", "interleave_probs": "0.2,0.8"}).texts()
    assert set(over) == set(Prepared(both).texts())
    assert sum(text[0] == "b" for text in over) > 2 * sum(text[0] == "a" for text in over)


def test_num_samples_draws_every_row_before_repeating(prepare):
    def drawn(count, **options):
        return prepare(numbered("a", 10), entry={"formatting": "openai", "num_samples": count}, **options).texts()

    assert len(set(drawn(4))) == 4
    assert drawn(4) != drawn(4, seed=1)
    assert drawn(4, max_samples=2) == drawn(4)[:2]
    assert (len(drawn(25)), len(set(drawn(25)[:10]))) == (25, 10)


def test_too_many_repeats_are_refused_before_any_is_drawn(prepare, plain):
    with pytest.raises(UserError, match="mine has 8 rows, so num_samples=100000000000 would add more than the limit"):
        prepare(numbered("a", 8), entry={"formatting": "openai", "num_samples": 10**11})
    skewed = {"dataset": "a.jsonl, b.jsonl", "interleave_probs": "0.999999999,0.000000001"}
    with pytest.raises(UserError, match="would draw about 4,000,000,000 samples from 14"):
        Prepared(plain | skewed | {"mix_strategy": "interleave_over"})
    assert len(Prepared(plain | skewed | {"mix_strategy": "interleave_under"}).texts()) == 10


def test_workers_and_batch_size_change_nothing(prepare):
    rows = json_lines([*numbered("a", 30), chat("unanswered")]) + '{"instruction": "pi", "output": 3.10}'
    alone = prepare(rows)
    parallel = prepare(rows, preprocessing_num_workers=3, preprocessing_batch_size=4, overwrite_cache=True)
    assert (parallel.samples(), parallel.report) == (alone.samples(), alone.report)


def test_only_large_data_gets_workers_by_default(prepare, monkeypatch):
    pool_sizes = []
    real_pool = encoding.WorkerPool
    monkeypatch.setattr(encoding, "WorkerPool", lambda size, *args: pool_sizes.append(size) or real_pool(size, *args))
    monkeypatch.setattr(encoding, "usable_cpus", lambda: 3)
    rows = json_lines(numbered("a", 30))
    small = prepare(rows)
    assert pool_sizes == []

    monkeypatch.setattr(encoding, "_CHARACTERS_WORTH_WORKERS", len(rows) // 2)
    large = prepare(rows, preprocessing_batch_size=4, overwrite_cache=True)
    assert pool_sizes == [3]
    assert (large.samples(), large.report) == (small.samples(), small.report)


def test_the_cache_is_used_only_while_content_tokenizer_and_options_stand(prepare, caplog):
    def tokenises(rows, **options):
        caplog.clear()
        prepare(rows, **options)
        return "Tokenising" in caplog.text

    rows = numbered("a", 3)
    assert tokenises(rows)
    assert not tokenises(rows, packing=True, val_size=2, learning_rate=1)
    assert tokenises(numbered("b", 3))
    for change in ({"template": "qwen"}, {"cutoff_len": 9}, {"add_tokens": "user"}, {"overwrite_cache": True}):
        assert tokenises(rows, **change)


def test_an_interrupted_or_damaged_cache_is_never_used(plain, monkeypatch):
    def die_after_a_batch():
        def dying(*args):
            yield next(encoding.encode_rows(*args))
            os.kill(os.getpid(), signal.SIGKILL)

        monkeypatch.setattr(cache, "encode_rows", dying)
        Prepared(plain | {"preprocessing_batch_size": 2})

    process = multiprocessing.get_context("fork").Process(target=die_after_a_batch)
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL
    prepared = Prepared(plain)
    assert len(prepared.texts()) == 10
    os.truncate(prepared.data.datasets[0].samples_path, 100)
    assert len(Prepared(plain).texts()) == 10


def test_overwrite_cache_deletes_no_file_that_a_job_still_reads(plain):
    def samples_path(prepared):
        return prepared.data.datasets[0].samples_path

    overwriting = plain | {"overwrite_cache": True}
    reader = Prepared(plain)
    second_reader = Prepared(plain)
    old_path = samples_path(reader)
    old_inode = old_path.stat().st_ino
    assert samples_path(Prepared(overwriting)) == old_path  # the same bytes need no new file

    new_path = samples_path(Prepared(overwriting | {"preprocessing_batch_size": 2}))
    assert new_path != old_path
    assert samples_path(Prepared(plain)) == new_path
    assert old_path.stat().st_ino == old_inode

    del reader
    Prepared(plain)
    assert old_path.stat().st_ino == old_inode

    del second_reader
    assert Prepared(plain).texts() == [f"a{number}" for number in range(10)]
    assert not old_path.parent.exists()
    assert len(list(new_path.parent.glob("locks/reader-*"))) == 1  # its readers came one after another


def test_a_read_only_cache_opens(plain, monkeypatch):
    def open_read_only(path, flags, *args, **named):
        if flags & (os.O_CREAT | os.O_RDWR | os.O_WRONLY):
            raise OSError(errno.EROFS, "Read-only file system")
        return real_open(path, flags, *args, **named)

    expected = Prepared(plain).texts()
    real_open = os.open
    monkeypatch.setattr(os, "open", open_read_only)  # permissions would not stop root
    monkeypatch.setattr(cache, "encode_rows", None)
    assert Prepared(plain).texts() == expected


def test_without_locks_an_overwritten_file_stays(plain, monkeypatch):
    def refuse_lock(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse_lock)
    old_path = Prepared(plain).data.datasets[0].samples_path
    assert len(Prepared(plain | {"overwrite_cache": True, "preprocessing_batch_size": 2}).texts()) == 10
    assert old_path.exists()


@pytest.mark.parametrize(("shared_disk", "tokenisers"), [(True, [0]), (False, [0, 2])])
def test_one_rank_for_each_disk_tokenises(plain, caplog, tmp_path, shared_disk, tokenisers):
    def one_rank():
        folder = tmp_path / f"cache-{0 if shared_disk else this_rank() // 2}"
        texts = Prepared(plain | {"cache_dir": folder, "overwrite_cache": True}, world=join_cpu_world()).texts()
        return texts, "Tokenising" in caplog.text

    results = run_ranks(4, one_rank, ranks_per_machine=2)
    assert [rank for rank, (_, tokenised) in enumerate(results) if tokenised] == tokenisers
    assert all(texts == [f"a{number}" for number in range(10)] for texts, _ in results)


@pytest.mark.sweep
def test_ranks_outwait_their_collective_timeout_for_a_slow_tokeniser(plain, monkeypatch):
    import time
    from datetime import timedelta

    from llamafactory_sp.distributed.joining import join_world

    monkeypatch.setattr(cache, "encode_rows", lambda *args: time.sleep(4) or encoding.encode_rows(*args))
    short = timedelta(seconds=3)
    assert run_ranks(2, lambda: len(Prepared(plain, world=join_world(use_cpu=True, timeout=short)).texts())) == [10, 10]


@pytest.mark.parametrize(
    ("second", "message"), [("b.jsonl", "hold different data"), ("gone.jsonl", "gone.jsonl is not a file")]
)
def test_a_fault_on_one_machine_stops_every_rank(plain, second, message):
    def one_rank():
        with pytest.raises(UserError) as caught:
            Prepared(plain | {"dataset": ("a.jsonl", second)[this_rank() // 2]}, world=join_cpu_world())
        return str(caught.value)

    assert all(message in error for error in run_ranks(4, one_rank, ranks_per_machine=2))


def test_tokenized_path_is_written_then_loaded_without_the_files(plain, tmp_path):
    options = plain | {"tokenized_path": tmp_path / "kept", "val_size": 2}
    first = Prepared(options)
    (tmp_path / "a.jsonl").unlink()
    again = Prepared(options | {"dataset": None, "val_size": None})
    assert (again.samples(), again.samples("eval")) == (first.samples(), first.samples("eval"))
    with pytest.raises(UserError, match="written with cutoff_len=2048, not 64"):
        Prepared(options | {"cutoff_len": 64})
    manifest = tmp_path / "kept" / "llamafactory_sp.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match=r"format version 99.*Upgrade"):
        Prepared(options)


OWN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role | replace('assistant', 'ROLE') }}\n"
    "{{ message.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>ROLE\n{% endif %}"
)


def rename_role(tokenizer):
    tokenizer.chat_template = OWN_TEMPLATE.replace("ROLE", "model")


def change_end_token(tokenizer):
    tokenizer.eos_token = "<|im_end|>"


def lower_case(tokenizer):
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()


@pytest.mark.parametrize(
    ("settings", "change", "refused_for"),
    [
        ({"template": None}, rename_role, "chat template"),
        ({"template": None}, change_end_token, None),
        ({"template": "default"}, rename_role, None),
        ({"template": "default"}, change_end_token, "start or end token"),
        ({"template": "default"}, lower_case, "tokenizer"),
        ({"template": None, "stage": "pt", "dataset": "a.txt"}, change_end_token, "start or end token"),
    ],
)
def test_tokenized_path_is_refused_if_the_model_would_now_give_other_tokens(
    plain, tmp_path, settings, change, refused_for
):
    model = shutil.copytree(plain["model_name_or_path"], tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = OWN_TEMPLATE
    tokenizer.save_pretrained(model)
    (tmp_path / "a.txt").write_text("A text.")
    options = plain | settings | {"model_name_or_path": model, "tokenized_path": tmp_path / "kept"}
    written = Prepared(options).samples()
    change(tokenizer)
    tokenizer.save_pretrained(model)
    if refused_for:
        with pytest.raises(UserError, match=f"kept was written with another {refused_for} than"):
            Prepared(options)
    else:
        assert Prepared(options).samples() == Prepared(options | {"tokenized_path": None}).samples() == written


def test_tokenized_path_still_serves_the_model_that_was_trained_on_it(plain, tmp_path):
    model = shutil.copytree(plain["model_name_or_path"], tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = OWN_TEMPLATE
    tokenizer.save_pretrained(model)
    options = plain | {"model_name_or_path": model, "template": None, "default_system": "Be brief."}
    options |= {"tokenized_path": tmp_path / "kept"}
    written = Prepared(options)
    assert "Be brief." in written.tokenizer.chat_template
    written.tokenizer.save_pretrained(model)
    assert Prepared(options).samples() == Prepared(options | {"tokenized_path": None}).samples() == written.samples()


def test_a_stored_folder_of_format_1_opens(data_options):
    prepared = Prepared(data_options | {"template": "empty", "tokenized_path": Path(__file__).parent / "tokenized_v1"})
    assert (prepared.texts(), prepared.labelled(), prepared.texts("eval")) == (["ab", "cdef"], ["b", "ef"], ["gh"])


def test_a_packed_tokenized_path_from_llama_factory_comes_apart(data_options, tmp_path):
    row = {"input_ids": [5, 6, 7, 8, 9, 0], "labels": [-100, 6, -100, 8, 9, -100], "images": None}
    neat = row | {"attention_mask": [1, 1, 2, 2, 2, 0], "position_ids": [0, 1, 2, 3, 4, 5]}
    by_position = row | {"attention_mask": [1, 1, 1, 1, 1, 0], "position_ids": [0, 1, 0, 1, 2, 0]}
    splits = {"train": datasets.Dataset.from_list([neat]), "validation": datasets.Dataset.from_list([by_position])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "theirs")
    prepared = Prepared(data_options | {"tokenized_path": tmp_path / "theirs"})
    assert prepared.samples() == prepared.samples("eval") == [([5, 6], [-100, 6]), ([7, 8, 9], [-100, 8, 9])]


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return {"input_ids": torch.tensor([3 + index, 9])}


@pytest.mark.parametrize(
    "rows", [Squares(), datasets.Dataset.from_dict({"input_ids": [[3, 9], [4, 9]]}), [[3, 9], [4, 9]]], ids=type
)
def test_python_rows_of_tokens(data_options, rows):
    assert Prepared(data_options, {"train": rows}).samples() == [([3, 9], [3, 9]), ([4, 9], [4, 9])]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_python_row_that_holds_itself_is_refused(data_options, streaming):
    row = chat("a", "b")
    row["itself"] = row
    with pytest.raises(UserError, match="A row of train_dataset is nested too deeply"):
        Prepared(data_options | {"streaming": streaming}, {"train": [row]}).data.train.preview()


def test_the_trees_of_one_conversation_are_held_out_together():
    rows = np.repeat(np.arange(6), 3)
    samples = SimpleNamespace(lengths=np.ones(18, int))
    lineage = mixing.Lineage(rows, np.tile(np.arange(3), 6))
    _, held_out = mixing.hold_out([samples], [lineage], DataOptions(val_size=2, split_turns=True), seed=0)
    assert sorted(Counter(rows[held_out.indices]).values()) == [3, 3]


def test_python_rows_of_conversations(data_options):
    rows = numbered("a", 2)
    for dataset in (rows, datasets.Dataset.from_list(rows), [row["messages"] for row in rows]):
        assert Counter(Prepared(data_options | {"template": "empty"}, {"train": dataset}).texts()) == {"a0": 1, "a1": 1}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 999]}, "holds 999"),
        ({"input_ids": [1, 2], "labels": [1]}, "1 values for 2"),
        ({"input_ids": [[1]]}, "flat list"),
    ],
)
def test_bad_token_rows_are_named(data_options, row, message):
    with pytest.raises(UserError, match=f"train_dataset:1: .*{message}"):
        Prepared(data_options, {"train": [row]})
