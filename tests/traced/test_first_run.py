"""What a run on a card decides about its memory, and what it reports."""

import io
import json
import logging
import re
from contextlib import redirect_stdout

import pytest

from tests.support.traced import Run, on_the_card, save_model, text_rows
from tests.support.traced.cuda import join_ranks
from tests.support.traced.runs import DEFAULTS, steps_of_trainer
from tests.support.traced.server import TraceFailed

GIB = 2**30
USABLE_SHARE = 0.9


def train_on(card, changes_to_card, options, rows, ranks):
    """Runs on the traced card, as `trace` does. But the card is changed first, and what cannot fit is refused."""
    import torch

    import llamafactory_sp
    from llamafactory_sp.training.checkpoints.saving import Checkpointer
    from llamafactory_sp.training.estimate import fitting

    vars(torch.cuda.get_device_properties(0)).update(changes_to_card)
    fitting.FAR_OVER = 1.1
    Checkpointer.save_model = lambda *_, **__: None
    if ranks > 1:
        join_ranks(ranks)
    log = io.StringIO()
    logging.getLogger("llamafactory_sp").addHandler(logging.StreamHandler(log))
    with redirect_stdout(log), steps_of_trainer(card, saves=True) as steps:
        llamafactory_sp.train(DEFAULTS | options, train_dataset=rows)
    return Run(steps[0], steps[1:], log.getvalue())


def run_with(tmp_path, options, lengths, *, ranks=1, layers=2, **changes_to_card):
    model = save_model(tmp_path / "model", "qwen3", num_hidden_layers=layers)
    basis = {"model_name_or_path": model, "output_dir": str(tmp_path / "out"), "cutoff_len": max(lengths)}
    return on_the_card(train_on, changes_to_card, basis | options, text_rows(lengths), ranks, timeout=900)


def saver_lines(run):
    return [line for line in run.log.splitlines() if line.startswith("Memory: ")]


@pytest.mark.sweep
def test_savers_come_on_where_the_user_has_set_none_and_make_the_run_fit(tmp_path):
    card_bytes = 10 * GIB
    chosen = run_with(tmp_path, {"activation_budget_gib": 0}, [32768], total_memory=card_bytes)
    (line,) = saver_lines(chosen)
    assert "tiled_mlp: true" in line
    assert chosen.steps[0].peak_bytes < USABLE_SHARE * card_bytes

    settings = {"tiled_mlp": False, "use_unsloth_gc": False, "keep_attention_results": True}
    settings |= {"activation_budget_gib": 0, "overwrite_output_dir": True}
    own = run_with(tmp_path, settings, [32768], total_memory=card_bytes)
    assert saver_lines(own) == []
    assert own.steps[0].peak_bytes > USABLE_SHARE * card_bytes


@pytest.mark.sweep
def test_qwen3_8b_fits_8_cards_at_768k_tokens_by_default(tmp_path):
    options = {"finetuning_type": "full", "fsdp": True, "sequence_parallel_size": 8}
    run = run_with(tmp_path, options, [768 * 1024] * 3, ranks=8, layers=36)
    assert len(saver_lines(run)) == 1
    assert max(step.peak_bytes for step in run.steps[:2]) < USABLE_SHARE * 79.2 * GIB
    assert run.steps[2].peak_bytes < 77.2 * GIB  # with the budget, beside what CUDA and NCCL take


def test_what_cannot_fit_is_refused_with_a_layout_that_does(tmp_path):
    options = {"finetuning_type": "full", "sequence_parallel_size": 8}
    with pytest.raises(TraceFailed, match=r"This run cannot fit.*\n.*should fit.*\n(  .*\n)*  (fsdp|deepspeed): "):
        run_with(tmp_path, options, [8192], ranks=8, total_memory=12 * GIB)


def test_the_log_and_the_summary_of_a_first_run(tmp_path):
    tokens = 8192
    run = run_with(tmp_path, {"finetuning_type": "full"}, [tokens] * 4)
    printed = [line for line in run.log.splitlines() if line.startswith("step ")]
    written = [json.loads(line) for line in (tmp_path / "out/trainer_log.jsonl").read_text().splitlines()][:4]
    assert all({"mfu", "peak_memory_mib"} <= line.keys() for line in written)
    assert len(printed) == 4
    for shown, line in zip(printed, written, strict=True):
        assert f"mfu {line['mfu']:5.1%}  peak {line['peak_memory_mib'] / 1024:5.1f} GiB" in shown

    # The usual formula: 6 operations for each weight and token, and 12 for each pair in each layer's width.
    weights = 2 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288) + 151936 * 4096
    flops_per_token = 6 * weights + 12 * 2 * 4096 * tokens / 2
    for line in written:
        assert line["mfu"] == pytest.approx(flops_per_token * line["tokens_per_second"] / 989e12, rel=2e-3, abs=1e-4)

    peak, estimate = map(float, re.search(r"first 2 steps: ([\d.]+) GiB.*: ([\d.]+) GiB", run.log).groups())
    assert peak == pytest.approx(max(step.peak_bytes for step in run.steps[:2]) / GIB, abs=0.06)
    assert estimate == pytest.approx(peak, rel=0.05)
    seconds, estimate = map(float, re.search(r"last 1 step: ([\d.]+) s.*: ([\d.]+) s", run.log).groups())
    assert seconds == pytest.approx(tokens / written[-1]["tokens_per_second"], abs=0.01)
    assert estimate == pytest.approx(run.steps[-1].roofline_seconds, rel=0.15)


@pytest.mark.sweep
def test_a_card_of_unknown_speed_gets_no_utilisation(tmp_path):
    run = run_with(tmp_path, {}, [1024] * 4, name="NVIDIA Z9")
    assert "tokens/s" in run.log
    assert "mfu" not in run.log
    assert "Time a step" not in run.log
