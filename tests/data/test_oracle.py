"""Token for token against what LLaMA-Factory recorded."""

import json
from contextlib import contextmanager

import pytest

from llamafactory_sp import UserError
from llamafactory_sp.data.samples import chats, labelling
from llamafactory_sp.data.templates.table import MODEL_TEMPLATE_NAMES
from tests.data.oracle.every_template import CASES, digest, marking_tokenizer, rows_for
from tests.support.data import ORACLE, Prepared
from tests.support.models import SMOLLM2
from tests.support.templates import DAY, Encoded

RECORDED = json.loads((ORACLE / "templates.json").read_text(encoding="utf-8"))


@contextmanager
def cutting_through_markup():
    """LLaMA-Factory cuts as we would if we knew of no markup, and learns a deferred EOS after any answer."""

    def label_dialogue(dialogue, options, outline):
        return labelling.label_dialogue(dialogue._replace(prefix_length=0), options)

    def cut_turn(*arguments, **flags):
        turn = own_cut_turn(*arguments, **flags)
        return turn and turn._replace(is_finished=True)

    own_cut_turn = labelling._cut_turn
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chats.ChatEncoder, "_outline", lambda *_: None)
        patch.setattr(chats, "label_dialogue", label_dialogue)
        patch.setattr(labelling, "_cut_turn", cut_turn)
        yield


def assert_only_cut_prompts_differ(ours, theirs, uncut, eos):
    """A sample that fits, or that only loses the end of an answer, has LLaMA-Factory's tokens and labels."""
    for (ids, labels), (their_ids, their_labels), (whole_ids, whole_labels) in zip(ours, theirs, uncut, strict=True):
        end = len(their_ids) - 1  # the last token may be a deferred EOS
        is_start_of_whole = (their_ids[:end], their_labels[:end]) == (whole_ids[:end], whole_labels[:end])
        if their_ids == whole_ids:
            assert (ids, labels) == (their_ids, their_labels)
        elif is_start_of_whole and -100 not in their_labels[-2:]:
            assert (ids, labels[:-1]) == (their_ids, their_labels[:-1])
            assert labels[-1] == their_labels[-1] or (labels[-1], their_labels[-1]) == (-100, eos)


@pytest.mark.parametrize("path", sorted((ORACLE / "expected").glob("*.json")), ids=lambda path: path.stem)
def test_ids_and_labels_match(path, tmp_path):
    recorded = json.loads(path.read_text())
    settings = recorded["settings"] | {"model_name_or_path": SMOLLM2, "dataset_dir": ORACLE / "data"}
    prepared = Prepared(settings, day=DAY)
    expected = [
        (example[f"{side}input_ids"], example.get(f"{side}labels", example[f"{side}input_ids"]))
        for example in recorded["examples"]
        for side in (("chosen_", "rejected_") if "chosen_labels" in example else ("",))
    ]
    assert prepared.tokenizer.eos_token_id == recorded["meta"]["eos_token_id"]
    assert prepared.tokenizer.pad_token_id == recorded["meta"]["pad_token_id"]
    if settings["stage"] == "pt" or not any(dataset.report.truncated for dataset in prepared.data.datasets):
        assert prepared.samples() == expected
        return
    uncut = Prepared(settings | {"cutoff_len": 4096}, day=DAY).samples()
    assert_only_cut_prompts_differ(prepared.samples(), expected, uncut, prepared.tokenizer.eos_token_id)
    with cutting_through_markup():
        assert Prepared(settings | {"cache_dir": tmp_path}, day=DAY).samples() == expected


@pytest.mark.parametrize("name", sorted(RECORDED.keys() - MODEL_TEMPLATE_NAMES))
def test_every_named_template_matches_on_a_base_model(name):
    def encode(rows, options):
        tokenizer.chat_template = None
        return Encoded(tokenizer, rows, template=name, **options).samples

    tokenizer = marking_tokenizer()
    for case, options in CASES.items():
        if RECORDED[name][case] is None:
            with pytest.raises(UserError, match="train_on_prompt"):
                encode([], options)
            continue
        expected, *failed = RECORDED[name][case]
        rows = [row for place, row in enumerate(rows_for(case, RECORDED[name]["markers"])) if place not in failed]
        ours = encode(rows, options)
        if digest(ours) == expected:
            continue
        assert "cutoff_len" in options, case
        with cutting_through_markup():
            theirs = encode(rows, options)
        assert digest(theirs) == expected, case
        assert_only_cut_prompts_differ(
            ours, theirs, encode(rows, options | {"cutoff_len": 4096}), tokenizer.eos_token_id
        )
