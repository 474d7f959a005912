"""Expert parallelism and hybrid sharding over real gloo processes, against stock transformers on one device."""

import pytest

import llamafactory_sp
from llamafactory_sp.devices import compiling
from tests.support.models import token_rows
from tests.support.training import ONE_REVEALING_STEP, assert_step_matches_stock, run_training

ROWS = token_rows((61, 30), (34, 4), (9, 9), (1, 1), (13, 2))
BALANCED = {"moe_aux_loss_coef": 0.5}
FUSED = {"fused_kernels": True}


@pytest.fixture(autouse=True)
def _uncompiled(monkeypatch):
    """Every rank would spend seconds on compiling the fused functions, which tests/models covers."""
    monkeypatch.setattr(compiling, "_optimised", lambda function: function)


@pytest.fixture
def one_step(run_options, tiny_model, tmp_path):
    """Returns the options of a step over all rows, in two micro-batches. Each call has a folder of its own."""
    folders = (tmp_path / f"run-{number}" for number in range(100))

    def options_for(model, **settings):
        folder = tiny_model(model) if isinstance(model, str) else model
        options = run_options | ONE_REVEALING_STEP | {"model_name_or_path": str(folder), "fsdp": True}
        options |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "expert_parallel_size": 2}
        return options | {"output_dir": str(next(folders))} | settings

    return options_for


class _Runs:
    """Trains several times in one launch of ranks."""

    def __init__(self, runs, **datasets):
        self.runs = runs
        self.datasets = {"train_dataset": ROWS} | datasets

    def __call__(self):
        return [llamafactory_sp.train(options, **self.datasets) for options in self.runs]


def check_steps(ranks, *runs, rows=ROWS, tolerance=1e-5):
    run_training(ranks, _Runs(runs, train_dataset=rows))
    for options in runs:
        assert_step_matches_stock(options, rows, tolerance)


def test_four_ranks_take_the_stock_step(one_step):
    check_steps(
        4,
        one_step("qwen3_moe", sequence_parallel_size=4, **BALANCED),
        one_step("gpt_oss", dp_replicate_size=2, **FUSED),
    )
