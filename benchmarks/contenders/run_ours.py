import json
import os

from recording import FOLDER, HOST_MEMORY, JOB, METHOD, ROWS, SETTINGS, STEPS, report

import llamafactory_sp

ranks = int(os.environ.get("WORLD_SIZE", 1))
options = SETTINGS | {"model_name_or_path": JOB["model"], "do_train": True} | METHOD
options |= {"template": "empty", "cutoff_len": 2**19, "disable_shuffling": True, "cache_dir": str(FOLDER / "cache")}
options |= {"sequence_parallel_size": ranks} | JOB["settings"]
options["per_device_train_batch_size"] = len(STEPS[0]) * options["sequence_parallel_size"] // ranks
llamafactory_sp.train(options, train_dataset=ROWS, callbacks=[HOST_MEMORY])

lines = [json.loads(line) for line in (FOLDER / "out" / "trainer_log.jsonl").read_text().splitlines()]
lines = [line for line in lines if "loss" in line]
# The log's clock counts all time but evaluation and saving, as the peers' Recorder does.
tokens = [sum(row.get("tokens") or len(row["input_ids"]) for row in step) for step in STEPS]
seconds = [count / line["tokens_per_second"] for count, line in zip(tokens, lines, strict=True)]
report([line["loss"] for line in lines], seconds)
