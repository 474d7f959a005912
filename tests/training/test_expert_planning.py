"""What `plan` makes of expert parallelism and hybrid sharding. tests/traced compares its figures with traced steps."""

from dataclasses import replace

import pytest

from llamafactory_sp.config.files import read_config
from llamafactory_sp.devices.hardware import CARDS, Cluster
from llamafactory_sp.errors import UserError
from llamafactory_sp.tools.plan import Estimate, job_of
from llamafactory_sp.training.estimate.memory import Memory
from llamafactory_sp.training.estimate.savers import can_fit
from llamafactory_sp.training.estimate.search import fastest, other_methods, remedies
from llamafactory_sp.training.options import parse_options
from scripts import planning_page
from tests.support.commands import ROOT
from tests.support.traced.shapes import decoder_config

IN_FULL = {"finetuning_type": "full", "bf16": True, "fsdp": True, "per_device_train_batch_size": 1, "cutoff_len": 4096}


@pytest.fixture
def job_on(tmp_path):
    """Returns the job of a few layers at their real widths."""

    def job(ranks, model_type="qwen3_moe", **settings):
        decoder_config(model_type, num_hidden_layers=4).save_pretrained(tmp_path)
        options = parse_options(IN_FULL | {"model_name_or_path": str(tmp_path)} | settings)
        return job_of(options, Cluster(card=CARDS["h100"], ranks=ranks))

    return job


def on_cards_of(job, gib):
    return replace(job, cluster=replace(job.cluster, card=job.cluster.card._replace(gib=gib)))


def test_the_search_shares_the_experts_within_a_machine_and_prints_it(job_on):
    lines = list(Estimate.of(job_on(16)).lines())
    assert "expert_parallel_size: 8" in lines
    assert any("1.5 times its even share" in line for line in lines)


def test_replicas_are_chosen_on_a_slow_network_if_the_weights_must_be_sharded(job_on):
    job = job_on(16, "qwen3", gradient_accumulation_steps=8)
    job = replace(job, cluster=replace(job.cluster, network=100))
    in_replicas = job.changed({"dp_replicate_size": 2})
    small_cards = on_cards_of(job, 1.2 * Memory(in_replicas).peak.total / 2**30)
    assert fastest(small_cards).changes["dp_replicate_size"] == 2
    assert Memory(in_replicas).engine.persistent().total == 2 * Memory(job).engine.persistent().total
    assert {"dp_replicate_size": 1} in [changes for changes, _ in remedies(in_replicas, for_activations=False)]


def test_leaving_fsdp_drops_its_sizes(job_on):
    job = job_on(8, finetuning_type="lora", expert_parallel_size=2, dp_replicate_size=2)
    (quantised,) = other_methods(job)
    assert quantised == {"quantization_bit": 4, "fsdp": False, "expert_parallel_size": 1, "dp_replicate_size": 1}


def test_experts_that_stay_in_place_fit_where_gathered_ones_do_not(job_on):
    gathering = job_on(8, "mixtral")
    gathering = on_cards_of(gathering, 0.8 * Memory(gathering).peak.total / 2**30)
    assert not can_fit(gathering)
    assert can_fit(gathering.changed({"expert_parallel_size": 8}))


def test_only_expert_parallelism_needs_room_for_an_uneven_load(job_on):
    job = job_on(8, cutoff_len=65536)
    assert Memory(job).peak == Memory(job.with_even_experts()).peak
    job = job.changed({"expert_parallel_size": 8})
    row_bytes = 65536 * 8 * 2048 * 2
    assert Memory(job).peak.total - Memory(job.with_even_experts()).peak.total > 0.5 * 2 * row_bytes


def test_under_expert_parallelism_a_token_costs_only_its_projections_for_attention(job_on):
    gathering = job_on(16)
    shared = gathering.changed({"expert_parallel_size": 8})
    projections = 2 * 2048 * 4096 + 2 * 2048 * 512
    share = projections / (projections + 8 * 3 * 2048 * 768)
    assert shared.batching.planner.crossover == pytest.approx(share * gathering.batching.planner.crossover)
    hop_costs = [job.batching.balancer.rings.costs.hop_in_machine for job in (shared, gathering)]
    assert share * hop_costs[0] == pytest.approx(hop_costs[1])


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("qwen3_moe", {"expert_parallel_size": 8, "dp_replicate_size": 2}, "the 4 ranks holding .* Use 1, 2 or 4"),
        ("qwen3", {"expert_parallel_size": 2}, "this qwen3 model has none"),
        ("qwen3", {"dp_replicate_size": 16}, "dp_replicate_size=16 does not divide"),
    ],
)
def test_plan_refuses_the_sizes_that_train_would(job_on, model_type, settings, message):
    with pytest.raises(UserError, match=message):
        job_on(8, model_type, **settings)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "model", "cards"),
    [("qwen3_30b_a3b", "Qwen3-30B-A3B", 8), ("qwen3_235b_a22b_lora", "Qwen3-235B-A22B", 32)],
)
def test_the_shipped_configs_fit_their_cards(name, model, cards):
    options = parse_options(read_config(ROOT / "configs" / f"{name}.yaml"))
    job = planning_page.job(model, options.data.cutoff_len, cards, options.run.finetuning_type)
    assert can_fit(replace(job, options=options))
