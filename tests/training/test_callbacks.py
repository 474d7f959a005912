"""The user's callbacks, the log lines, and the uploads to the hub."""

import json
import re
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_callback import ExportableState

import llamafactory_sp
from llamafactory_sp.training.checkpoints import hub
from llamafactory_sp.training.setup import check_arguments
from tests.support.failures import checkpoints
from tests.support.models import token_rows
from tests.support.ranks import run_ranks
from tests.support.sweep import swept
from tests.support.training import load_stock, logged

ROWS = token_rows(*((10 + 7 * number, 5) for number in range(4)))
HELD_OUT = [{"input_ids": [1, 2] * 9, "labels": [1, 2] * 9}]


def event_recorder(events):
    def noting(name):
        return lambda self, args, state, control, **_: events.append((name, state.global_step, state.epoch))

    names = [name for name in vars(TrainerCallback) if name.startswith("on_")]
    return type("Recorder", (TrainerCallback,), {name: noting(name) for name in names})()


def test_a_callback_gets_the_events_that_the_stock_trainer_sends(run_options, tmp_path):
    schedule = {"max_steps": 3, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 1, "logging_steps": 2}
    schedule |= {"eval_strategy": "epoch", "eval_on_start": True, "save_strategy": "steps", "save_steps": 2}
    ours, stock = [], []
    callbacks = [event_recorder(ours)]
    llamafactory_sp.train(run_options | schedule, train_dataset=ROWS, eval_dataset=HELD_OUT, callbacks=callbacks)

    arguments = TrainingArguments(str(tmp_path / "stock"), use_cpu=True, disable_tqdm=True, **schedule)
    model = load_stock(run_options["model_name_or_path"])
    Trainer(model, arguments, None, HELD_OUT * 4, HELD_OUT, callbacks=[event_recorder(stock)]).train()
    assert ours == stock


class FirstRankDecides(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero:
            control.should_evaluate = state.global_step == 1
            control.should_save = state.global_step == 2
            control.should_training_stop = state.global_step == 3


def test_what_a_callback_asks_for_on_one_rank_happens_on_all(run_options):
    options = run_options | {"max_steps": 9, "sequence_parallel_size": 2, "do_eval": True}
    data = {"train_dataset": ROWS, "eval_dataset": HELD_OUT}
    run_ranks(2, lambda: llamafactory_sp.train(options, **data, callbacks=[FirstRankDecides()]))
    history = json.loads(Path(options["output_dir"], "trainer_state.json").read_text())["log_history"]
    assert [entry["step"] for entry in history if "eval_loss" in entry] == [1]
    assert checkpoints(options) == ["checkpoint-2"]
    assert len(logged(options, "loss")) == 3


class Counter(TrainerCallback, ExportableState):
    steps = 0

    def on_step_end(self, *args, **_):
        self.steps += 1

    def state(self):
        return {"args": {}, "attributes": {"steps": self.steps}}


def test_a_resumed_callback_has_its_saved_state(run_options):
    for total in (1, 3):
        counter = Counter()
        options = run_options | {"max_steps": total, "save_strategy": "steps"}
        llamafactory_sp.train(options, train_dataset=ROWS, callbacks=[counter])
        assert counter.steps == total


@pytest.mark.parametrize("callbacks", [Counter(), [print]], ids=["no list", "no callback"])
def test_what_is_no_list_of_callbacks_is_refused(run_options, callbacks):
    with pytest.raises(llamafactory_sp.UserError, match="TrainerCallback"):
        llamafactory_sp.train(run_options, train_dataset=ROWS, callbacks=callbacks)


def test_the_log_lines_show_the_logged_figures_in_aligned_columns(run_options, capsys):
    options = run_options | {"max_steps": 10}
    llamafactory_sp.train(options, train_dataset=ROWS)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("step ")]
    pattern = r"step +(\d+)/10  loss +(\S+)  grad norm +\S+  lr (\S+) +\S+ tokens/s  peak +\S+ GiB +\d+:\d\d:\d\d left"
    steps, losses, rates = zip(*(map(float, re.fullmatch(pattern, line).groups()) for line in lines), strict=True)
    assert steps == tuple(range(1, 11))
    assert losses == pytest.approx(logged(options, "loss"), abs=1e-4)
    assert rates == pytest.approx(logged(options, "learning_rate"), rel=1e-2)
    assert len({(line.index("loss"), line.index("tokens/s"), len(line)) for line in lines}) == 1


@pytest.fixture
def uploads(monkeypatch):
    """Stands in for the hub. Each entry has an upload's place in the repository, and the files that were there."""
    seen = []

    class Api:
        def __init__(self, token):
            assert token == "made-up"

        def create_repo(self, name, **_):
            return SimpleNamespace(repo_id=f"someone/{name}")

        def upload_folder(self, *, repo_id, folder_path, path_in_repo, **_):
            seen.append((path_in_repo, {path.name for path in folder_path.iterdir()}))

        def run_as_future(self, function, *arguments):
            future = Future()
            future.set_result(function(*arguments))
            return future

    monkeypatch.setattr(hub, "HfApi", Api)
    monkeypatch.setattr(check_arguments, "create_repo", lambda *_, **__: None)
    return seen


@pytest.mark.parametrize(
    ("strategy", "method", "places"),
    [
        ("checkpoint", "lora", [None, "last-checkpoint", None]),
        swept("all_checkpoints", "full", [None, "checkpoint-1", None]),
        swept("every_save", "full", [None, None]),
        swept("end", "full", [None]),
    ],
)
def test_each_hub_strategy_uploads_its_files(run_options, uploads, strategy, method, places):
    options = run_options | {"max_steps": 1, "save_strategy": "steps", "finetuning_type": method}
    options |= {"push_to_hub": True, "hub_token": "made-up", "hub_strategy": strategy}
    llamafactory_sp.train(options, train_dataset=ROWS)
    assert [place for place, _ in uploads] == places
    weights = "adapter_model.safetensors" if method == "lora" else "model.safetensors"
    for place, files in uploads:
        assert {weights, "tokenizer.json"} <= files
        assert ("llamafactory_sp.json" in files) == (place is not None)  # an uploaded checkpoint can be resumed
    assert "learning_rate: 5e-05" in Path(options["output_dir"], "README.md").read_text()
