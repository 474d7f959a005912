"""Every listed text family and attention pattern, against stock eager transformers run one sample at a time."""

import shutil
from pathlib import Path

import pytest

import llamafactory_sp
from llamafactory_sp.config.options import ParallelOptions
from llamafactory_sp.families import TEXT_FAMILIES
from llamafactory_sp.families.family import FAMILIES
from llamafactory_sp.models.cost import ulysses_size
from llamafactory_sp.models.memory import tiled_mlp
from tests.support.engines import ENGINES
from tests.support.models import tiny_config
from tests.support.ranks import run_ranks
from tests.support.steps import ROWS, check, stored_names
from tests.support.sweep import in_turns, swept, swept_except, swept_if_akin
from tests.support.training import (
    assert_adapter_step_matches_stock,
    logged,
    save_adapter,
    train_on_ranks,
)

ONE_OF_EACH_PATTERN = ["gpt_oss", "qwen3_5_text", "gemma2", "deepseek_v3", "qwen2_moe", "llama4_text", "gemma4_text"]
RANKS_OF_MODE = {"ulysses": 3, "hybrid": 4}


@pytest.mark.parametrize("model_type", swept_if_akin(TEXT_FAMILIES))
def test_the_zigzag_ring(step_of, model_type):
    options = step_of(model_type, 3) | {"sequence_parallel_split": "all"}
    check(options)
    assert stored_names(options["output_dir"]) == stored_names(options["model_name_or_path"])


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", [*ONE_OF_EACH_PATTERN, "gpt2", "ministral3"])
def test_the_zigzag_ring_beside_whole_samples(step_of, model_type):
    check(step_of(model_type, 2) | {"sequence_parallel_split": "auto"})


@pytest.mark.parametrize(
    ("model_type", "mode"),
    swept_except(
        [*in_turns(ONE_OF_EACH_PATTERN, RANKS_OF_MODE), ("qwen3_5_text", "ulysses")],
        ("gpt_oss", "hybrid"),
        ("qwen3_5_text", "hybrid"),
    ),
)
def test_the_other_modes(step_of, model_type, mode):
    size = RANKS_OF_MODE[mode]
    check(step_of(model_type, size) | {"sequence_parallel_mode": mode, "ulysses_size": 2 if mode == "hybrid" else None})


@pytest.mark.parametrize(
    ("ranks_per_machine", "num_kv_heads", "expected"), [(4, 2, 2), (2, 4, 2), (4, 4, 4), (4, 1, 1)]
)
def test_hybrid_fits_the_machine_and_the_key_heads(ranks_per_machine, num_kv_heads, expected):
    options = ParallelOptions(sequence_parallel_size=4, sequence_parallel_mode="hybrid")
    assert ulysses_size(tiny_config("llama", num_key_value_heads=num_kv_heads), options, ranks_per_machine) == expected


@pytest.mark.parametrize(
    ("size", "num_kv_heads", "heads"), [(1, 2, 6), (4, 1, 2)], ids=["one rank", "fewer heads than ranks"]
)
def test_delta_nets_at_the_extremes(step_of, size, num_kv_heads, heads):
    check(step_of("qwen3_5_text", size, linear_num_key_heads=num_kv_heads, linear_num_value_heads=heads))


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "gpt_oss"])
def test_lora(step_of, tmp_path, model_type):
    options = step_of(model_type) | {"finetuning_type": "lora"}
    targets = [f"{name}_proj" for name in "qkvo"] + ["in_proj_qkv", "in_proj_a", "out_proj"]
    options["adapter_name_or_path"] = str(
        save_adapter(options["model_name_or_path"], tmp_path / "a", target_modules=targets)
    )
    train_on_ranks(2, options, train_dataset=ROWS)
    assert_adapter_step_matches_stock(options, ROWS)


@pytest.mark.parametrize("model_type", ["qwen2_moe", "deepseek_v3", "qwen3_next", "gpt2"])
def test_a_new_adapter_on_all_layers_learns(step_of, model_type):
    options = step_of(model_type, 1) | {"finetuning_type": "lora", "max_steps": 3, "learning_rate": 0.1}
    train_on_ranks(1, options, train_dataset=ROWS)
    assert logged(options, "loss") == sorted(set(logged(options, "loss")), reverse=True)


@pytest.mark.parametrize(
    ("model_type", "engine"),
    [
        ("qwen3_moe", "zero3"),
        ("qwen3_moe", "ddp"),
        swept("gpt_oss", "zero3"),
        swept("qwen3_5_text", "fsdp2"),
    ],
)
def test_a_group_with_one_token_of_padding_hangs_no_engine(step_of, model_type, engine):
    check(step_of(model_type) | ENGINES[engine], ranks=4)


@pytest.mark.parametrize(
    ("model_type", "size"), [("mixtral", 1), ("mixtral", 3), swept("gpt_oss", 2), swept("qwen3_5_moe_text", 2)]
)
def test_the_balancing_loss_is_each_samples_own(step_of, model_type, size):
    check(step_of(model_type, size) | {"moe_aux_loss_coef": 0.5})


@pytest.mark.parametrize(
    ("model_type", "engine"), [("llama", "ddp"), swept("llama", "zero3"), swept("gpt_oss", "fsdp2")]
)
def test_tiled_mlps(step_of, monkeypatch, model_type, engine):
    monkeypatch.setattr(tiled_mlp, "TILE_TOKENS", 50)
    check(step_of(model_type) | ENGINES[engine] | {"tiled_mlp": True}, ranks=4)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_editing_one_packed_sample_leaves_the_others_alone(step_of, model_type):
    options = step_of(model_type) | {"do_train": False, "do_eval": True, "sequence_parallel_split": "all"}

    def evaluate():
        unlabelled = [{"input_ids": [token] * 21, "labels": [-100] * 21} for token in (5, 6)]
        return [llamafactory_sp.train(options, eval_dataset=[row, *ROWS[2:]])["eval_loss"] for row in unlabelled]

    first, second = run_ranks(2, evaluate)[0]
    assert first == second


def test_a_family_that_is_saved_under_other_weight_names_resumes(step_of):
    options = step_of("mixtral", 1) | {"max_steps": 2, "learning_rate": 0.1, "save_strategy": "steps", "save_steps": 1}
    train_on_ranks(1, options, train_dataset=ROWS)
    uninterrupted = logged(options, "loss")
    shutil.rmtree(Path(options["output_dir"], "checkpoint-2"))
    train_on_ranks(1, options, train_dataset=ROWS)
    assert logged(options, "loss") == uninterrupted


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        swept("cohere", {}),
        ("starcoder2", {"sliding_window": 8}),
        pytest.param("ernie4_5_moe", {"moe_num_experts": 8, "moe_intermediate_size": 16}, id="a bias with no gradient"),
        pytest.param("ctrl", {"dff": 48, "resid_pdrop": 0.0, "embd_pdrop": 0.0}, id="no checkpointing"),
    ],
)
def test_an_untested_family_that_passes_the_probe_is_exact(step_of, monkeypatch, model_type, config):
    monkeypatch.delitem(FAMILIES, model_type, raising=False)
    check(step_of(model_type, **config))


@pytest.mark.parametrize(("model_type", "engine"), [("bloom", "zero3"), ("lfm2", "ddp")])
def test_an_unshardable_family_trains_on_its_own_attention(step_of, monkeypatch, model_type, engine):
    monkeypatch.delitem(FAMILIES, model_type, raising=False)
    config = {"layer_types": ["conv", "full_attention"]} if model_type == "lfm2" else {}
    check(step_of(model_type, 1, **config) | ENGINES[engine] | {"cutoff_len": 301}, ranks=2)
