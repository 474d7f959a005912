"""The samples come as a tokenized_path, laid out as LLaMA-Factory's own packer would lay them out."""

from datasets import Dataset, DatasetDict
from llamafactory.train.tuner import run_exp
from recording import FOLDER, JOB, SETTINGS, STEPS, Recorder

is_packed = JOB["settings"].get("neat_packing", False)
rows = []
for samples in STEPS if is_packed else [[row] for step in STEPS for row in step]:
    row = {name: [token for sample in samples for token in sample[name]] for name in ("input_ids", "labels")}
    row["attention_mask"] = [number for number, sample in enumerate(samples, 1) for _ in sample["input_ids"]]
    if is_packed:
        row["position_ids"] = [at for sample in samples for at in range(len(sample["input_ids"]))]
    rows.append(row | dict.fromkeys(("images", "videos", "audios")))
DatasetDict(train=Dataset.from_list(rows)).save_to_disk(FOLDER / "tokenized")

options = SETTINGS | {"model_name_or_path": JOB["model"], "stage": "sft", "do_train": True, "finetuning_type": "full"}
options |= {"template": "empty", "dataset": "unused", "tokenized_path": str(FOLDER / "tokenized"), "cutoff_len": 8192}
options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(rows) // len(STEPS)}
run_exp(options | {"disable_shuffling": True, "flash_attn": "sdpa"} | JOB["settings"], [Recorder()])
