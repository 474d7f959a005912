"""A cut to `cutoff_len` takes text, and keeps the markup round it."""

import re

import pytest
from transformers import AutoTokenizer

from llamafactory_sp.data.templates.table import TEMPLATES
from tests.support.models import SMOLLM2
from tests.support.templates import TOOLS, VENDOR_TEMPLATES, A, Encoded, S, T, U, row, tokenizer_for, vendor_tokenizer

LONG = "§" * 300  # no template writes it
QUICK = {("named", "llama3"), ("named", "mistral"), ("named", "glm4"), ("own", "llama3_1"), ("own", "qwen3")}
EVERY_TEMPLATE = [
    pytest.param(kind, name, marks=() if (kind, name) in QUICK else pytest.mark.sweep)
    for kind, names in (("named", TEMPLATES), ("own", VENDOR_TEMPLATES))
    for name in names
]


def markup_of(text):
    """Up to the last answer. A cut may split a character's bytes."""
    return re.sub("[§\ufffd]", "", re.split(r"Yes\.|No\.", text)[0])


@pytest.mark.parametrize(("kind", "name"), EVERY_TEMPLATE)
def test_only_text_is_lost(kind, name):
    def encode(rows, **options):
        tokenizer.chat_template = own
        return Encoded(tokenizer, rows, template=name if kind == "named" else None, **options)

    tokenizer = vendor_tokenizer(name) if kind == "own" else tokenizer_for(name)
    own = tokenizer.chat_template
    pair = {"chosen": [S(LONG), U(LONG), A("Yes.")], "rejected": [S(LONG), U(LONG), A("No.")]}
    cases = [
        (row(S(LONG), U(LONG), A("Yes.")), {}),
        (row(U("?"), A(None, ("add", 2)), T(LONG * 2), A("Yes.")), {}),
        (row(U(LONG), A(LONG), U("?"), A("Yes.")), {"mask_history": True}),
        (pair, {"stage": "dpo"}),
    ]
    for written, options in cases:
        whole = encode([written], **options)
        if whole.report.skipped:  # the template writes no calls
            continue
        cutoff = len(whole.samples[0][0]) - 800
        cut = encode([written], cutoff_len=cutoff, **options)
        assert len(cut.samples[0][0]) <= cutoff
        assert list(map(markup_of, cut.texts())) == list(map(markup_of, whole.texts()))
        assert cut.labelled() == whole.labelled()


def test_a_prompt_keeps_its_start_and_its_header():
    encoded = Encoded(tokenizer_for("llama3"), [row(U("word " * 60), A("Yes."))], template="llama3", cutoff_len=40)
    turn = "<|start_header_id|>{}<|end_header_id|>\n\n{}<|eot_id|>"
    assert encoded.texts() == ["<s>" + turn.format("user", "word word wo") + turn.format("assistant", "Yes.")]


def test_markup_that_shares_a_token_with_the_text_stays_whole():
    rows = [row(U("word " * 60), A("Yes."))]
    encoded = Encoded(AutoTokenizer.from_pretrained(SMOLLM2), rows, template="mistral", cutoff_len=20)
    assert encoded.texts()[0].endswith("word word [/INST] Yes.<|im_end|>")


def test_tools_that_do_not_fit_lose_their_middle():
    encoded = Encoded(tokenizer_for("qwen"), [row(U("?"), A("Yes."), tools=TOOLS)], template="qwen", cutoff_len=100)
    assert re.fullmatch(
        r"(<\|im_start\|>(system|user|assistant)\n((?!<\|).)*<\|im_end\|>\n){3}", encoded.texts()[0], re.S
    )


def test_a_short_question_outlasts_a_long_document_history_or_list_of_tools():
    def texts(written, **options):
        return Encoded(tokenizer_for("qwen"), [written], template="qwen", cutoff_len=300, **options).texts()

    asked = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\nYes."
    pair = {"prompt": [U(LONG), A(LONG), U("Why?")], "chosen": "Yes.", "rejected": "No."}
    assert asked in texts(row(S(LONG), U("Why?"), A("Yes.")))[0]
    assert asked in texts(row(U("Why?"), A("Yes."), tools=TOOLS))[0]
    assert asked in texts(pair, stage="dpo")[0]


def test_a_sample_that_loses_its_first_turns_keeps_its_first_token():
    written = row(U("a"), A("b"), U("c" * 99), A("d"))
    encoded = Encoded(tokenizer_for("llama3"), [written], template="llama3", cutoff_len=40, mask_history=True)
    assert encoded.texts()[0].startswith("<s><|start_header_id|>user<|end_header_id|>\n\nccc")
    assert encoded.lengths == [40]


def test_an_answer_that_is_cut_does_not_teach_the_model_to_stop():
    encoded = Encoded(tokenizer_for("chatml"), [row(U("a"), A("b" * 99))], template="chatml", cutoff_len=40)
    assert encoded.labelled() == [["b" * 21]]


@pytest.mark.parametrize("name", [name for name, template in TEMPLATES.items() if template.defers_eos][:2])
def test_a_deferred_end_token_is_not_learned_after_a_cut_answer(name):
    tokenizer = tokenizer_for(name)
    rows = [row(U("a"), A("b" * 999)), row(U("a" * 999), A("b")), row(U("a"), A("b"), U("c"), A("d" * 999))]
    encoded = Encoded(tokenizer, rows, template=name, cutoff_len=200)
    assert [labels.count(tokenizer.eos_token_id) for _, labels in encoded.samples] == [0, 1, 1]
    assert [labels[-1] for _, labels in encoded.samples] == [-100, tokenizer.eos_token_id, -100]

    history = row(U("a"), A("b" * 999), U("c"), A("d"), U("e"), A("f"))
    ((_, labels),) = Encoded(tokenizer, [history], template=name, cutoff_len=200, mask_history=True).samples
    assert labels[1:].count(tokenizer.eos_token_id) == 1


@pytest.mark.parametrize("name", [name for name, template in TEMPLATES.items() if template.defers_eos][:2])
def test_mask_history_labels_no_deferred_end_token_after_an_answer_that_is_flagged(name):
    tokenizer = tokenizer_for(name)
    rows = [row(U("a"), A("b", train=flag), U("c"), A("d"), U("e"), A("f"), U("g"), A("h")) for flag in (True, False)]
    (ids, labels), (flagged_ids, flagged_labels) = Encoded(tokenizer, rows, template=name, mask_history=True).samples
    end_of_first_answer = labels.index(tokenizer.eos_token_id, 1)
    assert tokenizer.decode(ids[:end_of_first_answer]).endswith("b")
    labels[end_of_first_answer] = -100
    assert (flagged_ids, flagged_labels) == (ids, labels)


def test_a_row_whose_trained_answers_are_all_cut_off_is_skipped():
    written = row(U("a"), A("b" * 99, train=False), U("c"), A("d"))
    (skip,) = Encoded(tokenizer_for("chatml"), [written], template="chatml", cutoff_len=40).report.skipped
    assert "lies within cutoff_len=40" in skip.reason
