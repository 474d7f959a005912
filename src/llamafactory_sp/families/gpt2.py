"""GPT-2 and its relatives, whose positions end at the length that they were trained on."""

from llamafactory_sp.families.family import Family


class Gpt2(Family):
    model_types = ("gpt2",)
    is_tested = True
    has_learned_positions = True


class Gpt2Relatives(Family):
    model_types = ("gpt_neo", "gpt_bigcode", "opt", "biogpt")
    has_learned_positions = True
