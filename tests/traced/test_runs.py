"""Whole runs on the traced card, and what they spend their time and memory on."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml
from safetensors import safe_open

from tests.support.traced import save_model, text_rows, trace
from tests.support.traced.cuda import TOTAL_BYTES

ROOT = Path(__file__).parents[2]
CHAT_TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHAT_TEMPLATE += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
needs_liger = pytest.mark.skipif(not find_spec("liger_kernel"), reason="needs liger-kernel")


def last_step(folder, settings, lengths=(16384, 16384), model_type="qwen3", ranks=1, **config):
    options = {"model_name_or_path": save_model(folder, model_type, **config)} | settings
    return trace(options, text_rows(lengths), ranks=ranks, self_checks=False).steps[-1]


@pytest.mark.sweep
def test_the_readmes_config_runs_from_start_to_end(tmp_path):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (options,) = [yaml.safe_load(block) for block in blocks if "Qwen/Qwen3-8B" in block]
    model = save_model(tmp_path / "model", "qwen3", num_hidden_layers=36, max_position_embeddings=40960)
    Path(model, "chat_template.jinja").write_text(CHAT_TEMPLATE)
    run = trace(options | {"model_name_or_path": model, "output_dir": str(tmp_path / "out")}, ranks=2, saves=True)
    assert "21,823,488 of 8,212,558,848 are trained" in run.log
    assert "goes on without" not in run.log
    assert run.steps
    assert not [wait for step in run.steps for wait in step.waits if wait.is_in_layer]
    with safe_open(tmp_path / "out" / "adapter_model.safetensors", "pt") as adapter:
        assert len(adapter.keys()) == 36 * 7 * 2


@pytest.mark.sweep
def test_spare_memory_spares_products_and_a_longer_sample_still_fits(tmp_path):
    options = {"model_name_or_path": save_model(tmp_path, "qwen3", num_hidden_layers=6), "tiled_mlp": False}
    _, recomputing, keeping, longer = trace(options, text_rows([131072] * 3 + [262144]), self_checks=False).steps
    spared_operations = recomputing.flops("product") - keeping.flops("product")
    # A kept value takes 2 bytes, and spares 2 x 4,096 operations. Whole layers would spare little over half of that.
    assert spared_operations / (keeping.peak_bytes - recomputing.peak_bytes) > 4000
    # The layer at work holds its products in any case, so the peak stays that much below the limit.
    one_layers_products = 131072 * 68 * 2**10
    assert 0.85 * TOTAL_BYTES - one_layers_products < keeping.peak_bytes < 0.9 * TOTAL_BYTES
    assert longer.peak_bytes < 0.9 * TOTAL_BYTES


def test_a_micro_batch_makes_the_host_wait_for_nothing(tmp_path):
    one, two = (
        last_step(tmp_path, {"gradient_accumulation_steps": count}, [4096] * 2 * count).waits for count in (1, 2)
    )
    assert len(two) == len(one), two


@pytest.mark.sweep
def test_no_16_bit_copy_of_the_layers_waits_for_the_head(tmp_path):
    """One more layer costs its float32 weights, their gradients and Adam's state, and its checkpoint."""
    settings = {"finetuning_type": "full", "fused_kernels": False, "gradient_accumulation_steps": 2}
    one, two = (last_step(tmp_path, settings, [1024] * 4, num_hidden_layers=count).peak_bytes for count in (1, 2))
    weights = 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288)
    assert (two - one) / weights == pytest.approx(16, abs=0.3)


def test_tiling_adds_no_products_and_few_launches(tmp_path):
    plain, tiled = (last_step(tmp_path, {"tiled_mlp": tiles}, [32768]) for tiles in (False, True))
    assert tiled.flops("product") == pytest.approx(plain.flops("product"), rel=1e-3)
    assert len(tiled.kernels) < 1.6 * len(plain.kernels)


@pytest.mark.sweep
def test_zero3_multiplies_no_more_than_fsdp2(tmp_path):
    engines = {"fsdp": True}, {"deepspeed": str(ROOT / "configs" / "deepspeed" / "zero3.json")}
    settings = {"finetuning_type": "full", "sequence_parallel_size": 2}
    fsdp2, zero3 = (last_step(tmp_path, settings | engine, [8192], ranks=2).flops("product") for engine in engines)
    assert zero3 == pytest.approx(fsdp2, rel=1e-3)


def test_experts_multiply_in_16_bits_without_fused_kernels_too(tmp_path):
    step = last_step(tmp_path, {"finetuning_type": "full", "fused_kernels": False}, [4096], "qwen3_moe")
    grouped = [kernel for kernel in step.kernels if kernel.name == "_grouped_mm"]
    assert grouped
    assert not any(kernel.is_float32 for kernel in grouped)


def test_a_token_of_llama_4_meets_only_its_own_expert(tmp_path):
    step = last_step(tmp_path, {"lora_target": "q_proj"}, [4096], "llama4_text")
    one_pass = 2 * (2 * 4096 * 3 * 5120 * 8192)
    assert sum(kernel.flops for kernel in step.kernels if kernel.name == "_grouped_mm") == 3 * one_pass


@pytest.mark.sweep
@needs_liger
@pytest.mark.parametrize(
    ("model_type", "settings", "has_ligers_norms"),
    [
        ("qwen3_moe", {"lora_target": "q_proj,gate_up_proj,down_proj", "additional_target": "input_layernorm"}, True),
        ("glm4_moe", {}, False),
    ],
    ids=["adapted experts", "a type that Liger does not patch"],
)
def test_we_fuse_what_liger_leaves(tmp_path, model_type, settings, has_ligers_norms):
    step = last_step(tmp_path, settings | {"enable_liger_kernel": True}, [4096], model_type)
    names = {kernel.name for kernel in step.kernels}
    assert any("rms_norm" in name for name in names) == has_ligers_norms
    assert has_ligers_norms or {"fused _normalise", "fused _rotate_each"} <= names
    assert "fused _add_up_rows" in names
