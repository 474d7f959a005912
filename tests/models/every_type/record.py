"""Runs one sharded step of every model type in transformers against stock, and writes results.json.

Each model has every kind of layer that its type offers, so a type is exact only if all of them are.

python -m tests.models.every_type.record [TYPE ...]
"""

import os

# Ranks are forked from this process, and neither CUDA nor a pool of threads survives a fork.
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

import gc
import json
import multiprocessing
import sys
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import transformers
from safetensors.torch import load_file

import llamafactory_sp
from llamafactory_sp.models.checks.probe import UNCHECKED
from llamafactory_sp.models.checks.support import check_model
from llamafactory_sp.models.loading.pretrained import load_config
from llamafactory_sp.training.options import parse_options
from tests.models.every_type.kinds import kinds_in, parts_lost_by_shrinking
from tests.models.every_type.tiny import MODEL_TYPES, NotBuilt, full_size_config, load, save_tiny
from tests.support.models import token_rows
from tests.support.ranks import run_ranks
from tests.support.training import ONE_REVEALING_STEP, assert_step_matches_stock

RESULTS = Path(__file__).with_name("results.json")
ROWS = token_rows((21, 9), (1, 1), (50, 50), (13, 2))
STEP = ONE_REVEALING_STEP | {"finetuning_type": "full", "do_train": True, "logging_steps": 1, "save_strategy": "no"}
STEP |= {"packing": True, "cutoff_len": 100, "per_device_train_batch_size": 1, "sequence_parallel_split": "all"}
ALONE = "With sequence_parallel_size: 1 it trains"
SOUND = ("exact", "one rank", "refused", "not built")


def refusal(function):
    try:
        function()
    except llamafactory_sp.UserError as error:
        return str(error)
    return None


def refusal_at_full_size(folder):
    options = parse_options({"model_name_or_path": folder, "sequence_parallel_size": 2, "cutoff_len": 32})
    message = refusal(lambda: check_model(load_config(options.model, (), 32), options, 1))
    return message and message.replace(str(folder), "it")


def refusal_of_a_step(base, size):
    """If there is none, the step was exact, and the model was saved under its names."""
    options = STEP | {"model_name_or_path": base, "output_dir": base.with_name(f"on-{size}")}
    options |= {"sequence_parallel_size": size, "cache_dir": base.with_name("cache")}
    message = run_ranks(size, lambda: refusal(lambda: llamafactory_sp.train(options, train_dataset=ROWS)), timeout=600)[
        0
    ]
    if message:
        return message.replace(str(base), "it")
    # With the base's config, since the Trainer names a padding token, whose row a few types zero on loading.
    assert_step_matches_stock(options, ROWS, before=load(base), after=load(options["output_dir"], base))
    stored, saved = (load_file(folder / "model.safetensors") for folder in (base, options["output_dir"]))
    assert stored.keys() == saved.keys(), f"saved under other names: {sorted(stored.keys() ^ saved.keys())[:4]}"
    return None


def examine(model_type, folder):
    try:
        config = full_size_config(model_type)
        config.save_pretrained(folder / "full")
    except Exception as error:
        return {"verdict": "not built", "reason": f"{type(error).__name__}: {' '.join(str(error).split())[:150]}"}
    result = verdict_of(model_type, folder)
    if result["verdict"] in ("refused", "not built"):
        return result
    if "not_run" not in result:
        lost = parts_lost_by_shrinking(config)
        assert not lost, f"the structural check would not see {lost}"
    return result | {"kinds": sorted(kinds_in(config))}


def verdict_of(model_type, folder):
    message = refusal_at_full_size(folder / "full")
    if message and UNCHECKED not in message and ALONE not in message:
        return {"verdict": "refused", "reason": message}
    try:
        save_tiny(model_type, folder / "base", ROWS)
    except NotBuilt as error:
        if message and UNCHECKED not in message:
            return {"verdict": "one rank", "reason": message, "not_run": str(error)}
        return {"verdict": "not built", "reason": str(error)}
    if not (message := message or refusal_of_a_step(folder / "base", 2)):
        return {"verdict": "exact"}
    if ALONE not in message:
        return {"verdict": "refused", "reason": message}
    assert not (alone := refusal_of_a_step(folder / "base", 1)), f"the remedy fails: {alone}"
    return {"verdict": "one rank", "reason": message}


def in_a_child(model_type, sender):
    gc.freeze()  # or each collection would copy all that the fork inherited
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
        try:
            sender.send(examine(model_type, Path(folder)))
        except BaseException as error:
            verdict = "wrong" if isinstance(error, AssertionError) else "traceback"
            sender.send({"verdict": verdict, "reason": traceback.format_exc()[-1500:]})


def results_of(model_types):
    """A child for each core at a time."""
    context, waiting, running = multiprocessing.get_context("fork"), list(model_types), {}
    while waiting or running:
        while waiting and len(running) < len(os.sched_getaffinity(0)):
            receiver, sender = context.Pipe(duplex=False)
            child = context.Process(target=in_a_child, args=(waiting[0], sender))
            child.start()
            sender.close()
            running[receiver] = waiting.pop(0), child
        for receiver in wait(running):
            model_type, child = running.pop(receiver)
            try:
                yield model_type, receiver.recv()
            except EOFError:
                yield model_type, {"verdict": "traceback", "reason": "The process died."}
            child.join()


def main(model_types):
    """Named types are recorded again, and the others keep their results."""
    results = json.loads(RESULTS.read_text())["types"] if model_types else {}
    for model_type, result in results_of(model_types or MODEL_TYPES):
        results[model_type] = result
        print(f"{model_type}: {result['verdict']}. {result.get('reason', '')}", flush=True)
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(results[name])}" for name in sorted(results))
        RESULTS.write_text(f'{{"transformers": "{transformers.__version__}", "types": {{\n{lines}\n}}}}\n')
    return any(result["verdict"] not in SOUND for result in results.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
