"""Kills, signals, full disks and bad losses, and resuming after them."""

import json
import os
import re
import resource
import shutil
import signal
import time
from datetime import date
from pathlib import Path

import pytest
import torch

import llamafactory_sp
from llamafactory_sp.data.batching.loader import ShardDataset
from llamafactory_sp.errors import RankError, Stopped
from llamafactory_sp.training import run
from llamafactory_sp.training.checkpoints import identity, resuming, sealing
from llamafactory_sp.training.loop import Loop
from llamafactory_sp.training.options import parse_options
from llamafactory_sp.training.setup.layout import Layout
from tests.support.engines import ENGINES
from tests.support.failures import at_step, before_call, checkpoints, die
from tests.support.models import token_rows
from tests.support.ranks import RankDied, join_cpu_world, run_ranks, this_rank
from tests.support.sweep import swept
from tests.support.training import logged, train_on_ranks

ROWS = token_rows(*((10 + 7 * number, 5) for number in range(7)))
SCHEDULE = {"max_steps": 6, "save_strategy": "steps", "save_steps": 2, "logging_steps": 3, "learning_rate": 0.01}
_curves = {}


@pytest.fixture
def options(run_options):
    return (
        run_options | SCHEDULE | {"sequence_parallel_size": 2, "gradient_accumulation_steps": 2, "save_total_limit": 1}
    )


def uninterrupted(options, tmp_path):
    key = repr(options | {"output_dir": None})
    if key not in _curves:
        options = options | {"output_dir": tmp_path / "uninterrupted"}
        train_on_ranks(2, options, train_dataset=ROWS)
        _curves[key] = logged(options, "loss")
    return _curves[key]


MOMENTS = {
    "in a step": (Loop, "compute_loss", at_step(4)),
    "between a save's files": (
        torch,
        "save",
        lambda content, path, *rest: "checkpoint-4" in str(path) and "optim" in str(path),
    ),
    "before sealing": (sealing, "seal", lambda path, record: path.name == "checkpoint-4"),
    "while rotating": (shutil, "rmtree", lambda path, *rest: ".deleting" in str(path) and Path(path).exists()),
}


@pytest.mark.parametrize(
    ("engine", "moment"),
    [
        *(("ddp", moment) for moment in MOMENTS),
        swept("zero3", "between a save's files"),
        swept("fsdp2", "before sealing"),
    ],
)
def test_the_same_command_after_a_kill_gives_the_uninterrupted_curve(options, tmp_path, monkeypatch, engine, moment):
    options |= ENGINES[engine]
    owner, name, when = MOMENTS[moment]
    with monkeypatch.context() as patch:
        before_call(patch, owner, name, die, when)
        with pytest.raises(RankDied):
            train_on_ranks(2, options, train_dataset=ROWS)
    before_call(monkeypatch, Loop, "compute_loss", die, at_step(1))  # it must not start again
    train_on_ranks(2, options, train_dataset=ROWS)
    monkeypatch.undo()
    assert logged(options, "loss") == pytest.approx(uninterrupted(options, tmp_path), rel=1e-6)
    assert [path.name for path in Path(options["output_dir"]).glob("*checkpoint*")] == ["checkpoint-6"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_one_rank_saves_on_all(options, tmp_path, monkeypatch, number):
    def one_rank():
        before_call(monkeypatch, Loop, "compute_loss", lambda: os.kill(os.getpid(), number), at_step(3))
        with pytest.raises(Stopped) as stop:
            llamafactory_sp.train(options, train_dataset=ROWS)
        return stop.value.code

    assert run_ranks(2, one_rank) == [128 + number] * 2
    assert checkpoints(options) == ["checkpoint-3"]
    train_on_ranks(2, options, train_dataset=ROWS)
    assert logged(options, "loss") == uninterrupted(options, tmp_path)


def test_a_rank_that_is_stuck_ends_once_another_has_failed(options, monkeypatch):
    def one_rank():
        before_call(monkeypatch, Loop, "compute_loss", lambda: time.sleep(100), at_step(2, rank=0))
        before_call(monkeypatch, Loop, "compute_loss", lambda: 1 / 0, at_step(2, rank=1))
        with pytest.raises(ZeroDivisionError):
            llamafactory_sp.train(options, train_dataset=ROWS)

    with pytest.raises(RankDied, match="rank 0"):
        run_ranks(2, one_rank, timeout=60)


@pytest.mark.parametrize("limit", [20_000, 180_000], ids=["in the weights", "in the optimizer"])
def test_a_full_disk_leaves_the_earlier_checkpoint(options, tmp_path, monkeypatch, limit):
    def one_rank():
        def fill_disk():
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

        before_call(monkeypatch, Loop, "compute_loss", fill_disk, at_step(3, rank=0))
        with pytest.raises(
            llamafactory_sp.UserError, match=r"checkpoint-4 .* disk is full.* resumes from checkpoint-2"
        ):
            llamafactory_sp.train(options | {"sequence_parallel_size": 1}, train_dataset=ROWS)

    run_ranks(1, one_rank)
    assert checkpoints(options) == ["checkpoint-2"]
    train_on_ranks(2, options, train_dataset=ROWS)
    assert logged(options, "loss") == pytest.approx(uninterrupted(options, tmp_path), rel=1e-5)


def test_a_non_finite_loss_names_its_rows_and_saves_nothing(options, monkeypatch):
    run_model = Layout.run_model

    def overflow_on_token_one(layout, model, shard):
        return run_model(layout, model, shard) * (torch.nan if (shard.input_ids == 1).any() else 1)

    monkeypatch.setattr(Layout, "run_model", overflow_on_token_one)
    options |= {"disable_shuffling": True}

    def one_rank():
        with pytest.raises(llamafactory_sp.UserError, match=r"nan at step 4, on train_dataset row 8\. "):
            llamafactory_sp.train(options, train_dataset=[*ROWS, {"input_ids": [5, 1, 7, 9]}])

    run_ranks(2, one_rank)
    assert checkpoints(options) == ["checkpoint-2"]
    assert not Path(options["output_dir"], "model.safetensors").exists()


def test_weights_that_overflow_are_not_saved(run_options):
    options = run_options | SCHEDULE | {"save_steps": 1, "optim": "sgd", "learning_rate": 3e38, "max_grad_norm": 0}
    with pytest.raises(llamafactory_sp.UserError, match="weights are not finite after step 1"):
        llamafactory_sp.train(options | {"weight_decay": 10}, train_dataset=token_rows((9, 1)))
    assert checkpoints(options) == []


def stop_after_step_two(options, ranks=2):
    train_on_ranks(ranks, options | {"save_total_limit": None}, train_dataset=ROWS)
    for later in checkpoints(options)[1:]:
        shutil.rmtree(Path(options["output_dir"], later))
    return logged(options, "loss")


@pytest.mark.parametrize(
    ("settings", "ranks", "size"),
    [
        ({}, 1, 1),
        swept({}, 4, 4),
        swept({"finetuning_type": "lora"}, 4, 2),
        (ENGINES["zero2"], 2, 1),
        swept(ENGINES["zero3"] | {"finetuning_type": "lora"}, 2, 1),
        swept(ENGINES["fsdp2"] | {"finetuning_type": "lora"}, 2, 1),
    ],
    ids=["1 rank", "4 ranks", "lora", "zero2", "zero3 lora", "fsdp2 lora"],
)
def test_resuming_under_another_layout(options, settings, ranks, size):
    options |= settings
    expected = stop_after_step_two(options)
    layout = {"sequence_parallel_size": size, "gradient_accumulation_steps": 2 * size // ranks}
    train_on_ranks(ranks, options | layout, train_dataset=ROWS)
    assert logged(options, "loss") == pytest.approx(expected, rel=1e-5)


def test_what_cannot_be_resumed_is_refused_with_the_way_out(options):
    options |= {"sequence_parallel_size": 1}
    stop_after_step_two(options, ranks=1)
    record = Path(options["output_dir"], "checkpoint-2", "llamafactory_sp.json")
    saved = json.loads(record.read_text())
    assert (saved["format_version"], saved["run"]["data"]) == (3, "69f0c7eaa88ada1501fb182bc67ce57e")

    def refused(message, rows=ROWS, **settings):
        with pytest.raises(llamafactory_sp.UserError, match=f"(?s){message}.*overwrite_output_dir"):
            llamafactory_sp.train(options | settings, train_dataset=rows)

    refused("data has changed", [*ROWS[:-1], ROWS[-1] | {"input_ids": [9, *ROWS[-1]["input_ids"][1:]]}])
    refused("took 2 packs a step, and this run takes 3", gradient_accumulation_steps=3)
    refused("order of seed 42, and now of seed 1", seed=1)
    refused("learning_rate is 0.01, and this run's is 0.02", learning_rate=0.02)
    refused("rope_scaling is unset, and this run's is yarn", rope_scaling="yarn")
    refused("rope_theta is unset, and this run's is 500", rope_theta=500)
    refused("finetuning_type is full", finetuning_type="lora")
    record.write_text(json.dumps(saved | {"run": saved["run"] | {"engine": "ZeRO-2"}}))
    refused("engine is ZeRO-2")
    record.unlink()
    refused("not written by llamafactory-sp")
    assert checkpoints(options) == ["checkpoint-2"]


def test_a_run_keeps_its_first_day_and_gives_each_notice_once(run_options, monkeypatch, caplog):
    options, days, describe, prepare = run_options | SCHEDULE, [], run.describe_model, run.prepare_data

    def with_notice(*args):
        description = describe(*args)
        return description._replace(tokenisation=description.tokenisation._replace(notices=["It differs."]))

    def train_on(day, **settings):
        today = staticmethod(lambda: date(2030, 1, day))
        monkeypatch.setattr(identity, "date", type("Calendar", (date,), {"today": today}))
        llamafactory_sp.train(options | settings, train_dataset=ROWS)

    monkeypatch.setattr(run, "describe_model", with_notice)
    monkeypatch.setattr(
        run, "prepare_data", lambda *args, **more: days.append(args[1].day.day) or prepare(*args, **more)
    )
    train_on(1, max_steps=1)
    assert caplog.text.count("It differs.") == 1
    train_on(2, max_steps=2)
    train_on(3, max_steps=3)
    train_on(4, max_steps=1, overwrite_output_dir=True)
    assert days == [1, 1, 1, 4]


def test_an_evaluation_that_cannot_be_loaded_saves_its_step_first(run_options, monkeypatch):
    load = ShardDataset.__getitem__
    unreadable = llamafactory_sp.UserError("a.jpg cannot be read")
    monkeypatch.setattr(
        ShardDataset, "__getitem__", lambda *args: unreadable if args[0].split == "eval" else load(*args)
    )
    options = run_options | {"eval_strategy": "steps", "eval_steps": 3}
    with pytest.raises(llamafactory_sp.UserError, match=r"(?s)a.jpg.*resumes from checkpoint-3"):
        llamafactory_sp.train(options, train_dataset=ROWS, eval_dataset=ROWS)
    assert Path(options["output_dir"], "checkpoint-3", "llamafactory_sp.json").exists()


def test_rotation_keeps_the_best_and_the_last(options):
    options |= {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "learning_rate": 0.05}
    metrics = train_on_ranks(2, options, train_dataset=ROWS, eval_dataset=[{"input_ids": [1, 2] * 9}])
    losses = logged(options, "eval_loss")
    assert min(losses) < losses[-1]
    assert checkpoints(options) == [f"checkpoint-{2 + 2 * losses.index(min(losses))}", "checkpoint-6"]
    assert metrics["eval_loss"] == min(losses)


@pytest.mark.parametrize("engine", ["ddp", swept("zero2"), swept("zero3")])
def test_two_machines_without_a_shared_folder_resume_from_what_both_have(options, tmp_path, engine):
    options |= ENGINES[engine]

    def one_machine():
        own = {name: tmp_path / f"machine-{this_rank()}" / name for name in ("output_dir", "cache_dir")}
        llamafactory_sp.train(options | own | {"save_total_limit": None}, train_dataset=ROWS)

    run_ranks(2, one_machine, ranks_per_machine=1)
    shutil.rmtree(tmp_path / "machine-1" / "output_dir" / "checkpoint-6")
    run_ranks(2, one_machine, ranks_per_machine=1)
    curve = logged({"output_dir": tmp_path / "machine-0" / "output_dir"}, "loss")
    assert curve == pytest.approx(uninterrupted(options, tmp_path), rel=1e-6)
    assert (tmp_path / "machine-1" / "output_dir" / "checkpoint-6" / "llamafactory_sp.json").exists()


def test_a_machine_that_lost_its_only_checkpoint_does_not_restart_the_run(options, tmp_path):
    def one_machine():
        llamafactory_sp.train(options | {"output_dir": tmp_path / f"machine-{this_rank()}"}, train_dataset=ROWS)

    def refused():
        with pytest.raises(llamafactory_sp.UserError, match="not on every machine"):
            one_machine()

    run_ranks(2, one_machine, ranks_per_machine=1)
    shutil.rmtree(tmp_path / "machine-1")
    run_ranks(2, refused, ranks_per_machine=1)
    assert checkpoints({"output_dir": tmp_path / "machine-0"}) == ["checkpoint-6"]


def test_weights_missing_on_one_machine_do_not_hang_zero3(options, tiny_model):
    def one_machine():
        own = {"model_name_or_path": tiny_model(weights=False)} if this_rank() else {}
        try:
            llamafactory_sp.train(options | ENGINES["zero3"] | own, train_dataset=ROWS)
        except RankError as error:
            pytest.fail(str(error))

    tiny_model(weights=False)
    with pytest.raises(pytest.fail.Exception, match=r"The weights of .* could not be loaded"):
        run_ranks(2, one_machine, timeout=60)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({}, "The same command resumes"),
        ({"overwrite_output_dir": True}, "The same command without overwrite_output_dir resumes"),
        ({"resume_from_checkpoint": "out/checkpoint-1"}, "The same command without resume_from_checkpoint resumes"),
        ({"save_only_model": True}, "Under save_only_model, checkpoint-2 cannot be resumed"),
    ],
)
def test_the_way_on_fits_the_options(settings, advice):
    assert resuming.resume_hint(parse_options(settings), "checkpoint-2").startswith(advice)


def test_running_out_of_memory_gives_the_tokens_and_the_remedies_in_order(run_options, monkeypatch):
    before_call(monkeypatch, Loop, "compute_loss", lambda: torch.empty(2**50), lambda *_: True)
    options = run_options | {"per_device_train_batch_size": 2, "cutoff_len": 512}
    with pytest.raises(RankError) as failure:
        llamafactory_sp.train(options, train_dataset=token_rows((500, 5), (300, 5)))
    assert re.sub(r"[\d.]+ GiB", "N GiB", str(failure.value)).splitlines() == [
        "Rank 0 ran out of memory while it held 800 tokens. Try, in this order:",
        "  1. per_device_train_batch_size: 1 with gradient_accumulation_steps: 2 (N GiB)",
        "  2. keep_attention_results: false (N GiB)",
        "  3. finetuning_type: lora (N GiB)",
        "  4. more ranks, or a cutoff_len below 512",
        "The figures are estimated peaks, each after the steps before it. Now it is N GiB.",
    ]


@pytest.mark.parametrize(("nccl", "gloo"), [("lo", "lo"), ("=lo", "lo"), ("absent", None)])
def test_gloo_follows_the_interface_that_was_chosen_for_nccl(monkeypatch, nccl, gloo):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", nccl)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    assert run_ranks(1, lambda: join_cpu_world() and os.environ.get("GLOO_SOCKET_IFNAME")) == [gloo]
