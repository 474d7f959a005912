"""What the last layer is spared. The tests of whole runs show that each family's step stays the same."""

import copy

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from llamafactory_sp.attention.kernels.cpu import CpuFlashKernel
from llamafactory_sp.attention.micro_batch import AttentionSettings, MicroBatchAttention
from llamafactory_sp.data.samples import Sample
from llamafactory_sp.data.shards import ShardBuilder, agree_on_shards
from llamafactory_sp.models.bridge import ShardTask, connect
from llamafactory_sp.models.families import TEXT_FAMILIES, VISION_FAMILIES
from llamafactory_sp.models.last_layer import can_trim_last_layer
from llamafactory_sp.sharding.planner import Planner
from llamafactory_sp.sharding.world import Group, World
from tests.support.models import tiny_config, token_rows
from tests.support.training import assert_gradients_equal, stock_loss

SHORT_ANSWERS = token_rows((30, 5), (9, 0), (10, 2))


def mean_loss(model, rows):
    samples = [Sample(*map(np.array, row.values())) for row in rows]
    shard = ShardBuilder(planner=Planner(size=1, crossover=1)).build(samples, 0)
    agree_on_shards([shard], World())
    attention = MicroBatchAttention(shard["plan"], Group(), AttentionSettings(keep_results=True))
    return model(input_ids=shard["input_ids"], shard_task=ShardTask(shard, attention)) / len(shard["targets"])


@pytest.mark.parametrize(
    ("model_type", "balancing", "rows", "queries", "mlp_rows"),
    [
        pytest.param("llama", 0.0, SHORT_ANSWERS, 6 + 3, 5 + 2, id="short answers"),
        pytest.param("llama", 0.0, token_rows((49, 40)), 49, 49, id="a short prompt"),
        pytest.param("cohere", 0.0, SHORT_ANSWERS, 49, 49, id="an untested family"),
        pytest.param("qwen3_moe", 0.5, SHORT_ANSWERS, 49, 49, id="a loss that reads every token"),
    ],
)
def test_the_rows_that_the_last_layer_computes(monkeypatch, model_type, balancing, rows, queries, mlp_rows):
    model = AutoModelForCausalLM.from_config(tiny_config(model_type))
    connect(model, balancing=balancing)
    in_attention, in_mlps, forward = [], [], CpuFlashKernel.forward

    def counted(kernel, inputs, blocks, scoring):
        if blocks.causal:
            in_attention.append(len(inputs.query))
        return forward(kernel, inputs, blocks, scoring)

    monkeypatch.setattr(CpuFlashKernel, "forward", counted)
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda mlp, inputs: in_mlps.append(inputs[0].shape[1]))
    mean_loss(model, rows)
    assert (in_attention, in_mlps) == ([49, queries], [49, mlp_rows])


@pytest.mark.parametrize(
    ("model_type", "config"),
    [("llama", {}), ("qwen3_5_text", {"layer_types": ["full_attention", "linear_attention"]})],
    ids=["attention", "a delta net"],
)
def test_recomputation_takes_its_own_rows_after_another_forward_pass(model_type, config):
    torch.manual_seed(0)
    stock = AutoModelForCausalLM.from_config(tiny_config(model_type, **config), attn_implementation="eager")
    connect(ours := copy.deepcopy(stock))
    ours.activation_checkpointing_enable()
    loss = mean_loss(ours, SHORT_ANSWERS)
    mean_loss(ours, token_rows((49, 7)))
    loss.backward()
    stock_loss(stock, SHORT_ANSWERS).backward()
    gradients = ({name: weight.grad for name, weight in model.named_parameters()} for model in (ours, stock))
    assert_gradients_equal(*gradients, 1e-5, None)


def test_every_listed_family_is_trimmed_but_not_with_another_decoder():
    model = AutoModelForCausalLM.from_config(tiny_config("llama"))
    for model_type in (*TEXT_FAMILIES, *VISION_FAMILIES):
        model.config = AutoConfig.for_model(model_type)
        assert can_trim_last_layer(model), model_type
    model.config = AutoConfig.for_model("smolvlm", text_config={"model_type": "lfm2"})
    assert not can_trim_last_layer(model)
