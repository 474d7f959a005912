"""Files as people save them give the samples of clean ones, and whatever cannot be read is named."""

import csv
import io
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from llamafactory_sp import UserError
from llamafactory_sp.data.reading import json_rows, lines
from tests.support.data import Prepared, chat, json_lines

ROWS = [
    {"instruction": 'Say "hi", then; stop.\nNow.', "input": "", "output": "Grüß dich\u2028你好"},
    {"instruction": "Add.", "input": "1.5 + 1.6", "output": "3.10"},
]
EXPECTED = ['Say "hi", then; stop.\nNow.Grüß dich\u2028你好', "Add.\n1.5 + 1.63.10"]
LINES, ARRAY = json_lines(ROWS), json.dumps(ROWS, ensure_ascii=False, indent=2)


def as_csv(delimiter=",", ending="\n", header=("instruction", "input", "output")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue().replace("\n", ending)


def as_table(write):
    sink = io.BytesIO()
    write(pa.Table.from_pylist(ROWS), sink)
    return sink.getvalue()


def write_ipc(new_writer):
    def write(table, sink):
        with new_writer(sink, table.schema) as writer:
            writer.write_table(table)

    return write


SAVED_AS = {
    "clean.jsonl": LINES,
    "clean.json": ARRAY,
    "clean.csv": as_csv(),
    "clean.parquet": as_table(pq.write_table),
    "stream.arrow": as_table(write_ipc(pa.ipc.new_stream)),
    "file.arrow": as_table(write_ipc(pa.ipc.new_file)),
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "bom.json": ARRAY.encode("utf-8-sig"),
    "crlf-and-blanks.jsonl": "\r\n" + LINES.replace("}\n", "}\r\n \r\n"),
    "lines.json": LINES,
    "array.jsonl": ARRAY,
    "indented-objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "UPPER.JSONL": LINES,
    "mixed-unused.jsonl": json_lines([ROWS[0] | {"id": 1}, ROWS[1] | {"id": {"a": "b"}}]),
    "no-input.jsonl": LINES.replace('"input": "", ', ""),
    "null-input.jsonl": LINES.replace('"input": ""', '"input": null'),
    "numeric-answer.jsonl": LINES.replace('"3.10"', "3.10"),
    "semicolons.csv": as_csv(";"),
    "excel.CSV": ("sep=;\r\n" + as_csv(";", "\r\n") + ";;\r\n").encode("utf-8-sig"),
    "tabs.csv": as_csv("\t"),
    "spaced.csv": as_csv("\1").replace("\1", ", "),
    "loose-header.csv": as_csv(header=("Instruction", " input", "OUTPUT ")),
}


@pytest.mark.parametrize("entry", [None, {}], ids=["path", "entry"])
@pytest.mark.parametrize("name", SAVED_AS)
def test_ways_of_saving_give_the_same_samples(prepare, name, entry):
    assert prepare(SAVED_AS[name], name, entry, template="empty").texts() == EXPECTED


def test_a_cell_keeps_its_leading_spaces_under_an_unspaced_header(prepare):
    assert prepare("instruction,output\nIndent.,  pass\n", "a.csv", template="empty").texts() == ["Indent.  pass"]


def test_a_folder_is_read_in_sorted_order(data_options, tmp_path):
    (tmp_path / "parts").mkdir()
    for name, content in (("b.json", json.dumps(ROWS[1:])), ("a.jsonl", json_lines(ROWS[:1])), (".DS_Store", "?")):
        (tmp_path / "parts" / name).write_text(content)
    assert Prepared(data_options | {"dataset": "parts", "template": "empty"}).texts() == EXPECTED


def test_a_dataset_repository_is_loaded_by_split(data_options, tmp_path):
    (tmp_path / "repository").mkdir()
    for split, rows in (("train", ROWS[:1]), ("test", ROWS)):
        datasets.Dataset.from_list(rows).to_parquet(tmp_path / "repository" / f"{split}.parquet")
    entry = {"hf_hub_url": str(tmp_path / "repository"), "split": "test", "file_name": "loses.json"}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"hub": entry}), encoding="utf-8-sig")
    assert Prepared(data_options | {"dataset": "hub", "template": "empty"}).texts() == EXPECTED


def test_messages_in_their_many_spellings(prepare):
    parts = [{"type": "text", "text": "a\n"}, {"type": "text", "text": "b"}]
    rows = [
        chat("a\nb", "7"),
        chat(parts, 7),
        {
            "messages": [
                {"role": role, "content": text} for role, text in (("User", "a"), ("USER", "b"), ("Assistant", "7"))
            ]
        },
        {"conversations": [{"from": "Human", "value": "a\nb"}, {"from": "GPT", "value": "7"}]},
        {"messages": json.dumps(chat("a\nb", "7")["messages"])},
        {"messages": json.dumps(json.dumps(chat("a\nb", "7")["messages"]))},
    ]
    assert prepare(rows, template="default").texts() == ["Human: a\nb<|endoftext|>\nAssistant:7<|endoftext|>\n"] * 6


def test_tool_arguments_that_differ_by_row_gain_no_nulls(prepare):
    def row(arguments):
        call = {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
        }
        return {"messages": [{"role": "user", "content": "?"}, call]}

    labelled = prepare([row({"a": 1}), row({"b": "é"})], template="empty").labelled()
    assert labelled == ['Action: f\nAction Input: {"a": 1}', 'Action: f\nAction Input: {"b": "é"}']


def test_a_text_file_has_a_row_a_line(prepare):
    prepared = prepare("one\r\n\r\ntwo\r\n", "data.txt", {"columns": {"prompt": "text"}}, stage="pt", packing=False)
    assert prepared.labelled() == ["one<|endoftext|>", "two<|endoftext|>"]


SCRIPTS = ["Паром уходит в девять часов.", "नमस्ते दुनिया नाव नौ बजे", "\x1b[31mred\x1b[0m"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"])
@pytest.mark.parametrize("line", SCRIPTS)
def test_utf16_and_utf32_are_refused_even_if_their_bytes_are_valid_utf8(prepare, line, encoding):
    with pytest.raises(UserError, match=r"data.txt is not UTF-8 text.*Save it as UTF-8"):
        prepare(f"{line}\n{line}\n".encode(encoding), "data.txt", stage="pt", skip_invalid_samples=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line", SCRIPTS)
def test_a_text_file_in_any_script(prepare, line, encoding):
    prepared = prepare(f"{line}\n{line}\n".encode(encoding), "data.txt", stage="pt", packing=False)
    assert prepared.labelled() == [f"{line}<|endoftext|>"] * 2


@pytest.mark.parametrize(("name", "text"), [("a.csv", as_csv()), ("a.json", ARRAY)])
def test_one_bad_byte_after_a_byte_order_mark_costs_one_row(prepare, name, text):
    content = text.encode("utf-8-sig").replace(b"Now", b"N\xe9w")
    assert prepare(content, name, template="empty", skip_invalid_samples=True).texts() == EXPECTED[1:]


SHAREGPT = {"conversations": [{"from": "human", "value": "c"}, {"from": "gpt", "value": "d"}]}


@pytest.mark.parametrize(
    ("written", "formatting"),
    [({"instruction": "c", "output": "d"}, "alpaca"), (SHAREGPT, "sharegpt"), (chat("c", "d"), "openai")],
)
def test_columns_count_undeclared_and_null_leaves_them_out(prepare, written, formatting):
    columns = {"system": "Be brief.", "tools": [{"name": "f", "parameters": {}}], "history": [["a", "b"]]}
    expected = prepare([chat("a", "b", "c", "d") | columns]).samples()
    assert prepare([written | columns], entry={"formatting": formatting}).samples() == expected
    nulls = {"formatting": formatting, "columns": dict.fromkeys([*columns, "images"])}
    columns["images"] = ["a.png"]
    assert prepare([written | columns], entry=nulls, template="empty").texts() == ["cd"]
    with pytest.raises(UserError, match="the row has images"):
        prepare([written | columns], entry={"formatting": formatting})


def test_a_column_has_one_purpose(prepare):
    entry = {"columns": {"prompt": "history", "response": "weight"}}
    assert prepare([{"history": "Tall.", "weight": "70 kg"}], entry=entry, template="empty").texts() == ["Tall.70 kg"]


def test_an_answer_and_a_thought_beside_the_prompt_are_read(prepare):
    rows = [chat("a", "b", "c") | {"output": "d"}, {"instruction": "a", "output": "b", "reasoning_content": "c"}]
    assert prepare(rows, template="empty").texts() == ["abcd", "a<think>\nc\n</think>\n\nb"]


def test_text_beside_an_input_without_a_prompt_is_refused_by_name(prepare):
    content = "id,source,question,input,output\nq7,sums,Double it.,2,4\n"
    with pytest.raises(UserError, match=r"a.csv:2: the row has no prompt column, and the text in `question`"):
        prepare(content, "a.csv")
    assert prepare(content, "a.csv", template="empty", ignored_columns="question").texts() == ["24"]
    for prompt, expected in (("question", "Double it.\n24"), (None, "24")):
        assert prepare(content, "a.csv", {"columns": {"prompt": prompt}}, template="empty").texts() == [expected]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '{"instruction": "cut', r"a.jsonl:3: invalid JSON"),
        ("a.jsonl", "{broken\n" + LINES, r"a.jsonl:1: invalid JSON"),
        ("a.jsonl", LINES + "7\n", r"a.jsonl:3: the row is a number"),
        ("a.json", ARRAY.replace('"3.10"', '"3.10",'), r"a.json:11: invalid JSON: a trailing comma"),
        ("a.json", ARRAY[:-1], r"a.json:12: invalid JSON"),
        ("a.jsonl", LINES.encode("gb18030"), r"a.jsonl:1: .*legacy encoding"),
        ("a.csv", as_csv().encode("cp1252", "replace"), r"a.csv:2: .*legacy encoding"),
        ("a.jsonl", LINES.encode("utf-16"), r"a.jsonl is not UTF-8 text.*iconv"),
        ("a.json", ARRAY.encode("utf-16-be"), r"a.json is not UTF-8 text.*iconv"),
        ("a.csv", as_csv("\t").encode("utf-16"), r"a.csv is not UTF-8 text.*iconv"),
        ("a.csv", "Export of May\n\n" + as_csv(), r"a.csv:1: a title stands above the header on line 3"),
        ("a.csv", as_csv() + "a,b,c,d\n", r"a.csv:5: 4 cells under a header of 3"),
        ("a.csv", as_csv() + '"open,b,c\n', r"a.csv:5: invalid CSV"),
        ("a.csv", "question,answer\na,b\n", r"a.csv:1: the header .* has none of the columns"),
        ("a.parquet", "not parquet", r"a.parquet is damaged"),
        ("a.xlsx", "?", r"a.xlsx is not a kind of file .* Save a spreadsheet as CSV"),
        ("a.jsonl", LINES + '{"a": ' + "[" * 200 + "]" * 200 + "}", r"a.jsonl:3: .*limit of 100 levels"),
        ("a.json", "[" * 100_000, r"a.json:1: .*limit of 100 levels"),
        ("a.jsonl", json_lines([chat("<image>", "a") | {"images": ["a.png"]}]), r"a.jsonl:1: the row has images"),
        ("a.jsonl", "", r"a.jsonl is empty"),
        ("a.jsonl", '{"question": "?", "answer": "!"}', r"(?s)No row .*a.jsonl:1: .*only question, answer"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(prepare, name, content, message):
    with pytest.raises(UserError, match=message):
        prepare(content, name)


def test_the_first_twenty_unreadable_rows_are_listed_or_all_are_skipped(prepare):
    content = LINES + "{broken}\n" * 30
    with pytest.raises(UserError, match=r"(?s)rows.jsonl:22: .*and more.*skip_invalid_samples") as caught:
        prepare(content)
    assert str(caught.value).count("invalid JSON") == 20
    prepared = prepare(content, skip_invalid_samples=True, template="empty")
    assert (prepared.texts(), len(prepared.report.skipped)) == (EXPECTED, 30)


def test_a_row_past_the_size_limit_does_not_take_the_next_with_it(prepare, monkeypatch):
    monkeypatch.setattr(lines, "MAX_ROW_CHARACTERS", 200)
    prepared = prepare(json_lines([chat("x" * 600, "y")]) + LINES, skip_invalid_samples=True, template="empty")
    assert prepared.texts() == EXPECTED
    assert "longer than the limit" in prepared.report.skipped[0].reason


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (chat("a"), "does not end with an answer"),
        (chat(), "is empty"),
        (chat("a", None), "neither text nor a call"),
        (chat("a", {"b": 1}), "turn 2 is an object"),
        (chat("\ud83d", "b"), "surrogate"),
        ({"messages": chat("a", "b")["messages"][::-1]}, "turn 1 is from assistant"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "role 'narrator'"),
        ({"messages": ["a", "b"]}, "list of message objects"),
        (chat("a", "b") | {"tools": "[oops"}, "tools holds invalid JSON"),
        (chat("a", "b") | {"tools": [{"name": "f", "parameters": 3}]}, "not a JSON schema"),
        (
            {"conversations": [{"from": "human", "value": "a"}, {"from": "function_call", "value": "{}"}]},
            "function call",
        ),
        ({"instruction": "a"}, "no `output`"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "history is not"),
        ({"instruction": "a", "chosen": "b", "rejected": "c"}, "preference pair"),
    ],
)
def test_an_unusable_row_is_skipped_with_its_reason(prepare, row, reason):
    prepared = prepare("\n" + LINES + json.dumps(row), template="empty")
    (skip,) = prepared.report.skipped
    assert (prepared.texts(), skip.row, skip.line) == (EXPECTED, 3, 4)
    assert reason in skip.reason


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"file_name": "*.gone"}, r"\*.gone matches no file"),
        ({"spilt": "test"}, "Did you mean split?"),
        ({"columns": {"promt": "a"}}, "Did you mean prompt?"),
        ({"formatting": "chat"}, "Use alpaca, sharegpt, openai"),
        ({"file_name": "gone.json"}, "gone.json does not exist"),
    ],
)
def test_a_bad_entry_is_named(prepare, entry, message):
    with pytest.raises(UserError, match=f"dataset_info.json, entry mine: .*{message}"):
        prepare(LINES, entry=entry)


def test_notes_in_an_entry_are_ignored(prepare, caplog):
    entry = {"description": {"by": "me"}, "columns": {"id": 1}}
    assert prepare(LINES, entry=entry, template="empty").texts() == EXPECTED
    assert "description is ignored" in caplog.text
    assert "id is ignored" in caplog.text


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('instruction\toutput\nSay "hi"\t5"\n', 'Say "hi"5"'),  # joined with tabs
        ('instruction\toutput\n"""Hi"" means?"\t"a,\nb"\n', '"Hi" means?a,\nb'),  # pandas
        ('instruction\toutput\r\n"Well, then"\t1\r\n', "Well, then1"),  # Excel
        ('"instruction"\t"output"\n"Ho"\t"1"\n', "Ho1"),  # R
    ],
)
def test_a_tsv_is_read_as_its_writer_meant_it(prepare, content, expected):
    assert prepare(content, "a.tsv", template="empty").texts() == [expected]


@pytest.mark.parametrize("rows", ['"Hi" means?\t2\n', '"Open\t3\n', '"Ho"\t1\n', '"Open\t3\nIt is 5"\t4\n'])
def test_a_tsv_whose_quotes_may_be_text_is_refused(prepare, rows):
    with pytest.raises(UserError, match=r"a.tsv:3: .*double quote.* Put the cell in double quotes"):
        prepare("instruction\toutput\na\tb\n" + rows, "a.tsv", skip_invalid_samples=True)


@pytest.mark.parametrize("size", [1, 7, 20])
def test_a_json_array_reads_the_same_wherever_its_pieces_end(prepare, monkeypatch, size):
    monkeypatch.setattr(json_rows, "_CHARACTERS_AT_A_TIME", size)
    content = json.dumps(ROWS * 3, indent=1).replace('"3.10"', "3.10")
    assert prepare(content, "a.json", template="empty").texts() == EXPECTED * 3
    one_line = json.dumps(ROWS * 3).replace('"}]', '",}]')
    with pytest.raises(UserError, match=f"a.json:1: invalid JSON: a trailing comma before column {len(one_line) - 1}"):
        prepare(one_line, "a.json")
