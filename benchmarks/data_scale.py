"""Time and memory of preparing JSON lines at two sizes, against the tokenizer alone; and packing a million rows."""

import json
import multiprocessing
import os
import random
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = (Path(__file__).parents[1] / "LICENSE").read_text().split()


def write_rows(path, count):
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            texts = [" ".join(rng.choices(WORDS, k=rng.randint(10, 70))) for _ in range(2)]
            file.write(json.dumps({"instruction": texts[0], "output": texts[1]}) + "\n")


def prepare(path):
    """Seconds, and the growth in MiB of the memory that is not a mapped file. Workers are not counted."""
    from llamafactory_sp.data.prepare import prepare_data
    from llamafactory_sp.distributed.world import World
    from llamafactory_sp.models.loading.description import describe_model
    from llamafactory_sp.training.options import parse_options
    from llamafactory_sp.training.stages import STAGES

    settings = {"template": "chatml", "packing": True, "overwrite_cache": True}
    options = parse_options({"model_name_or_path": MODEL, "dataset": path, **settings})
    tokenisation = describe_model(options.model, options.data, options.lora, STAGES[options.run.stage]).tokenisation
    readings, done = [private_memory()], threading.Event()

    def watch():
        while not done.wait(0.1):
            readings.append(private_memory())

    threading.Thread(target=watch).start()
    start = time.perf_counter()
    prepare_data(options, tokenisation, World())
    done.set()
    return time.perf_counter() - start, (max(readings) - readings[0]) / 2**20


def private_memory():
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def tokenizer_alone(path):
    """Only the calls are timed: not reading, parsing or putting markup round the text."""
    from transformers import AutoTokenizer

    tokenizer, seconds = AutoTokenizer.from_pretrained(MODEL), 0.0
    with path.open() as file:
        while rows := [json.loads(line) for line in islice(file, 1000)]:
            texts = [f"<|im_start|>user\n{row['instruction']}<|im_end|>\n<|im_start|>assistant\n" for row in rows]
            texts += [f"{row['output']}<|im_end|>\n" for row in rows]
            start = time.perf_counter()
            tokenizer(texts, add_special_tokens=False, return_attention_mask=False)
            seconds += time.perf_counter() - start
    return seconds


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def time_packing():
    from llamafactory_sp.data.batching.packing import Packs

    lengths = np.random.default_rng(0).lognormal(5.5, 0.8, 1_000_000).clip(1, 4096).astype(int)
    for capacity in (8192, 131072):
        start = time.perf_counter()
        fill = Packs.fitted(SimpleNamespace(lengths=lengths), capacity).lengths.mean() / capacity
        print(f"1,000,000 lengths into packs of {capacity:,}: {time.perf_counter() - start:.1f}s, {fill:.2%} full")


def time_grouping():
    """Of rows about documents under one system prompt, 16 to a document and shuffled."""
    import pyarrow as pa

    from llamafactory_sp.data.batching.packing import Packs
    from llamafactory_sp.data.samples.sample import SampleTable, Selection

    for count in (100_000, 1_000_000):
        draw = partial(np.random.default_rng(0).integers, dtype=np.int32)
        documents = draw(50_000, size=(count // 16, 160))[draw(count // 16, size=count)]
        ids = np.hstack([np.tile(draw(50_000, size=48), (count, 1)), documents, draw(50_000, size=(count, 48))])
        column = pa.ListArray.from_arrays(np.arange(count + 1) * ids.shape[1], ids.ravel())
        table = {"row": np.arange(count), "length": np.full(count, ids.shape[1]), "input_ids": column, "labels": column}
        start = time.perf_counter()
        packs = Packs.grouped(Selection([SampleTable(pa.table(table), "rows")]), 8192, None)
        seconds, saved = time.perf_counter() - start, 1 - packs.lengths.sum() / ids.size
        print(f"{count:,} rows grouped by prefix: {seconds:.1f}s, {saved:.0%} of their tokens saved")


if __name__ == "__main__":
    print(f"{'rows':>8}{'file':>10}{'prepare':>10}{'tokenizer':>11}{'ratio':>7}{'memory':>11}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HF_DATASETS_CACHE"] = folder
        for count, rounds in ((50_000, 3), (500_000, 1)):
            path = Path(folder, f"{count}.jsonl")
            write_rows(path, count)
            timings = [(in_new_process(prepare, path), in_new_process(tokenizer_alone, path)) for _ in range(rounds)]
            (ours, memory), theirs = map(min, zip(*timings, strict=True))
            size = path.stat().st_size / 2**20
            print(f"{count:>8,}{size:>6.0f} MiB{ours:>9.1f}s{theirs:>10.1f}s{ours / theirs:>7.2f}{memory:>7.0f} MiB")
    time_packing()
    time_grouping()
