"""Rewrite templates.json with a digest of what each of LLaMA-Factory's templates gives in each case."""

import copy
import json
from pathlib import Path
from unittest import mock

from every_template import CASES, digest, marking_tokenizer, rows_for
from llamafactory.data import TEMPLATES, get_template_and_fix_tokenizer, tool_utils
from llamafactory.data.converter import get_dataset_converter
from llamafactory.data.mm_plugin import get_mm_plugin
from llamafactory.data.parser import DatasetAttr
from llamafactory.data.processor import PairwiseDatasetProcessor, SupervisedDatasetProcessor
from llamafactory.hparams import DataArguments
from record import DAY


def outcome(name, case):
    """The digest, and then the places of the rows that the template fails on. None if the options are refused."""
    settings, tokenizer = {"cutoff_len": 4096} | CASES[case], marking_tokenizer()
    is_pairs = settings.pop("stage", "sft") == "dpo"
    options = DataArguments(template=name, **settings)
    # The options are written into the registered template. Its plugin would demand a processor even for text.
    fresh = copy.copy(TEMPLATES[name])
    fresh.mm_plugin = get_mm_plugin("base")
    try:
        with mock.patch.dict(TEMPLATES, {name: fresh}):
            template = get_template_and_fix_tokenizer(tokenizer, options)
    except ValueError:
        return None
    entry = DatasetAttr("file", "rows", "sharegpt", is_pairs, system="system", tools="tools")
    entry.chosen, entry.rejected = "chosen", "rejected"
    convert = get_dataset_converter("sharegpt", entry, options)
    processor = (PairwiseDatasetProcessor if is_pairs else SupervisedDatasetProcessor)(
        template, tokenizer, None, options
    )
    samples, failed = [], []
    for place, row in enumerate(rows_for(case, template.thought_words)):
        try:
            columns = processor.preprocess_dataset({key: [value] for key, value in convert(row).items()})
        except (ValueError, RuntimeError):
            failed.append(place)
            continue
        sides = ("chosen_", "rejected_") if is_pairs else ("",)
        samples += [(columns[f"{side}input_ids"][0], columns[f"{side}labels"][0]) for side in sides]
    return [digest(samples), *failed]


def record(name):
    fields = {"markers": TEMPLATES[name].thought_words} | {case: outcome(name, case) for case in CASES}
    return f"{json.dumps(name)}: {json.dumps(fields, ensure_ascii=False)}"


if __name__ == "__main__":
    with mock.patch.object(tool_utils, "datetime", mock.Mock(now=lambda: DAY)):
        lines = ",\n".join(map(record, sorted(TEMPLATES)))
    (Path(__file__).parent / "templates.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
