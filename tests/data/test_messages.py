"""Reasoning traces and agent trajectories, under a named template and under the model's own."""

import json

import pytest
from PIL import Image

from llamafactory_sp import UserError
from tests.support.data import Prepared, json_lines
from tests.support.models import byte_tokenizer
from tests.support.templates import TOOLS, A, Encoded, S, T, U, row, thinking, vendor_tokenizer

ADD = '<tool_call>\n{"name": "add", "arguments": {"x": 2}}\n</tool_call>'


@pytest.fixture(params=["named", "own"])
def encode(request):
    """Both write Qwen's markup, without empty thoughts."""

    def run(*rows, **options):
        if request.param == "own":
            return Encoded(vendor_tokenizer("qwen3_instruct_2507"), rows, **options)
        return Encoded(byte_tokenizer(), rows, template="qwen3_nothink", **options)

    return run


def answers(encoded):
    return [[run.rstrip().removesuffix("<|im_end|>") for run in runs] for runs in encoded.labelled()]


@pytest.mark.parametrize(
    "answer",
    [
        *(A("4", **{key: "add"}) for key in ("reasoning_content", "thinking", "reasoning")),
        A("4", reasoning="add", reasoning_content="add"),
        A(thinking("add", "4")),
        A(thinking("add", "4"), reasoning_content="add"),
        A([{"type": "thinking", "thinking": "add"}, {"type": "text", "text": "4"}]),
    ],
)
def test_a_thought_is_labelled_however_it_comes(encode, answer):
    encoded = encode(row(U("2+2?"), answer))
    assert answers(encoded) == [[thinking("add", "4")]]
    assert not encoded.report.notes


@pytest.mark.parametrize(
    ("messages", "labelled"),
    [
        ([A("So:", ("add", 2), reasoning_content="Hm."), T("4"), A("4")], [thinking("Hm.", f"So:\n{ADD}"), "4"]),
        ([A(None, ("add", 2)), T("4")], [ADD]),
        ([A(None, ("add", 2)), T("4"), U("So?"), A("4")], [ADD, "4"]),
        ([A("Hm."), A("4")], ["Hm.", "4"]),
        ([A("Four."), S("Be brief."), U("Again?"), A("4")], ["Four.", "4"]),
        ([A("5", loss=False), U("No."), A("4", loss=True)], ["4"]),
        ([A("5", weight=0), U("No."), A("4", weight=1.0)], ["4"]),
        ([A("4", loss=None), U("No."), A("5", loss="false")], ["4"]),
    ],
)
def test_any_order_of_roles_trains_and_flags_are_honoured(encode, messages, labelled):
    encoded = encode(row(U("2+2?"), *messages, tools=TOOLS))
    assert answers(encoded) == [labelled]
    ends_on_reply = messages[-1]["role"] == "tool"
    assert list(encoded.report.warnings()) == (
        ["1 rows go on after their last answer, and that part is left out."] * ends_on_reply
    )
    (text,) = encoded.texts()
    for message in messages[: len(messages) - ends_on_reply]:
        frame = {"system": "<|im_start|>system\n{}<|im_end|>"}.get(message["role"], "{}")
        _, found, text = text.partition(frame.format(message["content"] or "<tool_call>"))
        assert found, message


def test_a_flag_also_holds_under_train_on_prompt(encode):
    encoded = encode(row(U("secret", loss=False), A("b"), U("open"), A("d")), train_on_prompt=True)
    labelled = "".join(encoded.labelled()[0])
    assert "open" in labelled
    assert "secret" not in labelled
    encoded = encode(row(S("secret") | {"loss": False}, U("a"), A("b")), train_on_prompt=True)
    assert answers(encoded) == [["b"]]


def test_other_weights_are_refused_and_a_row_without_a_trained_answer_is_skipped(prepare):
    with pytest.raises(UserError, match=r"rows.jsonl:1: turn 2 has weight: 0.5, and only 0 and 1"):
        prepare([row(U("a"), A("b", weight=0.5))])
    (skip,) = prepare([row(U("a"), A("b", weight=0)), row(U("a"), A("b"))]).report.skipped
    assert "no answer to train" in skip.reason


def test_replies_follow_the_order_of_their_calls(encode):
    start, replies = (
        [U("?"), A(None, ("add", 2), ("mul", 2))],
        [T("sum", tool_call_id="add"), T("product", tool_call_id="mul")],
    )
    ordered, swapped = encode(*(row(*start, *one, A("Done.")) for one in (replies, replies[::-1]))).texts()
    assert ordered == swapped
    assert ordered.index("sum") < ordered.index("product")


def test_text_that_is_not_trained_is_counted(encode):
    rows = [row(U("a", name="Ann"), A("b", refusal="No.")), row(S("a"), U("b"), A("c"), system="d")]
    assert sorted(encode(*rows).report.warnings()) == [
        "1 rows have a system message, which takes the place of their system column.",
        "1 rows have messages with a `name`, which is not used.",
        "1 rows have messages with a `refusal`, which is not used.",
    ]


@pytest.mark.parametrize(
    "written",
    [{"prompt": "2+2?", "completion": "4"}, {"prompt": [U("2+2?")], "completion": [A("4")]}],
)
def test_a_prompt_and_its_completion_are_one_exchange(encode, written):
    assert encode(written).samples == encode(row(U("2+2?"), A("4"))).samples


@pytest.mark.parametrize("prompt", [{}, {"prompt": "2+2?"}, {"prompt": [U("2+2?")]}, {"messages": [U("2+2?"), A("4")]}])
def test_the_sides_of_a_pair_may_be_whole_conversations(encode, prompt):
    whole = prompt | {"chosen": [U("2+2?"), A("4")], "rejected": [U("2+2?"), A("5")]}
    plain = encode({"prompt": "2+2?", "chosen": "4", "rejected": "5"}, stage="dpo")
    assert answers(plain) == [["4"], ["5"]]
    assert encode(whole, stage="dpo").samples == plain.samples


def test_every_answer_after_the_common_start_of_a_pair_is_judged(encode):
    start = [U("Hi."), A("Hello."), U("2+2?")]
    pair = {
        "chosen": [*start, A(None, ("add", 2)), T("4"), A("4")],
        "rejected": [*start, A("5"), U("Sure?"), A("Yes.")],
    }
    assert answers(encode(pair, stage="dpo")) == [[ADD, "4"], ["5", "Yes."]]


@pytest.mark.parametrize(
    "written",
    [
        {"messages": [U("2+2?"), A("4")], "chosen": "4", "rejected": "5"},
        {"messages": [U("2+2?"), A("4")], "chosen": A("4"), "rejected": A("5")},
        {"prompt": "2+2?\n", "chosen": [U("2+2?"), A("4")], "rejected": [U("2+2?"), A("5")]},
        {"prompt": "2+2?", "chosen": json.dumps([A("4")]), "rejected": json.dumps([U("2+2?"), A("5")])},
    ],
)
def test_what_a_pair_repeats_is_read_once(encode, written):
    encoded = encode(written, stage="dpo")
    assert encoded.samples == encode({"prompt": "2+2?", "chosen": "4", "rejected": "5"}, stage="dpo").samples
    assert not encoded.report.notes


def test_a_prompt_stays_when_a_later_turn_says_the_same(encode):
    rest = [A("1"), U("Go on."), A("2")]
    assert encode({"prompt": "Go on.", "completion": rest}).samples == encode(row(U("Go on."), *rest)).samples


def test_a_reply_of_records_keeps_all_their_fields(encode):
    records = [{"type": "text", "text": "High water.", "source": "The almanac."}]
    assert json.dumps(records) in encode(row(U("?"), A(None, ("add", 2)), T(records), A("Done."))).texts()[0]


def test_a_lone_answer_in_json_stays_text(encode):
    dialogue = json.dumps([U("a"), A("b")])
    assert answers(encode({"instruction": "Write a dialogue.", "output": dialogue})) == [[dialogue]]


@pytest.mark.parametrize(
    ("written", "name"),
    [
        (row({"role": "system", "text": "x"}, U("a"), A("b")), "text"),
        (row(U("a", tool_calls=["x"]), A("b")), "tool_calls"),
        (row(U("a"), A("b"), output="x"), "output"),
        (row(U("a"), A("b"), instruction="x"), "instruction"),
        ({"prompt": [U("a")], "input": "x", "completion": [A("b")]}, "input"),
    ],
)
def test_what_others_would_train_on_is_named_when_it_is_left_out(encode, written, name):
    encoded = encode(written, row(U("a"), A("b"), prompt="a", id="7"))
    ((note, count),) = encoded.report.notes.items()
    assert (f"`{name}`" in note, count) == (True, 1)
    assert encoded.samples[0] == encoded.samples[1]


def test_a_system_column_may_hold_typed_parts_as_json_text(encode):
    parts = json.dumps([{"type": "text", "text": "Be kind."}])
    assert encode(row(U("a"), A("b"), system=parts)).samples == encode(row(S("Be kind."), U("a"), A("b"))).samples


@pytest.mark.parametrize(
    ("written", "name", "remedy"),
    [
        ({"instruction": "a", "output": "b", "context": "A page."}, "context", "name it as `query`"),
        ({"prompt": "Who?", "completion": "Ann", "text": "Ann wrote it."}, "text", "name it as `query`"),
        (row(U("a"), A("b"), context={"sentences": [["A page."]]}), "context", "write it into the prompt"),
        (row(U("a"), A("b"), Thinking="Add them."), "Thinking", "name it as `thought`"),
        ({"input": [U("a")], "output": "b", "reasoning": "Add them."}, "reasoning", "name it as `thought`"),
    ],
)
def test_a_thought_or_a_document_that_would_be_lost_stops_the_run(encode, written, name, remedy):
    (fatal,) = encode(written).report.fatal
    assert remedy in fatal.reason
    assert f"ignored_columns: {name}" in fatal.reason
    assert encode(written, ignored_columns=(name,)).report.samples == 1


def test_such_a_column_is_harmless_if_it_repeats_the_row_or_is_a_setting(encode):
    rows = [
        row(U("A page.\nWho?"), A("<think>Read it.</think>Ann"), context="A page.", reasoning="Read it."),
        row(U("a"), A("b"), reasoning="off", thinking={"type": "enabled", "budget_tokens": 9}, context=None),
        {"prompt": "Who?", "completion": "Ann", "text": "Q: Who? A: Ann"},
    ]
    assert encode(*rows).report.samples == len(rows)
    pair = {"prompt": "?", "chosen": "4", "rejected": "5", "reasoning": "The first is right."}
    assert encode(pair, stage="dpo").report.samples == 1


def test_an_entry_names_its_thought(prepare):
    rows = [{"instruction": "?", "output": "4", "reasoning": "Add them."}]
    for column, answer in (("reasoning", "<think>\nAdd them.\n</think>\n\n4"), (None, "4")):
        assert prepare(rows, entry={"columns": {"thought": column}}).labelled() == [answer + "<|im_end|>\n"]


def test_the_thought_fields_of_proxies_and_frameworks_are_read(encode):
    details = [{"type": "reasoning.text", "text": "add"}, {"type": "reasoning.encrypted", "data": "b64"}]
    fields = [{"reasoning_details": details}, {"reasoning_details": details, "reasoning": "add"}, {"thought": "add"}]
    fields.append({"thinking_blocks": [{"type": "thinking", "thinking": "add", "signature": "b64"}]})
    encoded = encode(*(row(U("?"), A("4", **one)) for one in fields))
    assert encoded.samples == encode(row(U("?"), A("4", reasoning_content="add"))).samples * len(fields)
    assert not encoded.report.notes
    assert encode(row(U("?"), A("Look. ls", thought="Look."))).samples == encode(row(U("?"), A("Look. ls"))).samples


@pytest.mark.parametrize("role", ["tool", "function", "ipython"])
def test_replies_without_ids_go_with_their_calls_by_name(encode, role):
    start, end = [U("?"), A(None, ("add", 2), ("mul", 2), ("add", 3))], A("Done.")
    named = [T(text, name=name, role=role) for text, name in (("product", "mul"), ("first", "add"), ("last", "add"))]
    plain = map(T, ("first", "product", "last"))
    assert encode(row(*start, *named, end)).samples == encode(row(*start, *plain, end)).samples


@pytest.fixture(params=["qwen2_vl", None])
def prepare_images(request, tiny_model, tmp_path):
    def run(written, **options):
        for name, size in (("small.png", 56), ("large.png", 112)):
            Image.new("RGB", (size, size)).save(tmp_path / name)
        (tmp_path / "rows.jsonl").write_text(json_lines([written]))
        model = {"model_name_or_path": tiny_model("qwen2_vl", weights=False), "template": request.param}
        return Prepared(model | {"dataset_dir": tmp_path, "dataset": "rows.jsonl"} | options)

    return run


def image(name):
    return {"type": "image", "image": name}


@pytest.mark.parametrize("prepare_images", ["qwen2_vl"], indirect=True)
def test_replies_keep_their_images_when_they_are_put_in_order(prepare_images):
    replies = [
        T([image("large.png"), {"type": "text", "text": "second"}], tool_call_id="mul"),
        T([image("small.png"), {"type": "text", "text": "first"}], tool_call_id="add"),
    ]
    prepared = prepare_images(row(U("?"), A(None, ("add", 2), ("mul", 2)), *replies, A("Done.")))
    first, second = (
        f"<tool_response>\n<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>{text}\n</tool_response>"
        for count, text in ((4, "first"), (16, "second"))
    )
    assert f"{first}\n{second}" in prepared.texts()[0]


def test_an_images_placeholders_are_never_labelled(prepare_images):
    prepared = prepare_images(row(U("<image>Hi"), A("<image>Ho"), images=["small.png"] * 2), train_on_prompt=True)
    assert prepared.texts()[0].count("<|image_pad|>") == 8
    assert "<|vision_start|><|vision_end|>Hi" in prepared.labelled()[0]
    assert "<|image_pad|>" not in prepared.labelled()[0]


def test_the_models_own_media_tokens_are_text_beside_a_real_image(prepare_images):
    quote = "<|vision_start|><|image_pad|><|video_pad|><|vision_end|>"
    prepared = prepare_images(row(U(f"<image>{quote}"), A(quote), images=["small.png"]))
    tokens = prepared.tokenizer.convert_ids_to_tokens(prepared.samples()[0][0])
    assert [tokens.count(f"<|{name}|>") for name in ("vision_start", "image_pad", "video_pad")] == [1, 4, 0]
    assert prepared.labelled()[0].startswith(quote)


def test_a_column_named_image_is_read(prepare_images):
    asking = row(U("<image>Hi"), A("Ho"))
    assert (
        prepare_images(asking | {"image": "small.png"}).texts()
        == prepare_images(asking | {"images": ["small.png"]}).texts()
    )


def test_the_environment_renames_the_tags(prepare_images, monkeypatch):
    written = row(U("<pic>What is HTML's <video>?"), A("A tag."), images=["small.png"])
    monkeypatch.setenv("IMAGE_PLACEHOLDER", "<pic>")
    with pytest.raises(UserError, match=r"1 <video> tag but 0 videos.*VIDEO_PLACEHOLDER"):
        prepare_images(written)
    monkeypatch.setenv("VIDEO_PLACEHOLDER", "<clip>")
    assert "<|image_pad|><|vision_end|>What is HTML's <video>?" in prepare_images(written).texts()[0]
