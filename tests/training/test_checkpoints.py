"""Checkpoints: whole or refused, written in parts, and resumed on any number of ranks."""

import errno
import json
import multiprocessing
import os
import resource
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import llamafactory_sp
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import Stopped
from llamafactory_sp.training import building
from llamafactory_sp.training.checkpoints import weights_out
from llamafactory_sp.training.checkpoints.lock import holding_folder
from llamafactory_sp.training.checkpoints.output_folder import hide_from_hub
from llamafactory_sp.training.checkpoints.saving import Checkpointer
from llamafactory_sp.training.checkpoints.writing import WriteFailure, writing_together
from llamafactory_sp.training.loop import Loop
from tests.support.engines import AT_SCALE, ENGINES, ROOT
from tests.support.failures import at_step, before_call, checkpoints, die
from tests.support.models import token_rows
from tests.support.ranks import TIMEOUT, run_ranks, this_rank
from tests.support.sweep import swept
from tests.support.training import load_stock, logged, stock_loss, train_on_ranks

ROWS = token_rows(*((10 + 3 * number, 5) for number in range(7)))
HELD_OUT = [{"input_ids": [1, 2] * 9}]
LORA = {"finetuning_type": "lora"}


@pytest.fixture
def options(run_options):
    schedule = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "learning_rate": 0.01}
    return run_options | schedule | {"weight_decay": 0.1}


def train(options, **settings):
    return llamafactory_sp.train(options | settings, train_dataset=ROWS)


def saved_weights(folder):
    return {name: one for path in Path(folder).glob("*.safetensors") for name, one in load_file(path).items()}


def forbid_starting_again(monkeypatch):
    before_call(monkeypatch, Loop, "compute_loss", die, at_step(1, rank=0))


def test_a_damaged_checkpoint_is_refused_by_name_and_otherwise_passed_over(options, caplog):
    train(options)
    folder = Path(options["output_dir"])
    expected, newest = saved_weights(folder), folder / "checkpoint-4"
    files = [path for path in newest.iterdir() if path.name != "llamafactory_sp.json"]
    sizes = json.loads((newest / "llamafactory_sp.json").read_text())["files"]
    assert sizes == {path.name: path.stat().st_size for path in files}

    for name, size, fault in (
        ("optimizer.pt", None, "is missing"),
        ("scheduler.pt", None, "is missing"),
        ("model.safetensors", 100, f"has 100 of its {sizes['model.safetensors']:,} bytes"),
        ("trainer_state.json", 100, "has 100 of its"),
        ("llamafactory_sp.json", 100, "is cut short"),
    ):
        content = (newest / name).read_bytes()
        (newest / name).write_bytes(content[:size]) if size else (newest / name).unlink()
        with pytest.raises(llamafactory_sp.UserError, match=f"{name} {fault}.* name another checkpoint"):
            train(options, resume_from_checkpoint=str(newest))
        (newest / name).write_bytes(content)

    os.truncate(newest / "optimizer.pt", 100)
    train(options)
    assert "optimizer.pt has 100 of its" in caplog.text
    assert "goes back to checkpoint-2" in caplog.text
    torch.testing.assert_close(saved_weights(folder), expected, rtol=0, atol=0)
    assert (folder / "previous-run-1" / "checkpoint-4" / "model.safetensors").exists()

    (newest / "llamafactory_sp.json").unlink()
    train(options)
    assert "checkpoint-4 has no llamafactory_sp.json" in caplog.text
    torch.testing.assert_close(saved_weights(folder), expected, rtol=0, atol=0)

    for name in checkpoints(options):
        (folder / name / "scheduler.pt").unlink()
    with pytest.raises(llamafactory_sp.UserError, match=r"(?s)checkpoint-4 .*checkpoint-2 .*No checkpoint is whole"):
        train(options)


@pytest.mark.sweep
@pytest.mark.parametrize(("engine", "file"), [("zero3", "*/zero*rank_1*optim*"), ("fsdp2", "shards/__1_0.distcp")])
def test_a_cut_shard_sends_every_rank_back(options, monkeypatch, engine, file):
    options |= ENGINES[engine]
    train_on_ranks(2, options, train_dataset=ROWS)
    expected, (shard,) = saved_weights(options["output_dir"]), Path(options["output_dir"], "checkpoint-4").glob(file)
    os.truncate(shard, 100)
    forbid_starting_again(monkeypatch)
    train_on_ranks(2, options, train_dataset=ROWS)
    assert shard.stat().st_size > 100
    torch.testing.assert_close(saved_weights(options["output_dir"]), expected, rtol=0, atol=0)


def test_a_resume_notices_other_optimizer_arguments(options):
    train(options := options | {"optim": "sgd", "optim_args": "momentum=0.9"})
    with pytest.raises(llamafactory_sp.UserError, match=r"Its optim_args is momentum=0\.9"):
        train(options, optim_args="momentum=0.1")


def test_another_runs_checkpoint_does_not_overwrite_a_finished_model(options, tmp_path):
    checkpoint = tmp_path / "other" / "checkpoint-4"
    shutil.copytree(ROOT / "tests/release/a945005/full/checkpoint-4", checkpoint)
    shutil.copytree(options["model_name_or_path"], options["output_dir"])
    with pytest.raises(llamafactory_sp.UserError, match=r"holds a finished model.*overwrite_output_dir"):
        train(options, resume_from_checkpoint=str(checkpoint))


def test_earlier_runs_and_skipped_rows_are_hidden_from_the_hub(tmp_path):
    (tmp_path / ".gitignore").write_text("notes.txt")
    for _ in range(2):
        hide_from_hub(tmp_path)
    assert (tmp_path / ".gitignore").read_text() == "notes.txt\nprevious-run-*/\nskipped_samples.jsonl\n"


def test_a_failed_final_save_leaves_the_earlier_model_as_it_was(options, monkeypatch):
    def fill_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def model_files():
        return [Path(options["output_dir"], name).read_bytes() for name in ("config.json", "model.safetensors")]

    train(options, save_strategy="no")
    before = model_files()
    monkeypatch.setattr(weights_out, "write_file", fill_disk)
    with pytest.raises(llamafactory_sp.UserError, match="No space left"):
        train(options, save_strategy="no", overwrite_output_dir=True, rope_theta=5e6)
    assert model_files() == before


def test_a_longer_run_takes_its_own_schedule_and_cadence(options):
    train(options, max_steps=2)
    train(options, max_steps=4)
    assert logged(options, "learning_rate") == pytest.approx([0.01, 0.005, 0.005, 0.0025])
    train(options, max_steps=9, save_steps=3, logging_steps=3)
    assert checkpoints(options) == [f"checkpoint-{step}" for step in (2, 4, 6, 9)]
    assert logged(options, "learning_rate")[4:] == pytest.approx([0.01 * 4 / 9, 0.01 / 9])


@pytest.mark.sweep
@pytest.mark.parametrize("engine", ["zero2", "zero3", "fsdp2"])
def test_a_longer_run_takes_its_own_schedule_under_every_engine(options, engine):
    for steps in (2, 4):
        train_on_ranks(2, options | ENGINES[engine] | {"max_steps": steps}, train_dataset=ROWS)
    assert logged(options, "learning_rate") == pytest.approx([0.01, 0.005, 0.005, 0.0025])


def test_a_run_that_was_killed_before_its_last_deletion_still_keeps_to_the_limit(options):
    train(options)
    assert checkpoints(options) == ["checkpoint-2", "checkpoint-4"]  # as such a kill leaves them
    train(options, save_total_limit=1)
    assert checkpoints(options) == ["checkpoint-4"]


def test_a_second_job_is_refused_and_a_killed_one_blocks_nothing(options):
    folder, context = Path(options["output_dir"]), multiprocessing.get_context("fork")
    is_holding, (workers, sender) = context.Event(), context.Pipe(duplex=False)

    def first_job():
        with holding_folder(folder, World()):
            if worker := os.fork():  # like a loader's, which outlives a kill
                sender.send(worker)
                is_holding.set()
            time.sleep(TIMEOUT)
        os._exit(0)

    (job := context.Process(target=first_job)).start()
    assert is_holding.wait(TIMEOUT)
    try:
        with pytest.raises(llamafactory_sp.UserError, match=rf"Another job \(process {job.pid} on .* Choose another"):
            train(options, overwrite_output_dir=True)
        job.kill()
        job.join()
        (folder / ".tmp0L86p1").touch()  # as from a kill in the final save
        train(options, max_steps=1)
    finally:
        job.kill()
        os.kill(workers.recv(), signal.SIGKILL)
    assert not list(folder.glob("[._]*"))


@pytest.mark.parametrize(
    ("engine", "rank", "limit"),
    [
        ("fsdp2", 1, 9_000),
        *(swept(engine, 1, 9_000) for engine in ("ddp", "zero2", "zero3")),
        *(swept(engine, 0, limit) for engine in ("zero2", "zero3", "fsdp2") for limit in (9_000, 140_000)),
    ],
)
def test_a_full_disk_on_one_rank_gives_all_the_same_line(options, monkeypatch, engine, rank, limit):
    def one_rank():
        def fill_disk():
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

        before_call(monkeypatch, Loop, "compute_loss", fill_disk, at_step(3, rank))
        with pytest.raises(llamafactory_sp.UserError) as failure:
            train(options | ENGINES[engine])
        return str(failure.value)

    (message,) = set(run_ranks(2, one_rank))
    assert "checkpoint-4 could not be written: the disk is full" in message
    assert message.endswith("The same command resumes from checkpoint-2.")
    assert "\n" not in message
    assert checkpoints(options) == ["checkpoint-2"]


@pytest.mark.parametrize("save", [torch.save, save_file], ids=["torch", "safetensors"])
def test_a_full_disk_is_known_wherever_it_cuts_a_file(tmp_path, save):
    def one_rank():
        for limit in range(0, 40_000, 97):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            with pytest.raises(WriteFailure, match="the disk is full"), writing_together(tmp_path, World()):
                save({str(size): torch.ones(size) for size in (3, 300, 10_000)}, tmp_path / "file")

    run_ranks(1, one_rank)


@pytest.mark.parametrize(
    ("engine", "settings", "before", "after"),
    [
        pytest.param("zero3", {}, 2, 1, marks=pytest.mark.on_gpus_too),
        swept("fsdp2", {}, 2, 3),
        swept("fsdp2", LORA, 3, 2),
        swept("fsdp2", {"finetuning_type": "freeze", "freeze_trainable_layers": 1}, 2, 1),
        swept("zero1", {}, 2, 3),
        swept("zero2", {}, 3, 2),
        swept("zero2", LORA, 1, 2),
        swept("zero2_offload", {}, 2, 1),
        swept("zero3", {}, 2, 3),
        swept("zero3", LORA, 3, 2),
        swept("zero3", {"finetuning_type": "freeze", "freeze_trainable_layers": 1}, 1, 2),
        swept("zero3_offload", {}, 2, 1),
    ],
)
def test_a_run_resumes_on_another_number_of_ranks(options, tiny_model, monkeypatch, engine, settings, before, after):
    options |= ENGINES[engine] | settings | {"model_name_or_path": tiny_model(tie_word_embeddings=True)}
    train_on_ranks(before, options | {"sequence_parallel_size": before}, train_dataset=ROWS)
    folder = Path(options["output_dir"])
    losses, weights = logged(options, "loss"), saved_weights(folder)
    shutil.rmtree(folder / "checkpoint-4")
    forbid_starting_again(monkeypatch)
    train_on_ranks(after, options | {"sequence_parallel_size": after}, train_dataset=ROWS)
    assert logged(options, "loss") == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(saved_weights(folder), weights, rtol=0, atol=1e-4)  # a hundredth of a step
    assert not list(folder.glob("[._]*"))


@pytest.mark.sweep
@pytest.mark.parametrize("engine", ["zero1", "zero2", "zero3"])
def test_float32_master_weights_and_moments_survive_a_conversion(options, engine):
    """Under bf16 another layout rounds differently, so the state itself is compared, by DeepSpeed's own reader."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    def state_at_the_end(ranks):
        def read(checkpointer, *args, **settings):
            prepared = checkpointer._prepared
            if engine == "zero2":  # which links weights to their moments before the second group has any
                prepared.wrapped.optimizer._hp_optimizer_states_linked = False
                prepared.wrapped.optimizer._lazy_init_hp_params_optimizer_state()
            for name, weight in prepared.model.named_parameters():
                moments = (safe_get_full_optimizer_state(weight, key) for key in ("exp_avg", "exp_avg_sq"))
                state[name] = safe_get_full_fp32_param(weight), *moments

        state = {}
        Checkpointer.save_model = read
        train(options | ENGINES[engine], bf16=True, max_steps=2, sequence_parallel_size=ranks)
        return state

    before, after = (run_ranks(ranks, partial(state_at_the_end, ranks))[0] for ranks in (2, 3))
    assert len(before) == 21
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.sweep
def test_fsdp2_resumes_a_weight_that_never_gets_a_gradient(options, monkeypatch):
    def with_idle_weight(*args, **settings):
        model = assemble(*args, **settings)
        model.model.layers[0].idle = torch.nn.Linear(4, 4)
        return model

    assemble = building.assemble_model
    monkeypatch.setattr(building, "assemble_model", with_idle_weight)
    train_on_ranks(2, options | ENGINES["fsdp2"], train_dataset=ROWS)
    expected = saved_weights(options["output_dir"])
    shutil.rmtree(Path(options["output_dir"], "checkpoint-4"))
    forbid_starting_again(monkeypatch)
    train_on_ranks(2, options | ENGINES["fsdp2"], train_dataset=ROWS)
    torch.testing.assert_close(saved_weights(options["output_dir"]), expected, rtol=0, atol=0)


@pytest.mark.sweep
def test_zero_refuses_another_number_of_ranks_where_deepspeed_cannot_convert(options):
    options |= ENGINES["zero2"] | {"optim": "rmsprop", "max_steps": 2}
    train_on_ranks(2, options | {"sequence_parallel_size": 2}, train_dataset=ROWS)

    def refused():
        with pytest.raises(llamafactory_sp.UserError, match=r"for 2 ranks\. DeepSpeed converts the state of Adam"):
            train(options)

    run_ranks(1, refused)


@pytest.mark.parametrize(
    ("engine", "family", "machines"),
    [
        pytest.param("fsdp2", "mixtral", 1, marks=pytest.mark.on_gpus_too),
        *(swept(engine, "mixtral", 1) for engine in ("ddp", "zero3")),
        *(swept(engine, "qwen2_vl", 1) for engine in AT_SCALE),
        swept("zero3", "llama", 2),
    ],
)
def test_weights_in_parts_have_stock_names_and_the_values_of_one_file(
    options, tiny_model, tmp_path, monkeypatch, engine, family, machines
):
    monkeypatch.setattr(weights_out, "PART_BYTES", range(1, 40_000))
    options |= AT_SCALE[engine] | {"model_name_or_path": tiny_model(family), "max_steps": 1}

    def one_rank():
        train(options, output_dir=tmp_path / str(this_rank() % machines))

    run_ranks(2, one_rank, ranks_per_machine=2 // machines)
    for folder in (tmp_path / str(machine) for machine in range(machines)):
        assert len(list(folder.glob("checkpoint-1/model-*.safetensors"))) > 2
        whole = load_file(folder / "model.safetensors")
        assert whole.keys() == saved_weights(options["model_name_or_path"]).keys()
        torch.testing.assert_close(saved_weights(folder / "checkpoint-1"), whole, rtol=0, atol=0)
        loaded = [load_stock(one).state_dict() for one in (folder / "checkpoint-1", folder)]
        torch.testing.assert_close(*loaded, rtol=0, atol=0)


def test_a_large_model_resumes_from_parts_and_ends_in_parts(options, monkeypatch):
    train(options)
    expected = load_stock(options["output_dir"]).state_dict()
    monkeypatch.setattr(weights_out, "PART_BYTES", range(1, 40_000))
    monkeypatch.setattr(weights_out, "ONE_FILE_BYTES", 40_000)
    train(options, overwrite_output_dir=True)
    shutil.rmtree(Path(options["output_dir"], "checkpoint-4"))
    train(options)
    assert not list(Path(options["output_dir"]).glob("checkpoint-2/model.safetensors"))
    assert not Path(options["output_dir"], "model.safetensors").exists()
    torch.testing.assert_close(load_stock(options["output_dir"]).state_dict(), expected, rtol=0, atol=0)


@pytest.fixture
def choosing(options):
    """The highest loss counts as the best, so that an early step wins."""
    choice = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    return options | choice | {"eval_strategy": "steps", "eval_steps": 1, "learning_rate": 0.05, "save_steps": 4}


def test_a_stop_in_the_best_step_does_not_lose_it(choosing, tmp_path, monkeypatch):
    def choose(**settings):
        return llamafactory_sp.train(choosing | settings, train_dataset=ROWS, eval_dataset=HELD_OUT)

    unbroken = {"output_dir": tmp_path / "unbroken"}
    choose(**unbroken)
    losses = logged(unbroken, "eval_loss")
    best = losses.index(max(losses)) + 1
    assert best < len(losses) == 4
    stop, is_best = lambda: signal.raise_signal(signal.SIGTERM), lambda one, *_: one.state.global_step == best - 1
    before_call(monkeypatch, Loop, "compute_loss", stop, is_best)
    with pytest.raises(Stopped):
        choose()
    assert choose()["eval_loss"] == max(losses)
    assert logged(choosing, "eval_loss") == losses
    assert stock_loss(load_stock(choosing["output_dir"]), HELD_OUT).item() == pytest.approx(max(losses), rel=1e-5)


def test_the_best_is_chosen_anew_under_another_metric(choosing):
    datasets = {"train_dataset": HELD_OUT, "eval_dataset": HELD_OUT}
    choosing |= {"learning_rate": 0.004}
    llamafactory_sp.train(choosing | {"max_steps": 1}, **datasets)
    choosing |= {"metric_for_best_model": "accuracy", "compute_accuracy": True}  # which never reaches that loss
    metrics = llamafactory_sp.train(choosing, **datasets)
    accuracies = logged(choosing, "eval_accuracy")
    assert len(accuracies) == 4  # the first step competes too
    assert metrics["eval_accuracy"] == max(accuracies) > accuracies[0]
    assert stock_loss(load_stock(choosing["output_dir"]), HELD_OUT).item() == pytest.approx(metrics["eval_loss"])


@pytest.mark.sweep
def test_the_best_is_chosen_anew_on_another_evaluation_set(choosing):
    choosing |= {"early_stopping_steps": 2, "max_steps": 2}
    earlier = llamafactory_sp.train(choosing, train_dataset=ROWS, eval_dataset=HELD_OUT)["eval_loss"]
    metrics = llamafactory_sp.train(choosing | {"max_steps": 3}, train_dataset=ROWS, eval_dataset=ROWS)
    later = logged(choosing, "eval_loss")[2:]
    assert len(later) == 2
    assert metrics["eval_loss"] == max(later) < earlier
    assert stock_loss(load_stock(choosing["output_dir"]), ROWS).item() == pytest.approx(max(later))


@pytest.mark.sweep
def test_the_best_survives_a_move_of_the_output_folder(choosing, tmp_path):
    best = llamafactory_sp.train(choosing, train_dataset=ROWS, eval_dataset=HELD_OUT)["eval_loss"]
    choosing["output_dir"] = Path(choosing["output_dir"]).rename(tmp_path / "moved")
    assert llamafactory_sp.train(choosing, train_dataset=ROWS, eval_dataset=HELD_OUT)["eval_loss"] == best
    assert stock_loss(load_stock(choosing["output_dir"]), HELD_OUT).item() == pytest.approx(best)


@pytest.mark.sweep
def test_a_finished_run_is_evaluated_again_on_another_set(options):
    llamafactory_sp.train(options, train_dataset=ROWS, eval_dataset=HELD_OUT)
    options |= {"eval_strategy": "steps", "eval_steps": 3, "max_steps": 6}
    llamafactory_sp.train(options, train_dataset=ROWS, eval_dataset=HELD_OUT)
    loss = llamafactory_sp.train(options | {"eval_strategy": "no"}, train_dataset=ROWS, eval_dataset=ROWS)["eval_loss"]
    assert loss == pytest.approx(stock_loss(load_stock(options["output_dir"]), ROWS).item())


@pytest.mark.parametrize(
    ("engine", "settings"),
    [
        ("fsdp2", {"save_only_model": True}),
        *(swept(engine, {"save_only_model": True}) for engine in ("ddp", "zero2", "zero3")),
        swept("zero3", LORA),
        *(swept(engine, LORA | {"add_tokens": "<a>"}) for engine in AT_SCALE),
    ],
)
def test_the_best_weights_come_back_under_every_engine(choosing, engine, settings):
    choosing |= (ENGINES | AT_SCALE)[engine] | settings | {"sequence_parallel_size": 2}
    metrics = train_on_ranks(2, choosing, train_dataset=ROWS, eval_dataset=HELD_OUT)
    losses, folder = logged(choosing, "eval_loss"), Path(choosing["output_dir"])
    assert metrics["eval_loss"] == max(losses) > losses[-1]
    best = folder / f"checkpoint-{losses.index(max(losses)) + 1}"
    torch.testing.assert_close(saved_weights(folder), saved_weights(best), rtol=0, atol=0)
