from dataclasses import replace
from itertools import product

import numpy as np
import psutil
import pytest
import torch

import llamafactory_sp
from llamafactory_sp.devices import hardware
from llamafactory_sp.devices.hardware import CARDS, GIB, Cluster
from llamafactory_sp.errors import UserError
from llamafactory_sp.families import TEXT_FAMILIES, VISION_FAMILIES
from llamafactory_sp.models.memory import tiled_mlp
from llamafactory_sp.sharding.nesting import GroupPlan
from llamafactory_sp.sharding.planner import Planner
from llamafactory_sp.tools.plan import job_of
from llamafactory_sp.training import run
from llamafactory_sp.training.estimate import fitting
from llamafactory_sp.training.estimate.fitting import fit_into_memory
from llamafactory_sp.training.estimate.load import Load
from llamafactory_sp.training.estimate.memory import Memory
from llamafactory_sp.training.estimate.savers import SAVERS, as_run, automatic_savers, open_savers
from llamafactory_sp.training.estimate.search import other_methods, remedies
from llamafactory_sp.training.estimate.speed import seconds_before_training, seconds_per_step
from llamafactory_sp.training.options import parse_options
from llamafactory_sp.training.setup import layout as layout_module
from scripts import planning_page
from tests.support.engines import ENGINES
from tests.support.memory_cases import TOLERANCE, options_of
from tests.support.models import token_rows
from tests.support.ranks import run_ranks
from tests.support.sweep import swept, with_own_code
from tests.support.tensor_memory import measured_peak, planned_peak
from tests.support.traced import save_model
from tests.support.training import load_stock


@pytest.mark.parametrize(
    "case",
    [
        "long 2 P2 lora",
        swept("wide 2 zero2"),
        *map(swept, ["wide 2 zero3 bf16", "wide 2 fsdp2 bf16", "qwen3 2 P2 tiled", "experts 2 P2"]),
        *map(swept, ["wide 1 ddp", "wide 2 zero2_offload bf16"]),
    ],
)
def test_the_peak_is_that_of_a_real_run(case, tmp_path):
    options, ranks = options_of(case, tmp_path)
    assert planned_peak(options, ranks) == pytest.approx(measured_peak(options, ranks), rel=TOLERANCE)


@pytest.mark.parametrize(
    "family", [one if one == "qwen3_moe" else swept(one) for one in with_own_code(TEXT_FAMILIES + VISION_FAMILIES)]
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
    plan = GroupPlan.of(Planner(size=2, crossover=1000).plan(lengths))
    assert sum(Load.of(plan, rank).pairs(window) for rank in range(2)) == pytest.approx(seen, rel=0.01)


def test_the_time_is_near_that_of_trls_million_tokens():
    job = planning_page.job("Qwen3-8B", 2**20, 8).changed(planning_page.AS_IN_TRL)
    assert seconds_per_step(Memory(job)) == pytest.approx(380, rel=0.15)


@pytest.mark.sweep
def test_the_pages_are_up_to_date():
    for page, text in planning_page.markdown_pages().items():
        assert page.read_text() == text, "run `make docs`"


@pytest.mark.sweep
def test_loading_counts_on_the_host():
    """Qwen3-235B is stored in bfloat16, and a rank that loads it whole holds it in float32."""
    job = planning_page.job("Qwen3-235B-A22B", 8192, 256).changed({"fsdp": True})
    job = replace(job, cluster=replace(job.cluster, host_gib=512))
    whole = 4 * 235_093_634_560  # the published count
    sliced = Memory(job)
    assert sliced.host <= 2**30
    assert sliced.fits
    assert Memory(job.changed({"train_from_scratch": True})).host == whole + sliced.host
    unsliced = Memory(job.changed({"fsdp_config": {"cpu_ram_efficient_loading": False}}))
    assert unsliced.host == 8 * whole
    assert not unsliced.fits


def test_weights_that_stay_in_their_mapped_file_do_not():
    job = planning_page.job("Qwen3-8B", 8192, 8, "lora")
    assert Memory(job).host == 8 * 4 * job.model.weights.trained  # each rank's adapter, in float32


def test_embeddings_count_as_trained_only_if_they_grow(tiny_model):
    def model_with(folder, **settings):
        options = {"model_name_or_path": str(folder), "finetuning_type": "lora", "max_steps": 1} | settings
        return job_of(parse_options(options), Cluster(card=CARDS["h100"], ranks=1)).model

    base = tiny_model(weights=False)
    plain = model_with(base, resize_vocab=True, template="default")
    grown = model_with(base, resize_vocab=True, template="llama3")  # its markup is new to the tokenizer
    assert plain.embedding.trained == 0
    assert grown.vocabulary > plain.vocabulary
    assert grown.embedding.trained == grown.vocabulary * grown.hidden


def test_a_reference_model_counts_where_it_stays_and_where_it_runs(tiny_model):
    def job_with(**settings):
        options = {"model_name_or_path": str(tiny_model(weights=False)), "stage": "dpo", "finetuning_type": "full"}
        options |= {"bf16": True, "cutoff_len": 2**16, "max_steps": 10} | settings
        return job_of(parse_options(options), Cluster(card=CARDS["h100"], ranks=1))

    stored, streamed, without = job_with(), job_with(streaming=True), job_with(streaming=True, pref_loss="simpo")
    assert Memory(streamed).peak.total - Memory(without).peak.total == pytest.approx(2 * stored.model.weights.total)
    assert Memory(stored).peak.total == Memory(without).peak.total
    forward_pass = seconds_per_step(Memory(streamed)) - seconds_per_step(Memory(without))
    assert 0.15 < forward_pass / seconds_per_step(Memory(without)) < 0.4
    assert seconds_before_training(stored, 10) == pytest.approx(10 * forward_pass)


@pytest.mark.parametrize(
    ("cgroups", "files", "gib"),
    [
        ("0::/", {"memory.max": GIB}, 1),
        ("0::/job/step/task", {"job/memory.max": GIB, "job/step/task/memory.max": "max"}, 1),
        ("5:cpu,memory:/job/step\n4:cpuset:/", {"memory/job/memory.limit_in_bytes": 2 * GIB}, 2),
        ("0::/job", {"job/memory.max": "max", "other/memory.max": GIB}, None),
    ],
    ids=["a container", "a scheduler's job", "cgroups v1", "no limit"],
)
def test_the_host_is_as_large_as_its_cgroups_allow(tmp_path, monkeypatch, cgroups, files, gib):
    for name, content in (files | {"own": cgroups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(hardware, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(hardware, "_CGROUP_ROOT", tmp_path)
    assert hardware.host_bytes() == (gib * GIB if gib else psutil.virtual_memory().total)


def test_the_savers_are_the_fastest_that_fit():
    for length in (2**18, 768 * 2**10, 2**21):
        job = planning_page.job("Qwen3-8B", length, 8).changed({"fsdp": True})
        mixtures = [dict(zip(SAVERS, values, strict=True)) for values in product((False, True), repeat=3)]
        fitting = [memory for mixture in mixtures if (memory := Memory(job.changed(mixture))).fits]
        chosen = Memory(as_run(job))
        assert chosen.fits
        if Memory(job).fits:
            assert automatic_savers(job) == {}
        else:
            assert seconds_per_step(chosen) <= 1.005 * min(map(seconds_per_step, fitting))


@pytest.mark.parametrize(
    ("settings", "barred"),
    [
        ({}, set()),
        ({"tiled_mlp": False}, {"tiled_mlp"}),
        ({"use_unsloth_gc": False, "keep_attention_results": True}, {"use_unsloth_gc", "keep_attention_results"}),
        ({"gradient_checkpointing_kwargs": {"offload": False}}, {"use_unsloth_gc"}),
        ({"disable_gradient_checkpointing": True}, {"use_unsloth_gc", "keep_attention_results"}),
        ({"lora_dropout": 0.05}, {"tiled_mlp"}),
        ({"lora_dropout": 0.05, "lora_target": "q_proj"}, set()),
        ({"enable_liger_kernel": True}, {"tiled_mlp"}),
        ({"use_cpu": True}, set(SAVERS)),
    ],
)
def test_no_saver_overrides_a_setting_or_changes_dropout(tiny_model, settings, barred):
    options = parse_options({"model_name_or_path": str(tiny_model(weights=False)), "bf16": True} | settings)
    assert set(SAVERS) - set(open_savers(job_of(options, Cluster(card=CARDS["h100"], ranks=1)))) == barred


def test_an_mlp_with_its_own_dropout_is_not_tiled(tmp_path):
    options = parse_options({"model_name_or_path": save_model(tmp_path, "seed_oss", residual_dropout=0.1)})
    assert "tiled_mlp" not in open_savers(job_of(options, Cluster(card=CARDS["h100"], ranks=1)))


def test_checkpoints_go_to_the_host_only_if_it_has_room():
    job = planning_page.job("Qwen3-8B", 2**21, 8).changed({"fsdp": True})
    assert "use_unsloth_gc" in automatic_savers(job)
    assert "use_unsloth_gc" not in automatic_savers(replace(job, cluster=replace(job.cluster, host_gib=128)))


@pytest.mark.sweep
def test_advice_names_only_what_lowers_the_estimate():
    """Quantising does not help where the activations are too large, and rules out sharding."""
    assert list(other_methods(planning_page.job("Qwen3-235B-A22B", 2**22, 1, "lora"))) == []
    small_host = Cluster(card=CARDS["h100"], ranks=1, host_gib=64)
    dense = replace(planning_page.job("Llama-3.1-70B", 4096, 1, "lora"), cluster=small_host)
    assert list(other_methods(dense)) == [{"quantization_bit": 4}]

    job = planning_page.job("Qwen3-8B", 512, 8)  # the weights fill it, so no saver of activations helps
    assert [changes for changes, _ in remedies(job)] == [{"fsdp": True}, {"finetuning_type": "lora"}]


@pytest.fixture
def as_on_cards(monkeypatch):
    """Makes CPU ranks decide on savers as ranks on cards would. A rank's card is a function of the rank."""

    def install(gib_of_rank):
        def fit(options, layout, data, resumed):
            fitted = fit_into_memory(
                options, replace(layout, world=replace(layout.world, uses_gpu=True)), data, resumed
            )
            return fitted._replace(layout=replace(fitted.layout, world=layout.world), job=None)

        def here(world):
            return Cluster(card=CARDS["h100"]._replace(gib=gib_of_rank(world.rank)), ranks=world.size)

        monkeypatch.setattr(run, "fit_into_memory", fit)
        monkeypatch.setattr(Cluster, "here", here)

    return install


def test_what_cannot_fit_is_refused_before_the_weights_load(run_options, tiny_model, as_on_cards):
    options = run_options | {"model_name_or_path": str(tiny_model(weights=False)), "cutoff_len": 512}
    options |= {"per_device_train_batch_size": 8}
    needed = Memory(job_of(parse_options(options), Cluster(card=CARDS["h100"], ranks=1))).peak.total / GIB
    as_on_cards(lambda _: needed / 3)
    with pytest.raises(UserError, match=r"cannot fit.*\n.*layout that should fit.*\n  per_device_train_batch_size: 1"):
        llamafactory_sp.train(options, train_dataset=token_rows(*[(512, 512)] * 8))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("settings", "lengths"),
    [
        ({"streaming": True}, [20] * 4),
        ({}, [20] * 4),
        ({"disable_shuffling": True}, [20, 2**15]),
    ],
    ids=["a stream", "short samples", "a long sample beyond max_steps"],
)
def test_nothing_is_refused_for_lengths_that_it_does_not_meet(run_options, as_on_cards, settings, lengths):
    as_on_cards(lambda _: 0.004)
    options = run_options | {"cutoff_len": 2**15, "max_steps": 1, "use_unsloth_gc": False} | settings
    assert llamafactory_sp.train(options, train_dataset=token_rows(*[(length, 9) for length in lengths]))["train_loss"]


@pytest.mark.parametrize("failing", ["Job.of", "automatic_savers"])
def test_a_failed_estimate_stops_no_run(run_options, as_on_cards, monkeypatch, caplog, failing):
    as_on_cards(lambda _: 1e-6)
    monkeypatch.setattr(f"llamafactory_sp.training.estimate.fitting.{failing}", lambda *_: 1 / 0)
    assert llamafactory_sp.train(run_options | {"max_steps": 1}, train_dataset=token_rows((20, 9)))["train_loss"]
    assert "Memory cannot be estimated" in caplog.text


def test_an_untested_family_is_warned_and_not_refused(run_options, as_on_cards, monkeypatch, caplog):
    as_on_cards(lambda _: 1e-6)
    check_model = layout_module.check_model
    monkeypatch.setattr(layout_module, "check_model", lambda *a, **k: check_model(*a, **k)._replace(is_tested=False))
    options = run_options | {"max_steps": 1, "use_unsloth_gc": False}
    assert llamafactory_sp.train(options, train_dataset=token_rows((20, 9)))["train_loss"]
    assert "This run may not fit" in caplog.text


@pytest.mark.parametrize("engine", ["ddp", swept("zero3"), swept("fsdp2")])
def test_a_resume_on_a_smaller_card_takes_savers_on_all_ranks_and_ends_the_same(
    run_options, as_on_cards, monkeypatch, tmp_path, engine
):
    monkeypatch.setattr(tiled_mlp, "TILE_TOKENS", 16)
    options = run_options | ENGINES[engine] | {"sequence_parallel_size": 2, "max_steps": 2, "use_unsloth_gc": False}
    options |= {"save_strategy": "steps", "save_steps": 1, "optim": "sgd", "learning_rate": 0.5}
    rows = token_rows((120, 60), (100, 50))

    def savers_by_card(job):
        return {"tiled_mlp": True, "keep_attention_results": False} if job.cluster.card.gib < 80 else {}

    def one_rank(settings):
        layouts = []
        build_loop = run.build_loop
        run.build_loop = lambda *arguments, **named: layouts.append(arguments[2]) or build_loop(*arguments, **named)
        llamafactory_sp.train(options | settings, train_dataset=rows)
        return layouts[0].tiles_mlp, layouts[0].recomputation.keeps_attention

    monkeypatch.setattr(fitting, "automatic_savers", savers_by_card)
    as_on_cards(lambda _: 80)
    assert run_ranks(2, lambda: one_rank({})) == [(False, True)] * 2
    as_on_cards(lambda rank: 40 if rank else 80)
    resumed = {"resume_from_checkpoint": f"{options['output_dir']}/checkpoint-1", "output_dir": str(tmp_path / "again")}
    assert run_ranks(2, lambda: one_rank(resumed)) == [(True, False)] * 2
    whole, again = (load_stock(folder).state_dict() for folder in (options["output_dir"], resumed["output_dir"]))
    torch.testing.assert_close(again, whole, atol=1e-5, rtol=1e-4)
