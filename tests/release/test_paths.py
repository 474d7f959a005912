"""What a release stored of a model that could not share starts then, and can now."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from llamafactory_sp.data.templates.setup import Tokenisation
from llamafactory_sp.training.checkpoints.formats.packs import with_packing_of
from llamafactory_sp.training.stages.reference import REFERENCE_FILE
from tests.release.stored import TOLERANCE, assert_has_resumed, config, put_checkpoint_in_place, read, train
from tests.support.sweep import swept
from tests.support.training import logged


@pytest.fixture
def paths(release, monkeypatch):
    """Return the release's folder `paths`, and work in its copy."""
    if not (release / "paths").is_dir():
        pytest.skip("this release stored no model with recurrent layers")
    monkeypatch.chdir("paths")
    return release / "paths"


@pytest.mark.parametrize(
    "run", ["grouped", *map(swept, ("grouped_streamed", "turns_streamed", "turns_tokenized", "dpo_tokenized"))]
)
def test_a_checkpoint_and_the_next_one_resume_with_the_packs_that_they_had(paths, caplog, run):
    checkpoint = put_checkpoint_in_place(paths, run)
    train(run, save_steps=5)
    shutil.rmtree("out/checkpoint-6")
    train(run)
    assert_has_resumed(run)
    assert "earlier release" not in caplog.text
    for name, expected in read("figures.json")[run].items():
        assert logged(config(run), name) == pytest.approx(expected, rel=TOLERANCE), name
    if run == "dpo_tokenized":
        stored, handed_on = (load_file(Path(folder, REFERENCE_FILE)) for folder in (checkpoint, "out/checkpoint-6"))
        torch.testing.assert_close(handed_on, stored, rtol=0, atol=0)


@pytest.mark.sweep
def test_a_new_run_on_the_stored_trees_shares_their_starts(paths):
    train("turns_tokenized", max_steps=1)
    options = config("turns_tokenized")
    assert logged(options, "computed_tokens")[0] < 0.6 * logged(options, "trained_tokens")[0]


@pytest.mark.parametrize(
    ("model_type", "could_share"),
    [("deepseek_v32", False), ("kimi_linear", False), ("falcon_h1", False), ("muse_glimmer", False), ("qwen3", True)],
)
def test_only_a_run_that_began_without_sharing_packs_without_it(paths, model_type, could_share):
    tokenisation = Tokenisation(None, None, None, None)
    description = SimpleNamespace(config=AutoConfig.for_model(model_type), tokenisation=tokenisation)
    layout = SimpleNamespace(description=description, support=SimpleNamespace(can_share=True, teacher=None))
    assert with_packing_of(paths / "grouped/checkpoint-4", layout).can_share == could_share
    assert with_packing_of(None, layout).can_share
