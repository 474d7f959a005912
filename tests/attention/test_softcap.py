"""Our Triton attention itself, as far as it goes without a card."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.commands import ROOT

pytestmark = pytest.mark.sweep
pytest.importorskip("triton")


def report_of(*arguments, interprets=False):
    command = [sys.executable, "-m", "tests.support.softcap_programs", *map(str, arguments)]
    environment = os.environ | {"TRITON_INTERPRET": str(int(interprets))}
    finished = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


def test_the_interpreted_programs_pass_the_self_check_and_match_the_textbook():
    errors = report_of("interpret", interprets=True)
    assert len(errors) == 4
    assert all(error < 1e-3 for of_case in errors.values() for error in of_case), errors


@pytest.mark.parametrize("width", [128, 256])
@pytest.mark.parametrize(("architecture", "shared_kib"), [(86, 99), (90, 227), (100, 227)], ids=["A40", "H100", "B200"])
def test_the_programs_compile_within_what_a_card_has(architecture, shared_kib, width):
    usage = report_of("compile", architecture, width)
    assert len(usage) == 3
    for program in usage.values():
        assert program["uses_tensor_cores"]
        assert program["shared"] <= shared_kib * 1024
        assert program["tensor_memory_columns"] <= 512
        assert program["spilled"] <= 256
