"""Leaving part of a grid to `make test-sweep`."""

import pytest

# Each is close to a family that `make test` runs.
_AKIN = ("glm", "mixtral", "qwen2", "granite", "seed_oss", "olmo3", "lfm2", "qwen3_5_text", "gemma4_unified_text")
_AKIN += ("glm4v", "gemma4_unified", "qwen3_vl_moe", "smolvlm")


def swept(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def swept_if_akin(model_types):
    return [swept(name) if name in _AKIN else name for name in dict.fromkeys(model_types)]
