"""What the step owes to a run on GPUs, as far as the CPU can show it, and the figures that sum a run up."""

import gc
import json
import math
import weakref
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, AutocastKwargs
from transformers import TrainerCallback

import llamafactory_sp
from llamafactory_sp.attention.relay import RingBuffers
from llamafactory_sp.training.engines import engine
from tests.support.engines import AT_SCALE
from tests.support.models import token_rows
from tests.support.ranks import run_ranks, this_rank
from tests.support.training import PLAIN_SGD, load_stock, logged, stock_loss, stock_sgd_losses, train_on_ranks

ROWS = token_rows((121, 9), (90, 2))


def test_the_rings_buffers_are_freed_with_each_backward_pass(run_options, monkeypatch):
    alive = weakref.WeakSet()
    counts = []
    pair = RingBuffers.pair

    def noting_pair(buffers, *arguments):
        alive.add(buffers)
        return pair(buffers, *arguments)

    class Counting(TrainerCallback):
        def on_step_begin(self, *args, **_):
            gc.collect()
            gc.disable()  # a device's memory cannot wait for the collector

        def on_substep_end(self, *args, **_):
            counts.append(len(alive))

        on_pre_optimizer_step = on_substep_end

    def one_rank():
        llamafactory_sp.train(options, train_dataset=ROWS, callbacks=[Counting()])
        return counts

    monkeypatch.setattr(RingBuffers, "pair", noting_pair)
    options = run_options | {"sequence_parallel_size": 2, "sequence_parallel_split": "all"}
    options |= {"gradient_accumulation_steps": 2}
    assert run_ranks(2, one_rank) == [[0, 0], [0, 0]]


def test_a_step_that_overflows_moves_neither_the_weights_nor_the_schedule(run_options, monkeypatch):
    """fp16's scaler runs on float32 here. Its first scale overflows, and its second is saved and resumed."""
    make_accelerator = engine.make_accelerator

    def with_scaler(arguments):
        accelerator = make_accelerator(arguments)
        accelerator.native_amp = True
        accelerator.autocast_handler = AutocastKwargs(enabled=False)
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-117)
        return accelerator

    monkeypatch.setattr(engine, "make_accelerator", with_scaler)
    monkeypatch.setattr(Accelerator, "mixed_precision", "fp16")
    rows = token_rows((9, 8))
    options = run_options | PLAIN_SGD | {"learning_rate": 0.1, "lr_scheduler_type": "constant_with_warmup"}
    options |= {"warmup_steps": 1, "save_strategy": "steps"}
    for total in (2, 4):
        llamafactory_sp.train(options | {"max_steps": total}, train_dataset=rows)

    before, after = stock_sgd_losses(load_stock(options["model_name_or_path"]), [rows, rows], 0.1)
    assert [math.isfinite(norm) for norm in logged(options, "grad_norm")] == [False, True, True, True]
    assert logged(options, "learning_rate") == [0, 0, 0.1, 0.1]
    assert logged(options, "loss") == pytest.approx([before, before, before, after], rel=1e-4)
    assert torch.load(Path(options["output_dir"], "checkpoint-4", "scaler.pt"))["scale"] == 2**10


def test_one_rank_alone_may_have_callbacks(run_options):
    class Stopping(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = True

    def one_rank():
        callbacks = [Stopping()] if this_rank() == 0 else []
        llamafactory_sp.train(options, train_dataset=ROWS, callbacks=callbacks)

    options = run_options | {"max_steps": 3, "sequence_parallel_size": 2}
    run_ranks(2, one_rank)
    assert len(logged(options, "loss")) == 1


def test_the_totals_count_all_ranks_and_sharded_weights_without_a_log_line(run_options):
    options = run_options | AT_SCALE["zero3"] | {"logging_steps": 5, "include_num_input_tokens_seen": "all"}
    metrics = train_on_ranks(2, options, train_dataset=ROWS)
    stock = load_stock(options["model_name_or_path"])
    assert metrics["train_loss"] == pytest.approx(stock_loss(stock, ROWS).item(), rel=1e-5)
    assert metrics["total_flos"] == 6 * metrics["num_input_tokens_seen"] * stock.num_parameters(exclude_embeddings=True)
    state = json.loads(Path(options["output_dir"], "trainer_state.json").read_text())
    assert "TrainerControl" in state["stateful_callbacks"]


def test_a_run_that_only_evaluates_reports_the_trainers_figures(run_options):
    metrics = llamafactory_sp.train(run_options | {"do_train": False, "do_eval": True}, eval_dataset=ROWS)
    timings = {"eval_runtime", "eval_samples_per_second", "eval_steps_per_second", "eval_model_preparation_time"}
    assert metrics.keys() == {"epoch", "eval_loss", *timings}
