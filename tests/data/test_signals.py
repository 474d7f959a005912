"""Whatever says "do not learn this", on a message, a row or a token, is honoured or refused."""

import json
import math

import pytest

from llamafactory_sp import UserError
from llamafactory_sp.data.stream.steps import counted_buffers
from llamafactory_sp.tools.inspect import inspect
from llamafactory_sp.training.options import parse_options
from tests.support.data import Prepared, json_lines
from tests.support.models import byte_tokenizer
from tests.support.templates import A, Encoded, U, row

EXCHANGE = {"prompt": "2+2?", "completion": "4"}


def encode(*rows, **options):
    return Encoded(byte_tokenizer(), rows, **{"template": "empty"} | options)


def weights_of(prepared):
    samples = prepared.data.train.samples
    return [samples[index].weight for index in range(len(samples.lengths))]


def test_every_flag_on_a_message_leaves_it_unlabelled():
    flags = [{"loss_mask": 0}, {"train": False}, {"training": "false"}, {"step_loss_mask": 0}, {"masked": True}]
    rows = [row(U("?"), A("5", **flag), U("No."), A("4", train=True)) for flag in flags]
    rows.append(row(U("?"), A("5"), U("No."), A("4"), loss_mask=[0, 0, 0, 1]))
    encoded = encode(*rows)
    assert encoded.labelled() == [["4"]] * len(rows)
    assert not encoded.report.notes


@pytest.mark.parametrize(
    ("written", "reason"),
    [
        (row(U("?"), A("4", loss_mask=[0, 1])), "only 0 and 1"),
        (row(U("?"), A("4", mask=True)), "rename it to `train` or `masked`"),
        (row(U("?"), A("4", train_detail=[{"begin_offset": 0}])), "only a whole message"),
        (row(U("?"), A([{"type": "text", "text": "5", "train": False}])), "put the flag on the whole message"),
        (row(U("?"), A("4"), completion_mask=[0, 0, 1]), "ignored_columns: completion_mask"),
        (EXCHANGE | {"loss_mask": [0, 1]}, "ignored_columns: loss_mask"),
        (EXCHANGE | {"kto_tag": "maybe"}, "must be true or false"),
        *((EXCHANGE | {"weight": value}, "ignored_columns: weight") for value in ("70 kg", [1], [], "nan", 1e39)),
        *((EXCHANGE | {"weight": value}, f"`weight` is {value}") for value in (math.nan, math.inf, -math.inf)),
        *((EXCHANGE | {"weight": value}, "`weight` is empty") for value in (None, "")),
        (EXCHANGE | {"weight": 1, "loss_weight": -2}, "`weight` and `loss_weight` are two different weights"),
        ({"input_ids": [11, 12, 13], "response_mask": [1]}, "1 values for 3"),
        ({"input_ids": [11, 12, 13], "loss_mask": [0, 0.5, 1]}, "list of 0 and 1"),
        ({"input_ids": [11, 12, 13], "seq_lengths": [1, 1]}, "does not add up"),
        *(({"input_ids": [11, 12], name: [0, 1]}, f"ignored_columns: {name}") for name in ("mask", "label", "weights")),
        ({"input_ids": [11, 12], "prompt_length": 1}, "ignored_columns: prompt_length"),
    ],
)
def test_a_signal_that_cannot_be_honoured_stops_the_run(written, reason):
    (fatal,) = encode(written).report.fatal
    assert reason in fatal.reason


def test_a_row_that_is_marked_as_bad_is_left_out_and_counted():
    marks = [{"label": False}, {"label": "FALSE"}, {"kto_tag": False}, {"kto_tag": 0}, {"train": 0}]
    bad = [{"prompt": "2+2?", "completion": "5"} | mark for mark in marks] + [row(U("?"), A("5"), label=False)]
    encoded = encode(*bad, EXCHANGE | {"label": True})
    assert encoded.labelled() == [["4"]]
    assert encoded.report.skipped_count == len(bad)
    assert len(encode(*bad, ignored_columns=("label", "kto_tag", "train")).samples) == len(bad)


def test_other_names_for_a_row_s_signals():
    marks = [{"training": False}, {"trainable": 0}, {"sample_weight": 0}, {"loss_weight": 2}, {}]
    report = encode(*(EXCHANGE | mark for mark in marks)).report
    assert (report.skipped_count, report.weighted, report.samples) == (2, 2, 3)


def test_two_weights_are_taken_if_they_agree_or_one_is_chosen(prepare):
    rows = [EXCHANGE | {"weight": 2, "sample_weight": other} for other in ("2.0", None)]
    assert weights_of(prepare(rows)) == [2, 2]
    assert weights_of(prepare([EXCHANGE | {"weight": 2, "sample_weight": 3}], weight_column="sample_weight")) == [3]


def test_a_label_that_is_a_class_changes_nothing():
    rows = [{"instruction": "Mood?", "output": "Sad", "label": label} for label in (0, 1, "negative")]
    report = encode(*rows).report
    assert (report.samples, report.ambiguous_scores) == (3, [])
    assert encode({"input_ids": [11, 12], "label": 0, "special_tokens_mask": [1, 0]}).report.samples == 1
    assert encode({"text": "Dull.", "label": False}, stage="pt", template=None).report.samples == 1
    assert encode({"prompt": "?", "chosen": "4", "rejected": "5", "label": False}, stage="dpo").report.samples == 1


def test_token_masks_choose_the_labels():
    names = ("response_mask", "completion_mask", "loss_mask", "assistant_masks")
    rows = [{"input_ids": [11, 12, 13], name: [0, 0, 1]} for name in names]
    rows.append({"input_ids": [11, 12, 13], "labels": [-100, 12, 13], "loss_mask": "[1.0, 0.0, 1.0]"})
    rows.append({"input_ids": [11, 12, 13], "completion_mask": [0, 1, 1], "assistant_masks": [True, False, True]})
    rows.append({"input_ids": [0, 11, 12, 13], "attention_mask": [0, 1, 1, 1], "response_mask": [0, 0, 0, 1]})
    assert encode(*rows).samples == [([11, 12, 13], [-100, -100, 13])] * len(rows)


def test_a_row_that_trl_packed_comes_apart():
    packed = {"input_ids": [11, 12, 13, 14], "seq_lengths": [2, 2], "completion_mask": [0, 1, 0, 1]}
    assert encode(packed).samples == [([11, 12], [-100, 12]), ([13, 14], [-100, 14])]


@pytest.mark.parametrize(
    ("column", "values", "weights"),
    [("reward", (0, 1), [0, 1]), ("advantage", (-1, "0.5"), [-1, 0.5]), ("label", (0, 1), [0, 1])],
)
def test_scores_of_both_signs_are_refused_until_the_user_chooses(prepare, column, values, weights):
    rows = [EXCHANGE | {column: value} for value in values]
    with pytest.raises(UserError, match=f"weight_column: {column} to .* or ignored_columns: {column} to"):
        prepare(rows, skip_invalid_samples=True, preprocessing_batch_size=1)
    assert weights_of(prepare(rows, weight_column=column)) == weights
    assert weights_of(prepare(rows, ignored_columns=column)) == [1, 1]


def test_scores_that_say_nothing_against_a_row_are_not_refused():
    for rows in (
        [{"reward": 0.2}, {"reward": 1}, {"reward": None}],
        [{"reward": 0, "weight": 0.5}, {"reward": 1, "weight": 1}],
        [{"reward": 0, "kto_tag": False}, {"reward": 1, "kto_tag": True}],
    ):
        assert not encode(*(EXCHANGE | one for one in rows)).report.ambiguous_scores


def test_an_entry_names_its_weight_and_its_tag(prepare):
    cells = ((-2, 1), (3, 0), (0.5, 1))
    rows = [{"instruction": "?", "output": "4", "reward": reward, "ok": ok} for reward, ok in cells]
    assert weights_of(prepare(rows, entry={"columns": {"weight": "reward", "kto_tag": "ok"}})) == [-2, 0.5]
    assert weights_of(prepare(rows, entry={"columns": {"weight": None}}, weight_column="reward")) == [1, 1, 1]
    with pytest.raises(UserError, match="has no `rewrd` to weigh it by"):
        prepare(rows, weight_column="rewrd")
    with pytest.raises(UserError, match=r"rows\.jsonl:4: `reward` is nan, but a weight is a number"):
        prepare([*rows, rows[0] | {"reward": math.nan}], entry={"columns": {"weight": "reward"}})


def test_a_stream_is_refused_when_the_other_sign_comes_in_a_later_buffer(prepare):
    rows = [EXCHANGE | {"reward": reward} for reward in (1, 1, 0, 0, 0, 0)]
    stream = prepare(rows, streaming=True, buffer_size=2, max_steps=1).data.train
    buffers = counted_buffers(stream._buffers, None)
    next(buffers)
    with pytest.raises(UserError, match="weight_column: reward"):
        next(buffers)


def test_a_tokenized_path_keeps_the_weights_and_says_so(prepare, data_options, tmp_path):
    for weights, version in (([1, 1], 1), ([0.25, 1], 4)):
        folder = tmp_path / f"tokens-{version}"
        prepare([EXCHANGE | {"weight": weight} for weight in weights], tokenized_path=folder)
        assert weights_of(Prepared(data_options | {"tokenized_path": folder})) == weights
        assert json.loads((folder / "llamafactory_sp.json").read_text())["format_version"] == version
    with pytest.raises(UserError, match="weight_column=None, not reward"):
        Prepared(data_options | {"tokenized_path": folder, "weight_column": "reward"})


def test_inspect_counts_and_dumps_the_weights(data_options, tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text(json_lines([EXCHANGE | {"weight": weight} for weight in (0.5, 1, 0)]))
    inspect(parse_options(data_options | {"dataset": "rows.jsonl"}), tmp_path / "dump.jsonl")
    assert "0 skipped, 2 weighted" in capsys.readouterr().out
    dumped = (tmp_path / "dump.jsonl").read_text().splitlines()
    assert [json.loads(line).get("weight") for line in dumped] == [0.5, None, 0]
