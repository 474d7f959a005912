"""GLM-4.1V and its successors, which cut up images and give them positions as Qwen2-VL does."""

from llamafactory_sp.families.qwen_tower import QwenTowerFamily
from llamafactory_sp.families.qwen_vl import QwenMedia


class GlmMedia(QwenMedia):
    kinds = ("image",)
    start_token = "<|begin_of_image|>"
    end_token = "<|end_of_image|>"


class Glm4v(QwenTowerFamily):
    model_types = ("glm4v", "glm4v_moe")
    is_tested = True
    media = GlmMedia
