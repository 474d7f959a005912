"""A small student and a larger teacher on the traced card, and what `plan` says of them."""

import pytest

from llamafactory_sp.devices.hardware import CARDS, Cluster
from llamafactory_sp.tools.plan import Estimate, job_of
from llamafactory_sp.training.estimate.engines import engine_model
from llamafactory_sp.training.estimate.flops import teacher_flops
from llamafactory_sp.training.estimate.memory import Memory
from llamafactory_sp.training.estimate.speed import seconds_per_step
from llamafactory_sp.training.options import parse_options
from tests.support.engines import ENGINES
from tests.support.traced import save_model, text_rows
from tests.support.traced.checks import assert_fit_for_a_gpu, assert_peak_is_planned, trace_two_steps

QWEN3_SMALL = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16}
QWEN_72B = {"hidden_size": 8192, "intermediate_size": 29568, "num_attention_heads": 64, "num_key_value_heads": 8}


def models(folder, **teacher):
    return {
        "model_name_or_path": save_model(folder / "student", "qwen3", **QWEN3_SMALL),
        "teacher_model": save_model(folder / "teacher", "qwen2", vocab_size=152064, **QWEN_72B, **teacher),
    }


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({"finetuning_type": "lora", "tiled_mlp": True, "sequence_parallel_mode": "ulysses"}, 32768),
        ({"finetuning_type": "full", "fsdp": True, "distill_beta": 0.5}, 32768),
        ({"finetuning_type": "lora"} | ENGINES["zero3"], 4096),
    ],
    ids=["tiles under ulysses", "fsdp2", "zero3"],
)
def test_a_step_is_fit_for_a_gpu_and_its_peak_is_planned(tmp_path, settings, tokens):
    rows = text_rows([2 * tokens, 4 * tokens])
    options, run = trace_two_steps(tmp_path, models(tmp_path) | settings, rows, 2, self_checks="fsdp" in settings)
    assert_fit_for_a_gpu(run, has_tiles="tiled_mlp" in settings)
    assert "fused _compare_in_place" in {kernel.name for kernel in run.steps[-1].kernels}
    assert_peak_is_planned(options, run, 2)


def test_plan_counts_the_teachers_weights_traffic_and_time(tmp_path):
    options = models(tmp_path, num_hidden_layers=8) | {"bf16": True, "cutoff_len": 32768, "fsdp": True}
    options |= {"per_device_train_batch_size": 1, "activation_budget_gib": 0}
    cluster = Cluster(card=CARDS["h100"], ranks=4)
    job = job_of(parse_options(options), cluster)
    alone = job_of(parse_options(options | {"teacher_model": None}), cluster)
    weights = 2 * 152064 * 8192 + 8 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 29568)
    assert job.teacher.weights.total == pytest.approx(weights, rel=1e-3)
    held, without = (Memory(one).moments["the optimizer's step"].total for one in (job, alone))
    assert held - without == pytest.approx(2 * weights / 4, rel=1e-3)
    assert engine_model(job.teacher_job).frozen_traffic().overlapped == pytest.approx(2 * weights * 3 / 4, rel=1e-3)

    flops = 2 * 32768 * (weights - 152064 * 8192) + 8 * 2 * 32768**2 * 8192
    assert teacher_flops(job.teacher, job.workload.fullest(job.batching)) == pytest.approx(flops, rel=1e-3)
    added_seconds = seconds_per_step(Memory(job)) - seconds_per_step(Memory(alone))
    assert 0.5 < flops / added_seconds / job.peak_flops(cluster.card) < 0.7
    assert any(line.startswith("Its teacher") for line in Estimate.of(job).lines())

    quantised = job_of(parse_options(options | {"teacher_quantization_bit": 8}), cluster)
    assert Memory(quantised).teacher.on_card.total == pytest.approx(weights + 2 * 152064 * 8192, rel=1e-3)
