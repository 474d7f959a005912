"""Runs that train an adapter on routed experts: under the engines, with dropout, and on quantised experts."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import llamafactory_sp
from llamafactory_sp.devices import compiling
from llamafactory_sp.models.tuning.adapters import load_adapter
from llamafactory_sp.training.checkpoints.record import RECORD
from tests.support.engines import AT_SCALE, ENGINES
from tests.support.models import byte_tokenizer, token_rows
from tests.support.sweep import swept
from tests.support.training import (
    ONE_REVEALING_STEP,
    assert_step_matches_stock,
    load_stock,
    load_with_adapter,
    logged,
    run_training,
    save_adapter,
    stock_loss,
    train_on_ranks,
)

ROWS = token_rows((21, 10), (9, 9))
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
EXPERT_PARALLEL = {"fsdp": True, "expert_parallel_size": 2}


@pytest.fixture(autouse=True)
def _uncompiled(monkeypatch):
    """Every rank would spend seconds on compiling the fused functions, which tests/models covers."""
    monkeypatch.setattr(compiling, "_optimised", lambda function: function)


@pytest.fixture
def lora(run_options, tiny_model):
    base = tiny_model("mixtral", hidden_size=64, head_dim=16, intermediate_size=128)
    options = {"finetuning_type": "lora", "per_device_train_batch_size": 2, "model_name_or_path": str(base)}
    return run_options | ONE_REVEALING_STEP | options


def train_all(ranks, *runs, rows=ROWS):
    """Train several times in one launch of ranks."""
    run_training(ranks, lambda: [llamafactory_sp.train(options, train_dataset=rows) for options in runs])


@pytest.mark.parametrize(
    ("ranks", "variants"),
    [
        (2, [EXPERT_PARALLEL]),
        swept(4, [EXPERT_PARALLEL | {"fused_kernels": True}]),
        swept(2, [AT_SCALE["zero3"], AT_SCALE["zero3"] | {"fused_kernels": True, "tiled_mlp": True}]),
        swept(2, [ENGINES["zero2"]]),
    ],
    ids=["expert parallelism", "on four ranks", "zero3", "zero2"],
)
def test_a_step_is_pefts(lora, tmp_path, ranks, variants):
    base = lora["model_name_or_path"]
    # The first layer's experts get an input that needs no gradient.
    adapter = save_adapter(base, tmp_path / "adapter", target_modules=[], target_parameters=STACKS, r=3)
    lora |= {"adapter_name_or_path": str(adapter), "sequence_parallel_size": ranks}
    runs = [lora | variant | {"output_dir": str(tmp_path / str(number))} for number, variant in enumerate(variants)]
    train_all(ranks, *runs)
    for options in runs:
        after = load_adapter(load_stock(base), options["output_dir"], is_trainable=True)
        assert_step_matches_stock(options, ROWS, before=load_with_adapter(base, adapter), after=after)


@pytest.mark.sweep
def test_an_adapter_resumes_with_and_without_expert_parallelism(lora, tmp_path):
    options = lora | EXPERT_PARALLEL | {"sequence_parallel_size": 2, "optim": "adamw_torch", "learning_rate": 0.01}
    options |= {"max_steps": 3, "save_strategy": "steps", "save_steps": 1}

    def resuming(run, step, size):
        checkpoint = str(Path(run["output_dir"], f"checkpoint-{step}"))
        changes = {"expert_parallel_size": size, "output_dir": str(tmp_path / str(size))}
        return run | changes | {"resume_from_checkpoint": checkpoint}

    without = resuming(options, 1, 1)
    others = [without, resuming(without, 2, 2)]
    train_all(2, options, *others)
    for other in others:
        assert logged(other, "loss") == pytest.approx(logged(options, "loss"), rel=1e-4)


@pytest.mark.sweep
def test_dpo_under_expert_parallelism_has_the_base_for_its_reference(lora):
    options = lora | EXPERT_PARALLEL | {"stage": "dpo", "learning_rate": 0.01, "max_steps": 2, "lora_dropout": 0.1}
    pair = {"prompt": "Say yes.", "chosen": "yes", "rejected": "no"}
    train_all(2, options | {"sequence_parallel_size": 2}, rows=[pair, pair])
    first, second = logged(options, "loss")
    assert first == pytest.approx(math.log(2), abs=1e-4)
    assert second < first


@pytest.mark.sweep
def test_an_adapter_trained_with_dropout_and_lora_plus_gives_peft_the_same_loss(lora):
    options = lora | {"lora_dropout": 0.2, "loraplus_lr_ratio": 4, "learning_rate": 0.02, "max_steps": 2}
    loss = llamafactory_sp.train(options | {"do_eval": True}, train_dataset=ROWS, eval_dataset=ROWS)["eval_loss"]
    assert loss < logged(options, "loss")[0]
    stock = load_with_adapter(options["model_name_or_path"], options["output_dir"]).eval()
    assert stock_loss(stock, ROWS).item() == pytest.approx(loss, rel=1e-5)


@pytest.mark.sweep
def test_qlora_merges_into_the_values_that_the_experts_had(lora):
    options = lora | ENGINES["zero2"] | {"quantization_bit": 4, "learning_rate": 0.1, "save_merged_model": True}
    train_on_ranks(2, options | {"sequence_parallel_size": 2, "max_steps": 2}, train_dataset=ROWS)
    output = Path(options["output_dir"])
    stored = load_file(output / "adapter_model.safetensors")
    assert any(matrix.any() for name, matrix in stored.items() if ".experts." in name and "lora_B" in name)
    evaluated = lora | {"adapter_name_or_path": str(output), "quantization_bit": 4, "do_train": False, "do_eval": True}
    loss = llamafactory_sp.train(evaluated | {"output_dir": f"{output}-evaluated"}, eval_dataset=ROWS)["eval_loss"]
    with torch.no_grad():
        assert stock_loss(load_stock(output / "merged-for-serving"), ROWS).item() == pytest.approx(loss, rel=1e-4)


def test_a_base_that_is_stored_quantised_but_for_its_experts_is_refused_unless_a_run_has_begun(lora, tmp_path):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(lora["model_name_or_path"], quantization_config=settings)
    base.save_pretrained(tmp_path / "stored")
    byte_tokenizer().save_pretrained(tmp_path / "stored")
    options = lora | {"model_name_or_path": str(tmp_path / "stored"), "learning_rate": 0.01, "save_strategy": "steps"}
    with pytest.raises(llamafactory_sp.UserError, match="its routed experts would stay in 16 bits"):
        llamafactory_sp.train(options, train_dataset=ROWS)
    llamafactory_sp.train(options | {"quantize_experts": False}, train_dataset=ROWS)
    llamafactory_sp.train(options | {"max_steps": 2}, train_dataset=ROWS)
    assert len(logged(options, "loss")) == 2


@pytest.mark.sweep
def test_a_checkpoint_from_when_qlora_left_the_experts_out_resumes_to_the_same_curve(lora, tmp_path):
    options = lora | {"quantization_bit": 4, "optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 2}
    options |= {"save_strategy": "steps", "save_steps": 1}
    llamafactory_sp.train(options | {"quantize_experts": False}, train_dataset=ROWS)
    record = Path(options["output_dir"], "checkpoint-1", RECORD)
    content = json.loads(record.read_text())
    del content["run"]["settings"]["quantize_experts"]
    record.write_text(json.dumps(content))
    resumed = options | {"output_dir": str(tmp_path / "next"), "resume_from_checkpoint": str(record.parent)}
    llamafactory_sp.train(resumed, train_dataset=ROWS)
    assert logged(resumed, "loss") == pytest.approx(logged(options, "loss"), rel=1e-5)
