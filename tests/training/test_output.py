"""What a run leaves in its output folder, and what a second run makes of it."""

import json
import re
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import llamafactory_sp
from llamafactory_sp.models.loading.description import describe_model
from llamafactory_sp.training.options import parse_options
from llamafactory_sp.training.stages import STAGES
from tests.support.data import chat, json_lines
from tests.support.models import token_rows
from tests.support.training import logged, train_on_ranks

ROWS = token_rows(*((10 + 7 * number, 5) for number in range(5)))


def log_lines(options):
    return [json.loads(line) for line in Path(options["output_dir"], "trainer_log.jsonl").read_text().splitlines()]


def test_the_output_folder(run_options, tmp_path, capfd):
    rows = [chat(f"Question {number}?", f"Answer {number}.") for number in range(6)]
    (tmp_path / "rows.jsonl").write_text(json_lines([*rows, chat("unanswered")]))
    options = run_options | {
        "dataset": tmp_path / "rows.jsonl",
        "sequence_parallel_size": 2,
        "val_size": 2,
        "eval_strategy": "epoch",
        "save_strategy": "steps",
        "plot_loss": True,
        "include_num_input_tokens_seen": "non_padding",
    }
    metrics = train_on_ranks(2, options)
    folder = Path(options["output_dir"])
    assert {path.name for path in folder.iterdir()} >= {
        *("model.safetensors", "tokenizer.json", "checkpoint-4", "trainer_state.json", "training_loss.png"),
        *("training_eval_loss.png", "train_results.json", "eval_results.json", "all_results.json"),
    }
    assert json.loads((folder / "all_results.json").read_text()) == metrics
    assert metrics["num_input_tokens_seen"] == 4 * 41
    skip = json.loads((folder / "skipped_samples.jsonl").read_text())
    assert (skip["file"], skip["row"]) == (str(tmp_path / "rows.jsonl"), 7)

    line = log_lines(options)[1]
    assert (line["current_steps"], line["total_steps"], line["percentage"], line["epoch"]) == (2, 4, 50, 0.5)
    assert line["loss"] == logged(options, "loss")[1]
    assert min(line["lr"], line["tokens_per_second"], line["peak_memory_mib"]) > 0
    assert re.fullmatch(r"0:\d\d:\d\d", line["remaining_time"])
    assert re.findall(r"assistant\n⟦Answer \d.<\|im_end\|>\n⟧", capfd.readouterr().out) != []

    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(rows[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    assert (
        tokenizer.decode(prompt["input_ids"][0]) == "<|im_start|>user\nQuestion 0?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert model.generate(**prompt, max_new_tokens=1).shape[1] == prompt["input_ids"].shape[1] + 1
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in model.generation_config.eos_token_id


def test_resuming_inside_the_second_epoch_repeats_the_run_with_its_dropout(run_options, tiny_model):
    options = run_options | {
        "model_name_or_path": tiny_model("gpt2", resid_pdrop=0.3),
        "sequence_parallel_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 8,
        "save_strategy": "steps",
        "save_steps": 4,
        "learning_rate": 1e-2,
    }
    train_on_ranks(2, options, train_dataset=ROWS)
    uninterrupted = logged(options, "loss")
    shutil.rmtree(Path(options["output_dir"], "checkpoint-8"))
    for _ in range(2):  # the second time there is nothing left to do
        train_on_ranks(2, options, train_dataset=ROWS)
        assert logged(options, "loss") == uninterrupted
        assert [line["loss"] for line in log_lines(options) if "loss" in line] == uninterrupted


def test_overwriting_sets_earlier_checkpoints_aside(run_options):
    options, folder = run_options | {"save_strategy": "steps", "save_total_limit": 1}, Path(run_options["output_dir"])
    train_on_ranks(1, options, train_dataset=ROWS)
    train_on_ranks(1, options | {"overwrite_output_dir": True, "max_steps": 2}, train_dataset=ROWS)
    checkpoints = sorted(str(path.relative_to(folder)) for path in folder.rglob("checkpoint-*"))
    assert checkpoints == ["checkpoint-2", "previous-run-1/checkpoint-5"]
    assert max(line["current_steps"] for line in log_lines(options)) == 2


def test_an_earlier_adapter_does_not_stay_beside_a_new_model(run_options):
    for method in ("lora", "full"):
        llamafactory_sp.train(
            run_options | {"finetuning_type": method, "overwrite_output_dir": True}, train_dataset=ROWS
        )
    folder = Path(run_options["output_dir"])
    assert {path.parent.name for path in folder.rglob("adapter_*")} == {"previous-run-1"}
    assert (folder / "model.safetensors").is_file()


def test_resize_vocab_makes_new_tokens_only_if_the_embeddings_must_grow(tiny_model):
    def has_new_tokens(**settings):
        model = tiny_model(weights=False, **settings)
        options = parse_options({"model_name_or_path": model, "template": "chatml", "resize_vocab": True})
        return describe_model(options.model, options.data, options.lora, STAGES["sft"]).tokenisation.has_new_tokens

    assert not has_new_tokens()
    assert has_new_tokens(vocab_size=250)


def test_a_token_that_the_model_never_had_a_row_for_needs_none(run_options, tmp_path):
    base = shutil.copytree(run_options["model_name_or_path"], tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<stray>"], special_tokens=True)
    tokenizer.save_pretrained(base)
    llamafactory_sp.train(
        run_options | {"model_name_or_path": base}, train_dataset=[chat("a", "b"), chat("<stray>", "b")]
    )
    assert AutoModelForCausalLM.from_pretrained(run_options["output_dir"]).config.vocab_size == len(tokenizer) - 1
    assert "no embedding for <stray>" in Path(run_options["output_dir"], "skipped_samples.jsonl").read_text()


def test_weights_without_a_checkpoint_are_not_overwritten(run_options):
    shutil.copytree(run_options["model_name_or_path"], run_options["output_dir"])
    with pytest.raises(llamafactory_sp.UserError, match="overwrite_output_dir"):
        llamafactory_sp.train(run_options, train_dataset=ROWS)


@pytest.mark.parametrize("scratch", [False, True])
def test_new_tokens_and_new_weights_are_the_same_at_every_size(run_options, scratch):
    options = run_options | {
        "add_special_tokens": "<a>,<b>",
        "train_from_scratch": scratch,
        "overwrite_output_dir": True,
    }
    curves = []
    for size in (1, 2):
        train_on_ranks(size, options | {"sequence_parallel_size": size}, train_dataset=[chat("<a>", "<b>")] * 2)
        curves.append(logged(options, "loss"))
    assert curves[1] == pytest.approx(curves[0], rel=1e-5)
    assert AutoModelForCausalLM.from_pretrained(options["output_dir"]).get_input_embeddings().num_embeddings == 320
