"""Settings that only act on GPUs, with CPU ranks standing in for them."""

import json
from dataclasses import replace

import pytest
from torch.autograd.graph import save_on_cpu
from transformers import modeling_utils, trainer

from llamafactory_sp.attention import micro_batch
from llamafactory_sp.training import arguments
from tests.support.models import token_rows
from tests.support.training import ONE_REVEALING_STEP, assert_step_matches_stock, train_on_ranks

ROWS = token_rows((61, 9), (13, 2))
NO_LOSS = {"cross_entropy": False, "fused_linear_cross_entropy": False}


@pytest.fixture
def step_as_on_gpus(run_options, monkeypatch):
    def step(chooser, **settings):
        choose = getattr(arguments, chooser)
        monkeypatch.setattr(arguments, chooser, lambda options, world: choose(options, replace(world, uses_gpu=True)))
        options = run_options | ONE_REVEALING_STEP | {"packing": True, "sequence_parallel_size": 2} | settings
        train_on_ranks(2, options, train_dataset=ROWS)
        assert_step_matches_stock(options, ROWS)

    return step


def test_offloading_takes_checkpoints_and_attention_results(step_as_on_gpus, monkeypatch, tmp_path):
    class NotedSaveOnCpu(save_on_cpu):
        def __init__(self, **settings):
            super().__init__(**settings)
            pack = self.pack_hook
            self.pack_hook = lambda tensor: (tmp_path / self.user).touch() or pack(tensor)

    for user, module in (("checkpoints", modeling_utils), ("results", micro_batch)):
        monkeypatch.setattr(module, "save_on_cpu", type(user, (NotedSaveOnCpu,), {"user": user}))
    step_as_on_gpus("_checkpointing", use_unsloth_gc=True)
    assert (tmp_path / "checkpoints").exists()
    assert (tmp_path / "results").exists()


@pytest.mark.parametrize(("tiled", "expected"), [(False, NO_LOSS), (True, NO_LOSS | {"swiglu": False, "geglu": False})])
def test_liger_leaves_us_the_loss_and_tiled_mlps(step_as_on_gpus, monkeypatch, tmp_path, tiled, expected):
    asked = tmp_path / "asked.json"
    monkeypatch.setattr(arguments, "find_spec", lambda name: True)
    monkeypatch.setattr(trainer, "apply_liger_kernel", lambda model, kernels: asked.write_text(json.dumps(kernels)))
    step_as_on_gpus("_liger", enable_liger_kernel=True, tiled_mlp=tiled)
    assert json.loads(asked.read_text()) == expected
