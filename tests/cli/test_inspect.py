import io
import json

import pytest

from llamafactory_sp.cli.main import main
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
        "     1           32           32                 100.0%",
    ):
        assert expected in out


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
