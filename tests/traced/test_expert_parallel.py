"""Expert parallelism on the traced card."""

import pytest

from tests.support.traced import save_model, text_rows
from tests.support.traced.checks import assert_fit_for_a_gpu, trace_two_steps

EXCHANGE = "engines/expert_exchange.py"


@pytest.mark.sweep
def test_each_layer_waits_once_and_multiplies_in_bfloat16(tmp_path):
    options = {"model_name_or_path": save_model(tmp_path, "qwen3_moe"), "finetuning_type": "full", "fsdp": True}
    options["expert_parallel_size"] = 4
    _, run = trace_two_steps(tmp_path, options, text_rows([8 * 4096, 8 * 8192]), 8, self_checks=False)
    assert_fit_for_a_gpu(run, may_wait=(EXCHANGE,))
    assert [sum(wait.is_in_layer for wait in step.waits) for step in run.steps] == [2, 2]
