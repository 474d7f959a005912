"""Every engine, stage and saver on the traced card, with two layers of Qwen3-8B unless another model is named."""

from pathlib import Path

import pytest

from tests.support.sweep import swept, swept_except
from tests.support.traced import image_rows, save_model, text_rows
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


def check(folder, settings, rows=None, model_type="qwen3", ranks=2, self_checks=False, **allowances):
    options = {"model_name_or_path": save_model(folder, model_type)} | settings
    options, run = trace_two_steps(folder, options, rows or text_rows(LENGTHS), ranks, self_checks=self_checks)
    assert_fit_for_a_gpu(run, **allowances)
    assert_peak_is_planned(options, run, ranks)
    return run


@pytest.mark.parametrize(
    ("engine", "method"),
    swept_except(
        [*((engine, "full") for engine in ENGINES), *((engine, "lora") for engine in ("zero2", "zero3", "fsdp2"))],
        *((engine, "full") for engine in ("ddp", "zero2", "zero3", "fsdp2")),
    ),
)
def test_an_engine(tmp_path, engine, method):
    settings = ENGINES[engine] | {"finetuning_type": method}
    # DeepSpeed waits for its copies to and from the host, and bounds how many of its transfers are under way.
    may_wait = ("zero/",) if "deepspeed" in settings else ()
    if engine == "fsdp2_offload":  # it waits for its gradients to reach the host, as the backward pass ends
        may_wait = ("_fully_shard/_fsdp_param_group.py",)
    check(tmp_path, settings, self_checks=(engine, method) == ("zero3", "full"), may_wait=may_wait)


@pytest.mark.parametrize("engine", ["ddp", swept("zero3"), swept("fsdp2")])
def test_trained_experts_with_their_balancing_loss(tmp_path, engine):
    settings = ENGINES[engine] | FULL | {"moe_aux_loss_coef": 0.01}
    check(tmp_path, settings, model_type="qwen3_moe", may_wait=("zero/",))


@pytest.mark.parametrize(
    "name", [name if name in ("tiled_mlp", "offloading", "ulysses") else swept(name) for name in SETTINGS]
)
def test_a_saver_or_a_mode(tmp_path, name):
    check(tmp_path, SETTINGS[name], self_checks=name in ("ulysses", "fp16"), has_tiles=name == "tiled_mlp")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3_vl", {}),
        ("gemma3", {}),
        ("qwen2_5_vl", FULL | ENGINES["fsdp2"] | {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}),
    ],
)
def test_the_peak_where_the_tower_holds_it(tmp_path, model_type, settings):
    options = {"model_name_or_path": save_model(tmp_path, model_type), "template": None} | settings
    rows = image_rows(tmp_path, [(756, 2, 64), (756, 96 if model_type == "qwen3_vl" else 32, 64)])
    options, run = trace_two_steps(tmp_path, options, rows, 2, self_checks=False)
    assert_peak_is_planned(options, run, 2)


@pytest.mark.sweep
def test_the_peak_where_indexed_attention_holds_it(tmp_path):
    """The MLPs are tiled and the group is wide, so the gathered keys count. The second layer shares its picks."""
    sizes = {"mlp_layer_types": ["dense", "dense"], "indexer_types": ["full", "shared"]}
    options = {"model_name_or_path": save_model(tmp_path, "glm_moe_dsa", **sizes), "cutoff_len": 2**20}
    options |= FULL | ENGINES["fsdp2"] | SETTINGS["tiled_mlp"] | SETTINGS["offloading"]
    assert_peak_is_planned(*trace_two_steps(tmp_path, options, text_rows([2**17, 2**20]), 32, self_checks=False), 32)


@pytest.mark.sweep
def test_the_peak_with_every_saver_where_attention_holds_it(tmp_path):
    options = {"model_name_or_path": save_model(tmp_path, "qwen3", num_hidden_layers=3), "cutoff_len": 2**20}
    options |= FULL | ENGINES["fsdp2"] | SETTINGS["tiled_mlp"] | SETTINGS["offloading"]
    assert_peak_is_planned(*trace_two_steps(tmp_path, options, text_rows([2**18, 2**19]), 8, self_checks=False), 8)


def test_pre_training_on_packed_texts(tmp_path):
    rows = [{"text": chr(97 + number) * (5000 + 700 * number)} for number in range(8)]
    check(tmp_path, {"stage": "pt", "template": None, "cutoff_len": 32768, "neat_packing": True}, rows)


@pytest.mark.parametrize("settings", [{}, swept(FULL | ENGINES["fsdp2"])], ids=["lora", "full"])
def test_dpo(tmp_path, settings):
    rows = [
        {"prompt": "q" * length, "chosen": "a" * (length // 2), "rejected": "b" * (length // 2)} for length in LENGTHS
    ]
    check(tmp_path, settings | {"stage": "dpo"}, rows)
