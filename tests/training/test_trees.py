"""Sequences that share their starts, against stock transformers run on each sequence alone."""

import json
import random
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

from llamafactory_sp.attention.micro_batch import AttentionSettings, MicroBatchAttention
from llamafactory_sp.data.batching.fingerprint import quick_fingerprint
from llamafactory_sp.data.batching.shards import ShardBuilder
from llamafactory_sp.data.media.files import read_header
from llamafactory_sp.data.samples.sample import SCHEMA, Labelled, Sample, SampleFile, record_batch
from llamafactory_sp.data.samples.trees import join_paths
from llamafactory_sp.data.storage.tokenized_path import MANIFEST, Recipe, save_tokenized
from llamafactory_sp.models.bridge import ShardTask, connect
from llamafactory_sp.models.loading.description import describe_model
from llamafactory_sp.sharding.planner import Planner
from llamafactory_sp.tools.verify.samples import choose
from llamafactory_sp.training.options import parse_options
from llamafactory_sp.training.stages import STAGES
from llamafactory_sp.training.stages.reference import summed_log_probs
from tests.support.attention import random_forest
from tests.support.data import chat
from tests.support.engines import AT_SCALE, ENGINES
from tests.support.models import VOCABULARY_SIZE
from tests.support.ranks import run_group
from tests.support.sweep import swept
from tests.support.templates import vendor_tokenizer
from tests.support.training import (
    ONE_REVEALING_STEP,
    assert_gradients_equal,
    assert_step_matches_stock,
    gradients_of,
    load_stock,
    log_of_training,
    logged,
    run_training,
    stock_loss,
    train_on_ranks,
)
from tests.support.vision import save_images, stock_row


def random_paths(seed, segments=10, longest=40, is_bushy=False):
    """A path to each leaf and to some forks, one of them twice. Each labels a random half of its tokens."""
    draws, (lengths, parents), paths = random.Random(seed), random_forest(seed, segments, longest), []
    if is_bushy:  # so that a side branch has side branches, which few random forests of this size have
        parents = [(segment - 1) // 2 if segment else None for segment in range(len(lengths))]
    for length, parent in zip(lengths, parents, strict=True):
        paths.append(([] if parent is None else paths[parent]) + draws.choices(range(3, VOCABULARY_SIZE), k=length))
    kept = [ids for segment, ids in enumerate(paths) if segment not in parents or draws.random() < 0.3]
    return [{"input_ids": ids, "labels": [draws.choice([token, -100]) for token in ids]} for ids in [*kept, kept[0]]]


def tree_of(rows, vision=None):
    paths = (Labelled(row["input_ids"], row["labels"], len(row["labels"]), media=row.get("items", ())) for row in rows)
    return join_paths(paths, vision)


def stored(folder, samples):
    with pa.ipc.new_file(str(folder / "samples.arrow"), SCHEMA) as writer:
        writer.write_batch(record_batch(range(len(samples)), samples))
    return SampleFile(folder / "samples.arrow", "train")


def with_stored_trees(options, folder, *trees):
    """The options of a run that loads each list of rows as one sample."""
    options = options | {"tokenized_path": str(folder / "tokenized")}
    parsed = parse_options(options | {"split_turns": True})  # only such a run stores trees
    tokenisation = describe_model(parsed.model, parsed.data, parsed.lora, STAGES["sft"]).tokenisation
    samples = stored(folder, [tree_of(rows, tokenisation.vision) for rows in trees])
    save_tokenized(
        folder / "tokenized", {"train": samples}, Recipe(tokenisation, parsed.data, parsed.model, parsed.vision)
    )
    return options


@pytest.fixture
def one_step(run_options):
    layout = {"per_device_train_batch_size": 32, "sequence_parallel_size": 2, "cutoff_len": 512}
    return run_options | ONE_REVEALING_STEP | layout


@pytest.mark.parametrize("seed", range(5))
def test_a_stored_tree_gives_its_paths_back_and_holds_each_start_once(tmp_path, seed):
    rows = random_paths(seed)
    samples = stored(tmp_path, [tree_of(rows)])
    assert [
        {"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels, *_ in samples[0].sequences()
    ] == rows
    starts = {tuple(row["input_ids"][: at + 1]) for row in rows for at in range(len(row["labels"]))}
    assert samples.lengths.tolist() == [len(starts)]
    assert samples[0].labelled_count == sum(label != -100 for row in rows for label in row["labels"][1:])


def test_the_fingerprint_sees_how_often_a_token_is_labelled(tmp_path):
    rows = random_paths(0)
    assert len({quick_fingerprint(stored(tmp_path, [tree_of(one)])) for one in (rows, [*rows, rows[0]])}) == 2


def test_a_tree_is_never_unfolded_where_the_model_can_share(tmp_path, monkeypatch):
    rows, builder = random_paths(1), ShardBuilder(planner=Planner(size=2, crossover=100, shares_all=True))
    samples, trained = stored(tmp_path, [tree_of(rows)]), sum(len(row["labels"]) for row in rows)
    apart = replace(builder, shares_prefixes=False).plan([samples[0]])
    assert (apart.trained_tokens, apart.computed_tokens) == (trained, trained)
    monkeypatch.delattr(Sample, "sequence")
    shared = builder.plan([samples[0]] * 2)
    assert (shared.trained_tokens, shared.computed_tokens) == (2 * trained, samples.lengths[0])


@pytest.mark.parametrize(
    ("size", "ulysses_size", "model_type"),
    [
        *[(1, 1, "gpt_oss"), (2, 2, "qwen2"), (3, 1, "gpt_oss"), (8, 1, "qwen2"), (6, 2, "gpt_oss")],
        (2, 1, "deepseek_v32"),
        (2, 1, "qwen4_text"),
        *[swept(3, 1, "qwen4_moe_text"), swept(2, 2, "granitemoehybrid"), swept(3, 1, "kimi_linear")],
    ],
)
def test_random_forests_give_the_stock_losses_and_gradients(tiny_model, size, ulysses_size, model_type):
    """The models have windows, sinks, picks, states or n-grams. Half of the paths come as a stored tree."""
    stock, ours = (load_stock(tiny_model(model_type)) for _ in range(2))
    connect(ours)
    planner, cases = Planner(size=size, crossover=100), []
    for seed, (shares_all, split_all) in enumerate([(True, True), (True, False), (False, False)], 3 * size):
        rows = random_paths(seed, longest=12 if shares_all else 70, is_bushy=split_all)
        tree = tree_of(rows[::2])
        samples = [Sample(np.array(tree.input_ids), np.array(tree.labels), tree=tree.tree)]
        samples += [Sample(*map(np.array, row.values())) for row in rows[1::2]]
        builder = ShardBuilder(planner=replace(planner, shares_all=shares_all, split_all=split_all))
        cases.append((rows[::2] + rows[1::2], samples, builder))

    def step(group, samples, builder):
        shard = builder.build(samples, group.rank)

        def forward(per_token=False):
            task = ShardTask(shard, MicroBatchAttention(shard.plan, group, AttentionSettings()), per_token=per_token)
            return ours(input_ids=shard.input_ids, shard_task=task)

        with torch.no_grad():
            by_sequence = summed_log_probs(shard, forward, group)
        loss = forward() / shard.labelled_counts.sum()
        return loss.item(), gradients_of(ours, loss), by_sequence

    by_rank = run_group(size, lambda group: [step(group, *case[1:]) for case in cases], ulysses_size=ulysses_size)
    for (rows, _, _), results in zip(cases, zip(*by_rank, strict=True), strict=True):
        (losses, gradients, by_sequence), expected = zip(*results, strict=True), stock_loss(stock, rows)
        assert sum(losses) == pytest.approx(expected.item(), rel=1e-5)
        reference = gradients_of(stock, expected)
        assert_gradients_equal({name: sum(one[name] for one in gradients) for name in reference}, reference, 1e-5, None)
        with torch.no_grad():
            sums = [
                -stock_loss(stock, [row]).item() * sum(label != -100 for label in row["labels"][1:]) for row in rows
            ]
        assert by_sequence[0].tolist() == pytest.approx(sums, rel=1e-5)


def rows_after_one_document(length=60):
    document = random.Random(0).choices(range(3, VOCABULARY_SIZE), k=length)
    return [{name: document + values for name, values in row.items()} for row in random_paths(2)]


@pytest.mark.on_gpus_too
@pytest.mark.parametrize(
    "settings",
    [
        AT_SCALE["zero3"] | {"label_smoothing_factor": 0.1},
        ENGINES["fsdp2"] | {"sequence_parallel_mode": "ulysses"},
        ENGINES["zero2"] | {"sequence_parallel_split": "all"},
        {"share_prefixes": False, "sequence_parallel_size": 1},
    ],
    ids=["zero3", "fsdp2", "zero2", "off"],
)
def test_rows_that_start_alike_give_the_stock_step_and_the_log_counts_their_tokens(one_step, settings):
    options, rows = one_step | settings, rows_after_one_document()
    train_on_ranks(options["sequence_parallel_size"], options, train_dataset=rows)
    assert_step_matches_stock(options, rows)
    line = json.loads(Path(options["output_dir"], "trainer_log.jsonl").read_text().splitlines()[0])
    assert line["trained_tokens"] == sum(len(row["labels"]) for row in rows)
    share = line["computed_tokens"] / line["trained_tokens"]
    assert share < 0.5 if options.get("share_prefixes", True) else share == 1


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("qwen3_5_text", {}), swept("nemotron_h", ENGINES["fsdp2"] | {"sequence_parallel_split": "all"})],
)
def test_recurrent_layers_share_the_start_of_stored_trees(one_step, tiny_model, tmp_path, model_type, settings):
    rows = rows_after_one_document(130)[:4]
    options = one_step | settings | {"model_name_or_path": tiny_model(model_type)}
    options = with_stored_trees(options, tmp_path, rows[:3], rows[3:])
    train_on_ranks(2, options)
    assert_step_matches_stock(options, rows)
    assert logged(options, "computed_tokens")[0] < 0.7 * logged(options, "trained_tokens")[0]


@pytest.mark.parametrize(
    ("model_type", "config", "settings", "cause"),
    [
        ("mixtral", {}, {"moe_aux_loss_coef": 0.5}, "balancing loss"),
        (
            "llama",
            {"max_position_embeddings": 70, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
            {},
            "rotary positions",
        ),
    ],
)
def test_models_that_cannot_share_run_each_path_and_say_so_once(
    one_step, tiny_model, tmp_path, model_type, config, settings, cause
):
    options = (
        one_step | {"model_name_or_path": tiny_model(model_type, **config), "sequence_parallel_size": 1} | settings
    )
    rows = rows_after_one_document()[:4]
    options = with_stored_trees(options, tmp_path, rows[:3], rows[3:])
    log = run_training(options["sequence_parallel_size"], partial(log_of_training, options))[0]
    assert_step_matches_stock(options, rows)
    assert [cause in line for line in log.splitlines() if "cannot share" in line] == [True]
    assert logged(options, "computed_tokens") == logged(options, "trained_tokens")
    assert json.loads((tmp_path / "tokenized" / MANIFEST).read_text())["format_version"] == 2


def test_grouping_counts_every_token_where_the_model_cannot_share(one_step, tiny_model):
    rows = rows_after_one_document()[:3]
    options = one_step | {"sequence_parallel_size": 1, "per_device_train_batch_size": 1, "group_by_prefix": True}
    options |= {"model_name_or_path": tiny_model("mixtral"), "moe_aux_loss_coef": 0.5, "max_steps": 3}
    options |= {"cutoff_len": sum(len(row["labels"]) for row in rows) - 1, "learning_rate": 0.0}
    (log,) = run_training(1, partial(log_of_training, options, train_dataset=rows))
    assert log.count("cannot share") == 1
    assert max(logged(options, "computed_tokens")) <= options["cutoff_len"]


@pytest.mark.parametrize("settings", [{}, {"packing": True, "streaming": True}], ids=["whole", "stream"])
def test_cutoff_len_bounds_a_micro_batch_of_turns_where_the_model_cannot_share(one_step, tiny_model, settings):
    options = one_step | {"model_name_or_path": tiny_model("mixtral"), "moe_aux_loss_coef": 0.5}
    options |= {"split_turns": True, "cutoff_len": 128}
    options |= {"sequence_parallel_size": 1, "per_device_train_batch_size": 1, "max_steps": 3, "learning_rate": 0.0}
    (log,) = run_training(1, partial(log_of_training, options | settings, train_dataset=[chat(*"abcdef")]))
    assert log.count("cannot share") == 1
    computed = logged(options, "computed_tokens")
    assert max(computed) <= 128 if settings else sorted(computed) == [23, 46, 69]


def test_split_turns_of_the_agent_demo_give_the_step_of_a_stock_sample_for_each_answer(one_step, tiny_model, tmp_path):
    tokenizer = vendor_tokenizer("qwen3")
    model = shutil.copytree(tiny_model("qwen3", vocab_size=len(tokenizer)), tmp_path / "model")
    tokenizer.save_pretrained(model)
    options = one_step | {"model_name_or_path": model, "template": None, "split_turns": True, "group_by_prefix": True}
    lines = (Path(__file__).parents[2] / "data/demo_agent.jsonl").read_text().splitlines()[2:4]
    written = [{"messages": json.loads(line)["messages"]} for line in lines]  # the tools are long, at a token a byte
    train_on_ranks(2, options | {"cutoff_len": 4096, "per_device_train_batch_size": 1}, train_dataset=written)

    rows, render = [], partial(tokenizer.apply_chat_template, return_dict=False)
    for messages in (one["messages"] for one in written):
        for at, message in enumerate(messages):
            if message["role"] == "assistant" and message.get("loss", True):
                prompt, ids = render(messages[:at], add_generation_prompt=True), render(messages[: at + 1])[:-1]
                rows.append({"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]})
    assert_step_matches_stock(options, rows)
    assert logged(options, "computed_tokens")[0] < logged(options, "trained_tokens")[0] / 2


def test_the_notice_waits_for_data_that_would_have_shared_and_comes_once(one_step, tiny_model):
    options = one_step | {"model_name_or_path": tiny_model("mixtral"), "moe_aux_loss_coef": 0.5, "learning_rate": 0.0}
    options |= {"sequence_parallel_size": 1, "max_steps": 2, "overwrite_output_dir": True}
    alike = rows_after_one_document()[:3]
    unlike = [{name: values[start:] for name, values in row.items()} for start, row in enumerate(alike)]
    (logs,) = run_training(1, lambda: [log_of_training(options, train_dataset=rows) for rows in (unlike, alike)])
    assert [log.count("cannot share") for log in logs] == [0, 1]


@pytest.mark.sweep
@pytest.mark.parametrize(("model_type", "engine"), [("qwen3_vl", "zero3"), ("idefics3", "ddp")])
def test_a_shared_image_is_encoded_once_and_another_of_its_size_is_not_taken_for_it(
    one_step, tiny_model, tmp_path, model_type, engine
):
    folder, (first, second, other) = tiny_model(model_type), save_images(tmp_path, (200, 170), (90, 60), (90, 60))
    options = one_step | ENGINES[engine] | {"model_name_or_path": folder, "template": None}
    options |= {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}
    parsed = parse_options(options)
    vision, rows = describe_model(parsed.model, parsed.data, parsed.lora, STAGES["sft"]).tokenisation.vision, []
    for images, answer in [([first, second], "No."), ([first, second], "Yes."), ([first, other], "No.")] * 2:
        items = [read_header("image", path, tmp_path, parsed.vision, f"row {len(rows)}") for path in images]
        rows.append(stock_row(folder, "Same?", answer, images) | {"items": list(map(vision.measured, items))})
    options = with_stored_trees(options, tmp_path, rows[:3], *([row] for row in rows[4:]))
    train_on_ranks(2, options)
    assert_step_matches_stock(options, rows[:3] + rows[4:])
    assert logged(options, "computed_tokens")[0] < logged(options, "trained_tokens")[0] / 2

    samples = SampleFile(tmp_path / "samples.arrow", "train")
    assert [path.media[1].sources for path in samples[0].sequences()] == [[second], [second], [other]]
    shard = ShardBuilder(planner=Planner(size=1, crossover=1), vision=vision).build([samples[0], samples[2]], 0)
    assert shard.media.piece_count == 3


def test_verify_shortens_a_tree_to_a_tree_and_forks_a_plain_sample(tmp_path):
    history = list(range(1000))
    rows = [{"input_ids": history[:at] + [7] * 90, "labels": [-100] * at + [7] * 90} for at in range(100, 1000, 100)]
    for given, count in ((rows, 4), (rows[:1], 3)):
        (sample,) = choose(stored(tmp_path, [tree_of(given)]), 64, takes_media=False).samples
        assert [path.labelled_count > 0 and len(path.labels) <= 64 for path in sample.sequences()] == [True] * count
        assert len(sample.labels) < 0.8 * sum(len(path.labels) for path in sample.sequences())
