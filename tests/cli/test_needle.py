import json
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import llamafactory_sp
from llamafactory_sp.cli.main import main
from llamafactory_sp.devices import hardware
from llamafactory_sp.models.loading.description import describe_model
from llamafactory_sp.tools.needle import scoring
from llamafactory_sp.tools.needle.haystacks import Grid, Haystacks, default_lengths
from llamafactory_sp.training.options import parse_options
from llamafactory_sp.training.stages import STAGES
from tests.support.engines import ENGINES
from tests.support.models import SMOLLM2
from tests.support.ranks import run_ranks
from tests.support.sweep import swept
from tests.support.training import load_stock, load_with_adapter, save_adapter, stock_outputs

GRID = Grid([200, 333], [0, 50, 100], 2)


def haystacks_of(options, grid=GRID, file=None):
    options = parse_options(options)
    description = describe_model(options.model, options.data, options.lora, STAGES[options.run.stage])
    return Haystacks(grid, description.tokenisation, file, options.trainer.seed)


def rows_of(haystacks):
    samples = map(haystacks.__getitem__, range(len(haystacks.lengths)))
    return [{"input_ids": one.input_ids.tolist(), "labels": one.labels.tolist()} for one in samples]


def needle(tmp_path, options, *flags, ranks=1, status=0):
    (tmp_path / "config.json").write_text(json.dumps(options, default=str))
    command = ["needle", str(tmp_path / "config.json"), "--lengths", "333,200", "--depths", "0", "50", "100", *flags]
    assert run_ranks(ranks, lambda: main([*command, "trials=2"])) == [status] * ranks
    return status or json.loads(Path(options["output_dir"], "needle.json").read_text())


@torch.no_grad()
def assert_scores_are_stocks(results, model, rows):
    trials = [trial for cell in results["cells"] for trial in cell["trials"]]
    for trial, row in zip(trials, rows, strict=True):
        answer, logits = torch.tensor(row["input_ids"][-7:]), stock_outputs(model, row).logits[0, -8:-1]
        assert trial["correct_tokens"] == (logits.argmax(-1) == answer).sum()
        assert trial["probability"] == pytest.approx(logits.softmax(-1)[range(7), answer].prod().item(), 1e-3, 0)


@pytest.mark.parametrize(
    "settings",
    [{"template": "chatml"}, {"stage": "pt"}, {"model_name_or_path": SMOLLM2}, swept({"template": "qwen3"})],
    ids=["named", "plain", "own", "thinking"],
)
def test_the_needle_stands_at_its_depth_and_only_its_number_is_labelled(tiny_model, settings):
    options = {"model_name_or_path": str(tiny_model(weights=False)), "resize_vocab": True} | settings
    haystacks = haystacks_of(options, grid := Grid([1500, 4000], [0, 30, 100], 1))
    parsed = parse_options(options)
    decode = describe_model(parsed.model, parsed.data, parsed.lora, STAGES["sft"]).tokenisation.tokenizer.decode
    for index, (row, cell) in enumerate(zip(rows_of(haystacks), grid.cells, strict=True)):
        text, answer = decode(row["input_ids"]), haystacks.answer(index)
        assert cell.length - 3 <= len(row["input_ids"]) <= cell.length
        assert decode([label for label in row["labels"] if label != -100]) == answer
        assert re.findall(r"\d{3,}", text) == [answer, answer]
        assert text.endswith(f"The secret number is {answer}")
        assert 100 * text.index(answer) / len(text) == pytest.approx(cell.depth, abs=12)
    assert len({haystacks.answer(index) for index in range(6)}) == 6


def test_a_cell_passes_when_every_token_is_the_likeliest(run_options, tmp_path):
    """A model that has learnt some of the haystacks by heart."""
    rows = rows_of(haystacks_of(run_options))
    learning = {"cutoff_len": 400, "learning_rate": 1e-2, "max_steps": 60, "per_device_train_batch_size": 3}
    run_ranks(1, lambda: llamafactory_sp.train(run_options | learning, train_dataset=rows[:3]))
    options = run_options | {"model_name_or_path": run_options["output_dir"], "sequence_parallel_size": 2}
    of_training = {"dataset": "unread", "label_smoothing_factor": 0.1, "train_from_scratch": True}
    before = set(Path(options["output_dir"]).iterdir())
    results = needle(tmp_path, options | of_training, ranks=4)
    assert_scores_are_stocks(results, load_stock(options["output_dir"]), rows)
    cells = [(cell["length"], cell["depth"], cell["passed"], cell["score"]) for cell in results["cells"]]
    assert cells[:4] == [(200, 0, True, 1), (200, 50, False, 0.5), (200, 100, False, 0), (333, 0, False, 0)]
    assert {path.name for path in set(Path(options["output_dir"]).iterdir()) - before} == {"needle.json", "needle.png"}


@pytest.mark.parametrize("engine", ["zero3", *map(swept, ["ddp", "zero2", "fsdp2"])])
def test_an_adapter_is_scored_under_the_configs_engine(run_options, tmp_path, engine):
    adapter = save_adapter(run_options["model_name_or_path"], tmp_path / "adapter")
    options = run_options | {"finetuning_type": "lora", "sequence_parallel_size": 2, "stage": "dpo"} | ENGINES[engine]
    results = needle(tmp_path, options, f"adapter_name_or_path={adapter}", ranks=2)
    model = load_with_adapter(options["model_name_or_path"], adapter)
    assert_scores_are_stocks(results, model, rows_of(haystacks_of(run_options)))


def test_a_short_file_is_repeated_as_the_haystack(run_options, tmp_path):
    (tmp_path / "book.txt").write_text("Ebb und Flut, früh und spät.\n", "utf-8-sig")
    sample = haystacks_of(run_options, file=tmp_path / "book.txt")[6]
    text = AutoTokenizer.from_pretrained(run_options["model_name_or_path"]).decode(sample.input_ids)
    assert text.count("Ebb und Flut, früh und spät.") >= 5


def test_the_default_lengths():
    assert default_lengths(131072) == [131072, 65536, 32768, 16384, 8192, 4096]
    assert default_lengths(600) == [600, 300]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lengths", "64"], "A length of 64 leaves no room for text"),
        (["--lengths", "100000000"], "A length of 100,000,000 is more than the limit of 16,777,216 tokens"),
        (["--depths", "101"], "depths=101 must be at most 100"),
        (["--depths", "[]"], "--depths is empty"),
        (["--lengths", "1k,2k"], "lengths must be a list of whole numbers"),
        (["--haystack", "absent.txt"], "absent.txt: No such file"),
        (["--json", "."], ". cannot be written"),
    ],
)
def test_mistakes_are_found_before_the_weights_load(run_options, tiny_model, tmp_path, capfd, flags, message):
    needle(tmp_path, run_options | {"model_name_or_path": tiny_model(weights=False)}, *flags, status=2)
    assert message in capfd.readouterr().err


def test_a_length_that_cannot_fit_is_refused_before_its_text_is_built(run_options, monkeypatch, capfd):
    monkeypatch.setattr(hardware, "host_bytes", lambda: 2**30)
    monkeypatch.setattr(scoring, "Haystacks", None)
    assert main(["needle", *(f"{name}={value}" for name, value in run_options.items()), "--lengths", "16000000"]) == 2
    assert "A length of 16,000,000 cannot fit" in capfd.readouterr().err


@pytest.mark.sweep
def test_haystacks_of_uneven_lengths_are_scored_apart_on_several_groups(run_options, tmp_path):
    """A balanced step would split the long haystack over both ranks, beside the short one."""
    grid = Grid([200, 500], [50], 1)
    (tmp_path / "config.json").write_text(json.dumps(run_options))
    command = ["needle", str(tmp_path / "config.json"), "--lengths", "200,500", "--depths", "50", "trials=1"]
    assert run_ranks(2, lambda: main(command)) == [0, 0]
    results = json.loads(Path(run_options["output_dir"], "needle.json").read_text())
    rows = rows_of(haystacks_of(run_options, grid))
    assert_scores_are_stocks(results, load_stock(run_options["model_name_or_path"]), rows)
