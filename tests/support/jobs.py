"""A config whose one step, on a group of two ranks, can be compared with stock transformers."""

import time
from pathlib import Path

import yaml
from transformers import AutoTokenizer

from tests.support.commands import ROOT
from tests.support.data import json_lines
from tests.support.training import ONE_REVEALING_STEP, assert_step_matches_stock

TEXTS = ["The tide turns at noon, and the ferry waits for it. " * 2, "Bring a coat."]
ZERO2 = ROOT / "configs" / "deepspeed" / "zero2.json"


class Job:
    def __init__(self, run_options, folder):
        (folder / "rows.jsonl").write_text(json_lines({"text": text} for text in TEXTS))
        self.options = run_options | ONE_REVEALING_STEP | {"stage": "pt", "packing": False, "max_grad_norm": 1e9}
        self.options |= {"dataset": str(folder / "rows.jsonl"), "per_device_train_batch_size": 2}
        self.config = folder / "job.yaml"
        self.config.write_text(yaml.safe_dump(self.options | {"sequence_parallel_size": 2, "template": None}))

    def check(self, **settings):
        tokenizer = AutoTokenizer.from_pretrained(self.options["model_name_or_path"])
        rows = [{"input_ids": tokenizer.encode(text + tokenizer.eos_token)} for text in TEXTS]
        assert_step_matches_stock(self.options | settings, rows)


def wait_for_a_step(job, process):
    log = Path(job.options["output_dir"], "trainer_log.jsonl")
    while not log.exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.1)
