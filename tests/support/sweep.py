"""Leaving part of a grid to `make test-sweep`."""

import pytest


def swept(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)
