"""The samples come as a tokenized_path, one a micro-batch."""

from datasets import Dataset, DatasetDict
from llamafactory.train.tuner import run_exp
from recording import FOLDER, JOB, LONGEST, METHOD, ROWS, SETTINGS, STEPS, Recorder

no_media = dict.fromkeys(("images", "videos", "audios"))
rows = [row | {"attention_mask": [1] * len(row["input_ids"])} | no_media for row in ROWS]
DatasetDict(train=Dataset.from_list(rows)).save_to_disk(FOLDER / "tokenized")

options = SETTINGS | {"model_name_or_path": JOB["model"], "stage": "sft", "do_train": True} | METHOD
options |= {
    "template": "empty",
    "dataset": "unused",
    "tokenized_path": str(FOLDER / "tokenized"),
    "cutoff_len": LONGEST,
}
options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(rows) // len(STEPS)}
run_exp(options | {"disable_shuffling": True, "flash_attn": "sdpa"} | JOB["settings"], [Recorder()])
