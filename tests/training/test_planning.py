from dataclasses import replace

import numpy as np
import pytest

import llamafactory_sp
from llamafactory_sp.errors import UserError
from llamafactory_sp.families import TEXT_FAMILIES, VISION_FAMILIES
from llamafactory_sp.sharding.planner import Planner
from llamafactory_sp.tools.plan import job_of
from llamafactory_sp.training import run
from llamafactory_sp.training.options import parse_options
from llamafactory_sp.training.planning.hardware import CARDS, Cluster
from llamafactory_sp.training.planning.memory import Memory
from llamafactory_sp.training.planning.speed import seconds_per_step
from llamafactory_sp.training.planning.workload import Load
from llamafactory_sp.training.reporting import out_of_memory
from scripts import planning_page
from tests.support.memory_cases import TOLERANCE, options_of
from tests.support.models import token_rows
from tests.support.sweep import swept
from tests.support.tensor_memory import measured_peak, planned_peak


@pytest.mark.parametrize(
    "case",
    [
        "long 2 P2 lora",
        "wide 2 zero2",
        *map(swept, ["wide 2 zero3 bf16", "wide 2 fsdp2 bf16", "qwen3 2 P2 tiled", "experts 2 P2"]),
        *map(swept, ["wide 1 ddp", "wide 2 zero1 bf16", "wide 2 zero2_offload bf16", "wide 2 fsdp2 bf16 lora"]),
    ],
)
def test_the_peak_is_that_of_a_real_run(case, tmp_path):
    options, ranks = options_of(case, tmp_path)
    assert planned_peak(options, ranks) == pytest.approx(measured_peak(options, ranks), rel=TOLERANCE)


@pytest.mark.parametrize(
    "family", [one if one == "qwen3_moe" else swept(one) for one in TEXT_FAMILIES + VISION_FAMILIES]
)
def test_every_layer_of_a_family_is_understood(family, tiny_model):
    options = parse_options({"model_name_or_path": str(tiny_model(family)), "cutoff_len": 256, "bf16": True})
    job = job_of(options, Cluster(card=CARDS["h100"], ranks=1))
    for layer in job.model.layers:
        assert bool(layer.mixer) == bool(layer.attention or layer.recurrence)
        assert layer.mixer or layer.mlp or layer.experts
    assert any(layer.attention for layer in job.model.layers)
    assert 0 < job.model.weights.trained < job.model.weights.frozen
    assert min(Memory(job).peak) >= 0
    assert seconds_per_step(Memory(job)) > 0


@pytest.mark.parametrize("window", [None, 100])
def test_attention_is_counted_within_samples_and_windows(window):
    lengths = [900, 300, 50]
    seen = sum(np.minimum(np.arange(length) + 1, window or length).sum() for length in lengths)
    load = Load.of(Planner(size=2, crossover=1000).plan(lengths))
    assert 2 * load.pairs(window) == pytest.approx(seen, rel=0.01)


def test_the_time_is_near_that_of_trls_million_tokens():
    job = planning_page.job("Qwen3-8B", 2**20, 8).changed(planning_page.AS_IN_TRL)
    assert seconds_per_step(Memory(job)) == pytest.approx(380, rel=0.15)


@pytest.mark.sweep
def test_the_page_is_up_to_date():
    assert planning_page.PAGE.read_text() == planning_page.markdown_page(), "run `make docs`"


@pytest.mark.parametrize(("gib", "is_warned"), [(0.001, True), (1, False)])
def test_train_warns_before_the_weights_load(run_options, tiny_model, monkeypatch, caplog, gib, is_warned):
    def as_on_a_card(options, layout, data):
        out_of_memory.warn_if_far_over(options, replace(layout, world=replace(layout.world, uses_gpu=True)), data)

    card = CARDS["h100"]._replace(gib=gib)
    monkeypatch.setattr(run, "warn_if_far_over", as_on_a_card)
    monkeypatch.setattr(Cluster, "here", lambda *_: Cluster(card=card, ranks=1))
    options = run_options | {"model_name_or_path": str(tiny_model(weights=False)), "cutoff_len": 512}
    with pytest.raises(UserError, match=r"The weights of .* could not be loaded"):
        llamafactory_sp.train(options | {"per_device_train_batch_size": 4}, train_dataset=token_rows(*[(500, 9)] * 4))
    assert ("This run needs an estimated" in caplog.text) == is_warned
