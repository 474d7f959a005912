"""Preparing data as `train` and `inspect` do."""

import io
import json
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from llamafactory_sp.data.prepare import prepare_data
from llamafactory_sp.distributed.world import World
from llamafactory_sp.models.loading.description import describe_model
from llamafactory_sp.training.options import parse_options
from llamafactory_sp.training.stages import STAGES

ORACLE = Path(__file__).parents[1] / "data" / "oracle"


class Prepared:
    def __init__(self, raw, in_memory=None, world=None, day=None):
        options = parse_options(raw)
        tokenisation = describe_model(options.model, options.data, options.lora, STAGES[options.run.stage]).tokenisation
        tokenisation = tokenisation._replace(day=day or tokenisation.day)
        self.tokenizer, self.vision = tokenisation.tokenizer, tokenisation.vision
        self.data = prepare_data(options, tokenisation, world or World(), in_memory)

    @property
    def report(self):
        return self.data.datasets[0].report

    def samples(self, split="train"):
        samples = getattr(self.data, split).samples
        halves = [half for index in range(len(samples.lengths)) for half in samples[index].sequences()]
        return [(half.input_ids.tolist(), half.labels.tolist()) for half in halves]

    def texts(self, split="train"):
        return [self.tokenizer.decode(ids) for ids, _ in self.samples(split)]

    def labelled(self):
        return [self.tokenizer.decode([label for label in labels if label != -100]) for _, labels in self.samples()]


def chat(*turns):
    """An OpenAI-style row whose turns alternate between the user and the assistant."""
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]}


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def save(path, content):
    """Text, compressed as the name says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with fsspec.open(str(path), "wb", compression="infer", expand=False) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def save_texts(path, texts):
    rows = [{"text": text} for text in texts]
    if ".jsonl" in path.suffixes:
        save(path, json_lines(rows))
    elif ".json" in path.suffixes:
        save(path, json.dumps(rows))
    elif path.suffix in (".parquet", ".arrow"):
        table, sink = pa.Table.from_pylist(rows), io.BytesIO()
        if path.suffix == ".parquet":
            pq.write_table(table, sink, compression="zstd")
        else:
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table)
        save(path, sink.getvalue())
    else:
        save(path, "\n".join(["text"] * (".txt" not in path.suffixes) + list(texts)))
