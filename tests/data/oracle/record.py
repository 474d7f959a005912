"""Rewrite the named files in expected/, or all of them, with what LLaMA-Factory gives for their `settings`."""

import json
import sys
import tempfile
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from unittest import mock

from llamafactory.data import get_dataset, get_template_and_fix_tokenizer, tool_utils
from llamafactory.hparams import get_train_args
from llamafactory.model import load_tokenizer

HERE = Path(__file__).parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DAY = datetime(2026, 12, 25)  # the llama3 tool format prints the date; test_oracle.py pins the same day
COLUMNS = [side + name for side in ("", "chosen_", "rejected_") for name in ("input_ids", "labels")]


def load(settings):
    with tempfile.TemporaryDirectory() as scratch, mock.patch("datasets.config.HF_DATASETS_CACHE", scratch):
        fixed = {"model_name_or_path": MODEL, "dataset_dir": str(HERE / "data"), "output_dir": scratch, "use_cpu": True}
        model_args, data_args, training_args, tuning_args, _ = get_train_args(settings | fixed)
        tokenizer = load_tokenizer(model_args)["tokenizer"]
        size = len(tokenizer)
        template = get_template_and_fix_tokenizer(tokenizer, data_args)
        stage = "rm" if tuning_args.stage == "dpo" else tuning_args.stage  # LLaMA-Factory loads pairs as "rm"
        rows = get_dataset(template, model_args, data_args, training_args, stage, tokenizer)["train_dataset"]
        added = {token: index for token, index in tokenizer.get_added_vocab().items() if index >= size}
        return [{name: row[name] for name in COLUMNS if name in row} for row in rows], tokenizer, added


def record(path):
    settings = json.loads(path.read_text(encoding="utf-8"))["settings"]
    rows, tokenizer, added = load(settings)
    # LLaMA-Factory does not say where a row came from, so each dataset is also loaded alone.
    names = [name.strip() for name in settings["dataset"].split(",")]
    alone = [(f"{name}:{i}", row) for name in names for i, row in enumerate(load(settings | {"dataset": name})[0])]
    if [row for _, row in alone] == rows:  # not so if the datasets are interleaved or packed together
        rows = [{"source": source} | row for source, row in alone]
    for row in rows:
        if "input_ids" in row:
            row["text"] = tokenizer.decode(row["input_ids"])
    meta = {name: version(name) for name in ("llamafactory", "transformers")}
    meta |= {"tokenizer": MODEL, "recorded": f"{DAY:%Y-%m-%d}"}
    meta |= {name: getattr(tokenizer, name) for name in ("eos_token", "eos_token_id", "pad_token_id")}
    meta |= {"added_tokens": added}
    dumps = json.JSONEncoder(ensure_ascii=False).encode
    examples = ",\n".join(map(dumps, rows))  # one a line, for readable diffs
    text = f'{{"settings": {dumps(settings)},\n"meta": {dumps(meta)},\n"examples": [\n{examples}\n]}}\n'
    path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    paths = [HERE / "expected" / Path(name).name for name in sys.argv[1:]] or sorted(HERE.glob("expected/*.json"))
    with mock.patch.object(tool_utils, "datetime", mock.Mock(now=lambda: DAY)):
        for path in paths:
            record(path)
