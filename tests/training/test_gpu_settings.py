"""Settings that only act on GPUs, with CPU ranks standing in for them."""

from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import device_mesh

from llamafactory_sp.attention import micro_batch
from llamafactory_sp.devices.offload import HostStore
from llamafactory_sp.distributed import joining, mesh
from llamafactory_sp.distributed.joining import join_world
from llamafactory_sp.training.reporting import overview
from llamafactory_sp.training.setup import recomputation
from tests.support import kernel_doubles
from tests.support.engines import ENGINES
from tests.support.kernel_doubles import H100, PACKAGES
from tests.support.models import token_rows
from tests.support.ranks import TIMEOUT, join_cpu_world, run_ranks
from tests.support.training import ONE_REVEALING_STEP, assert_step_matches_stock, train_on_ranks

ROWS = token_rows((121, 9), (13, 2))


@pytest.fixture
def step(run_options):
    def run(tolerance=1e-5, **settings):
        options = run_options | ONE_REVEALING_STEP | {"per_device_train_batch_size": 2, "sequence_parallel_size": 2}
        train_on_ranks(2, options | settings, train_dataset=ROWS)
        assert_step_matches_stock(options, ROWS, tolerance)

    return run


def as_on_gpus(monkeypatch, module, chooser):
    choose = getattr(module, chooser)
    monkeypatch.setattr(module, chooser, lambda options, world: choose(options, replace(world, uses_gpu=True)))


@pytest.mark.parametrize(
    "settings",
    [{"use_unsloth_gc": True} | ENGINES["fsdp2"], {"gradient_checkpointing_kwargs": {"offload": True}}],
    ids=["use_unsloth_gc", "the Trainer's own key"],
)
def test_offloading_takes_checkpoints_and_attention_results(step, monkeypatch, tmp_path, settings):
    stash = HostStore.stash
    monkeypatch.setattr(HostStore, "stash", lambda *args: (tmp_path / str(args[1].shape[-1])).touch() or stash(*args))
    as_on_gpus(monkeypatch, recomputation, "_offloads")
    step(**settings)
    assert all((tmp_path / str(width)).exists() for width in (32, 8, 4))  # hidden states, heads, their log-sum-exp


@pytest.mark.parametrize(
    ("preference", "installed", "used"),
    [("auto", (), {"cudnn", "torch"}), ("fa3", PACKAGES, {"fa3"}), ("fa4", PACKAGES, {"fa4"})],
)
def test_a_step_on_each_cuda_kernel(step, card, monkeypatch, tmp_path, preference, installed, used):
    card(H100, *installed)
    finish = micro_batch.MicroBatchAttention.finish_forward
    monkeypatch.setattr(overview, "describe_attention", lambda *_: kernel_doubles.calls.clear() or ())
    monkeypatch.setattr(
        micro_batch.MicroBatchAttention,
        "finish_forward",
        lambda self: [(tmp_path / f"{name}.used").touch() for name, _ in kernel_doubles.calls] and finish(self),
    )
    step(0.05, bf16=True, flash_attn=preference)
    assert {path.stem for path in tmp_path.glob("*.used")} == used


def test_a_step_on_the_ring_flash_attn_engine(step, card, monkeypatch):
    card(H100, *PACKAGES)
    monkeypatch.setattr(micro_batch, "NativeRing", None)
    step(0.05, bf16=True, ring_engine="ring-flash-attn", sequence_parallel_split="all")


@pytest.mark.parametrize("variable", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_segments_expand_unless_the_user_has_set_the_allocator(monkeypatch, variable):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)

    def one_rank():
        monkeypatch.delenv("RANK")
        if variable:
            monkeypatch.setenv(variable, "max_split_size_mb:128")
        join_world(use_cpu=False, timeout=timedelta(seconds=9))
        return torch._C._accelerator_getAllocatorSettings()

    assert ("expandable_segments:True" in run_ranks(1, one_rank)[0]) == (variable is None)


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a torch with NCCL")
def test_the_rings_transfers_get_a_high_priority_stream(monkeypatch):
    seen = {}
    backend_for = mesh._backend

    def over_gloo(ranks, timeout, backend, pg_options, **settings):
        seen[len(ranks)] = (backend, pg_options.is_high_priority_stream, timeout)
        return dist.new_group(ranks, timeout)

    def one_rank():
        world = join_cpu_world()
        monkeypatch.setattr(mesh, "_backend", lambda device, timeout: backend_for(torch.device("cuda"), timeout))
        monkeypatch.setattr(device_mesh, "new_group", over_gloo)
        world.form_groups(2)
        return seen[2]

    assert run_ranks(2, one_rank) == [("nccl", True, timedelta(seconds=TIMEOUT))] * 2


def test_the_groups_come_from_one_mesh_and_keep_the_timeout():
    def one_rank():
        group = join_cpu_world().form_groups(4, ulysses_size=2)
        groups = (group.process_group, group.ring_group, group.ulysses_group)
        assert {joining._timeout_of(each) for each in groups} == {timedelta(seconds=TIMEOUT)}
        assert group.mesh.shape == (2, 2, 2)
        return group.dp_rank, group.rank, [dist.get_process_group_ranks(each) for each in groups]

    assert run_ranks(8, one_rank)[6] == (1, 2, [[4, 5, 6, 7], [4, 6], [6, 7]])
