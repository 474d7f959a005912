"""Whole runs over real gloo processes, against stock transformers run one sample at a time."""

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.models import token_rows
from tests.support.sweep import swept
from tests.support.training import (
    ONE_REVEALING_STEP,
    PLAIN_SGD,
    assert_step_matches_stock,
    load_stock,
    logged,
    stock_loss,
    stock_sgd_losses,
    train_on_ranks,
)

ROWS = token_rows((101, 30), (64, 4), (9, 9), (1, 1), (12, 0), (13, 2), (2, 1), (37, 20), (11, 5))
LAYOUTS = [(1, 1), (2, 2), (3, 3), (4, 4), (4, 2), (2, 1)]


@pytest.fixture
def one_step(run_options):
    return run_options | ONE_REVEALING_STEP | {"per_device_train_batch_size": len(ROWS), "sequence_parallel_size": 2}


@pytest.mark.parametrize(
    ("packing", "batch", "accumulation"), [(True, 1, 3), (False, 3, 4)], ids=["packed", "unpacked"]
)
@pytest.mark.parametrize(("ranks", "size"), LAYOUTS)
def test_every_layout_gives_the_stock_step(one_step, ranks, size, packing, batch, accumulation):
    options = one_step | {
        "sequence_parallel_size": size,
        "packing": packing,
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": accumulation,
    }
    train_on_ranks(ranks, options, train_dataset=ROWS)
    assert_step_matches_stock(options, ROWS)


@pytest.mark.parametrize(
    "settings",
    [
        {"sequence_parallel_split": "all"},
        {"keep_attention_results": False},
        {"disable_gradient_checkpointing": True},
        {"label_smoothing_factor": 0.1},
        {"dataloader_num_workers": 2, "dataloader_persistent_workers": True},
        *({"flash_attn": choice} for choice in ("disabled", "fa3")),
    ],
    ids=str,
)
def test_settings_keep_the_step_exact(one_step, settings):
    train_on_ranks(2, one_step | settings, train_dataset=ROWS)
    assert_step_matches_stock(one_step | settings, ROWS)


@pytest.mark.parametrize("rows", [token_rows((64, 4)), token_rows((1, 1), (2, 1)), token_rows((30, 0))], ids=len)
def test_ranks_without_labels_or_tokens(one_step, rows):
    options = one_step | {"sequence_parallel_size": 4}
    train_on_ranks(4, options, train_dataset=rows)
    assert_step_matches_stock(options, rows)


@pytest.mark.parametrize(("ranks", "size"), [(1, 1), swept(2, 2), (4, 2)])
def test_twenty_steps_follow_the_stock_curve_through_short_last_steps(run_options, ranks, size):
    options = run_options | PLAIN_SGD
    options |= {
        "sequence_parallel_size": size,
        "gradient_accumulation_steps": 2 * size // ranks,
        "learning_rate": 0.05,
        "num_train_epochs": 4,
        "disable_shuffling": True,
    }
    train_on_ranks(ranks, options, train_dataset=ROWS)
    steps = [ROWS[start : start + 2] for start in range(0, len(ROWS), 2)] * 4
    expected = stock_sgd_losses(load_stock(options["model_name_or_path"]), steps, 0.05)
    assert len(expected) == 20
    assert logged(options, "loss") == pytest.approx(expected, rel=1e-5)


def test_a_shuffled_packed_adam_run_has_one_curve_at_both_sizes(run_options):
    curves = []
    for size in (1, 2):
        options = run_options | {
            "sequence_parallel_size": size,
            "packing": True,
            "max_steps": 20,
            "learning_rate": 1e-3,
        }
        train_on_ranks(size, options | {"overwrite_output_dir": True}, train_dataset=ROWS)
        curves.append(logged(options, "loss"))
    assert curves[0][-1] < 0.9 * curves[0][0]
    assert curves[1] == pytest.approx(curves[0], rel=1e-5)


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize(("ranks", "size"), [(1, 1), (4, 2)])
def test_evaluation_counts_every_row_once(run_options, ranks, size, packing):
    options = run_options | {"do_train": False, "do_eval": True, "per_device_eval_batch_size": 1, "packing": packing}
    metrics = train_on_ranks(ranks, options | {"sequence_parallel_size": size}, eval_dataset=ROWS[:5])
    expected = stock_loss(load_stock(options["model_name_or_path"]), ROWS[:5]).item()
    assert metrics["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_pretraining_from_a_text_file_learns_every_token(one_step, tmp_path):
    lines = ["The ferry leaves at nine.", "渡轮九点出发。", "Bring a coat."]
    (tmp_path / "data.txt").write_text("\n".join(lines))
    options = one_step | {"stage": "pt", "template": None, "dataset": tmp_path / "data.txt", "cutoff_len": 24}
    train_on_ranks(2, options)
    tokenizer = AutoTokenizer.from_pretrained(options["model_name_or_path"])
    stream = tokenizer.encode("".join(line + tokenizer.eos_token for line in lines))
    assert_step_matches_stock(options, [{"input_ids": stream[at : at + 24]} for at in range(0, len(stream), 24)])


@pytest.mark.on_gpus_too
@pytest.mark.parametrize("setting", ["bf16", "pure_bf16"])
def test_bfloat16_stays_near_float32(one_step, setting):
    from safetensors.torch import load_file

    options = one_step | {setting: True, "tf32": True}
    train_on_ranks(2, options, train_dataset=ROWS)
    assert_step_matches_stock(options, ROWS, tolerance=0.05)
    assert {weight.dtype for weight in load_file(f"{options['output_dir']}/model.safetensors").values()} == {
        torch.bfloat16
    }
