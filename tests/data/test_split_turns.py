"""`split_turns`: each answer against the prompt that the chat template gives it at inference."""

import re
from datetime import date

import pytest
from PIL import Image

from llamafactory_sp import UserError
from llamafactory_sp.training.options import parse_options
from tests.support.data import Prepared, chat, json_lines
from tests.support.models import byte_tokenizer
from tests.support.templates import TOOLS, A, Encoded, S, T, U, row, thinking, vendor_tokenizer

CHAT = row(
    *(S("Be brief."), U("2+2?"), A(thinking("add", "4")), U("Sure?"), A(thinking("check", "Yes."))),
    *(U("3*3?"), A(thinking("times", "9"))),
)


def reply(name, text):
    return T(text, name=name, tool_call_id=name)


def agent(key):
    return row(
        *(U("2+2?"), A(None, ("add", "2"), **{key: "call"}), reply("add", "4"), A("4", **{key: "read"})),
        *(U("3*3?"), A(None, ("mul", "3"), **{key: "again"}), reply("mul", "9"), A("9", **{key: "done"})),
        tools=TOOLS,
    )


def prompts_of(tokenizer, written):
    messages = written["messages"]
    settings = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": True}
    return [
        tokenizer.apply_chat_template(messages[:place], written.get("tools"), **settings)
        for place, message in enumerate(messages)
        if message["role"] == "assistant"
    ]


def contexts_of(encoded):
    return [text[: text.rindex(run)] for text, (run,) in zip(encoded.texts(), encoded.labelled(), strict=True)]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        *((name, CHAT) for name in ("deepseek_r1_distill", "llama3_1", "qwen3", "glm5_1")),
        *((name, agent("reasoning_content")) for name in ("qwen3", "qwen3_5_think", "glm4moe", "deepseekv4_1_flash")),
        ("nemotron_3_nano", agent("reasoning_content")),
        ("gptoss", agent("thinking")),
        ("gemma4", agent("reasoning")),
    ],
)
def test_each_answer_follows_the_models_own_prompt(name, written):
    encoded = Encoded(vendor_tokenizer(name), [written], split_turns=True, day=date.today())
    assert contexts_of(encoded) == prompts_of(encoded.tokenizer, written)
    thoughts = re.findall(
        "add|check|times" if written is CHAT else "call(?=')|read|again|done", str(written["messages"])
    )
    assert all(thought in run for thought, (run,) in zip(thoughts, encoded.labelled(), strict=True))
    assert len(encoded.lengths) == 1
    assert not encoded.report.notes


@pytest.mark.parametrize("own", [None, "qwen3"])
@pytest.mark.parametrize("template", ["qwen3", "qwen", "glm4_moe", "deepseekr1", "falcon"])
@pytest.mark.parametrize("written", [CHAT, agent("reasoning_content")], ids=["chat", "agent"])
def test_under_a_named_template_it_follows_the_saved_models_prompt(template, own, written):
    encoded = Encoded(
        vendor_tokenizer(own) if own else byte_tokenizer(), [written], template=template, split_turns=True
    )
    assert contexts_of(encoded) == prompts_of(encoded.tokenizer, written)


def test_it_equals_a_row_for_each_answer_and_holds_the_history_once():
    rows = [row(*CHAT["messages"][:end]) for end in (3, 5, 7)]
    apart = Encoded(byte_tokenizer(), rows, template="qwen3", mask_history=True)
    split = Encoded(byte_tokenizer(), [CHAT], template="qwen3", split_turns=True)
    assert split.samples == apart.samples
    answers = [len(ids) - labels.count(-100) for ids, labels in apart.samples]
    assert split.lengths == [apart.lengths[-1] + sum(answers[:-1])]


@pytest.mark.parametrize("policy", ["truncate", "drop"])
def test_cutoff_len_bounds_each_path(policy):
    whole = Encoded(vendor_tokenizer("qwen3"), [CHAT], split_turns=True)
    cutoff = whole.samples[1][1].count(-100) + len("<think>\nche")
    cut = Encoded(vendor_tokenizer("qwen3"), [CHAT], split_turns=True, cutoff_len=cutoff, overlong_samples=policy)
    assert cut.samples[0] == whole.samples[0]
    assert [len(ids) for ids, _ in cut.samples[1:]] == [cutoff] * (policy == "truncate")
    assert "1 rows have answers that lie beyond cutoff_len, and are not trained." in cut.report.warnings()


def test_a_named_template_cuts_each_path_as_it_cuts_a_row():
    turns, options = chat(*(letter * 9 for letter in "abcdef"))["messages"], {"template": "chatml", "cutoff_len": 104}
    rows = [row(*(one | {"loss": False} for one in turns[:at]), turns[at]) for at in (1, 3, 5)]
    apart = Encoded(byte_tokenizer(), rows, **options)
    assert Encoded(byte_tokenizer(), [row(*turns)], split_turns=True, **options).samples == apart.samples
    assert (len(apart.samples), apart.report.truncated) == (3, 1)


@pytest.mark.parametrize("template", ["qwen3_5", "qwen3"])
@pytest.mark.parametrize("enabled", [True, False])
def test_a_named_template_keeps_thoughts_until_the_next_user_turn_as_the_vendors_does(template, enabled):
    call = A(None, ("add", "2"), reasoning_content="call" * enabled)
    written = row(U("a"), call, T("4"), A(None, ("mul", "2")), T("4"), A("4"), U("b"), call, T("4"), A("4"))
    own = vendor_tokenizer("qwen3_5_think" if template == "qwen3_5" else "qwen3")
    settings = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": enabled}
    expected = [own.apply_chat_template(written["messages"][:place], **settings) for place in (1, 3, 5, 7, 9)]
    encoded = Encoded(byte_tokenizer(), [written], template=template, split_turns=True, enable_thinking=enabled)
    saved = [encoded.tokenizer.apply_chat_template(written["messages"][:at], **settings) for at in (1, 3, 5, 7, 9)]
    assert contexts_of(encoded) == saved == [prompt.removesuffix("<think>\n") for prompt in expected]


def test_turns_that_together_exceed_cutoff_len_make_several_trees():
    written = row(*(turn for number in "123456" for turn in (U(number), A(thinking(number * 60, "ok")))))
    whole, bounded = (
        Encoded(byte_tokenizer(), [written], template="qwen3", split_turns=True, cutoff_len=cutoff)
        for cutoff in (4096, 300)
    )
    assert bounded.samples == whole.samples
    assert max(bounded.lengths) <= 300 < whole.lengths[0]
    assert 1 < len(bounded.lengths) < 6
    assert not list(bounded.report.warnings())


def test_only_one_path_beyond_cutoff_len_is_an_error(prepare):
    options = {"template": "qwen3", "split_turns": True, "overlong_samples": "error"}
    whole = prepare([CHAT], **options)
    longest = max(len(ids) for ids, _ in whole.samples())
    assert prepare([CHAT], cutoff_len=longest, packing=True, **options).samples() == whole.samples()
    with pytest.raises(UserError, match=f"{longest} tokens exceed cutoff_len"):
        prepare([CHAT], cutoff_len=longest - 1, **options)


def test_an_overlong_row_is_an_error_even_if_no_answer_would_be_left():
    written = row(U("a" * 50), A("b" * 50, loss=False), U("c"), A("d"))
    encoded = Encoded(vendor_tokenizer("qwen3"), [written], split_turns=True, cutoff_len=60, overlong_samples="error")
    assert (len(encoded.report.fatal), encoded.report.skipped) == (1, [])


def test_an_answer_without_loss_gets_no_path():
    written = row(U("a"), A(thinking("b", "c"), loss=False), U("d"), A("e"), U("f"), A("g"))
    encoded = Encoded(vendor_tokenizer("qwen3"), [written], split_turns=True)
    assert encoded.labelled() == [[thinking("", f"{text}<|im_end|>")] for text in "eg"]
    assert "thoughts in answers that are not trained" in next(encoded.report.warnings())


@pytest.mark.parametrize(
    ("own", "options", "written", "is_advised"),
    [
        ("qwen3", {}, CHAT, True),
        ("deepseek_r1_distill", {}, CHAT, True),
        ("qwen3", {"template": "qwen3"}, CHAT, True),
        ("qwen3", {}, row(*agent("reasoning_content")["messages"][:4]), False),
        ("qwen3", {}, row(*CHAT["messages"][:3]), False),
        ("qwen3", {"mask_history": True}, CHAT, False),
        ("llama3_1", {}, CHAT, False),
    ],
)
def test_it_is_advised_where_the_model_would_forget_a_thought(own, options, written, is_advised):
    warnings = Encoded(vendor_tokenizer(own), [written], **options).report.warnings()
    assert any("split_turns: true" in warning for warning in warnings) == is_advised


@pytest.mark.parametrize("other", [{"train_on_prompt": True}, {"stage": "dpo"}, {"stage": "pt"}])
def test_what_it_cannot_go_with_is_refused(other):
    with pytest.raises(UserError, match="split_turns"):
        parse_options({"model_name_or_path": "any", "split_turns": True} | other)


def test_an_image_is_held_once_by_the_paths_that_see_it(tiny_model, tmp_path):
    for name in "ab":
        Image.new("RGB", (56, 56)).save(tmp_path / f"{name}.png")
    turns = (U("<image>?"), A(thinking("a", "b")), U("<image>?"), A(thinking("c", "d")), U("?"), A("e"))
    (tmp_path / "rows.jsonl").write_text(json_lines([row(*turns, images=["a.png", "b.png"])]))
    model = {"model_name_or_path": tiny_model("qwen2_vl", weights=False), "template": "qwen3_vl", "split_turns": True}
    tree = Prepared(model | {"dataset_dir": tmp_path, "dataset": "rows.jsonl"}).data.train.samples[0]
    assert len(tree.media) == 2
    assert [path.media for path in tree.sequences()] == [tree.media[:1], tree.media, tree.media]
