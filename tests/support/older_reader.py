"""What a tool reads in a saved folder. As a script, under transformers 4, it leaves that in each folder it is given."""

import sys
from pathlib import Path

import torch
import transformers
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

TEXT = "Tides: 12,5 <a> ferry<|im_end|>\n café"
IDS = torch.arange(3, 200, 5)[None]


def read(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    found = {"tokens": dict(tokenizer(TEXT)), "special": sorted(tokenizer.all_special_tokens)}
    found["chat"] = tokenizer.chat_template
    if (folder / "processor_config.json").exists():
        inputs = AutoProcessor.from_pretrained(folder).image_processor(torch.zeros(3, 64, 96), return_tensors="pt")
        found["image"] = list(inputs["pixel_values"].shape)
    if (folder / "adapter_config.json").exists():
        model = PeftModel.from_pretrained(load(folder.with_name("base")), folder)
    else:
        model = load(folder)
    return found, model(input_ids=IDS, attention_mask=torch.ones_like(IDS), use_cache=False).logits.detach()


def load(folder):
    is_vision = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    auto = AutoModelForImageTextToText if is_vision else AutoModelForCausalLM
    return auto.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)


if __name__ == "__main__":
    assert transformers.__version__.startswith("4.")
    for folder in map(Path, sys.argv[1:]):
        try:
            outcome = read(folder)
        except Exception as error:
            outcome = repr(error), None
        torch.save(outcome, folder / "read.pt")
