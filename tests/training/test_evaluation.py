"""What an evaluation reports, against stock transformers run one sample at a time."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from transformers import AutoTokenizer

import llamafactory_sp
from llamafactory_sp.errors import UserError
from tests.support.data import json_lines
from tests.support.engines import ENGINES
from tests.support.models import token_rows
from tests.support.sweep import swept
from tests.support.training import (
    PLAIN_SGD,
    load_stock,
    load_with_adapter,
    logged,
    save_adapter,
    stock_loss,
    stock_outputs,
    train_on_ranks,
)


def with_some_hits(model, rows):
    """A random model would predict none of random labels."""
    for row in rows:
        likeliest = stock_outputs(model, row).logits[0].argmax(-1).tolist()
        for place in range(3, len(likeliest), 3):
            row["labels"][place] = -100 if row["labels"][place] == -100 else likeliest[place - 1]
    return rows


@torch.no_grad()
def stock_figures(model, rows):
    """The mean loss, the accuracy, and the buckets."""
    losses, hits = defaultdict(list), []
    for row in rows:
        logits = stock_outputs(model, row).logits[0]
        for position, label in enumerate(row["labels"]):
            if position and label != -100:
                stop = max(256, 2 ** position.bit_length())
                losses[stop].append(functional.cross_entropy(logits[position - 1], torch.tensor(label)).item())
                hits.append(logits[position - 1].argmax().item() == label)
    buckets = [
        {"start": stop // 2 * (stop > 256), "stop": stop, "tokens": len(own), "loss": sum(own) / len(own)}
        for stop, own in sorted(losses.items())
    ]
    return sum(map(sum, losses.values())) / len(hits), sum(hits) / len(hits), buckets


def assert_positions(options, buckets):
    written = json.loads(Path(options["output_dir"], "eval_loss_by_position.json").read_text())
    assert written == [pytest.approx(bucket, rel=1e-5) for bucket in buckets]


@pytest.fixture
def evaluating(run_options):
    return run_options | {"do_train": False, "do_eval": True, "compute_accuracy": True, "cutoff_len": 1100}


def write_datasets(folder, datasets):
    for name, rows in datasets.items():
        (folder / f"{name}.jsonl").write_text(json_lines(rows))
    (folder / "dataset_info.json").write_text(json.dumps({name: {"file_name": f"{name}.jsonl"} for name in datasets}))
    return {"dataset_dir": str(folder)}


@pytest.mark.parametrize(
    ("model_type", "ranks", "settings"),
    [
        ("llama", 4, {"sequence_parallel_size": 2, "packing": True, "use_dft_loss": True}),
        ("bloom", 1, {"per_device_eval_batch_size": 2, "use_dft_loss": True}),
        swept("gemma2", 3, {"sequence_parallel_size": 3, "per_device_eval_batch_size": 3} | ENGINES["zero3"]),
        swept("llama", 2, {"sequence_parallel_size": 2, "fused_kernels": True} | ENGINES["fsdp2"]),
        swept("llama", 2, {"sequence_parallel_size": 2, "finetuning_type": "lora", "adapter_name_or_path": "head"}),
    ],
)
def test_positions_datasets_and_accuracy(evaluating, tiny_model, tmp_path, model_type, ranks, settings):
    options = evaluating | settings | {"model_name_or_path": tiny_model(model_type), "eval_on_each_dataset": True}
    model = load_stock(options["model_name_or_path"])
    if "adapter_name_or_path" in options:
        adapter = save_adapter(options["model_name_or_path"], tmp_path / "adapter", target_modules=["lm_head"])
        options["adapter_name_or_path"], model = str(adapter), load_with_adapter(options["model_name_or_path"], adapter)
    rows = with_some_hits(model, token_rows((300, 300), (40, 9), (1030, 6), (257, 2), (30, 30), (25, 20)))
    rows.append({name: values[:280] + values[:9] for name, values in rows[0].items()})  # which shares its start
    datasets = {"long": [rows[0], rows[-1], *rows[1:3]], "short": rows[3:-1]}
    write_datasets(tmp_path, datasets)
    paths = {f"{tmp_path}/{name}.jsonl": own for name, own in datasets.items()}
    metrics = train_on_ranks(ranks, options | {"eval_dataset": list(paths)})
    for prefix, own in (("eval", rows), *((f"eval_{path}", own) for path, own in paths.items())):
        loss, accuracy, _ = stock_figures(model, own)
        assert 0.2 < accuracy < 0.5
        assert (metrics[f"{prefix}_loss"], metrics[f"{prefix}_accuracy"]) == pytest.approx((loss, accuracy), rel=1e-5)
    assert_positions(options, buckets := stock_figures(model, rows)[2])
    assert [bucket["start"] for bucket in buckets] == [0, 256, 1024]


def test_pairs_are_scored_by_their_chosen_answers(evaluating, tmp_path):
    options = evaluating | {"stage": "dpo", "template": "empty", "sequence_parallel_size": 2, "finetuning_type": "lora"}
    options["adapter_name_or_path"] = str(save_adapter(options["model_name_or_path"], tmp_path / "adapter"))
    pair = {"instruction": "The tide turns. " * 15, "chosen": "It does so twice in a day.", "rejected": "No." * 99}
    train_on_ranks(2, options, eval_dataset=[pair])
    encode = AutoTokenizer.from_pretrained(options["model_name_or_path"]).encode
    prompt, answer = encode(pair["instruction"]), encode(pair["chosen"])
    model = load_with_adapter(options["model_name_or_path"], options["adapter_name_or_path"])
    assert_positions(
        options, stock_figures(model, [{"input_ids": prompt + answer, "labels": [-100] * 240 + answer}])[2]
    )


@pytest.mark.parametrize("way", ["stored", "val_size", "streamed"])
def test_texts_of_two_datasets_are_never_joined(run_options, tmp_path, way):
    texts = {"tides": [{"instruction": "The tide turns. " * 3}] * 4, "knots": [{"instruction": "A bowline holds."}] * 4}
    options = run_options | write_datasets(tmp_path, texts) | {"stage": "pt", "template": "empty", "max_steps": 1}
    options |= {"eval_on_each_dataset": True, "learning_rate": 0.0, "dataset": "tides,knots"}
    if way == "stored":
        options |= {"eval_dataset": "tides,knots", "tokenized_path": str(tmp_path / "stored"), "do_eval": True}
        llamafactory_sp.train(options | {"output_dir": str(tmp_path / "first")})
        (tmp_path / "tides.jsonl").unlink()
        with pytest.raises(UserError, match="written with eval_on_each_dataset=True"):
            llamafactory_sp.train(options | {"eval_on_each_dataset": False})
    else:
        options |= {"val_size": 2, "streaming": way == "streamed", "seed": 1}
    metrics = llamafactory_sp.train(options)
    encode = AutoTokenizer.from_pretrained(options["model_name_or_path"]).encode
    for name, rows in texts.items():
        ids = [*encode(rows[0]["instruction"]), 0] * (4 if way == "stored" else 1)
        blocks = [dict.fromkeys(("input_ids", "labels"), ids[start : start + 128]) for start in range(0, len(ids), 128)]
        loss = stock_figures(load_stock(options["model_name_or_path"]), blocks)[0]
        assert metrics[f"eval_{name}_loss"] == pytest.approx(loss, rel=1e-5)


@pytest.fixture
def overfitting(run_options, tmp_path):
    """The held-out loss falls for some steps, and then rises."""
    learnt, other = ({"instruction": "Q", "output": answer} for answer in ("aaaaaaaaaaab", "aaaaaacdefgh"))
    data = {"learnt": [learnt] * 40, "other": [other]}
    cadence = {"eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True, "save_strategy": "steps"}
    options = run_options | PLAIN_SGD | cadence | write_datasets(tmp_path, data) | {"template": "empty"}
    return options | {"dataset": "learnt", "eval_dataset": "other", "learning_rate": 0.03, "save_steps": 1}


@pytest.mark.parametrize(("ranks", "engine"), [(1, "ddp"), swept(2, "fsdp2")])
def test_early_stopping_counts_across_a_resume(overfitting, ranks, engine):
    options = overfitting | ENGINES[engine] | {"sequence_parallel_size": ranks, "early_stopping_steps": 3}
    options |= {"load_best_model_at_end": True, "plot_loss": True}
    metrics, folder = train_on_ranks(ranks, options), Path(options["output_dir"])
    losses = logged(options, "eval_loss")
    best = losses.index(min(losses))
    assert 1 < best == len(losses) - 4 < 30
    assert metrics["eval_loss"] == losses[best]
    assert_positions(options, [{"start": 0, "stop": 256, "tokens": 12, "loss": losses[best]}])
    picture = (folder / "training_eval_loss_by_position.png").read_bytes()

    for last_kept in (best + 3, best + 1):
        for step in range(last_kept + 1, best + 4):
            shutil.rmtree(folder / f"checkpoint-{step}")
        (folder / "training_eval_loss_by_position.png").unlink()
        train_on_ranks(ranks, options | {"eval_on_start": False})
        assert logged(options, "eval_loss") == losses
        assert (folder / "training_eval_loss_by_position.png").read_bytes() == picture


def test_early_stopping_follows_the_chosen_figure(overfitting):
    options = overfitting | {"eval_dataset": "other,learnt", "eval_on_each_dataset": True, "compute_accuracy": True}
    options |= {"save_strategy": "no", "max_samples": 40, "packing": False, "per_device_eval_batch_size": 40}
    llamafactory_sp.train(options | {"early_stopping_steps": 2, "metric_for_best_model": "learnt_accuracy"})
    accuracies = logged(options, "eval_learnt_accuracy")[1:]
    assert accuracies.index(max(accuracies)) == len(accuracies) - 3
    assert max(accuracies) > accuracies[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"early_stopping_steps": 2, "eval_strategy": "no"}, "needs eval_strategy"),
        ({"metric_for_best_model": "accuracy"}, "Use eval_loss, or set compute_accuracy."),
        ({"metric_for_best_model": "learnt_loss", "eval_on_each_dataset": True}, "Use eval_loss or eval_other_loss."),
    ],
)
def test_mistakes_are_found_before_the_weights_load(overfitting, tiny_model, settings, message):
    with pytest.raises(UserError, match=message):
        llamafactory_sp.train(overfitting | settings | {"model_name_or_path": tiny_model(weights=False)})


def test_eval_dataset_alone_evaluates(run_options):
    rows = token_rows((20, 5), (30, 7))
    del run_options["do_train"]
    loss = llamafactory_sp.train(run_options, eval_dataset=rows)["eval_loss"]
    assert loss == pytest.approx(stock_loss(load_stock(run_options["model_name_or_path"]), rows).item(), rel=1e-5)
    with pytest.raises(llamafactory_sp.UserError, match="Add do_train"):
        llamafactory_sp.train(run_options, train_dataset=rows, eval_dataset=rows)


@pytest.mark.parametrize(("ranks", "size"), [(1, 1), swept(4, 2)])
def test_the_rates_count_samples_and_not_packs(run_options, ranks, size):
    rows = token_rows(*[(60, 5)] * 8)
    options = run_options | {"packing": True, "sequence_parallel_size": size}
    metrics = train_on_ranks(ranks, options, train_dataset=rows, eval_dataset=rows)
    for split in ("train", "eval"):
        samples_a_step = metrics[f"{split}_samples_per_second"] / metrics[f"{split}_steps_per_second"]
        assert samples_a_step == pytest.approx(2 * ranks / size, rel=0.02)
