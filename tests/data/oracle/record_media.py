"""Rewrite media.json with what LLaMA-Factory gives for rows with images. Run it as a module, from the root."""

import copy
import json
import tempfile
from pathlib import Path
from unittest import mock

from llamafactory.data import TEMPLATES, get_template_and_fix_tokenizer
from llamafactory.data.converter import get_dataset_converter
from llamafactory.data.parser import DatasetAttr
from llamafactory.data.processor import SupervisedDatasetProcessor
from llamafactory.hparams import DataArguments, ModelArguments
from llamafactory.model.patcher import patch_processor

from tests.data.oracle.every_family import CASES, rows_in, summary
from tests.support.processors import tiny_processor


def samples(rows, model_type, name, settings):
    processor, _ = tiny_processor(model_type)
    of_data = {key: value for key, value in settings.items() if hasattr(DataArguments, key)}
    of_model = {key: value for key, value in settings.items() if key not in of_data}
    options, tokenizer = DataArguments(template=name, cutoff_len=4096, **of_data), processor.tokenizer
    patch_processor(processor, tokenizer, ModelArguments(model_name_or_path="tiny", **of_model))
    with mock.patch.dict(TEMPLATES, {name: copy.copy(TEMPLATES[name])}):  # the options are written into it
        template = get_template_and_fix_tokenizer(tokenizer, options)
    convert = get_dataset_converter("sharegpt", DatasetAttr("file", "rows", "sharegpt", images="images"), options)
    encoder = SupervisedDatasetProcessor(template, tokenizer, processor, options)
    for row in rows:
        columns = encoder.preprocess_dataset({key: [value] for key, value in convert(row).items()})
        (ids,), (labels,), images = columns["input_ids"], columns["labels"], row["images"]
        inputs = template.mm_plugin.get_mm_inputs(images, [], [], [len(images)], [0], [0], [ids], processor)
        yield summary(ids, labels, inputs["pixel_values"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        rows = rows_in(Path(folder))
        lines = ",\n".join(f'"{case}": {json.dumps([*samples(rows, *CASES[case])])}' for case in CASES)
    (Path(__file__).parent / "media.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
