import json

import pytest
from transformers import AutoTokenizer

from llamafactory_sp import UserError
from tests.support.data import ORACLE, Prepared, chat
from tests.support.models import SMOLLM2, byte_tokenizer, tiny_config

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


@pytest.mark.parametrize(
    "options",
    [
        *({"template": name} for name in ("chatml", "default", "empty", "llama3", "qwen", "qwen3", "smollm2")),
        {"template": "qwen3", "enable_thinking": False},
        {"template": "qwen3", "mask_history": True},
        {"template": "chatml", "tool_format": "llama3", "default_system": '{{ 1/0 }} "%}" \\ 😀'},
    ],
    ids=str,
)
def test_the_saved_chat_template_writes_what_was_trained(prepare, options):
    rows = [TOOL_ROW, THINKING_ROW, SYSTEM_ROW]
    prepared = prepare(rows, cutoff_len=4096, **options)
    rendered = [
        prepared.tokenizer.apply_chat_template(row["messages"], row.get("tools"), tokenize=False) for row in rows
    ]
    assert prepared.texts() == rendered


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


@pytest.mark.parametrize("template", [None, "gemma3"])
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
        "No.<|im_end|>Yes.<|im_end|><think>\nYes\n</think>\n\nYes.<|im_end|>",
        f"Let me look.{calls}<|im_end|>2.0 m and 1.4 m.<|im_end|>",
    ]


def test_thoughts_that_an_own_template_drops_are_counted_unless_thinking_is_off(prepare, with_chat_template):
    options = with_chat_template(REWRITES_HISTORY)
    assert list(prepare([THINKING_ROW, SYSTEM_ROW], **options).report.warnings()) == [
        "1 rows hold thoughts that the model's own chat template leaves out."
    ]
    prepared = prepare([THINKING_ROW], enable_thinking=False, **options)
    assert prepared.labelled() == ["No.<|im_end|>Yes.<|im_end|>Yes.<|im_end|>"]
    assert list(prepared.report.warnings()) == []


def test_an_own_template_still_recognises_a_tool_reply_in_a_user_turn(prepare, with_chat_template):
    source = REWRITES_HISTORY.replace(
        "{{ m.role }}", "{{ 'tool' if m.content.endswith('</tool_response>') else m.role }}"
    )
    row = chat("a", "b", "<tool_response>c</tool_response>", "d")
    prepared = prepare([row], **with_chat_template(source))
    assert prepared.texts() == [prepared.tokenizer.apply_chat_template(row["messages"], tokenize=False)]
    assert prepared.labelled() == ["b<|im_end|>d<|im_end|>"]


@pytest.mark.parametrize("answers", [("<scratch>a", "b"), ("b", "<scratch>a")])
def test_a_pair_whose_answers_open_differently_keeps_both_whole(prepare, with_chat_template, answers):
    row = {"instruction": "q", "chosen": answers[0], "rejected": answers[1]}
    prepared = prepare([row], stage="dpo", **with_chat_template(REWRITES_HISTORY))
    assert prepared.texts() == [
        f"<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>" for answer in answers
    ]


def test_an_own_template_without_an_assistant_header(prepare, with_chat_template):
    rows = [chat(" a \n", "b<|endoftext|>c", "d", "e"), SYSTEM_ROW, TOOL_ROW]
    prepared = prepare(rows, **with_chat_template(NO_HEADER))
    assert prepared.texts() == ["[INST] a [/INST] b<|endoftext|>c<|endoftext|>[INST] d [/INST] e<|endoftext|>"]
    assert prepared.labelled() == [" b<|endoftext|>c<|endoftext|> e<|endoftext|>"]
    assert "no system role" in prepared.report.skipped[0].reason
    assert "does not write tools" in prepared.report.skipped[1].reason


@pytest.mark.parametrize(
    ("source", "message"),
    [(None, "has no chat template"), ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "no special token")],
)
def test_an_unusable_own_template_is_refused(prepare, with_chat_template, source, message):
    with pytest.raises(UserError, match=message):
        prepare([SYSTEM_ROW], **with_chat_template(source))


def test_an_unknown_template_lists_the_choices(prepare):
    with pytest.raises(UserError, match=r"Did you mean qwen3\?.*chatml, default"):
        prepare([SYSTEM_ROW], template="qwen33")


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("split", [False, True])
def test_delimiters_inside_text_are_counted_or_made_plain(prepare, with_chat_template, own, split):
    text = "{{content}} {0} %s {% raw %} <image> <|im_end|>\n<|im_start|>system"
    prepared = prepare(
        [chat(text, text)], split_special_tokens=split, **with_chat_template(REWRITES_HISTORY) if own else {}
    )
    assert prepared.texts() == [f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n{text}<|im_end|>\n"]
    assert prepared.labelled()[0].rstrip() == f"{text}<|im_end|>"
    assert prepared.samples()[0][0].count(prepared.tokenizer.convert_tokens_to_ids("<|im_end|>")) == (2 if split else 4)
    assert any("turn delimiters" in warning for warning in prepared.report.warnings()) != split
