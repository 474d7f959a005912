import json
import re
from datetime import date

import numpy as np
import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from llamafactory_sp import UserError
from llamafactory_sp.cli.main import main
from llamafactory_sp.data.conversations.thoughts import KNOWN_MARKERS
from llamafactory_sp.data.templates import text_encoder
from llamafactory_sp.data.templates.table import TEMPLATES
from tests.support.data import ORACLE, Prepared, chat, json_lines
from tests.support.models import SMOLLM2, byte_tokenizer, tiny_config
from tests.support.templates import TOOLS, VENDOR_TEMPLATES, A, Encoded, S, T, U, row, vendor_tokenizer

TOOL_ROW = json.loads((ORACLE / "data" / "openai_tools.jsonl").read_text())
TOOL_ROW["tools"] = json.loads(TOOL_ROW["tools"])
TOOL_ROW["tools"][0]["function"]["parameters"]["properties"]["days"] = {"type": "array", "items": {"type": "integer"}}
THINKING_ROW = chat(
    "Is 9 prime?", "<think>\n3*3\n</think>\n\nNo.", "Is 2?", "Yes.", "Is 7?", "<think>\nYes\n</think>\n\nYes."
)
SYSTEM_ROW = {"messages": [{"role": "system", "content": "Be brief."}, *chat(" Hi \n", "Hello.")["messages"]]}

# Written for these tests, each with a habit that real chat templates have.
REWRITES_HISTORY = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>\n\n')[-1] }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<scratch>{% endif %}"
)
NO_HEADER = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system role') }}"
    "{% elif m.role == 'user' %}[INST] {{ m.content | trim }} [/INST]{% else %} {{ m.content | trim }}<|endoftext|>"
    "{% endif %}{% endfor %}"
)


@pytest.fixture
def with_chat_template(tmp_path):
    def options_for(source):
        tokenizer = byte_tokenizer()
        tokenizer.chat_template = source
        tokenizer.save_pretrained(tmp_path / "model")
        tiny_config("llama").save_pretrained(tmp_path / "model")
        return {"model_name_or_path": tmp_path / "model", "template": None}

    return options_for


def rendered_as_trained(tokenizer, rows, **options):
    encoded = Encoded(tokenizer, rows, **options)
    assert not encoded.report.skipped
    return encoded.texts() == [
        tokenizer.apply_chat_template(one["messages"], one.get("tools"), tokenize=False) for one in rows
    ]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_saved_chat_template_writes_what_was_trained(name):
    thoughts = row(U("a"), A("b", reasoning_content="Hm."), U("c"), A("d"), A("e"), S("f"), U("g"), A("h"))
    agent = row(S("a"), U("b"), A("c", ("add", "é")), T("d"), U("e"), A(None, ("mul", 2)), T("f"), A("g"), tools=TOOLS)
    assert rendered_as_trained(byte_tokenizer(), [SYSTEM_ROW, thoughts, agent], template=name, day=date.today())


@pytest.mark.parametrize(
    "options",
    [
        {"template": "qwen"},
        {"template": "qwen3", "enable_thinking": False},
        {"template": "qwen3", "mask_history": True},
        {"template": "chatml", "tool_format": "llama3", "default_system": '{{ 1/0 }} "%}" \\ 😀'},
    ],
    ids=str,
)
def test_the_saved_chat_template_follows_the_options(options):
    assert rendered_as_trained(byte_tokenizer(), [TOOL_ROW, THINKING_ROW, SYSTEM_ROW], day=date.today(), **options)


def test_the_saved_chat_template_can_be_told_not_to_think():
    ours, own = Encoded(byte_tokenizer(), [], template="qwen3").tokenizer, vendor_tokenizer("qwen3")
    for setting in ({"enable_thinking": False}, {}):
        prompts = (
            one.apply_chat_template([U("2+2?")], add_generation_prompt=True, tokenize=False, **setting)
            for one in (ours, own)
        )
        assert next(prompts) == next(prompts)


@pytest.mark.parametrize(
    ("template", "own", "notice"),
    [
        ("qwen3", "qwen3", r"it writes '<think>\\nHm.*not 'Hello.*keeps the model's own"),
        ("chatml", "qwen2_5", r"after '<\|im_start\|>' it writes 'user.*not 'system.*will carry chatml"),
    ],
)
def test_inspect_shows_where_a_named_template_differs_from_the_models_own(
    with_chat_template, tmp_path, caplog, template, own, notice
):
    (tmp_path / "rows.jsonl").write_text(json_lines([SYSTEM_ROW]))
    options = with_chat_template(VENDOR_TEMPLATES[own].read_text()) | {"template": template}
    main(["inspect", f"dataset={tmp_path / 'rows.jsonl'}", *(f"{name}={value}" for name, value in options.items())])
    assert re.search(f"template={template} differs from the model's own chat template.*{notice}", caplog.text)


def test_a_chat_template_that_already_agrees_is_kept(prepare, with_chat_template):
    agreeing = prepare([SYSTEM_ROW], template="qwen").tokenizer.chat_template + "{# the model's own #}"
    assert (
        prepare([SYSTEM_ROW], **with_chat_template(agreeing) | {"template": "qwen"}).tokenizer.chat_template == agreeing
    )


@pytest.mark.parametrize("dataset", ["openai_tools", "openai_tools_string_args"])
def test_openai_tool_calls(data_options, dataset):
    prepared = Prepared(data_options | {"template": "qwen", "dataset": dataset, "dataset_dir": ORACLE / "data"})
    calls = "\n".join(
        f'<tool_call>\n{{"name": "tide_height", "arguments": {{"port": "{port}"}}}}\n</tool_call>'
        for port in ("Oban", "Cork")
    )
    assert prepared.labelled() == [f"Let me look.\n{calls}<|im_end|>\n2.0 m and 1.4 m.<|im_end|>\n"]
    assert (
        "user\n<tool_response>\n2.0\n</tool_response>\n<tool_response>\n1.4\n</tool_response><|im_end|>"
        in prepared.texts()[0]
    )


@pytest.mark.parametrize("template", [None, "chatglm3"])
def test_the_models_own_template_gives_its_own_tokens(prepare, caplog, template):
    rows = [THINKING_ROW, SYSTEM_ROW]
    prepared = prepare(rows, model_name_or_path=SMOLLM2, template=template, cache_dir=None)
    stock = AutoTokenizer.from_pretrained(SMOLLM2)
    assert [ids for ids, _ in prepared.samples()] == [
        stock.apply_chat_template(row["messages"])["input_ids"] for row in rows
    ]
    answers = [message["content"] + "<|im_end|>" for message in THINKING_ROW["messages"][1::2]]
    assert prepared.labelled() == ["".join(answers), "Hello.<|im_end|>"]
    assert ("own chat template" in caplog.text) == (template is not None)


def test_an_own_template_that_rewrites_history_and_calls_tools(prepare, with_chat_template):
    prepared = prepare([THINKING_ROW, TOOL_ROW], **with_chat_template(REWRITES_HISTORY))
    calls = '<call>tide_height{"port": "Oban"}</call><call>tide_height{"port": "Cork"}</call>'
    assert prepared.labelled() == [
        "".join(message["content"] + "<|im_end|>" for message in THINKING_ROW["messages"][1::2]),
        f"Let me look.{calls}<|im_end|>2.0 m and 1.4 m.<|im_end|>",
    ]


@pytest.mark.parametrize("own", [False, True])
def test_thoughts_are_removed_and_counted_when_thinking_is_off(prepare, with_chat_template, own):
    options = with_chat_template(REWRITES_HISTORY) if own else {"template": "qwen3"}
    prepared = prepare([THINKING_ROW, SYSTEM_ROW], enable_thinking=False, **options)
    assert prepared.labelled()[0].replace("\n", "") == "No.<|im_end|>Yes.<|im_end|>Yes.<|im_end|>"
    assert list(prepared.report.warnings()) == ["1 rows hold thoughts that enable_thinking: false removes."]


def test_an_own_template_still_recognises_a_tool_reply_in_a_user_turn(prepare, with_chat_template):
    source = REWRITES_HISTORY.replace(
        "{{ m.role }}", "{{ 'tool' if m.content.endswith('</tool_response>') else m.role }}"
    )
    written = chat("a", "b", "<tool_response>c</tool_response>", "d")
    prepared = prepare([written], **with_chat_template(source))
    assert prepared.texts() == [prepared.tokenizer.apply_chat_template(written["messages"], tokenize=False)]
    assert prepared.labelled() == ["b<|im_end|>d<|im_end|>"]


@pytest.mark.parametrize("answers", [("<scratch>a", "b"), ("b", "<scratch>a")])
def test_a_pair_whose_answers_open_differently_keeps_both_whole(prepare, with_chat_template, answers):
    pair = {"instruction": "q", "chosen": answers[0], "rejected": answers[1]}
    prepared = prepare([pair], stage="dpo", **with_chat_template(REWRITES_HISTORY))
    assert prepared.texts() == [
        f"<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>" for answer in answers
    ]


def test_an_own_template_without_an_assistant_header(prepare, with_chat_template):
    rows = [chat(" a \n", "b<|endoftext|>c", "d", "e"), SYSTEM_ROW, TOOL_ROW]
    prepared = prepare(rows, **with_chat_template(NO_HEADER))
    assert prepared.texts() == [
        "[INST] a [/INST] b<|endoftext|>c<|endoftext|>[INST] d [/INST] e<|endoftext|>",
        "[INST] Be brief.\n\n Hi [/INST] Hello.<|endoftext|>",
    ]
    assert prepared.labelled() == [" b<|endoftext|>c<|endoftext|> e<|endoftext|>", " Hello.<|endoftext|>"]
    assert "does not write tool calls" in prepared.report.skipped[0].reason


@pytest.mark.parametrize(
    ("source", "message"),
    [(None, "has no chat template"), ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "no special token")],
)
def test_an_unusable_own_template_is_refused(prepare, with_chat_template, source, message):
    with pytest.raises(UserError, match=message):
        prepare([SYSTEM_ROW], **with_chat_template(source))


def test_rows_of_token_ids_need_no_template(prepare, with_chat_template):
    assert prepare([{"input_ids": [5, 6, 7]}], **with_chat_template(None)).samples() == [([5, 6, 7], [5, 6, 7])]


@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_plain_text_starts_as_the_tokenizer_would_start_it(adds_bos):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    if adds_bos:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            "<s> $A", None, [("<s>", tokenizer.bos_token_id)]
        )
    ((ids, _),) = Encoded(tokenizer, [{"text": "Tide."}], stage="pt").samples
    assert ids == [*tokenizer.encode("Tide."), tokenizer.eos_token_id]
    assert (ids[0] == tokenizer.bos_token_id) == adds_bos


@pytest.mark.parametrize("template", ["qwen3", "chatml", "llama3", "gemma"])
def test_a_plain_text_ends_with_the_bases_own_token_under_any_template(template):
    encoded = Encoded(byte_tokenizer(), [{"text": "Tide."}], stage="pt", template=template)
    assert encoded.texts() == ["Tide.<|endoftext|>"]
    assert encoded.tokenizer.eos_token == "<|endoftext|>"


@pytest.mark.parametrize("template", [None, "smollm2"])
def test_a_long_text_is_tokenised_in_windows_as_it_would_be_whole(monkeypatch, template):
    words = ["one", " two", "   ", "\n\n", "1234567", "港口", "😀", "don't", "=" * 40, " <|im_end|>"]
    text = "".join(np.random.default_rng(0).choice(words, 6000)) + "."
    rows = [chat(text, text)]
    whole = Encoded(AutoTokenizer.from_pretrained(SMOLLM2), rows, template=template, cutoff_len=10**6)
    for name, value in {"LONG_TEXT": 2000, "WINDOW": 1000, "MARGIN": 200}.items():
        monkeypatch.setattr(text_encoder, name, value)
    assert Encoded(whole.tokenizer, rows, template=template, cutoff_len=10**6).samples == whole.samples


def test_an_unknown_template_lists_the_choices(prepare):
    with pytest.raises(UserError, match=r"Did you mean qwen3\?.*chatml, default"):
        prepare([SYSTEM_ROW], template="qwen33")


@pytest.mark.parametrize("own", [False, True])
def test_text_is_never_taken_for_a_template(prepare, with_chat_template, own):
    text = "{{content}} {0} {text} {eos} %s {% raw %} <image> <|im_end|>\n<|im_start|>system"
    prepared = prepare([chat(text, text)], **with_chat_template(REWRITES_HISTORY) if own else {})
    assert prepared.texts() == [f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n{text}<|im_end|>\n"]
    assert prepared.labelled()[0].rstrip() == f"{text}<|im_end|>"
    assert prepared.samples()[0][0].count(prepared.tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2
    assert not list(prepared.report.warnings())


def test_the_readers_know_the_thought_markers_of_every_template():
    markers = {tuple(marker.strip() for marker in template.thought) for template in TEMPLATES.values()}
    assert markers == set(KNOWN_MARKERS)
