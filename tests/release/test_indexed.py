"""What a release stored of a model with indexed attention, whose indexer it did not freeze."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from llamafactory_sp.cli.main import main
from llamafactory_sp.training.checkpoints.formats.indexers import with_towers_of
from llamafactory_sp.training.options import parse_options
from tests.release.stored import TOLERANCE, assert_has_resumed, config, put_checkpoint_in_place, read
from tests.support.models import token_rows
from tests.support.sweep import swept
from tests.support.training import (
    ONE_REVEALING_STEP,
    assert_adapter_step_matches_stock,
    load_stock,
    load_with_adapter,
    logged,
    train_on_ranks,
)

WEIGHTS = "adapter_model.safetensors"
SPLIT = {"sequence_parallel_size": 2, "per_device_train_batch_size": 2}


@pytest.fixture
def indexed(release, monkeypatch):
    """Return the release's folder `indexed`, and work in its copy."""
    if not (release / "indexed").is_dir():
        pytest.skip("this release stored no model with indexed attention")
    monkeypatch.chdir("indexed")
    return release / "indexed"


@pytest.mark.parametrize(
    ("run", "changes"),
    [
        ("full", SPLIT),
        *(swept(run, {}) for run in ("freeze", "lora", "named", "zero3_lora")),
        *(swept(run, SPLIT) for run in ("zero2", "fsdp2")),
    ],
    ids=str,
)
def test_a_checkpoint_resumes_to_the_uninterrupted_curve(indexed, run, changes):
    checkpoint = put_checkpoint_in_place(indexed, run)
    options = config(run) | changes
    if run == "freeze":  # the checkpoints that we then write must resume too
        train_on_ranks(2, options | {"save_steps": 5})
        shutil.rmtree("out/checkpoint-6")
    train_on_ranks(2, options)
    assert_has_resumed(run)
    for name, expected in read("figures.json")[run].items():
        assert logged(options, name) == pytest.approx(expected, rel=TOLERANCE), name
    if options["finetuning_type"] == "lora":
        assert load_file(Path("out", WEIGHTS)).keys() == load_file(checkpoint / WEIGHTS).keys()


@pytest.mark.sweep
def test_an_adapter_on_the_indexer_goes_on_and_exports_whole(indexed):
    """The release left the indexer's B at zero. Here it is not, so that losing it would change the picks."""
    adapter = shutil.copytree(indexed / "lora/checkpoint-4", "adapter")
    weights = load_file(Path(adapter, WEIGHTS))
    of_indexer = {name: weight for name, weight in weights.items() if ".indexer." in name}
    assert len(of_indexer) == 2 * 3
    torch.manual_seed(0)
    for weight in of_indexer.values():
        weight.normal_()
    save_file(weights, Path(adapter, WEIGHTS))

    rows = token_rows((40, 20), (25, 25))
    options = config("lora") | SPLIT | ONE_REVEALING_STEP | {"adapter_name_or_path": adapter, "dataset": None}
    train_on_ranks(2, options | {"weight_decay": 0.0}, train_dataset=rows)
    assert_adapter_step_matches_stock(options, rows)
    saved = load_file(Path("out", WEIGHTS))
    assert all(saved[name].equal(weight) for name, weight in of_indexer.items())

    assert main(["export", "model_name_or_path=model", "adapter_name_or_path=adapter", "export_dir=merged"]) == 0
    expected = load_with_adapter("model", adapter).merge_and_unload()
    torch.testing.assert_close(load_stock("merged").state_dict(), expected.state_dict())


@pytest.mark.parametrize(("model_type", "is_frozen"), [("qwen4", True), ("qwen3_5", False)])
def test_a_run_that_began_without_images_keeps_its_tower_frozen(indexed, model_type, is_frozen):
    options = parse_options({"freeze_vision_tower": False, "freeze_multi_modal_projector": False})
    vision = with_towers_of(indexed / "full/checkpoint-4", options, AutoConfig.for_model(model_type)).vision
    assert vision.freeze_vision_tower == vision.freeze_multi_modal_projector == is_frozen
