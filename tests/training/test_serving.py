"""What a LoRA run leaves for vLLM: an adapter in a form that it takes, or else a merged model."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import llamafactory_sp
from llamafactory_sp.cli.main import main
from llamafactory_sp.models.saving import merging, writer
from llamafactory_sp.models.tuning.adapters import load_adapter
from llamafactory_sp.training.checkpoints import merged
from tests.support.engines import ENGINES
from tests.support.models import token_rows
from tests.support.ranks import this_rank
from tests.support.sweep import swept
from tests.support.training import (
    PLAIN_SGD,
    load_stock,
    load_with_adapter,
    log_of_training,
    logged,
    run_training,
    save_adapter,
    stock_loss,
    train_on_ranks,
)

ROWS = token_rows((21, 10), (9, 9))
IDS = torch.tensor([ROWS[0]["input_ids"]])
MERGED = "merged-for-serving"
EXPERTS = "gate_proj,up_proj,down_proj"


@pytest.fixture
def lora_run(run_options, tiny_model):
    """Two steps, so that both matrices of the adapter have moved."""

    def options(family="llama", engine="ddp", config=None, **settings):
        base = str(tiny_model(family, **config or {}))
        own = {"model_name_or_path": base, "finetuning_type": "lora", "max_steps": 2, "learning_rate": 0.05}
        return run_options | PLAIN_SGD | own | {"per_device_train_batch_size": 2} | ENGINES[engine] | settings

    return options


def train(options):
    size = 2 if "fsdp" in options or "deepspeed" in options else 1
    train_on_ranks(size, options | {"sequence_parallel_size": size}, train_dataset=ROWS)
    return Path(options["output_dir"])


def tensors_in(folder):
    return {name: one for path in Path(folder).glob("*.safetensors") for name, one in load_file(path).items()}


def exported(options, folder):
    arguments = [f"model_name_or_path={options['model_name_or_path']}", f"adapter_name_or_path={options['output_dir']}"]
    assert main(["export", *arguments, f"export_dir={folder}"]) == 0
    return folder


def as_vllm_applies_it(adapter, base):
    """Add the adapter to the base's stored tensors by name, each layer scaled by the first pattern that matches it."""
    settings = json.loads((adapter / "adapter_config.json").read_text())
    matrices = tensors_in(adapter)
    weights = tensors_in(base)

    def setting(patterns, default, name):
        matching = (value for key, value in settings[patterns].items() if re.fullmatch(rf"(.*\.)?({key})", name))
        return next(matching, settings[default])

    for key in [key for key in matrices if ".lora_A." in key]:
        name = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
        rank = setting("rank_pattern", "r", name)
        assert len(matrices[key]) == rank
        scale = setting("alpha_pattern", "lora_alpha", name) / (math.sqrt(rank) if settings["use_rslora"] else rank)
        weights[f"{name}.weight"] = (
            weights[f"{name}.weight"] + scale * matrices[key.replace("_A", "_B")] @ matrices[key]
        )
    return weights


@pytest.mark.parametrize(
    ("family", "engine", "settings"),
    [
        ("qwen3_moe", "ddp", {"lora_target": f"q_proj,{EXPERTS}"}),
        swept("qwen3_moe", "fsdp2", {"lora_target": EXPERTS, "use_rslora": True}),
        swept("mixtral", "ddp", {"lora_target": "v_proj,w1,w2,w3", "lora_alpha": 11}),
        swept("deepseek_v3", "zero3", {}),
        swept("glm4_moe", "ddp", {"use_rslora": True}),
        swept("qwen3_next", "ddp", {}),
        swept("qwen2_moe", "ddp", {"lora_target": "experts.gate_up_proj,experts.down_proj"}),
    ],
    ids=str,
)
def test_an_adapter_on_experts_means_the_same_to_vllm_to_peft_and_to_us(lora_run, tmp_path, family, engine, settings):
    options = lora_run(family, engine, **settings) | {"save_strategy": "steps", "save_steps": 2}
    base = options["model_name_or_path"]
    trained_loss = train_on_ranks(2, options, train_dataset=ROWS * 2, eval_dataset=ROWS)["eval_loss"]
    output = Path(options["output_dir"])
    assert trained_loss < 0.99 * stock_loss(load_stock(base), ROWS).item()
    for load in (load_with_adapter, lambda base, adapter: load_adapter(load_stock(base), str(adapter))):
        assert stock_loss(load(base, output), ROWS).item() == pytest.approx(trained_loss, rel=1e-5)
    expected = tensors_in(exported(options, tmp_path / "export"))
    for adapter in (output, output / "checkpoint-2"):
        torch.testing.assert_close(as_vllm_applies_it(adapter, base), expected)
    saved = json.loads((output / "adapter_config.json").read_text())
    assert max([saved["r"], *saved["rank_pattern"].values()]) <= 16  # vLLM's default max_lora_rank
    assert not (output / MERGED).exists()


@pytest.mark.parametrize("engine", ["ddp", swept("zero3"), swept("fsdp2")])
def test_an_adapter_on_experts_resumes_to_the_uninterrupted_curve(lora_run, tmp_path, engine):
    options = lora_run("deepseek_v3", engine, optim="adamw_torch", learning_rate=0.01)
    output = train(options | {"max_steps": 4, "save_strategy": "steps", "save_steps": 2})
    resumed = options | {"output_dir": str(tmp_path / "next"), "resume_from_checkpoint": str(output / "checkpoint-2")}
    train(resumed | {"max_steps": 4})
    assert logged(resumed, "loss") == pytest.approx(logged(options, "loss"), rel=1e-5)


@pytest.mark.parametrize("family", ["qwen3_moe", swept("deepseek_v3")])
def test_a_stacked_adapter_goes_on_training_at_its_own_rank(lora_run, tmp_path, family):
    """Earlier releases stored that form."""
    options = lora_run(family, learning_rate=0.0)
    base = options["model_name_or_path"]
    adapter = save_adapter(base, tmp_path / "stacked", target_modules=["o_proj", *EXPERTS.split(",")])
    expected = load_with_adapter(base, adapter)
    for generation in ("first", "second"):
        adapter = train(options | {"adapter_name_or_path": str(adapter), "output_dir": str(tmp_path / generation)})
        ours = load_adapter(load_stock(base), str(adapter))
        torch.testing.assert_close(ours.state_dict(), expected.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(ours(IDS).logits, expected(IDS).logits)


@pytest.mark.sweep
def test_experts_stay_stacked_where_vllm_takes_that(lora_run):
    output = train(lora_run("gpt_oss", lora_target="gate_up_proj,down_proj"))
    assert "base_model.model.model.layers.0.mlp.experts.base_layer.lora_A.weight" in tensors_in(output)
    assert not (output / MERGED).exists()


TIED = {"tie_word_embeddings": True}
NEW_TOKEN = {"add_special_tokens": "<a>"}


@pytest.mark.parametrize(
    ("family", "engine", "config", "settings"),
    [
        ("llama", "fsdp2", TIED, NEW_TOKEN),
        *(swept("llama", engine, TIED, NEW_TOKEN) for engine in ("ddp", "zero2", "zero3_offload")),
        *(swept("llama", engine, TIED, {"additional_target": "lm_head"}) for engine in ("ddp", "zero3", "fsdp2")),
        swept("llama", "zero3", None, NEW_TOKEN | {"rope_scaling": "yarn", "cutoff_len": 4096}),
        swept("llama", "fsdp2", TIED, {"lora_target": "embed_tokens,q_proj", "additional_target": "input_layernorm"}),
        swept("llama", "ddp", None, {"use_dora": True}),
        swept("llama", "ddp", None, {"additional_target": "mlp"}),
        swept("gpt2", "ddp", None, {"save_merged_model": True}),
        swept("qwen2_vl", "zero3", None, {"additional_target": "lm_head"}),
        swept("deepseek_v3", "zero3", None, NEW_TOKEN),
        swept("mixtral", "fsdp2", None, NEW_TOKEN | {"lora_target": "w1,w2,w3"}),
        swept("qwen3_vl_moe", "ddp", None, {"lora_target": "experts.down_proj"}),
        swept("qwen3_moe", "ddp", None, {"lora_target": "gate_proj,up_proj"}),
        swept("nemotron_h", "ddp", None, {"lora_target": "experts.up_proj,experts.down_proj"}),
    ],
    ids=str,
)
def test_an_adapter_that_vllm_refuses_leaves_what_export_would(
    lora_run, tmp_path, monkeypatch, family, engine, config, settings
):
    monkeypatch.setattr(merged, "_PART_BYTES", 1)  # a file for each layer
    options = lora_run(family, engine, config, **settings)
    ours = train(options) / MERGED
    expected = exported(options, tmp_path / "export")
    assert len(list(ours.glob("*.safetensors"))) > 2
    torch.testing.assert_close(tensors_in(ours), tensors_in(expected))
    torch.testing.assert_close(load_stock(ours)(IDS).logits, load_stock(expected)(IDS).logits)
    for name in ("vocab_size", "tie_word_embeddings", "rope_parameters"):
        found, wanted = (getattr(AutoConfig.from_pretrained(one), name, None) for one in (ours, expected))
        assert found == wanted
    assert AutoTokenizer.from_pretrained(ours).vocab == AutoTokenizer.from_pretrained(options["output_dir"]).vocab
    assert load_stock(ours).generation_config.eos_token_id == load_stock(expected).generation_config.eos_token_id


@pytest.mark.parametrize("engine", ["ddp", swept("zero3"), swept("fsdp2")])
def test_under_bf16_the_merged_model_is_bfloat16(lora_run, tmp_path, engine):
    options = lora_run(engine=engine, bf16=True, additional_target="lm_head")
    ours = train(options) / MERGED
    expected = {name: one.bfloat16() for name, one in tensors_in(exported(options, tmp_path / "export")).items()}
    torch.testing.assert_close(tensors_in(ours), expected, atol=4e-3, rtol=1.6e-2)
    assert AutoConfig.from_pretrained(ours).dtype == torch.bfloat16


@pytest.mark.sweep
@pytest.mark.parametrize("bits", [4, 8])
def test_under_qlora_the_merged_model_is_the_one_that_was_trained(lora_run, bits):
    config = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 64}
    options = lora_run(config=config, quantization_bit=bits, additional_target="model.norm")
    output = train(options)
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    settings = BitsAndBytesConfig(**nf4 if bits == 4 else {"load_in_8bit": True})
    base = AutoModelForCausalLM.from_pretrained(
        options["model_name_or_path"], quantization_config=settings, device_map="cpu"
    )
    expected = PeftModel.from_pretrained(base.dequantize().float(), output)
    assert not hasattr(AutoConfig.from_pretrained(output / MERGED), "quantization_config")
    torch.testing.assert_close(load_stock(output / MERGED)(IDS).logits, expected(IDS).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.sweep
def test_no_rank_holds_more_than_a_part_of_the_merged_model(lora_run, monkeypatch):
    options = lora_run(engine="fsdp2", config={"num_hidden_layers": 4}, **NEW_TOKEN)
    merge = merging.Merger.merge
    layers_held = []

    def watched(merger, whole):
        assert all(weight.is_meta for weight in merger.plain.parameters())
        layers_held.append({name.split(".layers.")[1][0] for name in whole if ".layers." in name})
        return merge(merger, whole)

    monkeypatch.setattr(merged, "_PART_BYTES", 1)
    monkeypatch.setattr(merging.Merger, "merge", watched)
    held = run_training(2, lambda: llamafactory_sp.train(options, train_dataset=ROWS) and layers_held)
    assert held == [[set(), {"1"}, {"3"}], [{"0"}, {"2"}]]


@pytest.mark.parametrize("obstacle", ["one rank fails", swept("no room"), swept("the base is gone")])
def test_a_merge_that_fails_costs_the_run_nothing(lora_run, monkeypatch, obstacle):
    options = lora_run(**NEW_TOKEN, sequence_parallel_size=2)
    output = Path(options["output_dir"])
    (output / MERGED).mkdir(parents=True)
    (output / MERGED / "earlier").touch()
    merge = merging.Merger.merge

    def fail(*arguments):
        raise OSError("no such luck")

    if obstacle == "one rank fails":
        monkeypatch.setattr(merged, "_PART_BYTES", 1)
        monkeypatch.setattr(merging.Merger, "merge", lambda *both: fail() if this_rank() == 1 else merge(*both))
    elif obstacle == "no room":
        usage = shutil.disk_usage(output)
        is_saved = (output / "adapter_config.json").exists
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1) if is_saved() else usage)
    else:
        monkeypatch.setattr(writer, "read_base_files", fail)
    log = run_training(2, lambda: log_of_training(options, train_dataset=ROWS, eval_dataset=ROWS))[0]
    assert re.search(r"No merged model was saved: (no such luck|The save needs).*\n.*llamafactory-sp export", log)
    assert "eval_loss" in json.loads((output / "all_results.json").read_text())
    assert (output / "adapter_model.safetensors").exists()
    assert [path.relative_to(output) for path in output.rglob(f"*{MERGED}")] == [Path("previous-run-1", MERGED)]


@pytest.mark.parametrize("settings", [{}, NEW_TOKEN | {"save_merged_model": False}], ids=["plain", "turned off"])
def test_otherwise_only_the_adapter_is_saved(lora_run, settings):
    options = lora_run(**settings)
    llamafactory_sp.train(options, train_dataset=ROWS)
    assert not Path(options["output_dir"], MERGED).exists()
