"""What the last layer is spared. The tests against stock transformers show that the step stays the same."""

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from llamafactory_sp.attention.kernels.cpu import CpuFlashKernel
from llamafactory_sp.attention.micro_batch import AttentionSettings, MicroBatchAttention
from llamafactory_sp.data.samples import Sample
from llamafactory_sp.data.shards import ShardBuilder, agree_on_shards
from llamafactory_sp.models.bridge import ShardTask, connect
from llamafactory_sp.sharding.planner import Planner
from llamafactory_sp.sharding.world import Group, World
from tests.support.models import tiny_config, token_rows


@pytest.mark.parametrize(
    ("model_type", "balancing", "queries", "mlp_rows"),
    [("llama", 0.0, 6 + 3, 5 + 2), ("cohere", 0.0, 49, 49), ("qwen3_moe", 0.5, 49, 49)],
    ids=["a tested family", "an untested family", "a loss that reads every token"],
)
def test_the_last_layer_skips_the_prompts_where_nothing_reads_them(
    monkeypatch, model_type, balancing, queries, mlp_rows
):
    model = AutoModelForCausalLM.from_config(tiny_config(model_type))
    connect(model, balancing=balancing)
    causal_rows, rows, forward = [], [], CpuFlashKernel.forward

    def counted(kernel, inputs, blocks, scoring):
        causal_rows.extend([len(inputs.query)] * blocks.causal)
        return forward(kernel, inputs, blocks, scoring)

    monkeypatch.setattr(CpuFlashKernel, "forward", counted)
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda mlp, inputs: rows.append(inputs[0].shape[1]))
    samples = [Sample(*map(np.array, row.values())) for row in token_rows((30, 5), (9, 0), (10, 2))]
    shard = ShardBuilder(planner=Planner(size=1, crossover=1)).build(samples, 0)
    agree_on_shards([shard], World())
    attention = MicroBatchAttention(shard["plan"], Group(), AttentionSettings())
    model(input_ids=shard["input_ids"], shard_task=ShardTask(shard, attention))
    assert (causal_rows, rows) == ([49, queries], [49, mlp_rows])
