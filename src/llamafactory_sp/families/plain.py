"""Decoders that the defaults describe."""

from llamafactory_sp.families.family import Family


class PlainDecoder(Family):
    model_types = (
        "llama",
        "mistral",
        "mixtral",
        "qwen2",
        "qwen3",
        "qwen2_moe",
        "qwen3_moe",
        "gemma2",
        "gemma3_text",
        "phi3",
        "granite",
        "olmo2",
        "deepseek_v3",
        "glm",
        "glm4",
        "glm4_moe",
        "smollm3",
        "olmo3",
        "seed_oss",
        "ministral3",
    )
    is_tested = True
