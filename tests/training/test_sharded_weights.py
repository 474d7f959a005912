"""Under FSDP2, each rank reads only its shards of the weights, and they are saved without ever being whole."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import llamafactory_sp
from llamafactory_sp.devices import compiling
from llamafactory_sp.models.loading import boxes, weight_files
from llamafactory_sp.training.engines import fsdp_weights
from tests.support.models import token_rows
from tests.support.ranks import run_ranks, this_rank
from tests.support.training import ONE_REVEALING_STEP, assert_step_matches_stock, load_stock, log_of_training

ROWS = token_rows((21, 9), (9, 9), (13, 2), (17, 5))
REMOTE_CODE = """
from transformers import LlamaForCausalLM


class Model(LlamaForCausalLM):
    def __init__(self, config):
        assert config.name_or_path.endswith("remote")
        super().__init__(config)
"""


@pytest.fixture
def one_step(run_options, tmp_path, monkeypatch):
    """Returns the options of a step over all rows. As in a large model, most weights take several pieces."""
    monkeypatch.setattr(boxes, "PIECE_VALUES", 1000)
    monkeypatch.setattr(compiling, "_optimised", lambda function: function)  # which would take seconds on each rank
    folders = (tmp_path / f"run-{number}" for number in range(100))

    def options_for(model, **settings):
        options = run_options | ONE_REVEALING_STEP | {"fsdp": True, "per_device_train_batch_size": 4}
        return options | {"model_name_or_path": str(model), "output_dir": str(next(folders))} | settings

    return options_for


@pytest.fixture
def values_read_by(monkeypatch):
    """Returns a function that trains, and counts the values that this rank has read from files."""
    counts = []
    read_values = weight_files._read_values

    def counting(*arguments):
        values = read_values(*arguments)
        counts.append(values.numel())
        return values

    def train(options):
        counts.clear()
        llamafactory_sp.train(options, train_dataset=ROWS)
        return sum(counts)

    monkeypatch.setattr(weight_files, "_read_values", counting)
    monkeypatch.setattr(fsdp_weights, "_SAMPLE_VALUES", 1)
    return train


def stored(folder):
    return load_file(Path(folder, "model.safetensors"))


def check_slices(ranks, runs, values_read_by):
    read = run_ranks(ranks, lambda: [values_read_by(options) for options in runs])
    for options, of_ranks in zip(runs, zip(*read, strict=True), strict=True):
        assert_step_matches_stock(options, ROWS)
        base = stored(options["model_name_or_path"])
        assert stored(options["output_dir"]).keys() == base.keys()
        replicas = options.get("dp_replicate_size", 1)
        assert sum(of_ranks) == pytest.approx(replicas * sum(map(torch.numel, base.values())), rel=0.01)
        assert max(of_ranks) < 1.2 * sum(of_ranks) / ranks  # three experts leave the fourth rank without one


def test_each_rank_reads_its_share(one_step, tiny_model, values_read_by):
    """There are more ranks than experts within a group, so each expert is cut too."""
    options = one_step(tiny_model("mixtral", num_local_experts=2), expert_parallel_size=2)
    check_slices(4, [options], values_read_by)


@pytest.mark.sweep
def test_so_it_does_with_replicas_and_offloading(one_step, tiny_model, values_read_by):
    runs = [
        one_step(tiny_model("qwen3_moe"), expert_parallel_size=2, dp_replicate_size=2),
        one_step(tiny_model("deepseek_v3"), expert_parallel_size=2, fsdp_config={"cpu_offload": True}),
        one_step(tiny_model("mixtral", num_local_experts=3, tie_word_embeddings=True, vocab_size=1001)),
    ]
    check_slices(4, runs, values_read_by)


@pytest.mark.sweep
def test_the_first_rank_sends_what_another_lacks_or_has_in_another_version(one_step, tiny_model, tmp_path):
    base = tiny_model("deepseek_v3")
    for name in ("stale", "absent"):
        for rank in "01":
            shutil.copytree(base, tmp_path / rank / name)
    changed = {name: tensor + ("mlp" in name) for name, tensor in stored(base).items()}
    save_file(changed, tmp_path / "1/stale/model.safetensors", {"format": "pt"})
    (tmp_path / "1/absent/model.safetensors").unlink()
    runs = [one_step("stale"), one_step("absent")]

    def one_rank():
        os.chdir(tmp_path / str(this_rank()))
        return [log_of_training(options, train_dataset=ROWS) for options in runs]

    logs, _ = run_ranks(2, one_rank)
    for options, log in zip(runs, logs, strict=True):
        assert "do not all see the same files" in log
        assert_step_matches_stock(options, ROWS, before=load_stock(base))


@pytest.mark.sweep
def test_other_sources_of_weights_give_what_ddp_gives(one_step, tiny_model, tmp_path):
    pickled = shutil.copytree(tiny_model(tie_word_embeddings=True), tmp_path / "pickled")
    torch.save(load_stock(pickled).state_dict(), pickled / "pytorch_model.bin")  # with the head, though it is tied
    (pickled / "model.safetensors").unlink()
    remote = shutil.copytree(tiny_model(), tmp_path / "remote")
    (remote / "own.py").write_text(REMOTE_CODE)
    config = json.loads((remote / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "own.Model"}}
    (remote / "config.json").write_text(json.dumps(config))
    cases = [
        (pickled, {}),
        (remote, {"trust_remote_code": True}),
        (tiny_model(weights=False), {"train_from_scratch": True}),
        (tiny_model(vocab_size=200), {"resize_vocab": True}),
        (tiny_model(), {"finetuning_type": "lora", "use_dora": True}),
    ]
    rows = [{name: [min(token, 199) for token in tokens] for name, tokens in row.items()} for row in ROWS]
    pairs = [
        [one_step(model, fsdp=fsdp, learning_rate=0.1, **settings) for fsdp in (True, False)]
        for model, settings in cases
    ]
    run_ranks(2, lambda: [llamafactory_sp.train(options, train_dataset=rows) for pair in pairs for options in pair])
    for pair in pairs:
        sharded, whole = (load_file(*Path(options["output_dir"]).glob("*.safetensors")) for options in pair)
        torch.testing.assert_close(sharded, whole, rtol=0, atol=1e-6)


@pytest.mark.sweep
def test_missing_weights_and_a_failed_read_stop_every_rank(one_step, tiny_model, tmp_path, monkeypatch):
    lacking = shutil.copytree(tiny_model(), tmp_path / "lacking")
    kept = {name: tensor for name, tensor in stored(tiny_model()).items() if "1.mlp.up_proj" not in name}
    save_file(kept, lacking / "model.safetensors", {"format": "pt"})

    def fail(*_):
        raise OSError("Stale file handle")

    def one_rank():
        with pytest.raises(llamafactory_sp.UserError, match=r"holds no model\.layers\.1\.mlp\.up_proj"):
            llamafactory_sp.train(one_step(lacking), train_dataset=ROWS)
        if this_rank() == 1:
            monkeypatch.setattr(fsdp_weights, "_read_shard", fail)
        with pytest.raises(llamafactory_sp.UserError, match="Rank 1 could not read its weights: Stale file handle"):
            llamafactory_sp.train(one_step(tiny_model()), train_dataset=ROWS)

    run_ranks(2, one_rank)
