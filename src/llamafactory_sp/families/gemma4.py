"""Gemma 4, whose full layers have wider heads than its sliding ones, and whose last layers may reuse earlier keys."""

from llamafactory_sp.families.family import Family


class Gemma4Text(Family):
    model_types = ("gemma4_text",)
    is_tested = True
