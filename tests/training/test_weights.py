"""A weight multiplies its row's loss, and leaves the divisor alone. Stock transformers is the reference."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional
from transformers import AutoTokenizer

from tests.support.data import Prepared, json_lines
from tests.support.models import token_rows
from tests.support.sweep import swept
from tests.support.templates import A, U, row
from tests.support.training import (
    ONE_REVEALING_STEP,
    assert_step_matches_stock,
    load_stock,
    logged,
    stock_outputs,
    train_on_ranks,
)

PLAIN = token_rows((41, 20), (24, 4), (9, 9), (17, 11), (13, 2))
# The last two share all their tokens, so their targets are scored once, with the sum of their weights.
ROWS = [one | {"weight": weight} for one, weight in zip([*PLAIN, PLAIN[-1]], (2.5, 1, -0.5, 0, 0.25, 3), strict=True)]
UNWANTED = PLAIN[0] | {"train": False}


def token_losses(model, written):
    targets = torch.tensor(written.get("labels", written["input_ids"])[1:])
    return functional.cross_entropy(stock_outputs(model, written).logits[0, :-1], targets, reduction="none"), targets


def weighted_loss(model, rows):
    """A row's weight is one number, or one for each token but the first."""
    total, count = 0, 0
    for written in rows:
        losses, targets = token_losses(model, written)
        total += (losses * torch.tensor(written["weight"])).sum()
        count += int((targets != -100).sum())
    return total / count


@pytest.fixture
def one_step(run_options, tmp_path):
    options = {"per_device_train_batch_size": len(ROWS), "sequence_parallel_size": 2}
    return run_options | ONE_REVEALING_STEP | options | {"dataset": str(tmp_path / "rows.jsonl")}


def write(options, rows):
    Path(options["dataset"]).write_text(json_lines(rows))


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (2, {"packing": True, "tokenized_path": True}),
        swept(4, {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}),
        swept(2, {"streaming": True}),
        swept(1, {"sequence_parallel_size": 1, "share_prefixes": False}),
    ],
    ids=str,
)
def test_a_step_and_an_evaluation_match_stock(one_step, tmp_path, ranks, settings):
    options = one_step | settings | {"eval_dataset": one_step["dataset"], "eval_on_start": True}
    write(options, [UNWANTED, *ROWS])
    if "tokenized_path" in settings:
        options |= {"tokenized_path": str(tmp_path / "tokens"), "do_eval": True}
        Prepared(options)
        write(options, [])
    metrics = train_on_ranks(ranks, options)
    assert_step_matches_stock(options, ROWS, loss_of=lambda model: weighted_loss(model, ROWS))
    expected = weighted_loss(load_stock(options["output_dir"]), ROWS).item()
    assert metrics["eval_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.sweep
def test_a_run_resumes_with_its_weights_and_refuses_others(one_step):
    options = one_step | {"sequence_parallel_size": 1, "learning_rate": 0.1, "save_strategy": "steps", "save_steps": 1}
    write(options, ROWS)
    train_on_ranks(1, options)
    expected = weighted_loss(load_stock(options["output_dir"]), ROWS).item()
    write(options, [ROWS[0] | {"weight": 0}, *ROWS[1:]])
    with pytest.raises(pytest.fail.Exception, match="The training data has changed"):
        train_on_ranks(1, options | {"max_steps": 2})
    write(options, ROWS)
    train_on_ranks(1, options | {"max_steps": 2})
    assert logged(options, "loss")[1] == pytest.approx(expected, rel=1e-5)


@pytest.mark.sweep
def test_a_model_on_its_own_attention_takes_the_weights(one_step, tiny_model):
    options = one_step | {"model_name_or_path": str(tiny_model("falcon", alibi=True)), "sequence_parallel_size": 1}
    write(options, ROWS)
    train_on_ranks(1, options)
    assert_step_matches_stock(options, ROWS, loss_of=lambda model: weighted_loss(model, ROWS))


@pytest.mark.sweep
@pytest.mark.parametrize("shares", [True, False])
def test_every_path_of_a_tree_has_the_rows_weight(one_step, shares):
    options = one_step | {"template": "qwen3", "split_turns": True, "cutoff_len": 256, "share_prefixes": shares}
    chat = [U("a"), A("b", reasoning="c"), U("d"), A("e", reasoning="f")]
    write(options, [row(*chat), row(*chat[:2])])
    paths = [{"input_ids": ids, "labels": labels} for ids, labels in Prepared(options).samples()]
    rows = [path | {"weight": weight} for path, weight in zip(paths, (3, 3, -0.5), strict=True)]
    write(options, [row(*chat, weight=3), row(*chat[:2], weight=-0.5)])
    train_on_ranks(2, options)
    assert_step_matches_stock(options, rows, loss_of=lambda model: weighted_loss(model, rows))


@pytest.mark.sweep
def test_texts_keep_their_weights_inside_a_block(one_step, tmp_path):
    texts = {"The ferry leaves at nine.": 2.0, "Bring a coat.": -0.5, "No.": 0.0, "Or two.": 1.0}
    options = one_step | {"stage": "pt", "template": None, "cutoff_len": 20, "tokenized_path": str(tmp_path / "t")}
    write(options, [{"text": text, "weight": weight} for text, weight in texts.items()])
    Prepared(options)
    train_on_ranks(2, options)
    tokenizer = AutoTokenizer.from_pretrained(options["model_name_or_path"])
    tokens = [(one, weight) for text, weight in texts.items() for one in tokenizer.encode(text + tokenizer.eos_token)]
    blocks = [list(zip(*tokens[at : at + 20], strict=True)) for at in range(0, len(tokens), 20)]
    rows = [{"input_ids": ids, "weight": weights[1:]} for ids, weights in blocks]
    assert_step_matches_stock(options, rows, loss_of=lambda model: weighted_loss(model, rows))


@pytest.mark.sweep
def test_a_pairs_weight_multiplies_its_loss(one_step):
    options = one_step | {"stage": "dpo", "template": "chatml", "pref_beta": 0.5}
    pairs = [{"prompt": "2+2?", "chosen": "4", "rejected": "Five"}, {"prompt": "Hi", "chosen": "Ho", "rejected": "No"}]
    weights = (3.0, 0.5)
    write(options, [pair | {"weight": weight} for pair, weight in zip(pairs, weights, strict=True)])
    halves = [{"input_ids": ids, "labels": labels} for ids, labels in Prepared(options).samples()]

    def loss_of(model):
        log_probs = torch.stack([-token_losses(model, half)[0].sum() for half in halves]).view(-1, 2)
        gains = log_probs - log_probs.detach()  # the reference is the model as it starts
        return (-functional.logsigmoid(0.5 * (gains[:, 0] - gains[:, 1])) * torch.tensor(weights)).mean()

    train_on_ranks(2, options)
    assert_step_matches_stock(options, halves, loss_of=loss_of)
