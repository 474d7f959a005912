"""Writes the folder `paths` of a release, with that release's code. See README.md.

Up to a945005, a model with recurrent layers could not share starts, so its packs held every path whole.
"""

import json
import random
import shutil
import string
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import llamafactory_sp
from tests.support.models import save_tiny_model

HERE = Path(__file__).resolve().parent
SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
SHAPE |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 4, "tie_word_embeddings": True}

LORA = {"model_name_or_path": "model", "output_dir": "out", "dataset_dir": ".", "dataset": "chats.jsonl"}
LORA |= {"template": "chatml", "cutoff_len": 512, "finetuning_type": "lora", "lora_rank": 1, "lora_target": "up_proj"}
LORA |= {"do_train": True, "use_cpu": True, "per_device_train_batch_size": 1, "learning_rate": 0.02}
LORA |= {"max_steps": 6, "save_steps": 4, "logging_steps": 1, "disable_tqdm": True}
STREAMED = {"streaming": True, "buffer_size": 8}
RUNS = {
    "grouped": LORA | {"group_by_prefix": True},
    "grouped_streamed": LORA | STREAMED | {"group_by_prefix": True},
    "turns_streamed": LORA | STREAMED | {"split_turns": True, "packing": True},
    "turns_tokenized": LORA | {"split_turns": True, "tokenized_path": "turns"},
    "dpo_tokenized": LORA | {"stage": "dpo", "dataset": "pairs.jsonl", "tokenized_path": "pairs"},
}


def write_rows():
    """All rows open with one document, which is long enough to be worth sharing."""
    draws = random.Random(0)

    def text(length):
        return "".join(draws.choices(string.ascii_lowercase, k=length))

    document = text(130)
    chats, pairs = [], []
    for _ in range(8):
        contents = [document + text(5), *(text(draws.randint(3, 12)) for _ in range(3))]
        roles = ["user", "assistant"] * 2
        chats.append({"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=True)]})
        pairs.append({"instruction": contents[0], "chosen": contents[1], "rejected": contents[3]})
    for name, rows in (("chats", chats), ("pairs", pairs)):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_runs():
    Path("configs").mkdir()
    figures = {}
    for name, options in RUNS.items():
        Path(f"configs/{name}.json").write_text(json.dumps(options, indent=1) + "\n")
        llamafactory_sp.train(options)
        history = json.loads(Path("out/trainer_state.json").read_text())["log_history"]
        figures[name] = {key: [entry[key] for entry in history if key in entry] for key in ("loss", "grad_norm")}
        shutil.move("out/checkpoint-4", f"{name}/checkpoint-4")
        shutil.rmtree("out")
    Path("figures.json").write_text(json.dumps(figures, indent=1) + "\n")


def write(commit):
    if Path(llamafactory_sp.__file__).resolve().is_relative_to(HERE.parents[1]):
        sys.exit("This is the checkout's own code. Put the release's src folder on PYTHONPATH.")
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(Path(folder, "model"), "qwen3_5_text", **SHAPE)
        with chdir(folder):  # relative paths keep this machine's out of the files
            write_rows()
            write_runs()
        shutil.copytree(folder, HERE / commit / "paths", ignore=shutil.ignore_patterns("README.md", "*.py"))


if __name__ == "__main__":
    write(sys.argv[1])
