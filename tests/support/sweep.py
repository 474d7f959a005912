"""Thinning a grid, and leaving part of it to `make test-sweep`."""

from itertools import cycle

import pytest

# Each is close to a family that `make test` runs.
_AKIN = ("glm", "mixtral", "qwen2", "granite", "seed_oss", "olmo3", "lfm2", "qwen3_5_text", "gemma4_unified_text")
_AKIN += ("mistral", "qwen3", "qwen2_moe", "olmo2", "glm4", "glm4_moe", "smollm3", "gemma3_text", "qwen3_5_moe_text")
_AKIN += ("lfm3", "olmo_hybrid", "bailing_hybrid", "falcon_h1")
_AKIN += ("glm4v", "gemma4_unified", "qwen3_vl_moe", "smolvlm", "qwen2_vl", "qwen3_5_moe")
# These run the code of another indexed type, so only the sweep's test of exactness has them.
_ONLY_EXACTNESS = ("axk2", "glm_moe_dsa", "hy_v4", "hy_v4_vl", "dots3_note_text", "dots3_note")
_ONLY_EXACTNESS += ("qwen4_exp_text", "qwen4", "qwen4_moe", "qwen4_exp")
_AKIN += (*_ONLY_EXACTNESS, "mistral_large4", "glm5_next", "qwen4_moe_text")


def swept(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def swept_if_akin(model_types):
    return [swept(name) if name in _AKIN else name for name in dict.fromkeys(model_types)]


def without_akin(model_types):
    return [name for name in model_types if name not in _AKIN]


def with_own_code(model_types):
    return [name for name in model_types if name not in _ONLY_EXACTNESS]


def swept_except(cases, *quick):
    """Return each case once. `make test` runs the `quick` ones, and the sweep the others."""
    return [*quick, *(swept(*case) for case in dict.fromkeys(cases) if case not in quick)]


def in_turns(values, partners):
    """Pair each value with one partner, in place of the full product. The partners take turns."""
    return list(zip(values, cycle(partners)))
