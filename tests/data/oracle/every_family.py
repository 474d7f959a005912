"""The rows and options with which the vision families are recorded, and then tested."""

import torch

from tests.data.oracle.every_template import digest
from tests.support.vision import save_images

# The family, the template, and any other options.
CASES = {
    "gemma3": ("gemma3", "gemma3", {}),
    "gemma4": ("gemma4", "gemma4", {}),
    "gemma4n": ("gemma4", "gemma4n", {"enable_thinking": False}),
    "mistral_small": ("mistral3", "mistral_small", {}),
    "ministral3": ("mistral3", "ministral3", {"image_max_pixels": 100 * 100}),
    "pixtral": ("mistral3", "pixtral", {}),
    "glm4v": ("glm4v", "glm4v", {}),
    "glm4_5v": ("glm4v_moe", "glm4_5v", {}),
    "intern_vl": ("internvl", "intern_vl", {}),
    "intern_vl in tiles": ("internvl", "intern_vl", {"crop_to_patches": True}),
    "qwen2_vl": ("qwen2_vl", "qwen2_vl", {}),
}


def rows_in(folder):
    """In sharegpt's layout."""
    images = save_images(folder, (200, 170), (60, 90), (1500, 700), (100, 33))
    turns = ["Is <image> like <image>?", "No.", "And this?\n<image>", "A little."], ["<image>What?", "Noise."]
    return [
        {"conversations": [{"from": ("human", "gpt")[at % 2], "value": text} for at, text in enumerate(texts)]}
        | {"images": paths}
        for texts, paths in zip(turns, (images[:3], images[3:]), strict=True)
    ]


def summary(input_ids, labels, pixels):
    """Of one sample. The last number changes if any pixel does, or their order."""
    weights = torch.arange(pixels.numel(), dtype=torch.float64).cos()
    check = round(float(pixels.flatten().double() @ weights), 3)
    return {"length": len(input_ids), "tokens": digest([input_ids, labels]), "shape": [*pixels.shape], "pixels": check}
