"""Running a contender on some steps in processes of its own, and the model and samples that all of them get."""

import json
import os
import random
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[1]
CORES = 2
FOR_TIME = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}  # page faults would dominate
FOR_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536"}
SHAPE = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 1024, "head_dim": 64}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2**17}
_scratch = tempfile.TemporaryDirectory(prefix="llamafactory-sp-bench-")
_random = random.Random(0)


class Contender(NamedTuple):
    script: str
    ranks: int = 1
    settings: dict | None = None
    python: str = sys.executable

    def with_settings(self, **settings):
        return self._replace(settings=(self.settings or {}) | settings)


OURS = Contender("run_ours.py", ranks=2)
TRL = Contender("run_trl.py")
TRL_ULYSSES = Contender("run_trl.py", ranks=2)
LLAMA_FACTORY = Contender("run_llama_factory.py", python=str(ROOT / ".venv-llama-factory/bin/python"))
UNSLOTH = Contender("run_unsloth.py", python=str(ROOT / ".venv-unsloth/bin/python"))


class Result(NamedTuple):
    losses: list[float]
    seconds: list[float]
    peak: float
    """Of the fullest rank's device, in MiB."""
    host_peak: float
    host_growth: float
    """The peak of the steps, less what the process held once the model had loaded."""


class Failed(Exception):
    pass


@cache
def random_model(model_type="llama", **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    folder, tokenizer = tempfile.mkdtemp(dir=_scratch.name), AutoTokenizer.from_pretrained(SMOLLM2)
    config = AutoConfig.for_model(model_type, vocab_size=len(tokenizer), tie_word_embeddings=True, **SHAPE | settings)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def sample(length, labelled, seed=None):
    draws = _random if seed is None else random.Random(seed)
    ids = [draws.randrange(100, 49_000) for _ in range(length)]
    return {"input_ids": ids, "labels": [-100] * (length - labelled) + ids[length - labelled :]}


def run(contender, steps, allocator=FOR_TIME, model=None, *, timeout=None, on_gpu=False, bf16=False, lora=False):
    with tempfile.TemporaryDirectory(dir=_scratch.name) as folder:
        job = {"model": model or random_model(), "steps": steps, "settings": contender.settings or {}}
        job |= {"on_gpu": on_gpu, "bf16": bf16, "lora": lora}
        Path(folder, "job.json").write_text(json.dumps(job))
        launcher = [
            "-m",
            "torch.distributed.run",
            f"--nproc_per_node={contender.ranks}",
            "--standalone",
            "--local_addr=127.0.0.1",
        ]
        command = [
            contender.python,
            *(launcher if contender.ranks > 1 else ()),
            Path(__file__).parent / "contenders" / contender.script,
            folder,
        ]
        on_cpu = {"OMP_NUM_THREADS": str(max(CORES // contender.ranks, 1)), "CUDA_VISIBLE_DEVICES": ""}
        first_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
        environment = os.environ | allocator | (first_gpu if on_gpu else on_cpu)
        try:
            process = subprocess.run(
                command, env=environment, cwd=folder, capture_output=True, text=True, timeout=timeout
            )
        except (subprocess.TimeoutExpired, FileNotFoundError) as error:
            raise Failed(error) from None
        if process.returncode:
            raise Failed(f"{contender.script} failed:\n{process.stderr[-6000:]}")
        ranks = [Result(**json.loads(path.read_text())) for path in sorted(Path(folder).glob("result-*.json"))]
    return ranks[0]._replace(peak=max(rank.peak for rank in ranks), host_growth=max(rank.host_growth for rank in ranks))


def check_losses(results):
    (_, ours), *others = results.items()
    for name, result in others:
        if any(abs(mine - theirs) > 1e-3 * mine for mine, theirs in zip(ours.losses, result.losses, strict=True)):
            sys.exit(f"The losses disagree: {ours.losses}, and {result.losses} from {name}.")
