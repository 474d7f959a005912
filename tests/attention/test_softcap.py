"""Our Triton attention itself, as far as it goes without a card."""

import pytest

from tests.support.triton_programs import assert_within_the_card, report_of

pytestmark = pytest.mark.sweep
pytest.importorskip("triton")


def test_the_interpreted_programs_pass_the_self_check_and_match_the_textbook():
    errors = report_of("softcap_programs", "interpret", interprets=True)
    assert len(errors) == 4
    assert all(error < 1e-3 for of_case in errors.values() for error in of_case), errors


def test_the_programs_compile_within_what_a_card_has():
    reports = report_of("softcap_programs", "compile", 86, 90, 100)
    assert len(reports) == 6
    for architecture, width, usage in reports:
        assert len(usage) == 3
        assert_within_the_card(usage, architecture, f"a width of {width}")
