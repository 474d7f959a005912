"""Each vendor's format gives the tokens and labels of the same conversation in OpenAI's messages."""

import base64
import csv
import io
import json
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.conversations.conversation import InvalidRow, UnusableRow
from llamafactory_sp.data.reading.catalog import DatasetEntry
from llamafactory_sp.data.reading.layouts import RowReader
from tests.support.models import byte_tokenizer
from tests.support.templates import TOOLS, A, Encoded, S, T, U, row, vendor_tokenizer

ASKING = [
    S("Be brief."),
    U("2+2, and 2x3?"),
    A("Let me see.", ("add", "2"), ("mul", "3"), reasoning_content="Two tools."),
    T('{"sum": 4}', tool_call_id="add"),
    T('{"product": 6}', tool_call_id="mul"),
]
ANSWER = A("4 and 6.")
OPENAI = row(*ASKING, ANSWER, tools=TOOLS)
FUNCTIONS = [tool["function"] for tool in TOOLS]


def text(words, kind="text"):
    return {"type": kind, "text": words}


def use(name, x):
    return {"type": "tool_use", "id": f"toolu_{name}", "name": name, "input": {"x": x}}


def result(name, content):
    return {"type": "tool_result", "tool_use_id": f"toolu_{name}", "content": content, "is_error": False}


ANTHROPIC_REQUEST = {
    "system": [text("Be brief.") | {"cache_control": {"type": "ephemeral"}}],
    "tools": [
        {"name": one["name"], "description": "Sums.", "input_schema": one["parameters"], "cache_control": {}}
        for one in FUNCTIONS
    ],
    "messages": [
        U([text("2+2, and 2x3?")]),
        A(
            [
                {"type": "redacted_thinking", "data": "b64"},
                {"type": "thinking", "thinking": "Two tools.", "signature": "b64"},
                text("Let me see."),
                use("add", "2"),
                use("mul", "3"),
            ]
        ),
        U([result("mul", [text('{"product": 6}')]), result("add", '{"sum": 4}')]),
    ],
}
ANTHROPIC_ANSWER = A([text("4 and 6.")], id="msg", type="message", model="m", stop_reason="end_turn", usage={"n": 1})


def function_call(name, x):
    return {"type": "function_call", "id": "fc", "call_id": name, "name": name, "arguments": json.dumps({"x": x})}


ITEMS = [
    U([text("2+2, and 2x3?", "input_text")]),
    {"type": "reasoning", "id": "rs", "summary": [text("Two tools.", "summary_text")], "encrypted_content": "b64"},
    A([text("Let me see.", "output_text") | {"annotations": []}], type="message", status="completed"),
    function_call("add", "2"),
    function_call("mul", "3"),
    {"type": "function_call_output", "call_id": "mul", "output": [text('{"product": 6}', "input_text")]},
    {"type": "function_call_output", "call_id": "add", "output": '{"sum": 4}'},
]
OUTPUT = [{"type": "reasoning", "summary": [], "encrypted_content": "b64"}, A([text("4 and 6.", "output_text")])]
RESPONSES_REQUEST = {
    "instructions": "Be brief.",
    "input": ITEMS,
    "tools": [*({"type": "function", **one} for one in FUNCTIONS), {"type": "web_search"}],
    "text": {"format": {"type": "text"}},
}

GEMINI_SCHEMA = json.loads(json.dumps(FUNCTIONS).replace('"object"', '"OBJECT"').replace('"string"', '"STRING"'))
GEMINI_REQUEST = {
    "systemInstruction": {"role": "user", "parts": [{"text": "Be brief."}]},
    "tools": [{"functionDeclarations": GEMINI_SCHEMA}, {"googleSearch": {}}],
    "contents": [
        {"parts": [{"text": "2+2, and 2x3?"}]},
        {
            "role": "model",
            "parts": [
                {"text": "Two tools.", "thought": True},
                {"text": "Let me see."},
                {"functionCall": {"name": "add", "args": {"x": "2"}}, "thoughtSignature": "b64"},
                {"functionCall": {"name": "mul", "args": {"x": "3"}}, "text": None},
            ],
        },
        {
            "role": "user",
            "parts": [
                {"functionResponse": {"name": "mul", "response": {"product": 6}}},
                {"functionResponse": {"name": "add", "response": {"sum": 4}}},
            ],
        },
    ],
}
GEMINI_ANSWER = {"role": "model", "parts": [{"text": "4 and 6."}]}
GEMINI = GEMINI_REQUEST | {"contents": [*GEMINI_REQUEST["contents"], GEMINI_ANSWER]}


def in_snake_case(value):
    written = json.dumps(value)
    for ending in ("Instruction", "Declarations", "Call", "Response", "Signature", "Search"):
        written = written.replace(f'{ending}"', f'_{ending.lower()}"')
    return json.loads(written)


COMPLETION = {"choices": [{"index": 0, "message": ANSWER | {"refusal": None}, "finish_reason": "stop"}]}
REPLIES = [{"name": "mul", "response": {"product": 6}}, {"name": "add", "response": {"sum": 4}}]
FORMATS = {
    "anthropic": ANTHROPIC_REQUEST | {"messages": [*ANTHROPIC_REQUEST["messages"], ANTHROPIC_ANSWER]},
    "items": row(S("Be brief."), *ITEMS, *OUTPUT, tools=RESPONSES_REQUEST["tools"]),
    "responses": RESPONSES_REQUEST | {"output": OUTPUT},
    "response objects": row(
        S("Be brief."), ITEMS[0], {"object": "response", "output": ITEMS[1:5]}, *ITEMS[5:], ANSWER, tools=TOOLS
    ),
    "gemini": GEMINI,
    "gemini's client": in_snake_case(GEMINI),
    "gemma": row(*ASKING[:2], ASKING[2] | {"content": "4 and 6.", "tool_responses": REPLIES}, tools=TOOLS),
    "exit": row(*ASKING, ANSWER | {"extra": {"cost": 1}}, {"role": "exit", "content": "Submitted"}, tools=TOOLS),
    "functions": row(*ASKING, ANSWER, functions=TOOLS),
    "log": {"request": row(*ASKING, tools=TOOLS, model="m"), "response": COMPLETION},
    "log as text": {"request": json.dumps(row(*ASKING, tools=TOOLS)), "response": json.dumps(COMPLETION)},
    "batch log": {"request": {"body": row(*ASKING, tools=TOOLS)}, "response": {"status_code": 200, "body": COMPLETION}},
    "flat log": row(*ASKING, tools=TOOLS, response=COMPLETION),
    "anthropic log": {"request": ANTHROPIC_REQUEST, "response": ANTHROPIC_ANSWER},
    "responses log": {"request": RESPONSES_REQUEST, "response": {"status": "completed", "output": OUTPUT}},
    "gemini log": {"request": GEMINI_REQUEST, "response": {"candidates": [{"content": GEMINI_ANSWER}]}},
}
# Gemma's text comes after the replies, so none stands beside its calls.
WITHOUT_TEXT = row(*ASKING[:2], ASKING[2] | {"content": None}, *ASKING[3:], ANSWER, tools=TOOLS)


def read(written):
    cells = RowReader(DatasetEntry(name="rows"), DataOptions(), "sft", holds_chats=True).cells(written)
    return cells.conversation(), cells


def qwen(*rows, **options):
    return Encoded(byte_tokenizer(), rows, template="qwen", **options)


@pytest.mark.parametrize("template", ["qwen3", "chatml", "own qwen3", "own gemma4"])
def test_every_format_gives_the_tokens_of_openai_messages(template):
    rows = [OPENAI, WITHOUT_TEXT, *FORMATS.values()]
    if template.startswith("own"):
        encoded = Encoded(vendor_tokenizer(template.split()[1]), rows)
    else:
        encoded = Encoded(byte_tokenizer(), rows, template=template)
    assert not encoded.report.skipped + encoded.report.fatal
    expected, without_text, *samples = encoded.samples
    assert [name for name, sample in zip(FORMATS, samples, strict=True) if sample != expected] == ["gemma"]
    assert samples[list(FORMATS).index("gemma")] == without_text
    labelled = "".join(encoded.labelled()[0])
    assert all(part in labelled for part in ("Two tools.", "Let me see.", "mul", "4 and 6."))
    assert "product" in encoded.texts()[0]
    assert "product" not in labelled


@pytest.mark.parametrize("name", FORMATS)
def test_no_format_leaves_a_note_or_another_vendors_schema(name):
    conversation, cells = read(FORMATS[name])
    assert not cells.notes
    assert conversation.written_tools == json.dumps(TOOLS)


def test_the_formats_are_read_from_tables_and_through_an_entry(prepare):
    expected = qwen(OPENAI).texts()
    for name in ("gemini", "responses", "log"):
        sink = io.StringIO()
        cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in FORMATS[name].values()]
        csv.writer(sink).writerows([FORMATS[name], cells])
        assert prepare(sink.getvalue(), "rows.csv", {"formatting": "openai"}, template="qwen").texts() == expected
    pq.write_table(
        pa.Table.from_pylist([{key: GEMINI[key] for key in ("contents", "systemInstruction")}]), file := io.BytesIO()
    )
    assert prepare(file.getvalue(), "rows.parquet", template="qwen").texts() == qwen(row(*ASKING, ANSWER)).texts()


CALLING = A(None, ("add", "2"))
CUSTOM = {"id": "p", "function": {"name": "patch", "arguments": {"input": "+a"}}}


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        ([A([use("add", "2")]), U([result("add", "4"), text("So?")]), A("4")], [CALLING, T("4"), U("So?"), A("4")]),
        (
            [
                A(
                    [
                        use("add", "2") | {"type": "mcp_tool_use"},
                        result("add", "4") | {"type": "mcp_tool_result"},
                        text("4"),
                    ]
                )
            ],
            [CALLING, T("4"), A("4")],
        ),
        ([A([use("add", "2")], train=False), U([result("add", None)]), A("4")], [CALLING | {"loss": 0}, T(""), A("4")]),
        (
            [ITEMS[1], function_call("add", "2") | {"weight": 0}, ITEMS[-1], A("4")],
            [CALLING | {"loss": 0, "reasoning": "Two tools."}, T('{"sum": 4}'), A("4")],
        ),
        (
            [ITEMS[1] | {"content": [text("In full.", "reasoning_text")]}, A("4")],
            [A("4", reasoning="In full.")],
        ),
        (
            [{"type": "custom_tool_call", "call_id": "p", "name": "patch", "input": "+a"}],
            [A(None, tool_calls=[CUSTOM])],
        ),
        ([CALLING | {"tool_responses": [{"name": "add", "response": 4}]}, A("4")], [CALLING, T("4"), A("4")]),
        ([A(None, refusal="No.")], [A("No.")]),
        ([A([{"type": "refusal", "refusal": "No."}])], [A("No.")]),
    ],
)
def test_rarer_shapes_and_their_flags(written, plain):
    first, second = qwen(row(U("?"), *written), row(U("?"), *plain)).samples
    assert first == second


def test_a_log_brings_the_settings_of_its_request_and_joins_a_prefill():
    request = row(U("?"), A("It is"), reasoning_effort="high", chat_template_kwargs={"enable_thinking": False})
    conversation, _ = read({"request": request, "response": A([text(" 4.")], type="message")})
    assert [message.text for message in conversation.messages] == ["?", "It is 4."]
    assert conversation.template_kwargs == {"reasoning_effort": "high", "enable_thinking": False}


@pytest.mark.parametrize(
    ("written", "reason"),
    [
        ({"response": {"choices": [{"message": A("It i"), "finish_reason": "length"}]}}, "not a whole answer"),
        ({"response": A("It i", stop_reason="max_tokens")}, "not a whole answer"),
        ({"response": {"status": "incomplete", "output": [A("It i")]}}, "not a whole answer"),
        ({"response": {"error": {"code": 429}}}, "ended in an error"),
        ({"response": None}, "holds no answer"),
        ({"response": "data: {}"}, "stream of events"),
        ({"request": {"input": "And?", "previous_response_id": "r"}}, "history is missing"),
        ({"response": {"output": [{"type": "web_search_call"}, A("4")]}}, "web_search_call"),
    ],
)
def test_a_log_line_without_a_whole_exchange_is_skipped(written, reason):
    (skip,) = qwen({"request": row(U("?")), "response": COMPLETION} | written).report.skipped
    assert reason in skip.reason


def test_embedded_images_are_found_in_every_format():
    data = base64.b64encode(b"\xfb\xff image").decode()
    url = f"data:image/png;base64,{data}"
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    part = {"inlineData": {"mimeType": "image/png", "data": base64.urlsafe_b64encode(b"\xfb\xff image").decode()}}
    for written in (
        row(U([block]), A("A cat.")),
        row(U("?"), A([use("add", "2")]), U([result("add", [block])]), A("A cat.")),
        {"contents": [{"parts": [part]}, GEMINI_ANSWER]},
        {"input": [U([{"type": "input_image", "image_url": url}])], "output": [A("A cat.")]},
    ):
        conversation, cells = read(written)
        assert (cells.media, conversation.messages[-2].text) == ({"image": [url]}, "<image>")


def broken(arguments='{"x": 2'):
    return A(None, tool_calls=[{"function": {"name": "add", "arguments": arguments}}])


@pytest.mark.parametrize(
    "bad",
    [
        broken(),
        function_call("add", "2") | {"arguments": '{"x": 2'},
        {"role": "function_call", "content": '{"name": "add", "arguments": {"x": 2}'},
        {"role": "function_call", "content": json.dumps({"name": "add", "arguments": '{"x": 2'})},
    ],
)
def test_a_broken_call_stays_as_context_and_the_rest_trains(bad):
    written = row(U("?"), bad, T("Bad JSON"), CALLING, T("4"), A("4"))
    conversation, _ = read(written)
    assert conversation.messages[1].calls == (("add", '{"x": 2', True),)
    encoded = qwen(written)
    assert encoded.labelled() == qwen(row(U("?"), CALLING, T("4"), A("4"))).labelled()
    assert "Bad JSON" in encoded.texts()[0]


def test_a_broken_call_is_judged_as_the_rejected_answer_and_never_trained_alone():
    chosen, rejected = qwen({"prompt": "?", "chosen": CALLING, "rejected": broken()}, stage="dpo").labelled()
    assert '"arguments": {"x": "2"}}\n' in chosen[0]
    assert '"arguments": {"x": 2}\n' in rejected[0]
    (skip,) = qwen(row(U("?"), broken())).report.skipped
    assert "no valid JSON" in skip.reason


def test_openai_preference_pairs_give_the_tokens_of_chosen_and_rejected(prepare):
    plain = {"messages": ASKING, "tools": TOOLS, "chosen": [ANSWER], "rejected": [A("5 and 7.")]}
    written = {
        "input": {"messages": ASKING, "tools": TOOLS, "parallel_tool_calls": True},
        "preferred_output": plain["chosen"],
        "non_preferred_output": plain["rejected"],
    }
    as_text = {key: json.dumps(cell) for key, cell in written.items()}
    expected = qwen(plain, stage="dpo").samples
    assert len(expected) == 2
    assert qwen(written, as_text, stage="dpo").samples == expected * 2

    entry = {"formatting": "openai", "ranking": True}
    assert prepare([written], entry=entry, stage="dpo").texts() == prepare([plain], stage="dpo").texts()
    (skip,) = qwen(written).report.skipped
    assert "set stage: dpo" in skip.reason


def test_alpaca_cells_that_only_look_like_a_format_stay_text():
    dialogue = json.dumps([U("a"), A("b")])
    conversation, _ = read({"input": "Write a dialogue.", "output": dialogue})
    assert conversation.messages[-1].text == dialogue


def damaged(value):
    """Yield the value with each of its nodes in turn replaced by one of another type."""
    yield from (None, 7, "x", [], {}, [7], ["x"], [{}], {"type": []})
    if isinstance(value, list):
        for place, item in enumerate(value):
            yield from ([*value[:place], other, *value[place + 1 :]] for other in damaged(item))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: other} for other in damaged(item))


@pytest.mark.sweep
@pytest.mark.parametrize("name", FORMATS)
def test_a_damaged_row_is_read_or_reported(name):
    reader = RowReader(DatasetEntry(name="rows"), DataOptions(), "sft", holds_chats=True)
    for written in damaged(FORMATS[name]):
        with suppress(UnusableRow, InvalidRow):
            assert reader.cells(written).conversation().messages[-1].role == "assistant"
