"""Recurrent layers at real widths on the traced card, beyond what test_families.py asks of every family."""

from importlib.util import find_spec

import pytest
import torch

from llamafactory_sp.attention.recurrent.convolution import fla_convolution
from llamafactory_sp.attention.recurrent.delta_rule import DeltaInputs, fla_delta_rule
from llamafactory_sp.attention.recurrent.mamba2 import MambaInputs, fla_mamba2, mamba_ssm_mamba2
from llamafactory_sp.attention.recurrent.shard import RecurrentKernels, ShardRecurrence
from llamafactory_sp.models.checks.stock_kernels import stock_without_libraries
from tests.support.attention import make_plan
from tests.support.sweep import swept
from tests.support.traced import mamba_ssm_double, on_the_card, runs, save_model, text_rows
from tests.support.traced.checks import assert_fit_for_a_gpu, assert_peak_is_planned, trace_two_steps
from tests.support.traced.shapes import decoder_config

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="this build of torch has no Triton")

TOKENS = 16384
"""On each rank."""
# The samples' lengths, and the ranks.
LAYOUTS = {"whole": ([TOKENS], 1), "packed": ([9000, 5001, 2383], 1), "split": ([8 * TOKENS], 8)}
LAYOUTS["split and whole"] = ([7 * TOKENS] + [TOKENS // 8] * 8, 8)


def exchange_with_equals(rows, sent, received):
    """An all-to-all in which the other ranks send what this one does."""
    return rows[torch.arange(sum(received), device=rows.device) % len(rows)]


def trace_mixing(card, kind, layout, scale=1):
    """Return the forward and backward pass at the sizes of Qwen3.5-9B or Granite 4 Small, and the output's bytes."""
    lengths, ranks = LAYOUTS[layout]
    plan = make_plan([scale * length for length in lengths], ranks)
    tokens = len(plan.token_indices()[0])
    kernels = RecurrentKernels(
        fla_convolution, fla_delta_rule, fla_mamba2 if kind == "fla mamba2" else mamba_ssm_mamba2
    )

    def tensor(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="cuda", requires_grad=True)

    with card:
        recurrence = ShardRecurrence(plan, 0, exchange_with_equals, kernels, torch.device("cuda", 0))
        if kind == "convolution":
            inputs = [tensor(tokens, 4096), tensor(4096, 4)]
            (output,) = recurrence.convolve(inputs[:1], inputs[1], None, silu=True)
        elif kind == "delta rule":
            heads = [tensor(tokens, count, 128) for count in (16, 16, 32)]
            inputs = DeltaInputs(*heads, tensor(tokens, 32), tensor(tokens, 32, dtype=torch.float32))
            output = recurrence.delta_rule(inputs)
        else:
            heads = [tensor(tokens, 1, 128), tensor(tokens, 1, 128), tensor(tokens, 128, 64)]
            inputs = MambaInputs(*heads, *(tensor(rows, 128, dtype=torch.float32) for rows in (tokens, 1, 1)))
            output = recurrence.mamba2(inputs)
        torch.autograd.grad(output, inputs, torch.empty_like(output))
    return card.next_step(), output.nbytes


@pytest.mark.parametrize("layout", [swept("whole"), swept("packed"), swept("split"), "split and whole"])
@pytest.mark.parametrize("kind", ["convolution", "delta rule", "mamba2", "fla mamba2"])
def test_mixing_is_fit_for_a_gpu(kind, layout):
    step, _ = on_the_card(trace_mixing, kind, layout)
    longer, _ = on_the_card(trace_mixing, kind, layout, 4)
    assert len(longer.kernels) == len(step.kernels)
    assert sum(kernel.compute_seconds for kernel in step.kernels if kernel.is_float32) < 0.02 * step.roofline_seconds
    # That kernel of the library takes no tile indices. It uploads its own, once for all layers of a micro-batch.
    assert len(step.waits) == (kind == "fla mamba2"), step.waits


@pytest.mark.parametrize(
    ("kind", "layout", "most_passes"),
    [
        ("convolution", "packed", 0.5),
        ("convolution", "split", 0.5),
        ("delta rule", "packed", 3.5),  # the library sums the gradients of shared queries and keys in torch
        ("delta rule", "split", 31),
        swept("mamba2", "packed", 0.1),
        swept("mamba2", "split", 36),
    ],
)
def test_little_is_copied_around_the_libraries_kernels(kind, layout, most_passes):
    """A pass reads or writes as many bytes as the output has."""
    step, output_bytes = on_the_card(trace_mixing, kind, layout)
    by_torch = [kernel for kernel in step.kernels if hasattr(torch.ops.aten, kernel.name)]
    assert sum(kernel.bytes for kernel in by_torch) / output_bytes < most_passes, step.report()


def train_without_mamba_ssm(card, options, rows, ranks):
    mamba_ssm_double.uninstall()
    return runs._train(card, runs.DEFAULTS | options, rows, ranks, False)


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["granitemoehybrid", "nemotron_h"])
def test_mamba2_is_fit_for_a_gpu_in_the_default_installation(tmp_path, family):
    options = {"model_name_or_path": save_model(tmp_path, family), "output_dir": str(tmp_path / "out")}
    options |= {"finetuning_type": "full", "fsdp": True, "sequence_parallel_size": 8, "cutoff_len": 8 * TOKENS}
    run = on_the_card(train_without_mamba_ssm, options, text_rows([4 * TOKENS, 8 * TOKENS]), 8)
    assert "Mamba-2's scan by flash-linear-attention" in run.log
    assert_fit_for_a_gpu(run, may_wait=("utils/index.py",))
    assert [sum(wait.place.startswith("utils/index.py") for wait in step.waits) for step in run.steps] == [1, 1]


def trajectory_rows(turns, first_token):
    """Each turn adds 500 tokens to the history, and has an answer of 300 that later turns do not see."""
    history, *answers = (row["input_ids"] for row in text_rows([2000 + 500 * turns] + [300] * turns))
    history[0] = first_token
    return [{"input_ids": history[: 2000 + 500 * turn] + answer} for turn, answer in enumerate(answers)]


@pytest.mark.sweep
def test_a_tree_is_fit_for_a_gpu(tmp_path):
    options = {"model_name_or_path": save_model(tmp_path, "qwen3_5_text"), "finetuning_type": "lora"}
    options |= {"group_by_prefix": True, "cutoff_len": 36000}  # a pack holds one trajectory
    rows = trajectory_rows(32, first_token=3) + trajectory_rows(32, first_token=4)
    options, run = trace_two_steps(tmp_path, options, rows, ranks=1, self_checks=False)
    assert any("recurrent/forest_scan.py" in kernel.place for kernel in run.steps[0].kernels)
    assert_fit_for_a_gpu(run)
    assert_peak_is_planned(options, run, ranks=1)


def stock_kernels(card):
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

    with card:
        layer = Qwen3_5GatedDeltaNet(decoder_config("qwen3_5_text", hidden_size=64), 0).to("cuda")
        hidden = torch.empty(1, 64, 64, device="cuda")
        layer(hidden)
        by_default = card.next_step()
        with stock_without_libraries():
            layer(hidden)
    return [{kernel.name for kernel in step.kernels} for step in (by_default, card.next_step())]


def test_stock_transformers_can_be_kept_from_the_libraries():
    by_default, without_libraries = on_the_card(stock_kernels)
    assert any("delta_rule" in name for name in by_default)
    assert not any("delta_rule" in name for name in without_libraries)
