"""`make test-gpu`: the real CUDA kernels under multi-rank schedules on one GPU, and NCCL where there are two."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from llamafactory_sp.attention.kernels.cuda import FlashAttnKernel, TorchFlashKernel
from llamafactory_sp.attention.kernels.tiled import TiledKernel
from tests.support.attention import make_plan, random_problem, relative_errors, ring_in_process, textbook
from tests.support.data import json_lines
from tests.support.models import token_rows
from tests.support.ranks import free_port
from tests.support.training import ONE_REVEALING_STEP, assert_step_matches_stock

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU; run `make test-gpu` on one")
needs_flash_attn = pytest.mark.skipif(not find_spec("flash_attn"), reason="needs flash-attn")
needs_liger = pytest.mark.skipif(not find_spec("liger_kernel"), reason="needs liger-kernel")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

ROWS = token_rows((120, 40), (64, 4), (9, 9), (1, 1), (37, 20))


@pytest.mark.parametrize("kernel", [TorchFlashKernel, pytest.param(FlashAttnKernel, marks=needs_flash_attn)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [2, 4, 8])
def test_flash_kernels_err_no_more_in_a_ring(kernel, dtype, size):
    for lengths, split_all in (([2048], False), ([1500, 1, 333, 40, 41, 7], False), ([700, 1, 3, 65], True)):
        problem = random_problem(lengths, heads=8, width=64).to("cuda", dtype)
        expected = textbook(problem, lengths)
        alone = relative_errors(ring_in_process(problem, make_plan(lengths, 1), kernel()), expected)
        ring = relative_errors(ring_in_process(problem, make_plan(lengths, size, split_all), kernel()), expected)
        assert max(alone) < 2 * torch.finfo(dtype).eps
        assert all(error <= 2 * baseline for error, baseline in zip(ring, alone, strict=True))


@pytest.mark.parametrize(
    ("kernel", "softcap"), [(TorchFlashKernel, None), pytest.param(FlashAttnKernel, 2.0, marks=needs_flash_attn)]
)
@pytest.mark.parametrize("size", [1, 4])
def test_windows_and_branches_on_flash_kernels(kernel, softcap, size):
    lengths, branches = [1500, 333, 7], [(200, 300), (), ()]
    problem = random_problem(lengths, heads=8, width=64).to("cuda", torch.bfloat16)
    results = ring_in_process(problem, make_plan(lengths, size, branches=branches), kernel(), 128, softcap)
    assert max(relative_errors(results, textbook(problem, lengths, 128, branches, softcap))) < 0.02


@pytest.mark.parametrize("size", [2, 4, 8])
def test_the_tiled_kernel_in_float32(size):
    lengths = [1500, 1, 333]
    problem = random_problem(lengths).to("cuda", torch.float32)
    results = ring_in_process(problem, make_plan(lengths, size), TiledKernel(tile=100))
    assert max(relative_errors(results, textbook(problem, lengths))) < 1e-5


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {}),
        (1, {"bf16": True}),
        (1, {"use_unsloth_gc": True, "tiled_mlp": True}),
        pytest.param(1, {"bf16": True, "enable_liger_kernel": True}, marks=needs_liger),
        pytest.param(2, {}, marks=needs_two_gpus),
        pytest.param(2, {"bf16": True}, marks=needs_two_gpus),
        pytest.param(2, {"bf16": True, "ring_engine": "ring-flash-attn"}, marks=[needs_two_gpus, needs_flash_attn]),
    ],
    ids=str,
)
def test_a_step_over_nccl_matches_stock_transformers(run_options, tmp_path, ranks, settings):
    (tmp_path / "rows.jsonl").write_text(json_lines(ROWS))
    options = run_options | ONE_REVEALING_STEP | settings
    options |= {
        "dataset": str(tmp_path / "rows.jsonl"),
        "sequence_parallel_size": ranks,
        "per_device_train_batch_size": 5,
    }
    (tmp_path / "run.json").write_text(json.dumps(options))
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc_per_node={ranks}",
        f"--master_port={free_port()}",
    ]
    subprocess.run(
        [*launcher, Path(__file__).parents[2] / "src/train.py", tmp_path / "run.json"], check=True, timeout=240
    )
    assert_step_matches_stock(options, ROWS, tolerance=0.05 if "bf16" in settings else 1e-5)
