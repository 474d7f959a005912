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
from llamafactory_sp.distributed.world import World
from llamafactory_sp.training.checkpoints.damage import damage_to
from llamafactory_sp.training.checkpoints.record import FORMAT_VERSION, read_record
from tests.release.stored import (
    RECORD,
    TOLERANCE,
    assert_figures_are_the_releases,
    assert_has_resumed,
    config,
    put_checkpoint_in_place,
    read,
    train,
)
from tests.support.sweep import swept
from tests.support.training import load_stock

REFERENCE = "reference_log_probs.safetensors"


@pytest.mark.parametrize(
    ("run", "changes"),
    [
        *((run, {}) for run in ("full", "lora", "dpo", "streamed", "zero2", "zero3", "fsdp2")),
        *((run, {}) for run in ("lora_resized", "lora_moe", "dpo_continued")),
        *(swept(run, {}) for run in ("best", "dpo_continued_streamed", "two_streamed")),
        *(swept(run, {}) for run in ("zero1_bf16", "zero3_lora", "fsdp2_lora", "fsdp2_sharded")),
        *(swept(run, {"sequence_parallel_size": 1}) for run in ("zero1_bf16", "zero2", "zero3")),
        *(swept(run, {"sequence_parallel_size": 1}) for run in ("fsdp2", "fsdp2_sharded")),
    ],
    ids=str,
)
def test_a_checkpoint_resumes_to_the_uninterrupted_curve(release, run, changes):
    checkpoint = put_checkpoint_in_place(release, run)
    assert read(checkpoint, RECORD)["unlogged_steps"]  # the next logged mean needs them
    train(run, **changes)
    assert_has_resumed(run)
    # The next resume must build the same model.
    assert read_record(Path("out/checkpoint-9")).first_version == read(checkpoint, RECORD)["format_version"]
    assert_figures_are_the_releases(run)


@pytest.mark.sweep
def test_a_cut_or_missing_file_shows_in_every_checkpoint(release):
    for stored in release.glob("*/checkpoint-4"):
        checkpoint = shutil.copytree(stored, stored.relative_to(release))
        assert not damage_to(checkpoint, World())
        patterns = ("*optim*.*", "pytorch_model*.bin", "*model_states.pt")
        for path in {path for pattern in patterns for path in checkpoint.rglob(pattern)}:
            content = path.read_bytes()
            path.write_bytes(content[:100])
            assert path.name in damage_to(checkpoint, World())
            path.unlink()
            assert "is missing" in damage_to(checkpoint, World()), path
            path.write_bytes(content)


def test_a_zeroed_file_shows_without_checksums(release):
    state = put_checkpoint_in_place(release, "full") / "trainer_state.json"
    state.write_bytes(bytes((release / "full/checkpoint-4" / state.name).stat().st_size))
    assert state.name in damage_to(state.parent, World())


@pytest.mark.parametrize(("dataset", "first_entry"), [("quiz.jsonl", 0), swept("chats.jsonl", 2)])
def test_a_checkpoints_best_counts_only_on_its_own_evaluation_set(release, dataset, first_entry):
    put_checkpoint_in_place(release, "best")
    train("best", eval_dataset=dataset, max_steps=4)
    state = read("out/trainer_state.json")
    losses = [entry["eval_loss"] for entry in state["log_history"][first_entry:] if "eval_loss" in entry]
    assert losses == [state["best_metric"]] == [read("out/eval_results.json")["eval_loss"]]


def test_a_checkpoint_of_a_later_format_is_refused(release):
    path = put_checkpoint_in_place(release, "full") / RECORD
    path.write_text(json.dumps(read(path) | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(llamafactory_sp.UserError, match="comes from a newer llamafactory-sp"):
        train("full")


def test_a_checkpoint_is_not_resumed_with_a_teacher(release):
    put_checkpoint_in_place(release, "full")
    with pytest.raises(llamafactory_sp.UserError, match="Its teacher_model is unset, and this run's is set"):
        train("full", teacher_model="model")


def test_a_dpo_checkpoints_reference_is_read_and_not_computed_again(release):
    checkpoint = put_checkpoint_in_place(release, "dpo")
    # The checkpoint replaces these weights, so only a new reference could come from them.
    weights = Path("model/model.safetensors")
    save_file({name: 2 * weight for name, weight in load_file(weights).items()}, weights, {"format": "pt"})
    train("dpo")
    assert_figures_are_the_releases("dpo")
    stored, handed_on = (load_file(Path(folder, REFERENCE)) for folder in (checkpoint, "out/checkpoint-8"))
    torch.testing.assert_close(handed_on, stored, rtol=0, atol=0)
    assert safe_open(Path("out/checkpoint-8", REFERENCE), "pt").metadata() == {"format_version": "1"}


def test_a_reference_of_a_later_format_is_refused(release):
    path = put_checkpoint_in_place(release, "dpo") / REFERENCE
    save_file(load_file(path), path, {"format_version": "2"})
    with pytest.raises(llamafactory_sp.UserError, match=f"{REFERENCE} comes from a newer llamafactory-sp"):
        train("dpo")


@pytest.mark.parametrize("run", ["full", "lora", "dpo"])
def test_the_same_run_writes_the_same_record(release, run):
    train(run)
    ours, released = (read(folder, "checkpoint-4", RECORD) for folder in ("out", release / run))
    steps = [pytest.approx(step, rel=TOLERANCE, abs=TOLERANCE) for step in released["unlogged_steps"]]
    ours["run"] = {key: ours["run"][key] for key in released["run"]}  # later releases may add keys
    ours["run"]["settings"] = {key: ours["run"]["settings"][key] for key in released["run"]["settings"]}
    assert ours["files"].keys() >= {path.name for path in Path(release, run, "checkpoint-4").iterdir()} - {RECORD}
    assert ours["run"] == released["run"]
    assert ours["unlogged_steps"] == steps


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
def test_a_checkpoint_refuses_a_changed_setting(release, run, change, message):
    put_checkpoint_in_place(release, run)
    with pytest.raises(llamafactory_sp.UserError, match=message):
        train(run, **change)


@pytest.mark.parametrize("run", ["full", "dpo"])
def test_a_checkpoint_whose_rows_now_give_other_tokens_says_why_and_goes_on_if_asked(release, run):
    put_checkpoint_in_place(release, run)
    other_tokens = {"default_system": "Be brief."}
    with pytest.raises(llamafactory_sp.UserError, match=r"training data has changed.*ignore_data_skip: true"):
        train(run, **other_tokens)
    train(run, **other_tokens, ignore_data_skip=True)
    assert_has_resumed(run)
    assert read("out/trainer_state.json")["global_step"] == 9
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


@pytest.mark.parametrize(("run", "version"), [("tokenized", 1), ("trees", 2), ("apart", 3)])
def test_a_tokenized_path_trains_without_its_source_files(run, version):
    assert read(config(run)["tokenized_path"], RECORD)["format_version"] == version
    for source in Path().glob("*.jsonl"):
        source.unlink()
    train(run)
    assert_figures_are_the_releases(run)


def arrow_content(path):
    table = pa.ipc.open_file(path).read_all()
    return table.schema, [row | {"media": json.loads(row["media"] or "[]")} for row in table.to_pylist()]


def test_the_same_rows_write_the_same_tokenized_path():
    train("tokenized", tokenized_path="ours", do_train=False)
    released = read("tokenized", RECORD)
    later_options = {"split_turns": False, "sample_by": "line", "eval_on_each_dataset": False}
    later_options |= {"weight_column": None, "ignored_columns": []}
    released["settings"] = later_options | released["settings"]
    ours = read("ours", RECORD)
    released.setdefault("tokenizer_digests", ours["tokenizer_digests"])
    released.setdefault("saved_digests", ours["saved_digests"])
    assert ours == released
    for split in ("train", "eval"):
        assert arrow_content(f"ours/{split}.arrow") == arrow_content(f"tokenized/{split}.arrow")
