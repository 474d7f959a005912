import pytest

from tests.support.training import ONE_REVEALING_STEP


@pytest.fixture
def step_of(run_options, tiny_model):
    """The options of one packed step, for a tiny model of a family or for a model's folder."""

    def options(model, size=2, **config):
        folder = tiny_model(model, **config) if isinstance(model, str) else model
        packed = {"packing": True, "cutoff_len": 400, "sequence_parallel_size": size}
        return run_options | ONE_REVEALING_STEP | packed | {"model_name_or_path": folder}

    return options
