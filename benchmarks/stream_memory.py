"""The memory of streaming JSON lines to their end, at two sizes. It needs Linux."""

import re
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.data_scale import MODEL, in_new_process, write_rows


def proportional_memory():
    """Of this process and all below it, with each shared page counted once. Mapped files are left out."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(OSError):
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            total += sum(int(kib) * 1024 for kib in re.findall(r"Pss_Anon: +(\d+)", rollup))
    return total


def stream_once(path):
    """The tokens of one pass, and the growth of memory in MiB."""
    from llamafactory_sp.data.batching.dealer import Dealer
    from llamafactory_sp.data.batching.sampler import StepSampler
    from llamafactory_sp.data.batching.shards import ShardBuilder
    from llamafactory_sp.data.prepare import prepare_data
    from llamafactory_sp.data.stream.steps import Start
    from llamafactory_sp.distributed.world import World
    from llamafactory_sp.models.loading.description import describe_model
    from llamafactory_sp.sharding.planner import Planner
    from llamafactory_sp.training.options import parse_options
    from llamafactory_sp.training.stages import STAGES

    settings = {"template": "chatml", "packing": True, "streaming": True, "buffer_size": 4096}
    options = parse_options({"model_name_or_path": MODEL, "dataset": path, "preprocessing_num_workers": 1, **settings})
    tokenisation = describe_model(options.model, options.data, options.lora, STAGES[options.run.stage]).tokenisation
    readings, done, tokens = [proportional_memory()], threading.Event(), 0

    def watch():
        while not done.wait(0.25):
            readings.append(proportional_memory())

    threading.Thread(target=watch, daemon=True).start()
    stream = prepare_data(options, tokenisation, World()).train
    dealer = Dealer(builder=ShardBuilder(planner=Planner(size=1, crossover=1)))
    with stream.reading(Start(), StepSampler(lengths=np.arange(0), batch_size=8), dealer):
        for micro_batch in stream.micro_batches():
            stream.begin_step()
            if stream.progress.place.passes:
                break
            tokens += sum(len(sample.input_ids) for sample in micro_batch.samples)
    done.set()
    return tokens, (max(readings) - readings[0]) / 2**20


if __name__ == "__main__":
    print(f"{'rows':>8}{'file':>10}{'tokens':>12}{'memory':>11}")
    with tempfile.TemporaryDirectory() as folder:
        for count in (25_000, 250_000):
            write_rows(path := Path(folder, f"{count}.jsonl"), count)
            tokens, memory = in_new_process(stream_once, path)
            print(f"{count:>8,}{path.stat().st_size / 2**20:>6.0f} MiB{tokens:>12,}{memory:>7.0f} MiB", flush=True)
