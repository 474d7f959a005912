"""Fused layers that keep their products, as they do by default on GPUs, under the engines that shard weights."""

import pytest

from llamafactory_sp.devices import compiling
from llamafactory_sp.models.memory import activation_budget, tiled_mlp
from llamafactory_sp.models.memory.kept_products import LayerProducts
from tests.support.engines import AT_SCALE
from tests.support.models import token_rows
from tests.support.ranks import run_ranks
from tests.support.sweep import swept
from tests.support.training import (
    ONE_REVEALING_STEP,
    assert_adapter_step_matches_stock,
    assert_step_matches_stock,
    log_of_training,
    save_adapter,
)

# The first micro-batch measures the layers. The shortest leaves a rank without a token.
ROWS = token_rows((61, 30), (50, 9), (2, 1))
LOOPED = {"num_hidden_layers": 1, "H_cycles": 2, "L_cycles": 1, "L_bp_cycles": [1], "embedding_scale": 1.0}


@pytest.fixture
def train_keeping_products(run_options, monkeypatch):
    """Gives a function that takes one step, and returns its options and whether each rank reused a kept product."""
    monkeypatch.setattr(compiling, "_optimised", lambda function: function)
    monkeypatch.setattr(activation_budget, "count_whole_layers", lambda footprints, budget: 0)
    monkeypatch.setattr(tiled_mlp, "TILE_TOKENS", 16)
    recalled = []
    recall = LayerProducts.recall

    def noting_recall(products):
        result = recall(products)
        recalled.append(result is not None)
        return result

    monkeypatch.setattr(LayerProducts, "recall", noting_recall)

    def train(settings):
        options = run_options | ONE_REVEALING_STEP | settings | {"fused_kernels": True, "activation_budget_gib": 1}
        options |= {"sequence_parallel_size": 2, "gradient_accumulation_steps": len(ROWS), "disable_shuffling": True}

        def one_rank():
            log_of_training(options, train_dataset=ROWS)
            return any(recalled)

        return options, run_ranks(2, one_rank)

    return train


def lora_on(folder, tmp_path):
    adapter = save_adapter(folder, tmp_path / "adapter")
    return {"model_name_or_path": str(folder), "finetuning_type": "lora", "adapter_name_or_path": str(adapter)}


@pytest.mark.parametrize(("model_type", "tiles"), [("llama", False), swept("gemma3_text", True)])
def test_an_adapter_under_zero3_takes_the_stock_step(train_keeping_products, tiny_model, tmp_path, model_type, tiles):
    settings = AT_SCALE["zero3"] | lora_on(tiny_model(model_type), tmp_path) | {"tiled_mlp": tiles}
    options, has_reused = train_keeping_products(settings)
    assert_adapter_step_matches_stock(options, ROWS)
    assert all(has_reused)


@pytest.mark.sweep
@pytest.mark.parametrize(("engine", "model_type"), [("zero3", "qwen3_moe"), ("fsdp2", "gpt_oss")])
def test_balanced_experts_take_the_stock_step(train_keeping_products, tiny_model, engine, model_type):
    settings = AT_SCALE[engine] | {"model_name_or_path": str(tiny_model(model_type)), "moe_aux_loss_coef": 0.1}
    options, has_reused = train_keeping_products(settings)
    assert_step_matches_stock(options, ROWS)
    assert all(has_reused)


@pytest.mark.sweep
def test_zero3_adds_up_the_gradients_of_an_adapter_that_runs_twice(train_keeping_products, tiny_model, tmp_path):
    options, _ = train_keeping_products(AT_SCALE["zero3"] | lora_on(tiny_model("hrm_text", **LOOPED), tmp_path))
    assert_adapter_step_matches_stock(options, ROWS)
