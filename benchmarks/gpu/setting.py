"""The card, and models with random weights in real shapes."""

import sys

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks import harness

REHEARSAL = "--rehearse" in sys.argv
DEVICE = torch.device("cpu") if REHEARSAL else torch.device("cuda", 0)
CARD = torch.cuda.get_device_name() if torch.cuda.is_available() and not REHEARSAL else "CPU"
FOLDER = harness.ROOT / "saves" / "bench-gpu" / CARD.replace(" ", "-")
K = 8 if REHEARSAL else 1024
SECONDS_FOR_A_PART = 450

_QWEN3 = {"vocab_size": 151_936, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 2**19}
_SHAPES = {
    "1.7b": {"num_hidden_layers": 28, "hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16},
    "8b": {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32},
}
_SHAPES["8b-third"] = _SHAPES["8b"] | {"num_hidden_layers": 12}
_TINY = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64, "vocab_size": 49_152, "head_dim": 8}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def config_of(model):
    shape = _QWEN3 | _SHAPES[model] | (_TINY if REHEARSAL else {})
    return AutoConfig.for_model("qwen3", tie_word_embeddings=model == "1.7b", **shape)


def saved(model):
    folder = FOLDER / model
    if not (folder / "tokenizer.json").exists():
        torch.manual_seed(0)
        with DEVICE:
            AutoModelForCausalLM.from_config(config_of(model), dtype=torch.bfloat16).save_pretrained(folder)
        torch.cuda.empty_cache()
        # Samples come as ids, so any tokenizer does, and the machine needs no network.
        words = Tokenizer(models.WordLevel({f"<{number}>": number for number in range(49_152)}, "<0>"))
        PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<1>", pad_token="<2>").save_pretrained(folder)
    return str(folder)


def train(contender, model, lengths):
    """One fully labelled sample a step, in bfloat16. The larger models train with LoRA. None if the run fails."""
    steps = [[harness.sample(length, length - 1, seed=number)] for number, length in enumerate(lengths)]
    job = {"on_gpu": not REHEARSAL, "bf16": True, "lora": model != "1.7b"}
    try:
        return harness.run(contender, steps, {}, saved(model), timeout=SECONDS_FOR_A_PART, **job)
    except harness.Failed as failure:
        print(f"  {str(failure)[-600:]}")
        return None
