"""One packed step on forked ranks, against stock transformers."""

from pathlib import Path

from safetensors import safe_open

from tests.support.models import token_rows
from tests.support.training import assert_step_matches_stock, train_on_ranks

ROWS = token_rows((1, 1), (21, 9), (30, 30), (301, 100), (13, 2))


def check(options, ranks=None, rows=ROWS, **references):
    train_on_ranks(ranks or options["sequence_parallel_size"], options, train_dataset=rows)
    assert_step_matches_stock(options, rows, **references)


def stored_names(folder):
    with safe_open(Path(folder, "model.safetensors"), "pt") as file:
        return set(file.keys())
