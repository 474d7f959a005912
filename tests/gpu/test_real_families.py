"""One step in 16 bits for each kind of layer that has kernels of its own, at widths that those kernels take."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support.data import chat
from tests.support.models import token_rows
from tests.support.training import (
    ONE_REVEALING_STEP,
    assert_adapter_step_matches_stock,
    assert_step_matches_stock,
    log_of_training,
    run_training,
    save_adapter,
)
from tests.support.vision import save_images, stock_row

pytestmark = [
    pytest.mark.on_gpus_too,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU; run `make test-gpu` on one"),
]

ROWS = token_rows((400, 300), (64, 40), (9, 9))
TOLERANCE = 0.05
WIDTHS = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 64, "initializer_range": 0.05}
# Every token picks all four experts, since rounding would change which ones it picks.
EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 64}
FAMILIES = {
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "gpt_oss": {"num_experts_per_tok": 4},
    "deepseek_v3": EXPERTS | {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128},
    "gemma2": {"query_pre_attn_scalar": 64},
    "gemma4_text": {"global_head_dim": 512, "top_k_experts": 4},
    "qwen3_5_text": {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    "kimi_linear": EXPERTS
    | {"linear_head_dim": 64, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128},
    "nemotron_h": EXPERTS | {"mamba_head_dim": 64, "ssm_state_size": 64},
}


@pytest.fixture
def one_step(run_options):
    batch = {"per_device_train_batch_size": len(ROWS), "cutoff_len": 1024}
    return run_options | ONE_REVEALING_STEP | batch | {"bf16": True, "save_dtype": "float32"}


def train(options, rows=ROWS):
    (log,) = run_training(1, partial(log_of_training, options, train_dataset=rows))
    assert "self-check" not in log
    assert "Plain torch" not in log


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_family_stays_near_stock_in_float32(one_step, tiny_model, model_type):
    options = one_step | {"model_name_or_path": tiny_model(model_type, **WIDTHS | FAMILIES[model_type])}
    train(options)
    assert_step_matches_stock(options, ROWS, TOLERANCE)


def test_a_trained_tower_stays_near_stock_in_float32(one_step, tiny_model, tmp_path):
    folder = tiny_model("qwen2_5_vl")
    images = save_images(tmp_path, (200, 170), (60, 90))
    options = one_step | {"model_name_or_path": folder, "template": None}
    options |= {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}
    train(options, [chat("<image><image>Are they the same?", "No, they differ.") | {"images": images}])
    expected = stock_row(folder, "Are they the same?", "No, they differ.", images)
    assert_step_matches_stock(options, [expected], TOLERANCE)


def test_qlora_stays_near_the_stock_quantised_model(one_step, tiny_model, tmp_path):
    def load_quantised(folder):
        settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        return AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, device_map="cpu").train()

    base = tiny_model(**WIDTHS)
    adapter = str(save_adapter(base, tmp_path / "adapter"))
    options = one_step | {"model_name_or_path": base, "adapter_name_or_path": adapter}
    options |= {"finetuning_type": "lora", "quantization_bit": 4}
    train(options)
    assert_adapter_step_matches_stock(options, ROWS, TOLERANCE, load=load_quantised)
