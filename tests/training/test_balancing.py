"""Whole runs whose samples get rings of different widths, against stock transformers run one sample at a time."""

import shutil
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from llamafactory_sp.devices.hardware import CPU, Cluster
from llamafactory_sp.distributed import links
from llamafactory_sp.distributed.mesh import job_group
from llamafactory_sp.distributed.peers import Peers
from llamafactory_sp.training.setup.balancing import with_measured_links
from tests.support.balancing import train_noting_rings
from tests.support.data import chat, json_lines
from tests.support.engines import AT_SCALE, ENGINES
from tests.support.models import token_rows
from tests.support.preferences import plain_loss
from tests.support.ranks import join_cpu_world, run_ranks
from tests.support.sweep import swept
from tests.support.training import (
    ONE_REVEALING_STEP,
    PLAIN_SGD,
    assert_step_matches_stock,
    load_stock,
    logged,
    run_training,
    stock_loss,
    stock_sgd_losses,
)
from tests.support.vision import save_images, stock_row

ROWS = token_rows((499, 200), (290, 31), (120, 120), (50, 0), (41, 7), (30, 30), (9, 3), (1, 1))


@pytest.fixture
def options(run_options):
    return run_options | ONE_REVEALING_STEP | {"cutoff_len": 512, "gradient_accumulation_steps": 2}


def train(options, ranks=4, run=run_training, **datasets):
    """Return the metrics and the rings of all shards. Some rank must have been in rings of different widths at once."""
    metrics, rings = zip(*run(ranks, partial(train_noting_rings, options, **datasets)), strict=True)
    shards = [own for of_rank in rings for own in of_rank]
    assert max(map(len, shards)) > 1
    assert max(size for own in shards for size, _ in own) > options.get("sequence_parallel_size", 1)
    return metrics[0], {ring for own in shards for ring in own}


@pytest.mark.parametrize(
    "engine",
    [
        pytest.param(AT_SCALE["fsdp2"], id="fsdp2", marks=pytest.mark.on_gpus_too),
        pytest.param(AT_SCALE["zero3"], id="zero3", marks=[pytest.mark.sweep, pytest.mark.on_gpus_too]),
        *(pytest.param(ENGINES[name], id=name, marks=pytest.mark.sweep) for name in ("zero1", "zero2")),
    ],
)
def test_every_engine_gives_the_stock_step(options, engine):
    train(options | engine, train_dataset=ROWS)
    assert_step_matches_stock(options, ROWS)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3_next", {"moe_aux_loss_coef": 0.1}),
        ("deepseek_v32", {}),
        swept("granitemoehybrid", {"keep_attention_results": False}),
        swept("gpt_oss", {"sequence_parallel_size": 2, "per_device_train_batch_size": 2}),
        swept("mixtral", {"fsdp": True, "expert_parallel_size": 2, "dp_replicate_size": 2, "moe_aux_loss_coef": 0.1}),
    ],
    ids=["delta net and experts", "indexed", "mamba", "windows and sinks", "experts shared out in replicas"],
)
def test_other_layers_give_the_stock_step(options, tiny_model, model_type, settings):
    options |= settings | {"model_name_or_path": str(tiny_model(model_type))}
    train(options, train_dataset=ROWS)
    assert_step_matches_stock(options, ROWS)


@pytest.mark.parametrize(
    "settings",
    [{}, swept({"sequence_parallel_size": 2, "sequence_parallel_mode": "hybrid", "per_device_train_batch_size": 2})],
    ids=["zigzag-ring", "hybrid"],
)
def test_a_ring_across_machines_trades_heads_within_each(options, settings):
    _, rings = train(options | settings, run=partial(run_ranks, ranks_per_machine=2), train_dataset=ROWS)
    assert (4, 2) in rings
    assert_step_matches_stock(options, ROWS)


@pytest.mark.parametrize("model_type", ["llama", swept("qwen3_5_text")])
def test_trees_give_the_stock_step(options, tiny_model, model_type):
    start, *endings = token_rows((330, 0), (150, 150), (70, 20), (40, 40))
    rows = [{name: start[name] + ending[name] for name in start} for ending in endings] + ROWS[2:]
    options |= {"group_by_prefix": True, "cutoff_len": 600, "gradient_accumulation_steps": 1}
    if model_type != "llama":  # a pack needs room for the branches' states
        options |= {"model_name_or_path": str(tiny_model(model_type)), "cutoff_len": 750}
    train(options, 3, train_dataset=rows)
    assert logged(options, "computed_tokens") == [sum(len(row["input_ids"]) for row in rows) - 2 * 330]
    assert_step_matches_stock(options, rows)


@pytest.mark.parametrize("model_type", ["qwen3_vl", swept("gemma3")])
def test_images_give_the_stock_step(options, tiny_model, tmp_path, model_type):
    folder = tiny_model(model_type)
    paths = save_images(tmp_path, (200, 170), (60, 90), (64, 40))
    turns = [("What is in these? " * 22, "Noise" * 9, paths), ("And here? " * 12, "More", paths[1:2]), ("Hi", "Ho", [])]
    turns += [("Is this the same?", "Yes", paths[2:]), *((f"Is {number} odd?", "Maybe", []) for number in range(9))]
    rows = [chat("<image>" * len(images) + question, answer) | {"images": images} for question, answer, images in turns]
    options |= {"model_name_or_path": folder, "template": None, "cutoff_len": 1024, "per_device_train_batch_size": 4}
    options |= {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}
    train(options, train_dataset=rows)
    assert_step_matches_stock(options, [stock_row(folder, *turn) for turn in turns])


def test_preference_pairs_give_the_step_of_the_formula(options, tiny_model):
    texts = [
        ("The ferry waits for the tide. " * 10, "At noon. " * 20, "Never. " * 9),
        ("Name a knot. " * 9, "Bow", "No"),
    ]
    texts += [("Q", "A one-token prompt.", "No"), ("Why?", "Because " * 5, "So"), ("How?", "Thus", "Somehow")]
    texts += [(f"Is {number} odd? " * 3, "It may well be.", "It is not.") for number in range(3)]
    rows = [dict(zip(("instruction", "chosen", "rejected"), own, strict=True)) for own in texts]
    reference = tiny_model(initializer_range=0.19)
    options |= {"stage": "dpo", "template": "empty", "ref_model": str(reference), "pref_beta": 0.01}
    train(options, train_dataset=rows)
    encode = AutoTokenizer.from_pretrained(reference).encode
    pairs = [
        [{"input_ids": encode(prompt + answer), "labels": [-100] * len(prompt) + encode(answer)} for answer in answers]
        for prompt, *answers in texts
    ]
    assert_step_matches_stock(options, None, loss_of=plain_loss(options, pairs, load_stock(reference)))


def test_a_stream_and_its_evaluation_give_stock_results(options, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json_lines(ROWS[:7] + ROWS[4:5]))
    options |= {"dataset": str(tmp_path / "rows.jsonl"), "streaming": True, "disable_shuffling": True}
    options |= {"do_eval": True, "per_device_eval_batch_size": 1, "eval_on_start": True}
    train(options, eval_dataset=ROWS)
    assert_step_matches_stock(options, ROWS[:7] + ROWS[4:5])
    before = stock_loss(load_stock(options["model_name_or_path"]), ROWS).item()
    assert logged(options, "eval_loss")[0] == pytest.approx(before, rel=1e-5)


@pytest.mark.sweep
def test_a_run_with_fixed_groups_resumes_balanced_on_the_stock_curve(options):
    options |= PLAIN_SGD | {"learning_rate": 0.05, "max_steps": 3, "disable_shuffling": True}
    options |= {"save_strategy": "steps", "save_steps": 1}
    fixed = run_ranks(4, partial(train_noting_rings, options | {"balance_across_groups": False}, train_dataset=ROWS))
    assert [rings for _, rings in fixed] == [[[]] * 6] * 4
    expected = stock_sgd_losses(load_stock(options["model_name_or_path"]), [ROWS] * 3, 0.05)
    assert logged(options, "loss") == pytest.approx(expected, rel=1e-5)

    folder = Path(options["output_dir"])
    for step in (2, 3):
        shutil.rmtree(folder / f"checkpoint-{step}")
    train(options | {"resume_from_checkpoint": str(folder / "checkpoint-1")}, train_dataset=ROWS)
    assert logged(options, "loss") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("milliseconds", "share"), [(0.2, 1), (1.4, 1), (3, 0.25)])
def test_a_link_counts_as_its_data_sheet_halved_until_the_slowest_rank_reaches_it(milliseconds, share):
    """At the data sheet's speed a message takes a millisecond. The clocks are made up, and the last is the slowest."""

    def measure():
        world = join_cpu_world()
        ticks = count(step=milliseconds / 1000 if world.rank == 3 else 1e-4)
        links.time = SimpleNamespace(perf_counter=partial(next, ticks))
        everyone = Peers(range(world.size), world.rank, job_group(world.device, None))
        cluster = Cluster(card=CPU, ranks=4, ranks_per_machine=links.ranks_per_machine(world))
        measured = with_measured_links(cluster, everyone, world)
        return [measured.bandwidth(span) / cluster.bandwidth(span) for span in (2, 4)]

    # The network is expected to be no faster than the link within a machine, as measured just before.
    assert run_ranks(4, measure, ranks_per_machine=2) == [pytest.approx([share, share * share])] * 4
