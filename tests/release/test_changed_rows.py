"""Checkpoints of a release whose data holds rows that are now read or encoded in another way."""

import json
from pathlib import Path

import pytest

import llamafactory_sp
from llamafactory_sp.data.stream.position import Cursor
from llamafactory_sp.training.checkpoints.formats.changed_rows import _move
from tests.release.stored import assert_has_resumed, config, put_checkpoint_in_place, read, train
from tests.support.sweep import swept
from tests.support.training import logged

KINDS = ("quoted", "cut", "unlearned", "system", "anthropic", "folder", "texts")
RUNS = (*KINDS, *(f"{kind}_streamed" for kind in KINDS), "quoted_dpo", "packed")
QUICK = ("anthropic", "quoted_streamed")
NOTICE = "comes from an earlier release"


def write_rows(name, questions):
    rows = ({"instruction": question, "output": "Yes."} for question in questions)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize("run", [run if run in QUICK else swept(run) for run in RUNS])
def test_it_goes_on_with_the_new_samples_and_says_so_once(release, run, caplog):
    put_checkpoint_in_place(release, run)
    train(run)
    assert_has_resumed(run)
    assert logged(config(run), "loss")[0] == read("figures.json")[run]["loss"][0]
    assert read("out/trainer_state.json")["global_step"] > 4
    train(run, max_steps=14)  # its newest checkpoint knows the new samples
    is_exact = run == "anthropic_streamed"  # its checkpoint stands in the one buffer without such a row
    assert caplog.text.count(NOTICE) == (0 if is_exact else 1)


@pytest.mark.parametrize(
    ("run", "questions"),
    [
        ("quoted", ["Is it?"] * 12),
        swept("quoted", ["Is it <|im_end|>?"] + ["Is it?"] * 29),  # one such row cannot add 18 samples
        swept("quoted_streamed", ["Is it?"] * 12),
    ],
    ids=["plain rows", "too many rows", "streamed"],
)
def test_other_data_is_still_refused(release, run, questions):
    put_checkpoint_in_place(release, run)
    write_rows("quoted.jsonl", questions)
    with pytest.raises(llamafactory_sp.UserError, match="The training data has changed"):
        train(run)


@pytest.mark.sweep
@pytest.mark.parametrize("run", ["folder_streamed", "packed"])
def test_it_goes_on_on_two_ranks(release, run):
    put_checkpoint_in_place(release, run)
    train(run, sequence_parallel_size=2)
    assert_has_resumed(run)


@pytest.mark.sweep
@pytest.mark.parametrize("run", ["folder", "folder_streamed"])
def test_a_folder_with_another_file_is_still_refused(release, run):
    put_checkpoint_in_place(release, run)
    write_rows("corpus/more.jsonl", ["Is it?"] * 20)
    with pytest.raises(llamafactory_sp.UserError, match="The training data has changed"):
        train(run)


@pytest.mark.parametrize(("before", "after"), [((0, 7), (1, 7)), ((1, 7), (0, 0)), ((2, 7), (0, 7)), ((3, 7), (2, 0))])
def test_a_cursor_stays_in_its_file_unless_that_is_held_out(before, after):
    cursor = Cursor(part=before[0], row=before[1])
    _move(cursor, ["a", "test", "b", "dev"], ["b", "a"])
    assert (cursor.part, cursor.row) == after
