"""The samples of a case, which every trainer gets."""

from typing import NamedTuple

from benchmarks.roofline.cases import IMAGE_SIDE
from tests.support.traced import image_rows, text_rows


class Samples(NamedTuple):
    rows: list[dict]
    labelled_tokens: int
    """Of each row."""


def make_samples(case, folder, steps):
    """Return rows of exactly `case.tokens`. Any padding would make TRL mask its attention, at twice the work."""
    count = steps * case.samples_per_step
    if not case.images:
        return Samples(text_rows([case.tokens] * count), case.tokens - 1)
    answer_tokens = case.tokens - _tokens_without_answer(case, folder)
    return Samples(image_rows(folder, [(IMAGE_SIDE, case.images, answer_tokens)] * count), answer_tokens)


def as_prompt_and_completion(row):
    """Return a row with images in the form in which TRL labels the answer alone."""
    from PIL import Image

    question = [{"type": "image"} for _ in row["images"]]
    answer = [{"type": "text", "text": row["messages"][-1]["content"]}]
    return {
        "prompt": [{"role": "user", "content": question}],
        "completion": [{"role": "assistant", "content": answer}],
        "images": [Image.open(path) for path in row["images"]],
    }


def _tokens_without_answer(case, folder):
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(folder)
    row = as_prompt_and_completion(image_rows(folder, [(IMAGE_SIDE, case.images, 0)])[0])
    text = processor.apply_chat_template(row["prompt"] + row["completion"])
    return len(processor(text=text, images=row["images"], add_special_tokens=False)["input_ids"][0])
