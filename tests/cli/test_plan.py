import json

import pytest
import yaml
from transformers import AutoConfig

import llamafactory_sp
from llamafactory_sp.cli.main import main
from llamafactory_sp.devices.hardware import card_named
from llamafactory_sp.training.estimate import search
from tests.support.data import chat, json_lines
from tests.support.models import token_rows
from tests.support.ranks import run_ranks

QWEN3_8B = {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288, "vocab_size": 151936}
QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
KINDS = ["weights", "gradients", "optimizer", "activations", "head", "ring", "workspace"]


@pytest.fixture
def plan(tmp_path, capsys):
    """By default for Qwen3-8B, of which there is nothing but config.json."""
    AutoConfig.for_model("qwen3", **QWEN3_8B).save_pretrained(tmp_path / "8b")
    basis = {"model_name_or_path": str(tmp_path / "8b"), "finetuning_type": "full", "bf16": True, "do_train": True}

    def run(*flags, status=0, **options):
        (tmp_path / "config.yaml").write_text(yaml.dump(basis | {"per_device_train_batch_size": 1} | options))
        assert main(["plan", str(tmp_path / "config.yaml"), "--json", str(tmp_path / "plan.json"), *flags]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads((tmp_path / "plan.json").read_text()) | {"out": out}

    return run


def test_a_layout_that_does_not_fit_gets_one_that_does_with_the_same_step(plan):
    given = plan("--gpus", "8", "--gpu", "h100", "cutoff_len=262144")
    assert not given["fits"]
    assert list(given["memory_gib"]) == KINDS
    assert sum(given["memory_gib"].values()) == pytest.approx(given["peak_gib"])
    assert given["memory_gib"]["optimizer"] == pytest.approx(8 * 8_190_735_360 / 2**30)  # the published count
    assert given["longest_sample"] == 0
    assert given["steps"] is None

    pasted = yaml.safe_load(given["out"].split("lines for them:\n\n")[1].split("\n\n")[0])
    assert pasted == given["suggested"]
    assert 8 // pasted["sequence_parallel_size"] * pasted.get("gradient_accumulation_steps", 1) == 8
    followed = plan("--gpus", "8", "--gpu", "h100", cutoff_len=262144, **pasted)
    assert followed["fits"]
    assert followed["seconds_per_step"] == pytest.approx(given["suggested_estimate"]["seconds_per_step"])
    assert followed["suggested"] == {"sequence_parallel_size": pasted["sequence_parallel_size"]}


@pytest.mark.sweep
def test_a_count_of_cards_with_many_divisors_tries_few_sizes_and_misses_no_faster_one(plan, monkeypatch):
    tried = set()
    fitting_choices = search._fitting_choices

    def noting_size(job, layout, savers):
        tried.add(layout["sequence_parallel_size"])
        return fitting_choices(job, layout, savers)

    monkeypatch.setattr(search, "_fitting_choices", noting_size)
    assert plan("--gpus", "110880", cutoff_len=131072)["suggested"]
    assert len(tried) <= 12
    suggested = plan("--gpus", "240", cutoff_len=131072)["suggested"]
    monkeypatch.setattr(search, "_SIZES_WITHOUT_GAIN", 240)
    assert plan("--gpus", "240", cutoff_len=131072)["suggested"] == suggested


def test_the_longest_sample_is_where_fitting_ends(plan):
    flags = "--gpus", "1", "--gpu_memory", "40", "finetuning_type=lora"
    longest = plan(*flags)["longest_sample"]
    assert [plan(*flags, cutoff_len=length)["fits"] for length in (longest, longest + 64)] == [True, False]


def test_where_nothing_fits_it_says_what_would(plan):
    found = plan("--gpus", "1", "--gpu", "rtx4090", finetuning_type="lora", cutoff_len=2**20)
    assert found["suggested"] is None
    shorter = yaml.safe_load(found["out"].split("shorten the samples, with:\n\n")[1].split("\n\n")[0])
    assert plan("--gpus", "1", "--gpu", "rtx4090", finetuning_type="lora", **shorter)["fits"]


def test_a_dataset_gives_its_lengths_and_steps(plan, tiny_model, tmp_path, caplog):
    (tmp_path / "rows.jsonl").write_text(json_lines([chat("a" * 90, "b" * 30), *[chat("cccc", "dddd")] * 9]))
    options = {"model_name_or_path": str(tiny_model(weights=False)), "template": "empty", "cutoff_len": 512}
    found = plan("--gpus", "2", dataset=str(tmp_path / "rows.jsonl"), num_train_epochs=3, **options)
    assert "10 packs, 2 to a step: a mean of 19 tokens, and the longest 120." in found["out"]
    assert found["steps"] == 15
    assert 0 < found["busy_with_fixed_groups"] <= found["busy"] < 1
    assert f"busy {found['busy']:.0%} of the time, against {found['busy_with_fixed_groups']:.0%} with" in found["out"]
    assert found["hours"] == pytest.approx(15 * found["seconds_per_step"] / 3600)

    absent = plan("--gpus", "2", dataset=str(tmp_path / "elsewhere.jsonl"), **options)
    assert "Samples of cutoff_len are assumed" in caplog.text
    assert absent["peak_gib"] > found["peak_gib"]


def test_train_takes_the_suggestion(plan, run_options):
    options = run_options | {"use_cpu": True, "bf16": False, "cutoff_len": 512, "max_steps": 1}
    tight = 0.8 * plan("--gpus", "2", **options)["peak_gib"]
    suggested = plan("--gpus", "2", "--gpu_memory", str(tight), **options)["suggested"]
    assert suggested["sequence_parallel_size"] == 2
    rows = token_rows((512, 512), (512, 512))
    (metrics, _) = run_ranks(2, lambda: llamafactory_sp.train(options | suggested, train_dataset=rows))
    assert metrics["epoch"] == 1  # both samples, as in a step of the given layout


@pytest.mark.parametrize(
    ("options", "barred"),
    [
        ({"pure_bf16": True}, {"deepspeed"}),
        ({"optim": "adafactor"}, {"deepspeed", "fsdp"}),
        ({"finetuning_type": "lora", "quantization_bit": 4}, {"fsdp"}),
    ],
)
def test_no_engine_is_suggested_that_train_would_refuse(plan, options, barred):
    suggested = plan("--gpus", "2", "--gpu_memory", "40", cutoff_len=8192, **options)["suggested"]
    assert not barred & set(suggested or ())


def test_a_suggestion_keeps_the_recipe_in_a_deepspeed_config(plan):
    recipe = {"optimizer": {"type": "Lamb", "params": {"lr": 3e-6}}, "zero_allow_untested_optimizer": True}
    config = recipe | {"zero_optimization": {"stage": 1}, "gradient_accumulation_steps": 4}
    suggested = plan("--gpus", "8", cutoff_len=2**19, gradient_accumulation_steps=4, deepspeed=config)["suggested"]
    assert suggested["gradient_accumulation_steps"] == 4 * suggested["sequence_parallel_size"] > 4
    assert suggested["deepspeed"]["gradient_accumulation_steps"] == "auto"
    assert recipe.items() <= suggested["deepspeed"].items()


def test_a_pair_counts_as_two_samples(plan):
    lora = {"finetuning_type": "lora", "cutoff_len": 32768}
    assert plan(stage="dpo", **lora)["peak_gib"] == plan(per_device_train_batch_size=2, **lora)["peak_gib"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu", "h1000"], "--gpu h1000 is not known. Give its --gpu_memory"),
        (["--gpus", "0"], "gpus=0 must be at least 1."),
        (["--gpu_memory", "much"], "gpu_memory must be a number"),
        (["--gpus", "6", "sequence_parallel_size=4"], "does not divide 6 cards. Change --gpus, or use one of 1, 2, 3"),
        (["--json", "."], "--json . cannot be written"),
    ],
)
def test_mistakes(plan, tiny_model, flags, message):
    assert message in plan(*flags, status=2, model_name_or_path=str(tiny_model(weights=False)))


def test_cards_are_known_by_their_drivers_names():
    names = {
        "NVIDIA H100 80GB HBM3": "h100",
        "NVIDIA H100 PCIe": "h100-pcie",
        "NVIDIA A100-SXM4-40GB": "a100-40gb",
        "NVIDIA H20": "h20",
        "A100-40G": "a100-40gb",
        "NVIDIA RTX A6000": "a6000",
        "NVIDIA GeForce RTX 4090": "rtx4090",
        "NVIDIA RTX PRO 6000 Blackwell Server Edition": "rtx-pro-6000",
    }
    assert {name: card_named(name).name for name in names} == names
