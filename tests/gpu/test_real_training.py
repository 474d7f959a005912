"""Settings that only act on GPUs, in whole runs over NCCL. Other training tests are marked to run there too."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch

from llamafactory_sp.attention.kernels.selection import BY_OPTION, is_installed
from tests.support.engines import ENGINES
from tests.support.models import token_rows
from tests.support.training import (
    ONE_REVEALING_STEP,
    PLAIN_SGD,
    assert_step_matches_stock,
    load_stock,
    log_of_training,
    logged,
    run_training,
    stock_sgd_losses,
)

pytestmark = [
    pytest.mark.on_gpus_too,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU; run `make test-gpu` on one"),
]
needs_flash_attn = pytest.mark.skipif(not is_installed(BY_OPTION["fa2"].package), reason="needs flash-attn")
needs_liger = pytest.mark.skipif(not find_spec("liger_kernel"), reason="needs liger-kernel")

ROWS = token_rows((120, 40), (64, 4), (9, 9), (1, 1), (37, 20))


def train(options, rows=ROWS):
    log, _ = run_training(2, partial(log_of_training, options | {"sequence_parallel_size": 2}, train_dataset=rows))
    assert "self-check" not in log
    return log


@pytest.mark.parametrize(
    "settings",
    [
        {"use_unsloth_gc": True, "tiled_mlp": True},
        {"bf16": True, "sequence_parallel_mode": "ulysses"},
        pytest.param({"bf16": True, "enable_liger_kernel": True}, marks=needs_liger),
        pytest.param({"bf16": True, "ring_engine": "ring-flash-attn"}, marks=needs_flash_attn),
    ],
    ids=str,
)
def test_a_step_matches_stock_transformers(run_options, settings):
    options = run_options | ONE_REVEALING_STEP | settings | {"per_device_train_batch_size": len(ROWS)}
    train(options)
    assert_step_matches_stock(options, ROWS, tolerance=0.05 if "bf16" in settings else 1e-5)


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_float16_follows_the_stock_curve(run_options, engine):
    options = run_options | PLAIN_SGD | ENGINES[engine] | {"learning_rate": 0.05, "disable_shuffling": True}
    rows = token_rows((120, 100), (110, 100), (100, 100))
    train(options | {"fp16": True}, rows)
    expected = stock_sgd_losses(load_stock(options["model_name_or_path"]), [[row] for row in rows], 0.05)
    assert logged(options, "loss") == pytest.approx(expected, rel=1e-3)


def test_blocks_that_are_large_enough_for_cudnn(run_options):
    options, rows = (
        run_options | ONE_REVEALING_STEP | {"bf16": True, "flash_attn": "sdpa", "cutoff_len": 9000},
        token_rows((8500, 4000)),
    )
    train(options, rows)
    assert_step_matches_stock(options, rows, tolerance=0.05)


@pytest.mark.parametrize("engine", ["ddp", "zero3", "fsdp2"])
def test_the_curve_goes_on_as_stock_once_the_budget_is_found(run_options, engine):
    options = run_options | PLAIN_SGD | ENGINES[engine] | {"learning_rate": 0.05, "disable_shuffling": True}
    assert "Activation budget" in train(options)
    expected = stock_sgd_losses(load_stock(options["model_name_or_path"]), [[row] for row in ROWS], 0.05)
    assert logged(options, "loss") == pytest.approx(expected, rel=1e-5)
