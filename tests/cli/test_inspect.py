import io
import json

import pytest

from llamafactory_sp.cli.main import main
from llamafactory_sp.data.samples import chats
from llamafactory_sp.data.samples.trees import join_paths
from tests.support.data import chat, json_lines


@pytest.fixture
def inspect(tiny_model, tmp_path, capsys):
    def run(rows, *arguments):
        (tmp_path / "rows.jsonl").write_text(json_lines(rows))
        model = tiny_model(weights=False)
        status = main(
            ["inspect", f"model_name_or_path={model}", f"dataset={tmp_path}/rows.jsonl", "template=empty", *arguments]
        )
        return status, *capsys.readouterr()

    return run


def test_the_report(inspect, monkeypatch):
    monkeypatch.setenv("NPROC_PER_NODE", "4")
    rows = [chat("a" * 90, "b" * 30), *[chat("cccc", "dddd")] * 6, chat("unanswered")]
    status, out, _ = inspect(rows, "--cutoff_len", "64", "--packing", "--sequence_parallel_size", "2")
    assert status == 0
    for expected in (
        "8 rows gave 7 samples: 1 cut, 1 skipped.",
        "rows.jsonl:8: the conversation does not end with an answer",
        "cccc⟦dddd⟧",
        "up to         8          6 ████",
        "2 packs of up to 64 tokens, 87.5% full.",
        "packs a step: 16 (batch 8 x accumulation 1 x 2 groups)",
        "1 step an epoch, 3 in all.",
        "== Load in the first 1 step, counted for 4 x h100 ==",
        "The fullest rank holds 32 tokens. Micro-batches a step: 1.",
    ):
        assert expected in out


@pytest.mark.parametrize("variables", [{"NPROC_PER_NODE": "6"}, {"NPROC_PER_NODE": "3", "NNODES": "2"}])
def test_a_job_that_train_would_refuse(inspect, monkeypatch, caplog, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert inspect([chat("a", "b")], "--sequence_parallel_size", "4")[0] == 0
    assert "`train` would stop: sequence_parallel_size=4 does not divide the 6 launched ranks" in caplog.text


def test_the_dump_is_in_file_order_before_packing(inspect, tmp_path):
    rows = [chat("a", "b"), chat("skipped"), chat("cc", "a")]
    inspect(rows, "--dump", str(tmp_path / "dump.json"), "--packing", "--val_size", "0.5")
    name, (a, b, c) = f"{tmp_path}/rows.jsonl", (67, 68, 69)
    assert [json.loads(line) for line in (tmp_path / "dump.json").read_text().splitlines()] == [
        {"dataset": name, "row": 1, "input_ids": [a, b], "labels": [-100, b]},
        {"dataset": name, "row": 3, "input_ids": [c, c, a], "labels": [-100, -100, a]},
    ]


def test_only_our_own_colours_reach_the_terminal(inspect, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    _, out, _ = inspect([chat("\x1b[2J[bold]", "b\r")])
    assert "\\x1b[2J[bold]\x1b[32m⟦b\\r⟧\x1b[0m" in out


def test_an_ascii_terminal_gets_escapes(inspect, monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert inspect([chat("a", "café")])[0] == 0
    assert rb"caf\xe9" in terminal.buffer.getvalue()


def test_a_mistake_is_one_message(inspect):
    status, _, error = inspect([chat("a", "b")], "--cutof_len", "9")
    assert (status, error) == (2, "Error: cutof_len is not an option. Did you mean cutoff_len?\n")


def test_help_lists_the_options(capsys):
    assert main(["train", "--help"]) == 0
    assert "--sequence_parallel_size (default: 1)\n      Ranks that share" in capsys.readouterr().out


def test_it_counts_what_sharing_and_grouping_save(inspect):
    rows = [chat(document * 100 + question, "?" * 9) for question in "cde" for document in "ab"]
    arguments = ("cutoff_len=150", "per_device_train_batch_size=1")
    apart, grouped = (inspect(rows, *arguments, f"group_by_prefix={is_on}")[1] for is_on in (False, True))
    assert "660 tokens are trained, and 660 computed (1.00x)." in apart
    assert "group_by_prefix: true would save 61%: the samples' 660 tokens become 260, in 2 packs." in apart
    assert "660 tokens are trained, and 260 computed (2.54x)." in grouped


def test_split_turns_are_shown_and_dumped_an_answer_at_a_time(inspect, tmp_path):
    _, out, _ = inspect([chat(*"abcdef")], "--split_turns", "--dump", str(tmp_path / "dump.json"))
    assert "[answer 1 of 3]\na⟦b⟧\n[answer 3 of 3]\nabcde⟦f⟧" in out
    lines = [json.loads(line) for line in (tmp_path / "dump.json").read_text().splitlines()]
    assert [(line["row"], line["labels"]) for line in lines] == [(1, [-100] * at + [67 + at]) for at in (1, 3, 5)]


def test_a_tree_that_overfills_its_pack_is_pointed_out(inspect, monkeypatch):
    """An earlier release's tokenized_path may hold such a tree."""
    monkeypatch.setattr(chats, "trees_within", lambda paths, *_: [join_paths(paths)])
    rows = [chat("a" * 4, "<think>\nhm\n</think>\n\nb", "c", "d")]
    arguments = ("template=qwen3", "split_turns=true", "packing=true", "cutoff_len=72", "sequence_parallel_size=2")
    out = inspect(rows, *arguments)[1]
    assert "1 pack of up to 72 tokens, 100.0% full.\nThe limit is exceeded in 1 pack, the longest of 92 tokens." in out
    assert "computed tokens\n                   2           100.0%" in out
