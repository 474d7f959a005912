"""gpt-oss, whose attention has sinks."""

from llamafactory_sp.families.family import Family


class GptOss(Family):
    model_types = ("gpt_oss",)
    is_tested = True
    has_exact_sdpa = False  # SDPA drops the sinks
