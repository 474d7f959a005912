"""DPO and its relatives, against two plain forward passes in stock transformers."""

import json
import math
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import llamafactory_sp
from llamafactory_sp.cli.main import main
from llamafactory_sp.training.stages.reference import Reference
from tests.support.data import ORACLE, chat, json_lines
from tests.support.engines import ENGINES
from tests.support.preferences import log_prob, plain_loss
from tests.support.sweep import swept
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
from tests.support.vision import save_images, stock_row

TEXTS = [
    ("The tide turns at noon, and the ferry waits for it. When does it leave?", "At noon.", "Never, I would think."),
    ("Q", "A one-token prompt.", "No"),
    ("The tide turns at noon, and the ferry waits for it. Name a knot.", "Bowline", "Bow"),
]
PAIRS = [dict(zip(("instruction", "chosen", "rejected"), texts, strict=True)) for texts in TEXTS]


@pytest.fixture
def dpo_step(run_options):
    layout = {"sequence_parallel_size": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    return run_options | ONE_REVEALING_STEP | layout | {"stage": "dpo", "template": "empty"}


def encoded_pairs(options, texts=TEXTS):
    encode = AutoTokenizer.from_pretrained(options["model_name_or_path"]).encode
    return [
        [{"input_ids": encode(prompt + answer), "labels": [-100] * len(prompt) + encode(answer)} for answer in answers]
        for prompt, *answers in texts
    ]


def check(options, ranks=None, rows=PAIRS, pairs=None):
    train_on_ranks(ranks or options["sequence_parallel_size"], options, train_dataset=rows)
    reference = load_stock(options.get("ref_model") or options["model_name_or_path"])
    if "adapter_name_or_path" in options and "ref_model" not in options:
        reference = load_with_adapter(options["model_name_or_path"], options["adapter_name_or_path"])
    loss_of = plain_loss(options, pairs or encoded_pairs(options), reference)
    (assert_adapter_step_matches_stock if "adapter_name_or_path" in options else assert_step_matches_stock)(
        options, None, loss_of=loss_of
    )


@pytest.mark.parametrize(
    ("kind", "size"),
    [("sigmoid", 1), ("sigmoid", 3), ("hinge", 2), ("nca_pair", 2), ("ipo", 3), ("orpo", 2), ("simpo", 3)],
)
def test_every_loss_under_a_sliding_window(dpo_step, tiny_model, kind, size):
    options = dpo_step | {"model_name_or_path": tiny_model("qwen2"), "pref_loss": kind, "sequence_parallel_size": size}
    options |= {"ref_model": tiny_model("qwen2", initializer_range=0.17)} if kind not in ("orpo", "simpo") else {}
    options |= {"dpo_label_smoothing": 0.2, "pref_ftx": 0.3} if (kind, size) == ("sigmoid", 3) else {}
    check(options | {"sequence_parallel_split": "all" if size == 3 else "auto"})


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (4, ENGINES["zero3"]),
        (2, ENGINES["fsdp2"] | {"sequence_parallel_mode": "ulysses"}),
    ],
    ids=["zero3", "fsdp2"],
)
def test_the_first_loss_is_ln_2_under_engines_that_shard_weights(dpo_step, ranks, settings):
    check(dpo_step | settings, ranks)
    assert logged(dpo_step, "loss") == pytest.approx([math.log(2)], abs=1e-7)


@pytest.mark.parametrize(("engine", "is_tied"), [("zero3", False), ("fsdp2", True), swept("zero3", True)])
def test_another_reference_is_sharded_like_the_policy(dpo_step, tiny_model, monkeypatch, engine, is_tied):
    def check_share(reference, model):
        parts = (weight.ds_tensor if engine == "zero3" else weight.to_local() for weight in model.parameters())
        assert sum(part.numel() for part in parts) == pytest.approx(whole / 2, rel=0.01)
        compute(reference, model)

    folder, compute = tiny_model(initializer_range=0.17, tie_word_embeddings=is_tied), Reference._compute
    whole = load_stock(folder).num_parameters()
    monkeypatch.setattr(Reference, "_compute", check_share)
    check(dpo_step | ENGINES[engine] | {"ref_model": folder})


@pytest.mark.on_gpus_too
@pytest.mark.parametrize("engine", ["ddp", "zero3", "fsdp2"])
def test_under_lora_the_reference_is_the_model_with_the_adapter_that_it_continues(dpo_step, tmp_path, engine):
    adapter = str(save_adapter(dpo_step["model_name_or_path"], tmp_path / "adapter"))
    check(dpo_step | ENGINES[engine] | {"finetuning_type": "lora", "adapter_name_or_path": adapter})
    assert logged(dpo_step, "loss") == pytest.approx([math.log(2)], abs=1e-7)


@pytest.mark.sweep
def test_ref_model_makes_the_bare_base_the_reference(dpo_step, tmp_path):
    base = dpo_step["model_name_or_path"]
    adapter = str(save_adapter(base, tmp_path / "adapter"))
    check(dpo_step | {"finetuning_type": "lora", "adapter_name_or_path": adapter, "ref_model": base})


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("engine", "streaming", "bf16"),
    [
        *((engine, True, True) for engine in ("ddp", "zero2", "zero3", "fsdp2")),
        ("fsdp2", True, False),
        *((engine, False, False) for engine in ("ddp", "zero3")),
    ],
)
def test_a_continued_adapter_stays_the_reference_as_it_started(dpo_step, tmp_path, engine, streaming, bf16):
    """A stream asks the reference at every step, and so does a resume with other pairs to evaluate."""
    base = dpo_step["model_name_or_path"]
    adapter = str(save_adapter(base, tmp_path / "adapter"))
    ranks = 1 if engine == "ddp" else 2
    options = dpo_step | ENGINES[engine] | {"finetuning_type": "lora", "adapter_name_or_path": adapter, "bf16": bf16}
    options |= {"streaming": streaming, "sequence_parallel_size": ranks, "disable_shuffling": True}
    options |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 1, "learning_rate": 0.05}
    options |= {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    train_on_ranks(ranks, options, train_dataset=PAIRS)
    train_on_ranks(ranks, options | {"max_steps": 3}, train_dataset=PAIRS, eval_dataset=PAIRS[1:])

    start = load_with_adapter(base, adapter)
    policies = [load_with_adapter(base, Path(options["output_dir"], f"checkpoint-{step}")) for step in (1, 2, 3)]
    pairs = encoded_pairs(options)
    expected = [plain_loss(options, pairs, start)(policy).item() for policy in policies[:2]]
    expected.append(plain_loss(options, pairs[1:], start)(policies[2]).item())
    first, *later = logged(options, "loss")
    held_out = json.loads(Path(options["output_dir"], "eval_results.json").read_text())["eval_loss"]
    assert first == pytest.approx(math.log(2), abs=1e-7)
    assert max(expected) < 0.65
    assert [*later, held_out] == pytest.approx(expected, abs=0.02 if bf16 else 1e-5)


def test_stock_attention_cannot_share_a_prompt_and_gets_two_samples(dpo_step, tiny_model):
    check(dpo_step | {"model_name_or_path": tiny_model("bloom"), "sequence_parallel_size": 1})


def test_recurrent_layers_share_a_prompt(dpo_step, tiny_model):
    texts = [(2 * prompt, *answers) for prompt, *answers in TEXTS]  # long enough to repay a state
    rows = [dict(zip(PAIRS[0], row, strict=True)) for row in texts]
    options = dpo_step | {"model_name_or_path": tiny_model("qwen3_5_text"), "cutoff_len": 256}
    check(options, rows=rows, pairs=encoded_pairs(options, texts))
    assert logged(options, "computed_tokens")[0] < 0.7 * logged(options, "trained_tokens")[0]


@pytest.mark.parametrize(("model_type", "engine"), [swept("qwen2_5_vl", "zero3"), ("qwen3_5", "ddp")])
def test_pairs_about_images(dpo_step, tiny_model, tmp_path, model_type, engine):
    folder, images = tiny_model(model_type), save_images(tmp_path, (200, 170), (60, 90))
    question, answers = [{"role": "user", "content": "<image><image>Same?"}], ("No.", "Yes, they are.")
    rows = [
        {
            "messages": question,
            "images": images,
            "chosen": {"role": "assistant", "content": answers[0]},
            "rejected": answers[1],
        }
    ]
    options = dpo_step | ENGINES[engine] | {"model_name_or_path": folder, "template": None}
    options |= {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}
    check(options, rows=rows, pairs=[[stock_row(folder, "Same?", answer, images) for answer in answers]])


def test_resuming_keeps_the_first_reference_and_the_logs_are_llama_factorys(dpo_step):
    options = dpo_step | {"max_steps": 4, "learning_rate": 0.05, "save_strategy": "steps", "save_steps": 2}
    options |= {"do_eval": True, "plot_loss": True}
    folder, base = Path(options["output_dir"]), load_stock(options["model_name_or_path"])
    train_on_ranks(2, options, train_dataset=PAIRS, eval_dataset=PAIRS[:1])
    uninterrupted = logged(options, "loss")
    shutil.rmtree(folder / "checkpoint-4")
    metrics = train_on_ranks(2, options, train_dataset=PAIRS, eval_dataset=PAIRS[1:])  # new pairs need the base again
    assert logged(options, "loss") == uninterrupted

    trained, pairs = load_stock(folder), encoded_pairs(options)[1:]
    assert metrics["eval_loss"] == pytest.approx(plain_loss(options, pairs, base)(trained).item(), rel=1e-5)
    chosen, before = (sum(log_prob(model, pair[0])[0].item() for pair in pairs) / 2 for model in (trained, base))
    assert (metrics["eval_logps/chosen"], metrics["eval_rewards/chosen"]) == pytest.approx(
        (chosen, 0.1 * (chosen - before)), rel=1e-4
    )
    lines = [json.loads(line) for line in (folder / "trainer_log.jsonl").read_text().splitlines()]
    assert [line["accuracy"] for line in lines if "loss" in line] == pytest.approx([0, 1, 1, 1])
    assert (folder / "training_rewards_accuracies.png").exists()


def test_evaluating_an_adapter_without_training(dpo_step, tmp_path):
    base = dpo_step["model_name_or_path"]
    adapter = str(save_adapter(base, tmp_path / "adapter"))
    options = dpo_step | {
        "finetuning_type": "lora",
        "adapter_name_or_path": adapter,
        "do_train": False,
        "do_eval": True,
    }
    expected = plain_loss(options, encoded_pairs(options), load_stock(base))(load_with_adapter(base, adapter))
    assert train_on_ranks(2, options, eval_dataset=PAIRS)["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_sigmoid_agrees_with_trl(dpo_step, tiny_model, tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    options = dpo_step | {"ref_model": tiny_model(initializer_range=0.17), "template": "empty"}
    tokenizer = AutoTokenizer.from_pretrained(options["model_name_or_path"], pad_token="<|endoftext|>")
    rows = [
        {"prompt": prompt, "chosen": good + tokenizer.eos_token, "rejected": bad + tokenizer.eos_token}
        for prompt, good, bad in TEXTS
    ]
    train_on_ranks(2, options, train_dataset=rows)
    settings = DPOConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to="none")
    model, reference = load_stock(options["model_name_or_path"]), load_stock(options["ref_model"])
    trl = DPOTrainer(model, reference, settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    batch = trl.data_collator(list(trl.train_dataset))
    assert_step_matches_stock(options, None, before=model, loss_of=lambda model: trl.compute_loss(model, batch))


def test_inspect_counts_the_prompt_once_and_dumps_both_sides(dpo_step, tmp_path, capsys):
    (tmp_path / "pairs.jsonl").write_text(json_lines(PAIRS[:1]))
    settings = {name: dpo_step[name] for name in ("model_name_or_path", "stage", "template")}
    arguments = [f"{name}={value}" for name, value in settings.items()]
    assert main(["inspect", *arguments, f"dataset={tmp_path}/pairs.jsonl", "--dump", f"{tmp_path}/dump.json"]) == 0
    dumped, (chosen, rejected) = json.loads((tmp_path / "dump.json").read_text()), encoded_pairs(dpo_step)[0]
    assert (dumped["chosen_input_ids"], dumped["rejected_labels"]) == (chosen["input_ids"], rejected["labels"])
    assert f"The fullest rank holds {len(''.join(TEXTS[0]))} tokens." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "rows", "message"),
    [
        ({}, [chat("a", "b")], "not a preference pair, which stage: dpo needs"),
        ({"stage": "sft"}, PAIRS, "is a preference pair.*set stage: dpo"),
        (
            {"stage": "sft", "dataset": "dpo", "dataset_dir": ORACLE / "data"},
            None,
            "holds preference pairs.*Set stage: dpo",
        ),
        ({"dataset": "alpaca", "dataset_dir": ORACLE / "data"}, None, "lacks ranking: true"),
        ({"packing": True}, PAIRS, "packing has no meaning under stage: dpo"),
        ({"pref_loss": "orpo", "ref_model": "x"}, PAIRS, "uses no reference"),
    ],
)
def test_mistakes(dpo_step, settings, rows, message):
    with pytest.raises(llamafactory_sp.UserError, match=message):
        llamafactory_sp.train(dpo_step | {"sequence_parallel_size": 1} | settings, train_dataset=rows)
