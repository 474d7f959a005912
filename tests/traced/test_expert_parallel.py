"""Expert parallelism and hybrid sharding on the traced card."""

import pytest

from benchmarks import expert_parallel as benchmark
from llamafactory_sp.devices.hardware import CARDS, Cluster
from llamafactory_sp.tools.plan import job_of
from llamafactory_sp.training.estimate.durations import exchanged_bytes
from llamafactory_sp.training.estimate.engines import engine_model
from llamafactory_sp.training.options import parse_options
from tests.support.traced import save_model, text_rows
from tests.support.traced.checks import assert_fit_for_a_gpu, assert_peak_is_planned, trace_two_steps

EXCHANGE = "engines/expert_exchange.py"
SMALL_HEAD = {"vocab_size": 4096}  # so that two layers hold the peak, and send most of the bytes


@pytest.mark.sweep
def test_each_layer_waits_once_and_multiplies_in_bfloat16(tmp_path):
    options = {"model_name_or_path": save_model(tmp_path, "qwen3_moe", **SMALL_HEAD), "finetuning_type": "full"}
    options |= {"fsdp": True, "expert_parallel_size": 4}
    options, run = trace_two_steps(tmp_path, options, text_rows([8 * 4096, 8 * 8192]), 8, self_checks=False)
    assert_fit_for_a_gpu(run, may_wait=(EXCHANGE,))
    assert [sum(wait.is_in_layer for wait in step.waits) for step in run.steps] == [2, 2]
    assert_peak_is_planned(options, run, 8)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({"finetuning_type": "full", "expert_parallel_size": 2, "dp_replicate_size": 2}, 2048),
        ({"finetuning_type": "lora", "lora_dropout": 0.1, "expert_parallel_size": 8}, 16384),
        ({"finetuning_type": "lora"}, 1024),
    ],
    ids=["in replicas", "lora", "gathering"],
)
def test_the_peak_and_the_bytes_are_planned(tmp_path, settings, tokens):
    options = {"model_name_or_path": save_model(tmp_path, "qwen3_moe", **SMALL_HEAD), "fsdp": True}
    options |= {"sequence_parallel_size": 1} | settings
    options, run = trace_two_steps(tmp_path, options, text_rows([tokens] * 16), 8, self_checks=False)
    assert_peak_is_planned(options, run, 8)

    job = job_of(parse_options(options), Cluster(card=CARDS["h100"], ranks=8))
    traffic = engine_model(job).traffic()
    exchanged = sum(exchanged_bytes(job, layer, tokens, is_whole=False) for layer in job.model.layers)
    planned = traffic.overlapped + traffic.for_experts + traffic.between_replicas
    planned += (1 - 1 / job.expert_parallel_size) * exchanged
    assert planned == pytest.approx(run.steps[-1].sent_bytes, rel=0.03)


def test_the_benchmark_extends_its_counts_and_reports_what_it_misses():
    def counts(layers, sent_in_layer, in_float32=0):
        return benchmark.Counts(1e9 * (7 + sent_in_layer * layers), 2**30 * layers, 1, 0, 5, 100, in_float32)

    shallow, deep = (counts(depth, sent_in_layer=4) for depth in benchmark.LORA_DEPTHS)
    by_setup = dict.fromkeys([benchmark.GATHERING, benchmark.STOCK], counts(94, sent_in_layer=10))
    by_setup[benchmark.PARALLEL] = benchmark.extended(shallow, deep, 94)
    comparison = benchmark.Comparison(benchmark.CASES["235b-32k"], by_setup)
    assert "| Expert parallelism | 383 | 94.0 | 1.00 | 0.00 | 100% |" in comparison.lines()
    (failure,) = comparison.failures()
    assert "0.40 of gathering's bytes" in failure

    by_setup[benchmark.PARALLEL] = counts(94, sent_in_layer=3, in_float32=1)
    (failure,) = comparison.failures()
    assert "float32" in failure
