import re

import numpy as np
import pytest
from torch.nn import functional
from transformers import AutoConfig

from llamafactory_sp.attention.schedule import Schedule
from llamafactory_sp.cli.main import main
from llamafactory_sp.data.batching import merging
from llamafactory_sp.families import Family
from llamafactory_sp.models.forward import masks
from llamafactory_sp.sharding.mask import CAUSAL
from llamafactory_sp.training.engines import deepspeed
from llamafactory_sp.training.loop import Loop
from tests.support.data import chat, json_lines
from tests.support.engines import ENGINES
from tests.support.models import byte_tokenizer
from tests.support.ranks import run_ranks
from tests.support.sweep import swept
from tests.support.vision import save_images

ROWS = [chat("The tide turns at noon. " * count, "The ferry waits for it. " * count) for count in (1, 3, 40)]
QWEN_72B = {
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
NARROW_QWEN4 = {"hidden_size": 128, "ple_layer_ids": [2], "eos_token_id": 0, "split_ngram_parts": 2}
NARROW_QWEN4 |= dict.fromkeys(("head_dim", "indexer_head_dim", "linear_key_head_dim", "linear_value_head_dim"), 16)


@pytest.fixture
def verify(tmp_path, capfd):
    def run(model, *arguments, rows=ROWS, **settings):
        (tmp_path / "rows.jsonl").write_text(json_lines(rows))
        settings = {"finetuning_type": "full", "template": "chatml", "sequence_parallel_size": 2} | settings
        settings |= {"model_name_or_path": model, "dataset": tmp_path / "rows.jsonl", "max_tokens": 96}
        command = ["verify", *arguments, *(f"{name}={value}" for name, value in settings.items())]
        (status,) = set(run_ranks(2, lambda: main(command)))
        return status, "".join(capfd.readouterr())

    return run


def assert_matches(result):
    status, output = result
    assert status == 0, output[-1500:]
    assert re.search(r"Loss difference: \S+ .*\nWorst gradient difference: .*, in \S+\nVerdict: MATCH", output)


@pytest.mark.parametrize(
    "settings",
    [{}, {"finetuning_type": "lora", "lora_dropout": 0.5} | ENGINES["zero3"], {"bf16": True} | ENGINES["zero2"]],
    ids=["ddp", "lora", "bf16"],
)
def test_a_sound_setup_matches(verify, tiny_model, settings):
    assert_matches(verify(tiny_model("mistral", sliding_window=4096), **settings))


@pytest.mark.parametrize(
    ("arguments", "settings"),
    [((), {"distill_beta": 0.5, "distill_cross_entropy": 0.2}), swept(("--tiny",), {"bf16": True, "fsdp": True})],
)
def test_distillation_matches(verify, tiny_model, arguments, settings):
    teacher = tiny_model("gemma2", sliding_window=4096, vocab_size=320)
    assert_matches(verify(tiny_model(), *arguments, teacher_model=teacher, distill_temperature=2, **settings))


@pytest.mark.sweep
def test_a_teacher_whose_softcap_is_lost_is_found(verify, tiny_model, monkeypatch):
    monkeypatch.setattr(Family, "logit_softcap", None)
    status, output = verify(tiny_model(), teacher_model=tiny_model("gemma2"))
    assert status != 0
    assert "Verdict: MISMATCH" in output


@pytest.mark.sweep
def test_the_rows_weights_are_checked(verify, tiny_model, monkeypatch):
    rows = [row | {"reward": reward} for row, reward in zip(ROWS, (-3e-4, 0, 1e-4), strict=True)]
    assert_matches(verify(tiny_model(), rows=rows, weight_column="reward"))
    monkeypatch.setattr(merging, "_weights_at", lambda sample, tokens: np.ones(len(tokens)))
    status, output = verify(tiny_model(), rows=rows, weight_column="reward")
    assert status == 2
    assert "Verdict: MISMATCH" in output


@pytest.mark.parametrize(("model_type", "settings"), [swept("hy_v4", {}), swept("qwen4_moe_text", NARROW_QWEN4)])
def test_a_tiny_model_with_indexed_attention_matches(verify, tmp_path, model_type, settings):
    AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path / "large")
    byte_tokenizer().save_pretrained(tmp_path / "large")
    assert_matches(verify(tmp_path / "large", "--tiny"))


@pytest.mark.sweep
def test_qlora_on_experts_matches(verify, tiny_model):
    base = tiny_model("mixtral", hidden_size=64, head_dim=16, intermediate_size=128)
    assert_matches(verify(base, finetuning_type="lora", quantization_bit=4))


@pytest.mark.sweep
def test_expert_parallelism_matches(verify, tiny_model):
    assert_matches(verify(tiny_model("qwen3_moe"), "--tiny", fsdp=True, expert_parallel_size=2))


@pytest.mark.sweep
def test_under_offload_verify_takes_its_own_sgd_step(verify, tiny_model, monkeypatch):
    """On GPUs, accelerate swaps the optimizer unless it is told not to."""
    monkeypatch.setattr(deepspeed, "_avoid_compiling", lambda config: None)
    monkeypatch.setattr("accelerate.accelerator.map_pytorch_optim_to_deepspeed", None)
    assert_matches(verify(tiny_model(), **ENGINES["zero2_offload"]))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "settings",
    [{"finetuning_type": "lora"}, {"bf16": True} | ENGINES["zero1"]],
    ids=["lora", "zero1"],
)
def test_tiny_experts_start_on_16_bytes_and_match(verify, tmp_path, monkeypatch, settings):
    grouped_mm = functional.grouped_mm

    def as_on_gpus(tokens, weight, **rest):
        assert weight.data_ptr() % 16 == 0
        return grouped_mm(tokens, weight, **rest)

    monkeypatch.setattr(functional, "grouped_mm", as_on_gpus)
    # Narrow heads, since bfloat16 is slow on a CPU. Their number, which leaves A_log four values, is the real one.
    narrow = {"hidden_size": 128, "head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    AutoConfig.for_model("qwen3_next", **narrow).save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    assert_matches(verify(tmp_path / "model", "--tiny", **settings))


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("qwen2", QWEN_72B),
        *((name, {}) for name in ("gpt_oss", "deepseek_v3")),
        *(swept(name, {}) for name in ("gemma3_text", "qwen3_next")),
        swept("granitemoehybrid", {"layer_types": ["mamba", "attention"] * 16}),
        swept("nemotron_h", {}),
        swept("lfm2_moe", {"layer_types": ["conv", "full_attention"] * 16}),
    ],
)
def test_tiny_needs_no_weights_for_a_full_size_config(verify, tmp_path, model_type, config):
    AutoConfig.for_model(model_type, **config).save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    assert_matches(verify(tmp_path / "model", "--tiny"))


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "qwen2_5_vl", "idefics3"])
def test_tiny_covers_media(verify, tiny_model, tmp_path, model_type):
    images = save_images(tmp_path, *[(100, 60)] * 3)
    rows = [*ROWS[:1], chat("<image>What?", "Noise.") | {"images": images[:1]}]
    rows += [chat("<video>What?", "Noise.") | {"videos": [images]}] if "qwen" in model_type else []
    result = verify(
        tiny_model(model_type, weights=False), "--tiny", rows=rows, template="null", freeze_vision_tower=False
    )
    assert_matches(result)
    assert re.search(r"Samples of (.*) tokens", result[1])[1].count(",") == len(rows) - 1


def test_pairs(verify, tiny_model):
    rows = [{"instruction": "The tide turns. " * 20, "chosen": "It does. " * 20, "rejected": "No."}]
    assert_matches(verify(tiny_model("qwen2"), rows=rows, stage="dpo"))


def drop_the_window(monkeypatch):
    monkeypatch.setattr(masks, "_read", lambda rule: (CAUSAL, None))


def skip_a_ring_step(monkeypatch):
    build = Schedule.__init__
    monkeypatch.setattr(Schedule, "__init__", lambda self, *args: build(self, *args) or setattr(self, "remote", [[]]))


def misjudge_the_loss_scale(monkeypatch):
    compute = Loop.compute_loss

    def halved(*args):
        return compute(*args) / 2

    monkeypatch.setattr(Loop, "compute_loss", halved)


@pytest.mark.parametrize("bf16", [swept(False), True])
@pytest.mark.parametrize("plant", [drop_the_window, skip_a_ring_step, misjudge_the_loss_scale])
def test_a_planted_fault_is_found(verify, tiny_model, monkeypatch, plant, bf16):
    plant(monkeypatch)
    status, output = verify(tiny_model("mistral", sliding_window=4096), bf16=bf16)
    assert status != 0
    assert "Verdict: MISMATCH" in output
