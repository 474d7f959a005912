"""With no `template`: every chat template that TRL bundles."""

import re
from datetime import date

import pytest

from tests.support.templates import DAY, TOOLS, VENDOR_TEMPLATES, A, Encoded, S, T, U, row, thinking, vendor_tokenizer

# Texts that must be labelled start with @, and those that must not with #.
PLAIN = row(S("#system"), U("#one"), A("@1a"), U("#two"), A("@2a"))
THOUGHTS = row(
    U("#one"), A("@1b", reasoning_content="@1a"), U("#two"), A("@2a"), U("#three"), A(thinking("@3a", "@3b"))
)
ANY_ORDER = row(U("#one"), A("@1a"), A("@2a"), S("#system"), U("#two"), A("#wrong", loss=False), U("#three"), A("@3a"))
AGENT = row(
    *(U("#one"), A("@1b", ("add", "@1c"), thinking="@1a"), T("#two"), A("@2b", reasoning="@2a")),
    *(U("#three"), A(None, ("add", "@3a")), T("#four"), U("#five"), A(None, ("add", "@4a"), ("mul", "@4b"))),
    *(T("#six"), T("#seven"), A(None, ("mul", "@5a")), T("left out")),
    tools=TOOLS,
)


def marked(sign, text):
    return re.findall(rf"{sign}(?:\d[a-c]|one|two|three|four|five|six|seven|system|wrong)", text)


@pytest.mark.parametrize("name", VENDOR_TEMPLATES)
def test_each_answer_is_labelled_through_its_end_and_no_prompt_is(name):
    tokenizer, rows = vendor_tokenizer(name), [PLAIN, THOUGHTS, ANY_ORDER, AGENT]
    own = tokenizer.chat_template
    has_calls = "tool_calls" in own and name != "mistral_v2"  # which reads them, but never writes one
    encoded = Encoded(tokenizer, rows)
    assert [skip.reason.partition(";")[0] for skip in encoded.report.skipped] == [
        "the model's chat template does not write tool calls"
    ] * (not has_calls)
    stops = tuple(encoded.tokenisation.chat_format.stop_tokens)
    for written, text, runs in zip(rows, encoded.texts(), encoded.labelled(), strict=False):
        assert marked("#", text) == marked("#", str(written))
        assert sorted(marked("@", text)) == sorted(marked("@", "".join(runs))) == sorted(marked("@", str(written)))
        assert not marked("#", "".join(runs))
        assert all(run.endswith(stops) and marked("@", run) for run in runs)
    assert tokenizer.chat_template == own

    # The model is prompted as it was trained. The prompt may open a thought which this answer does not have.
    (ids, labels), *_ = Encoded(tokenizer, [row(U("Hi."), A("Hello."))]).samples
    source = tokenizer.decode(ids[: next(place for place, label in enumerate(labels) if label != -100)])
    content = [{"type": "text", "text": "Hi."}] if name.startswith(("idefics", "llava", "smolvlm")) else "Hi."
    prompt = tokenizer.apply_chat_template([U(content)], add_generation_prompt=True, tokenize=False)
    if "strftime_now" not in own:
        assert re.fullmatch(r"\s*(<think>\s*|<\|channel>thought\n<channel\|>)?", prompt.removeprefix(source))


@pytest.mark.parametrize(
    ("name", "messages", "labelled"),
    [
        ("deepseek_r1_distill", [A(thinking("add", "4"))], ["add\n</think>\n\n4<｜end▁of▁sentence｜>"]),
        ("qwen3", [A("4", reasoning_content="add")], ["<think>\nadd\n</think>\n\n4<|im_end|>"]),
        (
            "gptoss",
            [A("4", thinking="add")],
            ["<|channel|>analysis<|message|>add<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>"],
        ),
        ("glm4moe", [A("4"), U("3*3?"), A("9")], [f"\n<think></think>\n{answer}<|user|>" for answer in "49"]),
        (
            "deepseekv3",
            [A(None, ("add", 2)), T("4"), A("4")],
            [
                '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>add\n```json\n{"x": 2}\n```'
                "<｜tool▁call▁end｜><｜tool▁calls▁end｜><｜end▁of▁sentence｜>",
                "4<｜end▁of▁sentence｜>",
            ],
        ),
    ],
)
def test_answers_are_written_in_the_models_own_way(name, messages, labelled):
    assert Encoded(vendor_tokenizer(name), [row(U("2+2?"), *messages)]).labelled() == [labelled]


def test_two_thoughts_before_one_answer_make_a_pair_that_differs():
    pair = {"prompt": "2+2?", "chosen": thinking("add", "4"), "rejected": thinking("guess", "4")}
    assert Encoded(vendor_tokenizer("deepseek_r1_distill"), [pair], stage="dpo").labelled() == [
        [f"{thought}\n</think>\n\n4<｜end▁of▁sentence｜>"] for thought in ("add", "guess")
    ]


def test_a_token_that_also_closes_a_thought_does_not_stop_the_model():
    assert Encoded(vendor_tokenizer("gptoss"), []).tokenisation.chat_format.stop_tokens == ["<|return|>", "<|call|>"]


def test_a_cut_prompt_keeps_its_header():
    encoded = Encoded(vendor_tokenizer("qwen3_instruct_2507"), [row(U("word " * 60 + "?"), A("Yes."))], cutoff_len=40)
    assert encoded.texts() == ["<|im_start|>user\nword word word w<|im_end|>\n<|im_start|>assistant\nYes.<|im_end|>"]
    assert encoded.labelled() == [["Yes.<|im_end|>"]]


@pytest.mark.parametrize(("name", "spelling"), [("gptoss", "%Y-%m-%d"), ("llama3_2", "%d %b %Y")])
@pytest.mark.parametrize("day", [DAY, date(2031, 2, 3)])
def test_the_date_is_the_runs(name, spelling, day):
    assert day.strftime(spelling) in Encoded(vendor_tokenizer(name), [PLAIN], day=day).texts()[0]


def test_what_a_template_leaves_out_is_counted():
    rows = [row(U("a"), A(thinking("add", "4")), U("b"), A("c")), row(U("a"), A("b"), tools=TOOLS)]
    encoded = Encoded(vendor_tokenizer("deepseekv3"), rows, mask_history=True)
    assert "add" not in "".join(encoded.texts())
    assert [warning.partition(", which")[0] for warning in encoded.report.warnings()] == [
        "1 rows hold thoughts in answers that are not trained",
        "1 rows have a list of tools",
    ]
    assert "add" in Encoded(vendor_tokenizer("deepseekv3"), rows, mask_history=True, preserve_thinking=True).texts()[0]


def test_a_second_system_message_does_not_replace_the_first():
    encoded = Encoded(vendor_tokenizer("deepseek_r1_distill"), [row(S("First."), S("Second."), U("Hi."), A("Ho."))])
    assert encoded.texts()[0].startswith("<s>First.<｜User｜>Second.\n\nHi.<｜Assistant｜>")


def test_a_system_message_after_a_reply_leaves_no_stray_header():
    start, end = [U("2+2?"), A(None, ("add", 2)), T("4")], A("4")
    encoded = Encoded(vendor_tokenizer("qwen3_8"), [row(*start, turn("Be brief."), end) for turn in (S, U)])
    assert encoded.samples[0] == encoded.samples[1]


def test_a_lone_answer_may_follow_the_replies_to_two_answers():
    calling = [A(None, ("add", 2)), A(None, ("mul", 2)), T("4", tool_call_id="add"), T("4", tool_call_id="mul")]
    encoded = Encoded(vendor_tokenizer("gemma4"), [row(U("2+2?"), *calling, A("Four."))], mask_history=True)
    assert encoded.labelled() == [["Four.<turn|>"]]
