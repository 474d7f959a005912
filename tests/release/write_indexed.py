"""Writes the folder `indexed` of a release, with that release's code. See README.md.

Up to a945005, a model with indexed attention ran on its stock attention, and its indexer was not frozen.
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import torch

import llamafactory_sp
from tests.support import engines  # noqa: F401 (it sets DeepSpeed up for forked ranks)
from tests.support.models import save_tiny_model
from tests.support.ranks import run_ranks

HERE = Path(__file__).resolve().parent
RANKS = 2
SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "mlp_layer_types": ["dense"]}
SHAPE |= {"num_attention_heads": 1, "num_key_value_heads": 1, "q_lora_rank": 4, "kv_lora_rank": 4, "v_head_dim": 4}
SHAPE |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "index_head_dim": 4, "tie_word_embeddings": True}
SHAPE |= {"index_topk": 8, "index_n_heads": 24}

FULL = {"model_name_or_path": "model", "output_dir": "out", "dataset_dir": "..", "dataset": "chats.jsonl"}
FULL |= {"template": "chatml", "cutoff_len": 128, "finetuning_type": "full", "do_train": True, "use_cpu": True}
FULL |= {"per_device_train_batch_size": 1, "learning_rate": 0.02, "weight_decay": 0.1, "disable_tqdm": True}
FULL |= {"max_steps": 6, "save_steps": 4, "logging_steps": 1}
LORA = FULL | {"finetuning_type": "lora", "lora_rank": 2}
ZERO2 = {"deepspeed": {"zero_optimization": {"stage": 2}}}
ZERO3 = {"deepspeed": {"zero_optimization": {"stage": 3}}}
RUNS = {
    "full": FULL,
    "freeze": FULL | {"finetuning_type": "freeze", "freeze_trainable_layers": 1},
    "lora": LORA,
    "named": LORA | {"lora_target": "o_proj,wk", "additional_target": "k_norm"},
    "zero2": FULL | ZERO2,
    "fsdp2": FULL | {"fsdp": True},
    "zero3_lora": LORA | ZERO3,
}


def write_runs():
    Path("configs").mkdir()
    figures = {}
    for name, options in RUNS.items():
        Path(f"configs/{name}.json").write_text(json.dumps(options, indent=1) + "\n")
        run_ranks(RANKS, partial(llamafactory_sp.train, options))
        history = json.loads(Path("out/trainer_state.json").read_text())["log_history"]
        figures[name] = {key: [entry[key] for entry in history if key in entry] for key in ("loss", "grad_norm")}
        shutil.move("out/checkpoint-4", f"{name}/checkpoint-4")
        shutil.rmtree("out")
    Path("figures.json").write_text(json.dumps(figures, indent=1) + "\n")


def write(commit):
    if Path(llamafactory_sp.__file__).resolve().is_relative_to(HERE.parents[1]):
        sys.exit("This is the checkout's own code. Put the release's src folder on PYTHONPATH.")
    torch.set_num_threads(1)  # a pool of threads survives no fork
    with tempfile.TemporaryDirectory() as release:
        shutil.copy(HERE / commit / "chats.jsonl", release)
        folder = Path(release, "indexed")
        save_tiny_model(folder / "model", "deepseek_v32", **SHAPE)
        with chdir(folder):  # relative paths keep this machine's out of the files
            write_runs()
        shutil.copytree(folder, HERE / commit / "indexed", ignore=shutil.ignore_patterns("README.md", "*.py"))


if __name__ == "__main__":
    write(sys.argv[1])
