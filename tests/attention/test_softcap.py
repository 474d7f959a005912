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


SHARED_KIB = {"86": 99, "90": 227, "100": 227}
"""The shared memory of an A40, an H100 and a B200, by their architecture."""


def test_the_programs_compile_within_what_a_card_has():
    reports = report_of("compile", *SHARED_KIB)
    assert len(reports) == 2 * len(SHARED_KIB)
    for architecture, width, usage in reports:
        assert len(usage) == 3
        for name, program in usage.items():
            case = f"{name} at a width of {width} on sm_{architecture}"
            assert program["uses_tensor_cores"], case
            assert program["shared"] <= SHARED_KIB[architecture] * 1024, case
            assert program["tensor_memory_columns"] <= 512, case
            assert program["spilled"] <= 256, case
