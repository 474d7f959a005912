"""Every engine, stage and saver on the traced card, with two layers of Qwen3-8B unless another model is named."""

from pathlib import Path

import pytest

from tests.support.sweep import swept
from tests.support.traced import save_model, text_rows
from tests.support.traced.checks import assert_fit_for_a_gpu, assert_peak_is_planned, trace_two_steps

CONFIGS = Path(__file__).parents[2] / "configs" / "deepspeed"
FULL = {"finetuning_type": "full"}
ENGINES = {
    "ddp": {},
    "fsdp2": {"fsdp": True},
    "fsdp2_offload": {"fsdp": True, "fsdp_config": {"cpu_offload": True}},
    **{path.stem: {"deepspeed": str(path)} for path in sorted(CONFIGS.glob("*.json"))},
}
SETTINGS = {
    "tiled_mlp": {"tiled_mlp": True},
    "offloading": {"use_unsloth_gc": True},
    "no results kept": {"keep_attention_results": False},
    "no checkpoints": {"disable_gradient_checkpointing": True},
    "a budget": {"activation_budget_gib": 2.5},
    "ulysses": {"sequence_parallel_mode": "ulysses"},
    "freeze": {"finetuning_type": "freeze", "freeze_trainable_layers": 1},
    "fp16": {"bf16": False, "fp16": True},
}
LENGTHS = [16384, 32768]


def check(folder, settings, rows=None, model_type="qwen3", ranks=2, **allowances):
    options = {"model_name_or_path": save_model(folder, model_type)} | settings
    options, run = trace_two_steps(folder, options, rows or text_rows(LENGTHS), ranks)
    assert_fit_for_a_gpu(run, **allowances)
    assert_peak_is_planned(options, run, ranks)
    return run


@pytest.mark.parametrize("method", ["full", swept("lora")])
@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine(tmp_path, engine, method):
    settings = ENGINES[engine] | {"finetuning_type": method}
    # DeepSpeed waits for its copies to and from the host, and bounds how many of its transfers are under way.
    check(tmp_path, settings, may_wait=("zero/",) if "deepspeed" in settings else ())


@pytest.mark.parametrize("engine", ["ddp", swept("zero2"), swept("zero3"), swept("fsdp2")])
def test_trained_experts_with_their_balancing_loss(tmp_path, engine):
    settings = ENGINES[engine] | FULL | {"moe_aux_loss_coef": 0.01}
    check(tmp_path, settings, model_type="qwen3_moe", may_wait=("zero/",))


@pytest.mark.parametrize("name", SETTINGS)
def test_a_saver_or_a_mode(tmp_path, name):
    check(tmp_path, SETTINGS[name], has_tiles=name == "tiled_mlp")


def test_pre_training_on_packed_texts(tmp_path):
    rows = [{"text": chr(97 + number) * (5000 + 700 * number)} for number in range(8)]
    check(tmp_path, {"stage": "pt", "template": None, "cutoff_len": 32768, "neat_packing": True}, rows)


@pytest.mark.parametrize("settings", [{}, FULL | ENGINES["fsdp2"]], ids=["lora", "full"])
def test_dpo(tmp_path, settings):
    rows = [
        {"prompt": "q" * length, "chosen": "a" * (length // 2), "rejected": "b" * (length // 2)} for length in LENGTHS
    ]
    check(tmp_path, settings | {"stage": "dpo"}, rows)
