"""Run under transformers 4: notes in each folder what it reads there, beside what it reads in `probe.pt`."""

import sys
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer


def read(folder, probe):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    found = {
        "tokens": dict(tokenizer(probe["text"])),
        "special": sorted(tokenizer.all_special_tokens),
        "chat": tokenizer.chat_template,
    }
    config = transformers.PretrainedConfig.get_config_dict(folder)[0]
    if config.get("model_type") in transformers.CONFIG_MAPPING:
        auto = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
        model = auto.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
        found["logits"] = model(input_ids=probe["ids"], use_cache=False).logits.detach()
    return found


if __name__ == "__main__":
    assert transformers.__version__.startswith("4.")
    for folder in map(Path, sys.argv[1:]):
        try:
            found = read(folder, torch.load(folder / "probe.pt"))
        except Exception as error:
            found = {"error": repr(error)}
        torch.save(found, folder / "found.pt")
