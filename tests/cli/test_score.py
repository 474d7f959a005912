"""`score`, against stock transformers on one sample at a time."""

import json
import logging
import math
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from transformers import AutoTokenizer

from llamafactory_sp import UserError
from llamafactory_sp.cli.main import main
from llamafactory_sp.tools.score import output as output_module
from llamafactory_sp.tools.score import windows
from llamafactory_sp.tools.score.output import holding_output
from llamafactory_sp.tools.score.rows import Position
from tests.support.data import Prepared, chat, json_lines, save
from tests.support.distillation import plain_figures
from tests.support.engines import AT_SCALE, ENGINES
from tests.support.models import token_rows
from tests.support.ranks import RankDied, run_ranks
from tests.support.sweep import swept
from tests.support.templates import A, U, row
from tests.support.training import load_stock, load_with_adapter, save_adapter, stock_outputs
from tests.support.vision import save_images, stock_row

ROWS = token_rows((120, 70), (24, 4), (9, 9), (13, 2), (60, 1), (33, 30), (90, 45), (17, 5), (100, 99), (40, 8))


class Job:
    """A config with its data and its output."""

    def __init__(self, options, folder, capfd):
        self.data = folder / "rows.jsonl"
        self.output = folder / "scores.jsonl"
        self.options = options | {"dataset": str(self.data)}
        self.log = ""
        self._config = folder / "config.json"
        self._capfd = capfd

    def command(self, *flags, **settings):
        self._config.write_text(json.dumps(self.options | settings, default=str))
        return ["score", str(self._config), "--output", str(self.output), *flags]

    def run(self, *flags, ranks=1, machines=1, status=0, **settings):
        command = self.command(*flags, **settings)

        def run_and_log():
            logging.getLogger("llamafactory_sp").addHandler(logging.StreamHandler())
            return main(command)

        statuses = run_ranks(ranks, run_and_log, ranks_per_machine=ranks // machines)
        self.log = "".join(self._capfd.readouterr())
        assert statuses == [status] * ranks, self.log
        return self.log if status else self.lines()

    def lines(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    def stock(self):
        return load_stock(self.options["model_name_or_path"])

    def sequences(self, **settings):
        """Return the sequences that training would make of the data."""
        return [{"input_ids": ids, "labels": labels} for ids, labels in Prepared(self.options | settings).samples()]


@pytest.fixture
def job(run_options, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(windows, "_LEAST_CPU_TOKENS", 32)
    monkeypatch.setattr(windows, "_MICRO_BATCHES", 1)
    return Job(run_options, tmp_path, capfd)


@torch.no_grad()
def assert_line_is_stocks(line, model, sequences, prefix="", tolerance=1e-5):
    expected = {"losses": [], "ids": [], "positions": [], "sequences": []}
    for number, sequence in enumerate(sequences):
        labels = torch.tensor(sequence.get("labels", sequence["input_ids"]))
        positions = torch.nonzero(labels[1:] != -100)[:, 0] + 1
        logits = stock_outputs(model, sequence).logits[0, positions - 1]
        expected["losses"] += functional.cross_entropy(logits, labels[positions], reduction="none").tolist()
        expected["ids"] += labels[positions].tolist()
        expected["positions"] += positions.tolist()
        expected["sequences"] += [number] * len(positions)
    losses = expected.pop("losses")
    assert line[f"{prefix}tokens"] == len(losses)
    assert line[f"{prefix}loss"] == pytest.approx(sum(losses) / len(losses), rel=tolerance)
    if "token_losses" in line:
        assert line[f"{prefix}token_losses"] == pytest.approx(losses, rel=tolerance)
        assert {name: line[f"{prefix}token_{name}"] for name in expected} == expected


def assert_lines_are_stocks(lines, model, rows, tolerance=1e-5):
    assert [line["row"] for line in lines] == list(range(1, len(rows) + 1))
    for line, written in zip(lines, rows, strict=True):
        assert_line_is_stocks(line, model, [written], tolerance=tolerance)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {"label_smoothing_factor": 0.1, "finetuning_type": "lora"}),
        (2, {"sequence_parallel_size": 2, "use_dft_loss": True}),
        swept(2, {"dataloader_num_workers": 1, "preprocessing_num_workers": 2, "preprocessing_batch_size": 3}),
        swept(4, {"sequence_parallel_size": 2, "machines": 2} | AT_SCALE["fsdp2"]),
        swept(2, {"streaming": True} | AT_SCALE["zero3"]),
    ],
    ids=["one", "ring", "workers", "two machines", "zero3"],
)
def test_each_rows_and_each_tokens_loss_is_stocks(job, ranks, settings):
    """Weights and verdicts are about training, and change no line."""
    marks = [{"weight": -2}, {"weight": 0}, {"train": False}, {"reward": 1}, {"reward": 0}, {"weight": math.nan}]
    rows = [*ROWS, *ROWS[:2]]
    job.data.write_text(json_lines(written | mark for written, mark in zip(rows, marks * 2, strict=True)))
    lines = job.run("--per_token", ranks=ranks, **settings)
    assert_lines_are_stocks(lines, job.stock(), rows)
    tokenizer = AutoTokenizer.from_pretrained(job.options["model_name_or_path"])
    assert lines[0]["token_texts"] == tokenizer.convert_ids_to_tokens(lines[0]["token_ids"])
    assert re.search(r"Scored \d+ of about 12 rows", job.log)
    assert not Path(job.options["output_dir"]).exists()


def test_every_row_gets_one_line_that_says_where_it_is(job, tmp_path):
    folder = tmp_path / "parts"
    folder.mkdir()
    long_chat = chat("Why?", "Because. " * 20)
    (folder / "a.jsonl").write_text(f'{json_lines([chat("Hi", "Ho")])}\n{{"broken\n{json_lines([chat("No answer")])}')
    (folder / "b.jsonl").write_text(json_lines([{"input_ids": [5, 6], "labels": [-100, -100]}, long_chat]))
    packed = {"input_ids": [11, 12, 13, 14, 15], "seq_lengths": [2, 3]}
    job.data.write_text(json_lines([packed]))
    entry = {"file_name": "parts", "formatting": "openai", "num_samples": 1}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"drawn": entry}))
    mixing = {"mix_strategy": "interleave_over", "interleave_probs": [0.9, 0.1], "dataset_dir": tmp_path}
    lines = job.run("--per_token", ranks=2, dataset="parts,drawn", eval_dataset=f"{job.data},parts", **mixing)

    places = [
        (1, "a.jsonl", 1, 1),
        (2, "a.jsonl", 2, 3),
        (3, "a.jsonl", 3, 4),
        (4, "b.jsonl", 1, 1),
        (5, "b.jsonl", 2, 2),
    ]
    assert [line["dataset"] for line in lines] == ["parts"] * 5 + ["drawn"] * 5 + [str(job.data)]
    found = [(line["row"], Path(line["file"]).name, line["row_in_file"], line["line"]) for line in lines]
    assert found == [*places, *places, (1, "rows.jsonl", 1, 1)]
    assert len({tuple(line) for line in lines}) == 1
    for line, reason in zip(lines[1:4], ("JSON", "answer", "no labelled token"), strict=True):
        assert (line["tokens"], line["loss"], line["token_losses"]) == (0, None, [])
        assert reason in line["note"]

    model = job.stock()
    assert_line_is_stocks(lines[-1], model, [{"input_ids": [11, 12]}, {"input_ids": [13, 14, 15]}])
    job.data.write_text(json_lines([chat("Hi", "Ho"), long_chat]))
    short, cut = job.sequences()
    assert_line_is_stocks(lines[0], model, [short])
    assert_line_is_stocks(lines[4], model, [cut])
    assert [lines[0]["tokens_cut"], lines[4]["tokens_cut"]] == [
        0,
        len(job.sequences(cutoff_len=512)[1]["labels"]) - 128,
    ]


def test_rows_that_share_a_start_compute_it_once(job):
    (document, other, *questions) = token_rows((200, 1), (200, 1), *[(10, 6)] * 6)
    starts = [document] * 3 + [other] * 3
    rows = [
        {name: start[name] + question[name] for name in start}
        for start, question in zip(starts, questions, strict=True)
    ]
    job.data.write_text(json_lines(rows))
    assert_lines_are_stocks(job.run(cutoff_len=256, val_size=2), job.stock(), rows)
    assert "computed 460 tokens for rows of 1,260 tokens" in job.log


@pytest.mark.parametrize("shares", [swept(True), swept(False)])
def test_a_row_that_is_split_into_turns_has_one_line(job, shares):
    turns = [U("a" * 40), A("b", reasoning="c"), U("d"), A("e", reasoning="f"), U("g"), A("h", reasoning="i" * 70)]
    job.data.write_text(json_lines([row(*turns), row(*turns[:2])]))
    job.options |= {"template": "qwen3", "split_turns": True, "cutoff_len": 240, "share_prefixes": shares}
    first, second = job.run("--per_token", ranks=2, sequence_parallel_size=2)
    *paths, alone = job.sequences()
    assert len(paths) == 3
    assert_line_is_stocks(first, job.stock(), paths)
    assert_line_is_stocks(second, job.stock(), [alone])


def test_both_answers_of_a_pair_are_scored(job):
    pairs = [{"prompt": "2+2?", "chosen": "4", "rejected": "Five"}, {"prompt": "Hi", "chosen": "Ho", "rejected": "No"}]
    job.data.write_text(json_lines([pairs[0], chat("Not", "a pair"), pairs[1]]))
    first, unusable, last = job.run("--per_token", stage="dpo")
    halves = job.sequences(stage="dpo")
    for line, chosen, rejected in ((first, *halves[:2]), (last, *halves[2:])):
        assert_line_is_stocks(line, job.stock(), [chosen])
        assert_line_is_stocks(line, job.stock(), [rejected], "rejected_")
    assert (unusable["loss"], unusable["rejected_loss"]) == (None, None)


def test_texts_are_not_joined_and_a_long_one_is_scored_in_pieces(job):
    texts = ["The ferry leaves at nine, and then at ten.", "Bring a coat.", "Or two."]
    job.data.write_text(json_lines({"text": text} for text in texts))
    lines = job.run(stage="pt", template=None, cutoff_len=20)
    tokenizer = AutoTokenizer.from_pretrained(job.options["model_name_or_path"])
    for line, text in zip(lines, texts, strict=True):
        ids = tokenizer.encode(text + tokenizer.eos_token)
        assert_line_is_stocks(line, job.stock(), [{"input_ids": ids[at : at + 20]} for at in range(0, len(ids), 20)])
    assert "in 3 pieces" in lines[0]["note"]


@pytest.mark.sweep
def test_rows_with_images(job, tiny_model, tmp_path):
    job.options |= {"model_name_or_path": tiny_model("qwen3_vl"), "template": None, "cutoff_len": 512}
    paths = save_images(tmp_path, (64, 64), (64, 64), (100, 70))
    turns = [
        ("What?", "Noise", paths[:1]),
        ("What?", "Noise", paths[1:2]),
        ("And?", "More", paths[1:]),
        ("Hi", "Ho", []),
    ]
    rows = [chat("<image>" * len(images) + question, answer) | {"images": images} for question, answer, images in turns]
    job.data.write_text(json_lines([*rows, rows[0] | {"images": ["absent.png"]}]))
    *lines, missing = job.run("--per_token", ranks=2, sequence_parallel_size=2)
    assert_lines_are_stocks(lines, job.stock(), [stock_row(job.options["model_name_or_path"], *turn) for turn in turns])
    assert "absent.png" in missing["note"]


@pytest.mark.sweep
def test_an_adapter_in_16_bits_and_a_tokenized_path(job, tmp_path):
    job.data.write_text(json_lines(ROWS))
    job.options |= {"tokenized_path": tmp_path / "tokens"}
    Prepared(job.options)
    del job.options["dataset"]
    adapter = save_adapter(job.options["model_name_or_path"], tmp_path / "adapter")
    lines = job.run(ranks=2, finetuning_type="lora", adapter_name_or_path=adapter, bf16=True, **ENGINES["fsdp2"])
    assert_lines_are_stocks(lines, load_with_adapter(job.options["model_name_or_path"], adapter), ROWS, 3e-2)


@pytest.mark.parametrize(("model_type", "settings"), [swept("falcon", {"alibi": True}), swept("qwen3_next", {})])
def test_models_that_cannot_share_or_shard(job, tiny_model, model_type, settings):
    job.options["model_name_or_path"] = tiny_model(model_type, **settings)
    job.data.write_text(json_lines(ROWS))
    assert_lines_are_stocks(job.run(ranks=2), job.stock(), ROWS)


@pytest.mark.sweep
def test_a_teacher_adds_each_rows_divergence(job, tiny_model):
    job.options |= {"teacher_model": tiny_model("gemma2"), "distill_beta": 0.5, "distill_cross_entropy": 0.25}
    job.data.write_text(json_lines(written | {"weight": 3} for written in ROWS))
    lines = job.run("--per_token", ranks=2, sequence_parallel_size=2, **ENGINES["fsdp2"])
    model = job.stock()
    teacher = load_stock(job.options["teacher_model"])
    assert_lines_are_stocks(lines, model, ROWS)
    for line, written in zip(lines, ROWS, strict=True):
        _, expected, _ = plain_figures(job.options, [written], teacher)(model).tolist()
        assert line["divergence"] == pytest.approx(expected, rel=1e-4)
        assert sum(line["token_divergences"]) == pytest.approx(expected * line["tokens"], rel=1e-4)


@pytest.mark.sweep
def test_a_file_that_breaks_off_stops_all_ranks_and_keeps_the_earlier_lines(job, tmp_path):
    later = tmp_path / "parts" / "later.jsonl.gz"
    save(later.with_name("first.jsonl"), json_lines(ROWS))
    save(later, json_lines(ROWS[:1]))
    later.write_bytes(later.read_bytes()[:-20])
    job.options |= {"dataset": later.parent, "preprocessing_batch_size": 1, "preprocessing_num_workers": 1}
    assert "later.jsonl.gz" in job.run(ranks=2, status=2)
    lines = job.lines()
    assert lines
    assert_lines_are_stocks(lines, job.stock(), ROWS[: len(lines)])


def test_a_killed_job_continues_on_other_ranks_unless_something_has_changed(job, tiny_model, tmp_path, monkeypatch):
    job.data.write_text(json_lines(ROWS))
    write_durably = output_module._write_durably

    def die_within_the_second_window(path, mode, content):
        if path == job.output and path.stat().st_size:
            write_durably(path, mode, content[: len(content) // 2 + 9])
            os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        write_durably(path, mode, content)

    with monkeypatch.context() as patch, pytest.raises(RankDied):  # noqa: PT012
        patch.setattr(output_module, "_write_durably", die_within_the_second_window)
        job.run()
    torn = job.output.read_text()
    assert not torn.endswith("\n")

    other = shutil.copytree(job.options["model_name_or_path"], tmp_path / "other")
    model = job.stock()
    model.lm_head.weight.data[7, 7] += 1
    model.save_pretrained(other)
    refusal = job.run("--per_token", status=2, model_name_or_path=other, cutoff_len=64)
    for cause in ("cutoff_len is 128, and this job's is 64", "--per_token is false", "other weights under model_name"):
        assert cause in refusal
    assert refusal.count("It was made with") == 1  # the model's other files have only moved
    job.data.write_text(json_lines([ROWS[1], *ROWS[1:]]))
    assert "rows, or the datasets' names or entries, have changed" in job.run(status=2)
    assert job.output.read_text() == torn

    job.data.write_text(json_lines([*ROWS, ROWS[0]]))
    assert_lines_are_stocks(job.run(ranks=2), job.stock(), [*ROWS, ROWS[0]])
    assert "Continuing after the" in job.log
    finished = job.lines()
    assert job.run() == finished
    assert "Loading the weights" not in job.log


def test_the_output_is_found_whole_after_a_kill_at_any_byte(tmp_path):
    path = tmp_path / "scores.jsonl"
    first, second = b'{"row":1}\n', b'{"row":2}\n{"row":3}\n'
    with holding_output(path) as output:
        output.append(first, Position(1, 11)).append(second, Position(3, 33))
        with pytest.raises(UserError, match="Another job is writing"), holding_output(path):
            pass
    for size in range(len(second) + 1):
        path.write_bytes(first + second[:size])
        with holding_output(path) as output:
            output.drop_unfinished_lines()
        is_whole = size == len(second)
        assert (output.position, path.read_bytes()) == (((3, 33), first + second) if is_whole else ((1, 11), first))

    for foreign in (first + second + b"mine\n", first + b"mine\n", first[:4], second + first):
        path.write_bytes(foreign)
        with pytest.raises(UserError, match="has been changed"), holding_output(path):
            pass
    (tmp_path / "scores.jsonl.progress").unlink()
    with pytest.raises(UserError, match="shows that `score` wrote it"), holding_output(path):
        pass
    assert path.read_bytes() == foreign


def test_an_output_that_is_moved_while_it_is_written_does_not_go_on_in_a_new_file(tmp_path):
    path = tmp_path / "scores.jsonl"
    with holding_output(path) as output:
        output = output.append(b"{}\n", Position(1, 11))
        moved = path.rename(tmp_path / "moved.jsonl")
        with pytest.raises(UserError, match="was moved or changed"):
            output.append(b"{}\n", Position(2, 22))
    moved.rename(path)
    with holding_output(path) as output:
        assert output.position == (1, 11)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["scores.jsonl", "scores.jsonl.progress"]


def test_an_output_that_promises_another_format_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe.jsonl")
    for name in ("-", "scores.jsonl.gz", "scores.parquet", "scores.csv", "pipe.jsonl"):
        with pytest.raises(UserError, match="must be a plain file of JSON lines"), holding_output(tmp_path / name):
            pass


def test_mistakes_are_found_before_the_weights_load(job, tiny_model, tmp_path):
    job.options["model_name_or_path"] = tiny_model(weights=False)
    job.data.write_text(json_lines([{"question": "Why?"}]))
    assert "No row of the dataset" in job.run(status=2)
    assert not job.output.exists()
    job.output = tmp_path / "parts" / "scores.jsonl"
    assert "would be read as a part of the dataset" in job.run(status=2, dataset=tmp_path / "parts")
    job.output = job.data
    assert "shows that `score` wrote it" in job.run(status=2)
