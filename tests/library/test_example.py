"""The GRPO loop of examples/, on the real SmolLM2."""

import runpy
from pathlib import Path

import torch
from transformers import AutoTokenizer

from tests.support.ranks import run_ranks

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpo.py"


def test_the_example_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 80


def test_the_example_makes_the_rewarded_answer_likelier_for_a_new_question():
    example = runpy.run_path(str(EXAMPLE))
    tokenizer = AutoTokenizer.from_pretrained(example["MODEL"])
    chat = [{"role": "user", "content": "Capital of Greece?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    answer = tokenizer.encode("The capital of Greece is Athens.<|im_end|>")
    input_ids = torch.tensor([prompt + answer])
    labels = torch.tensor([[-100] * len(prompt) + answer])

    @torch.no_grad()
    def probability(model):
        """Return that of the whole answer, by the ordinary forward."""
        mean_loss = model(input_ids=input_ids, labels=labels).loss
        return (-mean_loss * len(answer)).exp().item()

    def one_rank():
        model = example["main"](steps=2)
        with model.disable_adapter():
            before = probability(model)
        return before, probability(model)

    by_rank = run_ranks(2, one_rank)
    assert by_rank[0] == by_rank[1]
    before, after = by_rank[0]
    assert after > 1.2 * before
