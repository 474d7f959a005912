"""Turns that data writes in another way than the model does, and settings that come with a row."""

import pytest

from llamafactory_sp.data.conversations.conversation import Conversation, Message, ToolCall
from tests.support.models import byte_tokenizer
from tests.support.templates import DAY, VENDOR_TEMPLATES, A, Encoded, S, T, U, row, thinking, vendor_tokenizer

OPTIONS = [{}, {"mask_history": True}, {"split_turns": True}, {"enable_thinking": False}]


@pytest.fixture(params=["qwen3", None], ids=["named", "own"])
def qwen(request):
    return lambda *rows, **options: Encoded(vendor_tokenizer("qwen3"), rows, template=request.param, **options)


def assert_twins(encode, pairs, **options):
    """Each pair is the messages as some data writes them, and as they are meant."""
    written, meant = (encode(*(row(U("2+2?"), *one) for one in side), **options) for side in zip(*pairs, strict=True))
    assert not written.report.skipped
    assert written.texts() == meant.texts()
    assert written.samples == meant.samples


@pytest.mark.parametrize("options", OPTIONS[:2], ids=str)
def test_an_answer_that_only_calls_continues_the_one_before(qwen, options):
    add, mul = ("add", 2), ("mul", 2)
    pairs = [
        ([A(thinking("add", "")), A(None, add)], [A(thinking("add", ""), add)]),
        ([A("<think>\nadd\n</think>"), A("", add)], [A(thinking("add", ""), add)]),
        ([A(None, reasoning_content="add"), A("So:"), A(None, add)], [A("So:", add, reasoning_content="add")]),
        ([A("So:"), A(None, add), A(None, mul), T("4"), T("5"), A("4")], [A("So:", add, mul), T("4"), T("5"), A("4")]),
    ]
    assert_twins(qwen, pairs, **options)


def test_a_named_template_that_takes_one_call_at_a_time_gets_each_before_its_reply():
    add, mul = A(None, ("add", 2)), A(None, ("mul", 2))
    pairs = [([add, mul, T("4"), T("5"), A("4")], [add, T("4"), mul, T("5"), A("4")])]
    assert_twins(lambda *rows: Encoded(byte_tokenizer(), rows, template="glm4"), pairs)


def test_words_that_must_not_be_learned_stay_apart_from_a_call(qwen):
    ((labelled,),) = qwen(row(U("2+2?"), A("Wrong.", loss=False), A(None, ("add", 2)))).labelled()
    assert "<tool_call>" in labelled
    assert "Wrong." not in labelled


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_thought_without_its_opening_tag_gets_it(qwen, options):
    rest = [U("Sure?"), A("Yes.")]
    pairs = [
        ([A("add\n</think>\n\n4"), *rest], [A(thinking("add", "4")), *rest]),
        ([A("\n</think>\n\n4"), *rest], [A("4"), *rest]),
    ]
    assert_twins(qwen, pairs, **options)


def test_a_quoted_closing_tag_makes_no_thought(qwen):
    assert (
        "End it with `</think>`, then answer."
        in qwen(row(U("How?"), A("End it with `</think>`, then answer."))).texts()[0]
    )


def test_a_thought_leaves_the_history_whatever_space_its_tags_have(qwen):
    assert "add" not in qwen(row(U("a"), A("<think>add</think>4"), U("b"), A("c")), mask_history=True).texts()[0]


def test_replies_that_come_in_their_tags_are_wrapped_once(qwen):
    calling = A(None, ("add", 2), ("mul", 2))
    first, second = (f"<tool_response>\n{text}\n</tool_response>" for text in "45")
    meant = [calling, T("4"), T("5"), A("4")]
    assert_twins(
        qwen, [([calling, T(first), T(second), A("4")], meant), ([calling, T(f"{first}\n{second}"), A("4")], meant)]
    )


def test_a_template_without_such_tags_keeps_the_replys():
    reply = "<tool_response>\n4\n</tool_response>"
    encoded = Encoded(byte_tokenizer(), [row(U("a"), A(None, ("add", 2)), T(reply), A("4"))], template="chatml")
    assert f"<|im_start|>tool\n{reply}<|im_end|>" in encoded.texts()[0]


@pytest.mark.parametrize(
    ("template", "own", "written"),
    [
        ("qwen", "qwen2_5", '{"name": "add", "arguments": {"x": 2}\n</tool_call>'),
        (None, "qwen2_5", '{"name": "add", "arguments": {"x": 2}\n</tool_call>'),
        ("qwen3_5", "qwen2_5", '<parameter=arguments>\n{"x": 2\n</parameter>'),
        (None, "qwen3_5_think", '<parameter=arguments>\n{"x": 2\n</parameter>'),
        (None, "gptoss", '<|message|>{"x": 2<|call|>'),
    ],
)
def test_broken_arguments_are_written_as_they_came(template, own, written):
    broken = Message("assistant", "", calls=(ToolCall("add", '{"x": 2', is_broken=True),), is_trained=False)
    conversation = Conversation([Message("user", "2+2?"), broken, Message("tool", "Bad."), Message("assistant", "4")])
    encoded = Encoded(vendor_tokenizer(own), [], template=template)
    (dialogue,) = encoded.tokenisation.chat_format.encode([conversation], DAY)
    assert written in encoded.tokenizer.decode(dialogue.turns[0].target)
    assert [turn.is_trained for turn in dialogue.turns] == [False, True]


def test_a_row_sets_the_variables_of_the_models_own_template():
    rows = [row(U("a"), A("b"), chat_template_kwargs=one) for one in ({"reasoning_effort": "high"}, None)]
    encoded = Encoded(vendor_tokenizer("gptoss"), rows)
    assert ["Reasoning: high" in text for text in encoded.texts()] == [True, False]
    assert not encoded.report.notes


@pytest.mark.parametrize("enabled", [False, True])
def test_a_row_switches_thinking_as_the_option_would(qwen, enabled):
    answers = [A("4"), A(thinking("add", "4"))]
    kwargs = {"enable_thinking": enabled}
    by_row = qwen(*(row(U("a"), one, chat_template_kwargs=kwargs) for one in answers), enable_thinking=not enabled)
    assert by_row.samples == qwen(*(row(U("a"), one) for one in answers), enable_thinking=enabled).samples
    assert ("<think>" in by_row.labelled()[0][0]) == enabled


def test_a_switch_that_is_text_is_refused(qwen):
    (problem,) = qwen(row(U("a"), A("b"), chat_template_kwargs={"enable_thinking": "false"})).report.fatal
    assert "enable_thinking: 'false', which must be true or false" in problem.reason


def test_a_rows_variables_cannot_change_the_call_of_the_template(qwen):
    kwargs = {"tokenize": True, "chat_template": "x", "messages": [], "add_generation_prompt": True, "mood": "calm"}
    encoded = qwen(row(U("a"), A("b"), chat_template_kwargs=kwargs), row(U("a"), A("b")))
    assert encoded.samples[0] == encoded.samples[1]
    assert any("`mood` in chat_template_kwargs" in note for note in encoded.report.notes)


QUICK = ("qwen3", "gemma", "smolvlm", "deepseekv3_v2")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.sweep) for name in VENDOR_TEMPLATES]
)
def test_the_saved_template_has_the_runs_defaults(name):
    system = 'Be "brief" {{ 1/0 }}.'
    encoded = Encoded(vendor_tokenizer(name), [], default_system=system, enable_thinking=False)
    saved, own = encoded.tokenizer, vendor_tokenizer(name)

    def prompt(tokenizer, *messages, **variables):
        if name.startswith(("idefics", "llava", "smolvlm")):
            messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
        return tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False, **variables)

    def own_prompt(text, **variables):
        try:
            with_system = prompt(own, S(text), U("Hi."), **variables)
        except Exception:
            with_system = ""
        return with_system if text in with_system else prompt(own, U(f"{text}\n\nHi."), **variables)

    assert prompt(saved, U("Hi.")) == own_prompt(system, enable_thinking=False, thinking=False)
    assert prompt(saved, S("Mine."), U("Hi."), enable_thinking=True) == own_prompt("Mine.", enable_thinking=True)
