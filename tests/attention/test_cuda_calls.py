"""The CUDA kernels' callers and the ring-flash-attn engine, with a double in place of the kernels themselves."""

import pytest
import torch

from llamafactory_sp.attention.kernels.cpu import CpuFlashKernel
from llamafactory_sp.attention.kernels.cuda import FlashAttnKernel, TorchFlashKernel
from llamafactory_sp.attention.kernels.selection import select_kernel
from llamafactory_sp.attention.library_ring import LibraryRing, load_zigzag_module
from llamafactory_sp.attention.micro_batch import _build_engine
from llamafactory_sp.attention.ring import NativeRing
from llamafactory_sp.attention.schedule import Schedule
from llamafactory_sp.attention.transport import DistributedTransport
from tests.support import flash_double
from tests.support.attention import (
    SCALE,
    make_plan,
    random_problem,
    relative_errors,
    ring_in_process,
    run_engine,
    shard_of,
    textbook,
    unshard,
)
from tests.support.ranks import run_group, run_virtual_ranks

LENGTHS = [90, 1, 61, 7, 9, 8]
CPU = torch.device("cpu")


@pytest.fixture
def flash_attn(monkeypatch):
    flash_double.install_flash_attn(monkeypatch)


@pytest.mark.parametrize("split_all", [False, True])
@pytest.mark.parametrize("size", [1, 2, 4])
def test_flash_attn_calls(flash_attn, size, split_all):
    problem = random_problem(LENGTHS)
    results = ring_in_process(problem, make_plan(LENGTHS, size, split_all), FlashAttnKernel())
    assert max(relative_errors(results, textbook(problem, LENGTHS))) < 1e-6  # the log-sum-exp is float32


def test_flash_attn_calls_with_a_window_and_softcap(flash_attn):
    problem = random_problem(LENGTHS)
    results = ring_in_process(problem, make_plan(LENGTHS, 3), FlashAttnKernel(), window=16, softcap=0.7)
    assert max(relative_errors(results, textbook(problem, LENGTHS, 16, softcap=0.7))) < 1e-6


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("size", [1, 2, 4])
def test_torch_flash_calls(size, dtype, tolerance):
    problem, plan = random_problem(LENGTHS).to(dtype), make_plan(LENGTHS, size)

    def one_rank(rank, transport):
        engine = NativeRing(Schedule(plan, rank, CPU), transport, TorchFlashKernel())
        with flash_double.TorchFlashOnCpu():
            return run_engine(engine, shard_of(problem, plan, rank))

    results = unshard(run_virtual_ranks(size, one_rank), plan)
    assert max(relative_errors(results, textbook(problem, LENGTHS))) < tolerance


@pytest.mark.parametrize("size", [2, 3])
def test_our_ring_agrees_with_ring_flash_attn_over_gloo(flash_attn, size):
    problem, plan = random_problem(LENGTHS), make_plan(LENGTHS, size, split_all=True)

    def one_rank(group):
        shard = shard_of(problem, plan, group.rank)
        transport = DistributedTransport(group.process_group)
        ours = run_engine(NativeRing(Schedule(plan, group.rank, CPU), transport, CpuFlashKernel()), shard)
        inputs = [tensor.clone().requires_grad_() for tensor in shard[:3]]
        offsets = torch.tensor([0, *(rows.stop for rows in plan.split_rows)], dtype=torch.int32)
        output = load_zigzag_module().zigzag_ring_flash_attn_varlen_func(
            *inputs, offsets, int(offsets.diff().max()), softmax_scale=SCALE, causal=True, group=group.process_group
        )
        return ours, [output.detach(), *torch.autograd.grad(output, inputs, shard.grad_output)]

    for ours, theirs in run_group(size, one_rank):
        assert max(relative_errors(ours, theirs)) < 1e-6  # the library accumulates in float32


@pytest.mark.parametrize("lengths", [LENGTHS, [50]])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.bfloat16, 1e-2)])
def test_ring_flash_attn_as_the_engine(flash_attn, dtype, tolerance, lengths):
    problem, plan = random_problem(lengths).to(dtype), make_plan(lengths, 3)

    def one_rank(group):
        engine = _build_engine(plan, group, FlashAttnKernel(), CPU, None, use_library=True)
        assert isinstance(getattr(engine, "split", engine), LibraryRing)
        return run_engine(engine, shard_of(problem, plan, group.rank))

    results = unshard(run_group(3, one_rank), plan)
    assert max(relative_errors(results, textbook(problem, lengths))) < tolerance


@pytest.mark.parametrize(
    ("preference", "dtype", "width", "capability", "installed", "expected"),
    [
        ("auto", torch.bfloat16, 128, (9, 0), True, "FlashAttnKernel"),
        ("fa2", torch.float16, 64, (8, 0), False, "TorchFlashKernel"),
        ("sdpa", torch.bfloat16, 128, (9, 0), True, "TorchFlashKernel"),
        ("disabled", torch.bfloat16, 128, (9, 0), True, "TiledKernel"),
        ("auto", torch.float32, 128, (9, 0), True, "TiledKernel"),
        ("auto", torch.bfloat16, 100, (9, 0), True, "TiledKernel"),
        ("auto", torch.float16, 128, (7, 5), True, "TiledKernel"),
    ],
)
def test_kernel_choice_on_cuda(monkeypatch, preference, dtype, width, capability, installed, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    flash_double.install_flash_attn(monkeypatch)
    if not installed:
        monkeypatch.setitem(flash_double.sys.modules, "flash_attn", None)
    assert type(select_kernel.__wrapped__(preference, torch.device("cuda"), dtype, width)).__name__ == expected
