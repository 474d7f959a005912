"""Running the configs of a release, in the copy of its folder that conftest.py makes."""

import json
import shutil
from pathlib import Path

import pytest

import llamafactory_sp
from tests.support import engines  # noqa: F401 (it sets DeepSpeed up for forked ranks)
from tests.support.training import logged, train_on_ranks

TOLERANCE = 1e-4  # AdamW magnifies the rounding of another CPU or kernel
RECORD = "llamafactory_sp.json"


def read(*parts):
    return json.loads(Path(*parts).read_text())


def config(run):
    if not Path("configs", f"{run}.json").exists():
        pytest.skip(f"this release stored no run called {run}")
    return read("configs", f"{run}.json")


def train(run, **changes):
    options = config(run) | changes
    if "sequence_parallel_size" in options:
        return train_on_ranks(options["sequence_parallel_size"], options)
    return llamafactory_sp.train(options)


def put_checkpoint_in_place(release, run):
    """Copy the run's checkpoint to its output_dir, with a mark in its log that a run which started again would lose."""
    if adapter := config(run).get("adapter_name_or_path"):
        shutil.copytree(release / adapter, adapter)
    checkpoint = shutil.copytree(release / run / "checkpoint-4", Path("out/checkpoint-4"))
    state = read(checkpoint, "trainer_state.json")
    state["log_history"][0]["mark"] = 1
    (checkpoint / "trainer_state.json").write_text(json.dumps(state))
    return checkpoint


def assert_has_resumed(run):
    assert logged(config(run), "mark") == [1]


def assert_figures_are_the_releases(run):
    ours = read("out/all_results.json") | {name: logged(config(run), name) for name in ("loss", "grad_norm")}
    for name, expected in read("figures.json")[run].items():
        assert ours[name] == pytest.approx(expected, rel=0.02 if "bf16" in config(run) else TOLERANCE), name
