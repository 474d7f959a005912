"""Multimodal checkpoints that train on text alone, and scale or cap their logits as their decoder would."""

from llamafactory_sp.families.family import Family


class KeepsLogitRule(Family):
    model_types = (
        "aya_vision",
        "cohere_compass",
        "gemma3n",
        "granite4_vision",
        "granite_docling",
        "granite_speech",
        "granite_speech_plus",
        "hyperclovax_vision_v2",
        "llava_next",
    )
    keeps_logit_rule = True
