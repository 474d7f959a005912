import gc
import logging
import os
import sys
import tempfile
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

# Ranks are forked from this process, and neither CUDA nor a pool of threads survives a fork.
if "--gpu" not in sys.argv:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
_cache = tempfile.TemporaryDirectory(prefix="llamafactory-sp-tests-")
os.environ |= {"HF_DATASETS_CACHE": _cache.name, "HF_MODULES_CACHE": f"{_cache.name}/modules"}

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="leave the GPUs visible, and train on them over NCCL")


def pytest_configure():
    import torch

    # Autograd looks for devices once. After compiling it would find a fake GPU, and start a thread that no fork has.
    torch.ones((), requires_grad=True).exp().backward()


def pytest_report_header(config):
    import torch

    if config.getoption("gpu"):
        return torch.cuda.get_device_name() if torch.cuda.is_available() else "NO GPU: this is a rehearsal on the CPU"
    return None


def pytest_unconfigure():
    _cache.cleanup()


@pytest.fixture(scope="module", autouse=True)
def _spare_the_collector():
    """accelerate collects garbage as each run starts, and would walk the libraries' objects for 0.3 s each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _show_our_log(caplog):
    caplog.set_level(logging.INFO, "llamafactory_sp")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Saves a tiny random model once for each family and settings, and returns its folder."""
    from llamafactory_sp.families import VISION_FAMILIES
    from tests.support.models import save_tiny_model
    from tests.support.vision import save_tiny_vision_model

    folders = {}

    def folder_of(model_type="llama", **settings):
        key = repr((model_type, settings))
        if key not in folders:
            save = save_tiny_vision_model if model_type in VISION_FAMILIES else save_tiny_model
            folders[key] = save(tmp_path_factory.mktemp(model_type), model_type, **settings)
        return folders[key]

    return folder_of


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Lets the CPU stand in for a card of some capability, with some packages installed."""
    from llamafactory_sp.attention.kernels.cudnn import CudnnKernel
    from tests.support import kernel_doubles

    def use(capability, *packages):
        kernel_doubles.install(monkeypatch, tmp_path, *packages)
        monkeypatch.setattr(CudnnKernel, "min_length", 16)
        monkeypatch.setattr(CudnnKernel, "area_worth_a_plan", 0)
        stack.enter_context(kernel_doubles.cpu_as_card(monkeypatch, capability))

    with ExitStack() as stack:
        yield use


@pytest.fixture
def run_options(tiny_model, tmp_path):
    """The least that trains."""
    return {
        "model_name_or_path": str(tiny_model()),
        "output_dir": str(tmp_path / "out"),
        "do_train": True,
        "finetuning_type": "full",
        "template": "chatml",
        "cutoff_len": 128,
        "per_device_train_batch_size": 1,
        "num_train_epochs": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
