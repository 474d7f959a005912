"""The CUDA kernels' callers and the ring-flash-attn engine, with doubles in place of the kernels themselves."""

import pytest
import torch

from llamafactory_sp.attention.kernels.cpu import CpuFlashKernel
from llamafactory_sp.attention.kernels.efficient import EfficientKernel
from llamafactory_sp.attention.kernels.flash import TorchFlashKernel
from llamafactory_sp.attention.kernels.interface import HeadSpec
from llamafactory_sp.attention.kernels.selection import BY_OPTION
from llamafactory_sp.attention.kernels.softcap import SoftcapKernel
from llamafactory_sp.attention.library_ring import LibraryRing, load_zigzag_module
from llamafactory_sp.attention.micro_batch import AttentionSettings, MicroBatchAttention
from llamafactory_sp.attention.ring import NativeRing
from llamafactory_sp.attention.schedule import Schedule
from llamafactory_sp.sharding.mask import CAUSAL
from llamafactory_sp.sharding.nesting import GroupPlan
from tests.support import kernel_doubles
from tests.support.attention import (
    SCALE,
    heads_of,
    make_plan,
    random_problem,
    relative_errors,
    ring_in_process,
    run_engine,
    shard_of,
    textbook,
    unshard,
)
from tests.support.ranks import run_group

LENGTHS = [277, 1, 61, 7, 9, 8]
KERNELS = BY_OPTION | {"torch": TorchFlashKernel(), "efficient": EfficientKernel(), "triton": SoftcapKernel()}
IN_EACH_TYPE = pytest.mark.parametrize(  # the log-sum-exp is float32
    ("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.bfloat16, 1e-2)]
)


@pytest.fixture(autouse=True)
def _on_an_h100(card):
    card(kernel_doubles.H100, *kernel_doubles.PACKAGES)


@IN_EACH_TYPE
@pytest.mark.parametrize(("size", "split_all"), [(1, False), (2, False), (4, True)])
@pytest.mark.parametrize("names", ["fa2", "fa3", "fa4", "torch", "cudnn torch", "efficient"])
def test_each_kernel_under_the_ring(names, size, split_all, dtype, tolerance):
    problem, plan = random_problem(LENGTHS).to(dtype), make_plan(LENGTHS, size, split_all)
    results = ring_in_process(problem, plan, *map(KERNELS.get, names.split()))
    assert max(relative_errors(results, textbook(problem, LENGTHS))) < tolerance
    assert {name for name, _ in kernel_doubles.calls} == set(names.split())


@pytest.mark.parametrize(
    ("names", "given", "computed"),
    [
        ("cudnn torch", (192, 128), {("cudnn", 192, 128), ("torch", 192, 192)}),
        ("fa2", (192, 128), {("fa2", 192, 192)}),
        ("fa3", (192, 128), {("fa3", 192, 128)}),
        ("fa4", (192, 128), {("fa4", 192, 128)}),
        ("fa3", (8, 16), {("fa3", 16, 16)}),
        ("efficient", (512, 256), {("efficient", 512, 256)}),
    ],
)
def test_values_are_padded_only_for_a_kernel_that_needs_it(names, given, computed):
    lengths = [150, 1, 9]
    problem = random_problem(lengths, 2, 1, *given)
    results = ring_in_process(problem, make_plan(lengths, 2), *map(KERNELS.get, names.split()))
    assert max(relative_errors(results, textbook(problem, lengths))) < 1e-5
    assert kernel_doubles.widths == computed


@pytest.mark.parametrize("window", [None, 1, 16, 100])
@pytest.mark.parametrize(
    ("names", "softcap"),
    [("fa2", 0.7), ("fa3", 0.7), ("fa4", 0.7), ("triton", 0.7), ("torch", None), ("cudnn torch", None)],
)
def test_the_kernels_own_window_and_softcap_with_trees(names, softcap, window):
    lengths, parents = [120, 50, 33, 70, 20, 1, 40, 3, 2, 2], [None, 0, 0, 1, 1, 1, None, None, 7, 7]
    problem = random_problem(lengths)
    plan, kernels = make_plan(lengths, 3, parents=parents), map(KERNELS.get, names.split())
    results = ring_in_process(problem, plan, *kernels, window=window, softcap=softcap)
    torch.testing.assert_close(results, textbook(problem, lengths, window, parents, softcap), rtol=1e-5, atol=1e-5)
    assert (names.split()[-1], window - 1) in kernel_doubles.calls if window else kernel_doubles.calls


@pytest.mark.parametrize("size", [2, 3])
def test_our_ring_agrees_with_ring_flash_attn_over_gloo(size):
    problem, plan = random_problem(LENGTHS), make_plan(LENGTHS, size, split_all=True)

    def one_rank(group):
        shard = shard_of(problem, plan, group.rank)
        transport = group.peers(group.ranks)
        ours = run_engine(
            NativeRing(Schedule(plan, group.rank, heads_of(problem), [CpuFlashKernel()]), transport), shard
        )
        inputs = [tensor.clone().requires_grad_() for tensor in shard[:3]]
        offsets = torch.tensor([0, *(rows.stop for rows in plan.split_ranges)], dtype=torch.int32)
        output = load_zigzag_module().zigzag_ring_flash_attn_varlen_func(
            *inputs, offsets, int(offsets.diff().max()), softmax_scale=SCALE, causal=True, group=group.process_group
        )
        return ours, [output.detach(), *torch.autograd.grad(output, inputs, shard.grad_output)]

    for ours, theirs in run_group(size, one_rank):
        assert max(relative_errors(ours, theirs)) < 1e-6  # the library accumulates in float32


@pytest.mark.parametrize("lengths", [LENGTHS, [50]])
@IN_EACH_TYPE
def test_ring_flash_attn_as_the_engine(monkeypatch, dtype, tolerance, lengths):
    monkeypatch.setattr(HeadSpec, "suit_tensor_cores", True)
    settings = AttentionSettings(kernels=(KERNELS["fa2"],), uses_library_ring=True)
    problem, plan = random_problem(lengths).to(dtype), make_plan(lengths, 3)

    def one_rank(group):
        engine = MicroBatchAttention(GroupPlan.of(plan), group, settings)._backend(heads_of(problem), CAUSAL)
        assert isinstance(getattr(engine, "backends", [engine])[0], LibraryRing)
        return run_engine(engine, shard_of(problem, plan, group.rank))

    results = unshard(run_group(3, one_rank), plan)
    assert max(relative_errors(results, textbook(problem, lengths))) < tolerance
