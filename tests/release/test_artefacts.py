"""Checkpoints, adapters and tokenised data that a release wrote."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import llamafactory_sp
from llamafactory_sp.cli.main import main
from llamafactory_sp.training.checkpoints.damage import damage_to
from llamafactory_sp.training.checkpoints.record import read_record
from tests.support import engines  # noqa: F401 (it sets DeepSpeed up for forked ranks)
from tests.support.sweep import swept
from tests.support.training import load_stock, logged, train_on_ranks

TOLERANCE = 1e-4  # AdamW magnifies the rounding of another CPU or kernel
RECORD = "llamafactory_sp.json"
REFERENCE = "reference_log_probs.safetensors"


def read(*parts):
    return json.loads(Path(*parts).read_text())


def config(run):
    return read("configs", f"{run}.json")


def train(run, **changes):
    options = config(run) | changes
    if "sequence_parallel_size" in options:
        return train_on_ranks(options["sequence_parallel_size"], options)
    return llamafactory_sp.train(options)


def assert_figures_are_the_releases(run):
    ours = read("out/all_results.json") | {name: logged(config(run), name) for name in ("loss", "grad_norm")}
    for name, expected in read("figures.json")[run].items():
        assert ours[name] == pytest.approx(expected, rel=0.02 if "bf16" in config(run) else TOLERANCE), name


def put_checkpoint_in_place(run):
    return shutil.copytree(f"{run}/checkpoint-4", Path("out/checkpoint-4"))


@pytest.mark.parametrize(
    ("run", "changes"),
    [
        *((run, {}) for run in ("full", "lora", "dpo", "zero2", "fsdp2")),
        *(swept(run, {}) for run in ("zero1_bf16", "zero3", "zero3_lora", "fsdp2_lora", "fsdp2_sharded")),
        *(swept(run, {"sequence_parallel_size": 1}) for run in ("zero1_bf16", "zero2", "zero3", "fsdp2_sharded")),
    ],
    ids=str,
)
def test_a_checkpoint_resumes_to_the_uninterrupted_curve(run, changes):
    checkpoint = put_checkpoint_in_place(run)
    assert read(checkpoint, RECORD)["unlogged_steps"]  # the next logged mean needs them
    # A run that started again would give the same curve, but lose this mark.
    state = read(checkpoint, "trainer_state.json")
    state["log_history"][0]["mark"] = 1
    (checkpoint / "trainer_state.json").write_text(json.dumps(state))
    train(run, **changes)
    assert logged(config(run), "mark") == [1]
    assert read_record(Path("out/checkpoint-9")).is_early  # so that the next resume builds the same model
    assert_figures_are_the_releases(run)


def test_damage_shows_even_where_a_checkpoint_lists_no_files():
    for checkpoint in Path().glob("*/checkpoint-4"):
        assert not damage_to(checkpoint)
        patterns = ("*optim*.*", "pytorch_model*.bin", "*model_states.pt")
        for path in {path for pattern in patterns for path in checkpoint.rglob(pattern)}:
            content = path.read_bytes()
            path.write_bytes(content[:100])
            assert f"{path.name} is cut short" in damage_to(checkpoint)
            path.unlink()
            assert "is missing" in damage_to(checkpoint), path
            path.write_bytes(content)


def test_a_checkpoint_of_a_later_format_is_refused():
    path = put_checkpoint_in_place("full") / RECORD
    path.write_text(json.dumps(read(path) | {"format_version": 3}))
    with pytest.raises(llamafactory_sp.UserError, match="comes from a newer llamafactory-sp"):
        train("full")


def test_a_dpo_checkpoints_reference_is_read_and_not_computed_again():
    put_checkpoint_in_place("dpo")
    # The checkpoint replaces these weights, so only a new reference could come from them.
    weights = Path("model/model.safetensors")
    save_file({name: 2 * weight for name, weight in load_file(weights).items()}, weights, {"format": "pt"})
    train("dpo")
    assert_figures_are_the_releases("dpo")
    stored, handed_on = (load_file(Path(folder, REFERENCE)) for folder in ("dpo/checkpoint-4", "out/checkpoint-8"))
    torch.testing.assert_close(handed_on, stored, rtol=0, atol=0)
    assert safe_open(Path("out/checkpoint-8", REFERENCE), "pt").metadata() == {"format_version": "1"}


def test_a_reference_of_a_later_format_is_refused():
    path = put_checkpoint_in_place("dpo") / REFERENCE
    save_file(load_file(path), path, {"format_version": "2"})
    with pytest.raises(llamafactory_sp.UserError, match=f"{REFERENCE} comes from a newer llamafactory-sp"):
        train("dpo")


@pytest.mark.parametrize("run", ["full", "lora", "dpo"])
def test_the_same_run_writes_the_same_record(run):
    train(run)
    ours, released = (read(folder, "checkpoint-4", RECORD) for folder in ("out", run))
    steps = [pytest.approx(step, rel=TOLERANCE, abs=TOLERANCE) for step in released["unlogged_steps"]]
    ours["run"] = {key: ours["run"][key] for key in released["run"]}  # later releases may add keys
    ours["run"]["settings"] = {key: ours["run"]["settings"][key] for key in released["run"]["settings"]}
    assert ours.pop("files").keys() >= {path.name for path in Path(run, "checkpoint-4").iterdir()} - {RECORD}
    assert ours == released | {"unlogged_steps": steps, "format_version": 2}


@pytest.mark.parametrize(
    ("run", "change", "message"),
    [
        ("full", {"learning_rate": 0.5}, "Its learning_rate is 0.02"),
        ("full", {"seed": 1}, "order of seed 42"),
        ("full", {"per_device_train_batch_size": 1}, "It took 2 packs a step"),
        ("full", {"train_on_prompt": True}, "The training data has changed"),
        ("full", {"rope_theta": 500}, "Its rope_theta is unset"),
        ("lora", {"cutoff_len": 256}, "Its rope_scaling is yarn to cutoff_len=512"),
    ],
)
def test_a_checkpoint_refuses_a_changed_setting(run, change, message):
    put_checkpoint_in_place(run)
    with pytest.raises(llamafactory_sp.UserError, match=message):
        train(run, **change)


@pytest.mark.parametrize("run", ["full", "dpo"])
def test_a_checkpoint_whose_rows_now_give_other_tokens_says_why_and_goes_on_if_asked(run):
    put_checkpoint_in_place(run)
    other_tokens = {"default_system": "Be brief."}
    with pytest.raises(llamafactory_sp.UserError, match=r"encodes it differently: thoughts .*ignore_data_skip: true"):
        train(run, **other_tokens)
    train(run, **other_tokens, ignore_data_skip=True)
    history = read("out/trainer_state.json")["log_history"]
    assert history[0] == read(run, "checkpoint-4/trainer_state.json")["log_history"][0]
    assert history[-1]["step"] == 9
    train(run, **other_tokens)  # its newest checkpoint knows the new tokens


def test_an_adapter_exports_to_the_same_model():
    assert main(["export", "configs/export.json"]) == 0
    expected, model, tokenizer = read("export.json"), load_stock("out"), AutoTokenizer.from_pretrained("out")
    assert tokenizer.apply_chat_template(expected["messages"], tokenize=False) == expected["text"]
    assert tokenizer.encode(expected["text"]) == expected["input_ids"]
    assert model.generation_config.eos_token_id == expected["eos_token_id"]
    assert model.config.rope_parameters == expected["rope_parameters"]
    assert model.config.max_position_embeddings == expected["max_position_embeddings"]
    logits = load_file("export_logits.safetensors")["logits"]
    ours = model(torch.tensor([expected["input_ids"]])).logits[0, -len(logits) :]
    torch.testing.assert_close(ours, logits, rtol=TOLERANCE, atol=TOLERANCE)


def test_an_adapter_trains_further_and_hands_on_its_changes_to_the_base():
    train("further")
    assert_figures_are_the_releases("further")
    assert read("out/base_model_changes.json") == read("adapter/base_model_changes.json")


def test_a_tokenized_path_trains_without_its_source_files():
    for source in Path().glob("*.jsonl"):
        source.unlink()
    train("tokenized")
    assert_figures_are_the_releases("tokenized")


def arrow_content(path):
    table = pa.ipc.open_file(path).read_all()
    return table.schema, [row | {"media": json.loads(row["media"] or "[]")} for row in table.to_pylist()]


def test_the_same_rows_write_the_same_tokenized_path():
    train("tokenized", tokenized_path="ours", do_train=False)
    released = read("tokenized", RECORD)
    later_options = {"split_turns": False, "sample_by": "line", "eval_on_each_dataset": False}
    released["settings"] = later_options | released["settings"]
    assert read("ours", RECORD) == released
    for split in ("train", "eval"):
        assert arrow_content(f"ours/{split}.arrow") == arrow_content(f"tokenized/{split}.arrow")
