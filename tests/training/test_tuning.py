"""LoRA, QLoRA, freeze tuning and export."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import llamafactory_sp
from llamafactory_sp.cli.main import main
from llamafactory_sp.models import head
from tests.support.data import chat
from tests.support.engines import ENGINES
from tests.support.models import token_rows
from tests.support.training import (
    ONE_REVEALING_STEP,
    assert_adapter_step_matches_stock,
    assert_step_matches_stock,
    load_stock,
    load_with_adapter,
    logged,
    save_adapter,
    train_on_ranks,
)

ROWS = token_rows((101, 30), (9, 9), (13, 2))
IDS = torch.tensor([ROWS[0]["input_ids"]])


@pytest.fixture
def lora_step(run_options):
    layout = {"sequence_parallel_size": 2, "per_device_train_batch_size": 3, "max_grad_norm": 1e9}
    return run_options | ONE_REVEALING_STEP | layout | {"finetuning_type": "lora"}


@pytest.mark.sweep
def test_a_new_adapter_is_the_same_under_every_layout_and_engine(run_options):
    options = run_options | {
        "finetuning_type": "lora",
        "lora_rank": 2,
        "learning_rate": 0.02,
        "overwrite_output_dir": True,
    }
    curves = []
    for size, engine in ((1, "ddp"), (2, "zero3"), (2, "fsdp2")):
        train_on_ranks(size, options | ENGINES[engine] | {"sequence_parallel_size": size}, train_dataset=ROWS[:1] * 3)
        curves.append(logged(options, "loss"))
    assert curves[0][2] < 0.95 * curves[0][0]
    assert curves[1:] == [pytest.approx(curves[0], rel=1e-4)] * 2
    saved = json.loads(Path(options["output_dir"], "adapter_config.json").read_text())
    assert (saved["r"], saved["lora_alpha"]) == (2, 4)
    assert set(saved["target_modules"]) == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}


@pytest.mark.parametrize(
    ("settings", "engine"),
    [
        ({"use_dora": True, "use_rslora": True}, "ddp"),
        *(({"target_modules": ["lm_head", "embed_tokens", "q_proj"]}, engine) for engine in ("ddp", "fsdp2")),
        ({"target_modules": ["lm_head", "q_proj"]}, "zero3"),
        *(({"modules_to_save": ["lm_head", "embed_tokens"]}, engine) for engine in ("ddp", "zero3", "fsdp2")),
    ],
    ids=str,
)
def test_adapter_kinds_give_the_stock_step(lora_step, tmp_path, monkeypatch, settings, engine):
    monkeypatch.setattr(head.losses, "CHUNK_TOKENS", 8)
    adapter = save_adapter(lora_step["model_name_or_path"], tmp_path / "adapter", **settings)
    options = lora_step | ENGINES[engine] | {"adapter_name_or_path": str(adapter)}
    train_on_ranks(2, options, train_dataset=ROWS)
    assert_adapter_step_matches_stock(options, ROWS)


def test_qlora_gives_the_step_of_the_stock_quantised_model(lora_step, tiny_model, tmp_path):
    def load_quantised(folder):
        settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        return AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, device_map="cpu").train()

    base = tiny_model(hidden_size=64, head_dim=16, intermediate_size=64)
    adapter = str(save_adapter(base, tmp_path / "adapter"))
    options = lora_step | {"model_name_or_path": base, "adapter_name_or_path": adapter, "quantization_bit": 4}
    train_on_ranks(2, options, train_dataset=ROWS, eval_dataset=ROWS)
    assert_adapter_step_matches_stock(options, ROWS, 1e-4, load=load_quantised)


@pytest.mark.parametrize(
    ("settings", "trained"),
    [
        ({"freeze_trainable_layers": 1}, ("layers.1.",)),
        (
            {"freeze_trainable_layers": -1, "freeze_trainable_modules": "mlp", "freeze_extra_modules": "lm_head"},
            ("layers.0.mlp", "lm_head"),
        ),
    ],
)
def test_freezing_trains_only_what_it_names(lora_step, settings, trained):
    options = lora_step | settings | {"finetuning_type": "freeze"}
    train_on_ranks(2, options, train_dataset=ROWS)
    before = load_stock(options["model_name_or_path"])
    for name, weight in before.named_parameters():
        weight.requires_grad_(any(part in name for part in trained))
    assert_step_matches_stock(options, ROWS, before=before)


def export(base, adapters, folder, *more):
    return main(
        ["export", f"model_name_or_path={base}", f"adapter_name_or_path={adapters}", f"export_dir={folder}", *more]
    )


@pytest.mark.parametrize("targets", ["all-linear", ["lm_head", "v_proj"]], ids=str)
def test_an_export_has_the_logits_of_base_plus_adapter(tiny_model, tmp_path, targets):
    base = tiny_model(tie_word_embeddings=True)
    adapter = save_adapter(base, tmp_path / "adapter", target_modules=targets)
    assert export(base, adapter, tmp_path / "merged") == 0
    expected = load_with_adapter(base, adapter)(IDS).logits
    torch.testing.assert_close(load_stock(tmp_path / "merged")(IDS).logits, expected, atol=1e-4, rtol=1e-4)
    assert ("lm_head.weight" in load_file(tmp_path / "merged" / "model.safetensors")) == ("lm_head" in targets)
    assert export(base, adapter, tmp_path / "merged") == 2


def test_an_export_keeps_new_tokens_scaled_positions_and_the_chat_format(lora_step, tiny_model, tmp_path):
    base = tiny_model(max_position_embeddings=64, tie_word_embeddings=True)
    options = lora_step | {"model_name_or_path": base, "add_special_tokens": "<a>", "rope_scaling": "yarn"}
    train_on_ranks(2, options | {"learning_rate": 0.1}, train_dataset=[chat("Say it.", "<a>")])
    assert export(base, options["output_dir"], tmp_path / "merged") == 0
    merged, tokenizer = load_stock(tmp_path / "merged"), AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert len(tokenizer.encode("<a>")) == 1
    assert "<|im_start|>" in tokenizer.chat_template
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in merged.generation_config.eos_token_id
    scaled = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4, "original_max_position_embeddings": 64}
    stock = AutoModelForCausalLM.from_pretrained(base, rope_parameters=scaled, max_position_embeddings=128)
    stock.resize_token_embeddings(320)
    expected = PeftModel.from_pretrained(stock, options["output_dir"])(IDS).logits
    torch.testing.assert_close(merged(IDS).logits, expected, atol=1e-4, rtol=1e-4)


def test_new_tokens_in_spare_rows_are_trained_and_the_export_keeps_the_system_prompt(run_options, tiny_model, tmp_path):
    base, adapter = tiny_model(vocab_size=320), run_options["output_dir"]
    options = {"model_name_or_path": base, "finetuning_type": "lora", "add_tokens": "<a>", "default_system": "Be kind."}
    llamafactory_sp.train(run_options | options, train_dataset=[chat("Say it.", "<a>")])
    assert set(json.loads(Path(adapter, "adapter_config.json").read_text())["modules_to_save"]) == {
        "embed_tokens",
        "lm_head",
    }
    assert export(base, adapter, tmp_path / "merged", "template=chatml") == 0
    assert "Be kind." in AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template


def test_a_float32_adapter_is_not_rounded_when_it_continues_in_bfloat16(run_options, tmp_path):
    adapter = save_adapter(run_options["model_name_or_path"], tmp_path / "adapter")
    options = {"finetuning_type": "lora", "adapter_name_or_path": str(adapter), "bf16": True, "learning_rate": 0.0}
    train_on_ranks(1, run_options | options, train_dataset=ROWS)
    before, after = (
        load_file(Path(folder, "adapter_model.safetensors")) for folder in (adapter, run_options["output_dir"])
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_target": "q_prj"}, "lora_target=q_prj names no module. Did you mean q_proj"),
        ({"adapter_name_or_path": "."}, "is not an adapter"),
        ({"finetuning_type": "full", "quantization_bit": 4}, "needs finetuning_type: lora"),
        ({"finetuning_type": "freeze", "freeze_trainable_layers": 3}, "more than the model's 2 layers"),
        ({"finetuning_type": "freeze", "freeze_trainable_layers": 0}, "leaves no weight to train"),
    ],
)
def test_mistakes(run_options, settings, message):
    with pytest.raises(llamafactory_sp.UserError, match=message):
        llamafactory_sp.train(run_options | {"finetuning_type": "lora"} | settings, train_dataset=ROWS)
