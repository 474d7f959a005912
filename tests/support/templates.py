"""Encoding rows with a tokenizer at hand, without files, for tests that go through many templates."""

import re
from datetime import date
from itertools import groupby
from pathlib import Path

import numpy as np
import trl

from llamafactory_sp.config.options import DataOptions, ModelOptions, VisionOptions
from llamafactory_sp.data.reading.catalog import DatasetEntry
from llamafactory_sp.data.reading.row import Row
from llamafactory_sp.data.samples.encoding import RowEncoder
from llamafactory_sp.data.samples.sample import Sample, Tree
from llamafactory_sp.data.templates.setup import set_up_tokenisation
from llamafactory_sp.data.templates.table import TEMPLATES
from llamafactory_sp.data.templates.tools import macros_of
from llamafactory_sp.training.stages import STAGES
from tests.support.models import byte_tokenizer

DAY = date(2026, 12, 25)
"""The one on which the oracle was recorded."""
VENDOR_TEMPLATES = {
    path.stem: path
    for path in sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))
    if not path.stem.endswith("_training")  # TRL's own rewrites
}
_MARKUP = re.compile(
    r"<\|[\w▁ ]+\|?>|<\w+\|>|<｜[^｜]+｜>|<(?:start|end)_of_\w+>|<end_of_\w+>|\[/?[A-Z_]{4,}\]|</assistant>"
)


_X = {"type": "object", "properties": {"x": {"type": "string", "description": "A number."}}, "required": ["x"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Sums.", "parameters": _X}}
    for name in ("add", "mul")
]


def row(*messages, **columns):
    return {"messages": list(messages), **columns}


def S(text):
    return {"role": "system", "content": text}


def U(text, **fields):
    return {"role": "user", "content": text, **fields}


def T(text, **fields):
    return {"role": "tool", "content": text, **fields}


def A(text, *calls, **fields):
    """A call is a name and the value of x, and its id is that name."""
    written = [{"id": name, "type": "function", "function": {"name": name, "arguments": {"x": x}}} for name, x in calls]
    return {"role": "assistant", "content": text, **fields} | ({"tool_calls": written} if calls else {})


def thinking(thought, answer):
    return f"<think>\n{thought}\n</think>\n\n{answer}"


def vendor_tokenizer(name):
    """Of single bytes, with one of the chat templates that TRL bundles, and its markup as special tokens."""
    tokenizer, source = byte_tokenizer(), VENDOR_TEMPLATES[name].read_text(encoding="utf-8")
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(sorted(set(_MARKUP.findall(source))), special_tokens=True)
    tokenizer.chat_template = source
    return tokenizer


def tokenizer_for(name):
    """Of single bytes, with the markup of a named template as special tokens."""
    template, tokenizer = TEMPLATES[name], byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokens = {*_MARKUP.findall(repr(template) + macros_of(template.tool_format)), *template.special_tokens}
    tokenizer.add_tokens(sorted(tokens), special_tokens=True)
    return tokenizer


class Encoded:
    def __init__(self, tokenizer, rows, stage="sft", day=DAY, split=False, **options):
        data = DataOptions(**{"cutoff_len": 4096} | options)
        model = ModelOptions(model_name_or_path="base", split_special_tokens=split)
        self.tokenizer = tokenizer
        self.tokenisation = set_up_tokenisation(tokenizer, None, STAGES[stage], data, model)._replace(day=day)
        encoder = RowEncoder(DatasetEntry(name="rows"), self.tokenisation, data, VisionOptions())
        batch, self.report, _ = encoder([Row(row, number=number) for number, row in enumerate(rows, 1)])
        stored = [
            Sample(*map(np.array, (one["input_ids"], one["labels"])), one["rejected_from"], tree=_tree(one["tree"]))
            for one in batch.to_pylist()
        ]
        self.lengths = batch["length"].to_pylist()
        self.samples = [(path.input_ids.tolist(), path.labels.tolist()) for one in stored for path in one.sequences()]

    def texts(self):
        return [self.tokenizer.decode(ids) for ids, _ in self.samples]

    def labelled(self):
        """For each sample, its runs of labelled text."""
        return [
            [self.tokenizer.decode(list(run)) for is_masked, run in groupby(labels, (-100).__eq__) if not is_masked]
            for _, labels in self.samples
        ]


def _tree(text):
    return Tree.from_json(text) if text else None
