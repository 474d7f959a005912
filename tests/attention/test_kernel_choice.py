"""Which kernels a run gets, and which blocks each of them gets."""

import random
import sys

import pytest
import torch

from llamafactory_sp.attention.calls import MAX_COPIED_TOKENS
from llamafactory_sp.attention.kernels.cpu import CpuFlashKernel
from llamafactory_sp.attention.kernels.cudnn import CudnnKernel
from llamafactory_sp.attention.kernels.efficient import EfficientKernel
from llamafactory_sp.attention.kernels.flash import TorchFlashKernel
from llamafactory_sp.attention.kernels.interface import HeadSpec
from llamafactory_sp.attention.kernels.selection import BY_OPTION, PLAIN, choose_kernels
from llamafactory_sp.attention.kernels.softcap import SoftcapKernel
from llamafactory_sp.attention.schedule import Schedule
from llamafactory_sp.distributed.world import World
from llamafactory_sp.sharding.blocks import Block
from llamafactory_sp.sharding.mask import Mask
from tests.support import kernel_doubles
from tests.support.attention import make_plan, random_problem, ring_in_process, textbook, trajectory
from tests.support.kernel_doubles import A100, B200, H100, PACKAGES
from tests.support.ranks import join_cpu_world, run_ranks, this_rank

CPU = torch.device("cpu")
SMALL = HeadSpec(CPU, torch.bfloat16, 2, 1, 8)
QWEN3_8B = HeadSpec(CPU, torch.bfloat16, 32, 8, 128)
TORCH = TorchFlashKernel()
OTHERS = {"torch": TORCH, "efficient": EfficientKernel(), "triton": SoftcapKernel(), "plain": PLAIN}
NAMES = {kernel.name: option for option, kernel in (BY_OPTION | OTHERS).items()}
ON_AN_H100 = BY_OPTION["cudnn"], TORCH


@pytest.fixture
def chosen(card, monkeypatch):
    monkeypatch.setattr(CpuFlashKernel, "fits", lambda *_: False)
    return lambda preference="auto", heads=SMALL, world=None: " ".join(
        NAMES[kernel.name] for kernel in choose_kernels(preference, heads, world or World())
    )


@pytest.mark.parametrize(
    ("capability", "installed", "preference", "changes", "expected"),
    [
        (H100, (), "auto", {}, "cudnn torch"),
        (H100, PACKAGES, "auto", {}, "fa3"),
        (H100, ["flash-attn"], "auto", {}, "cudnn fa2"),
        (H100, ["flash-attn-4"], "auto", {}, "cudnn fa4"),
        (B200, PACKAGES, "auto", {}, "cudnn fa4"),
        (B200, PACKAGES, "auto", {"head_dim": 192}, "fa2"),
        (B200, PACKAGES, "auto", {"head_dim": 192, "other_value_dim": 128}, "cudnn fa4"),
        (A100, PACKAGES, "auto", {}, "fa2"),
        (A100, (), "auto", {}, "torch"),
        ((12, 0), ["flash-attn-4"], "auto", {}, "torch"),
        *((H100, PACKAGES, name, {}, name) for name in ("fa2", "fa3", "fa4")),
        (H100, PACKAGES, "cudnn", {}, "cudnn fa3"),
        (H100, PACKAGES, "sdpa", {}, "cudnn torch"),
        (H100, PACKAGES, "disabled", {}, "plain"),
        (H100, ["flash-attn"], "auto", {"has_softcap": True}, "fa2"),
        (H100, (), "auto", {"has_softcap": True}, "triton"),
        (H100, (), "auto", {"has_softcap": True, "dtype": torch.float32}, "plain"),
        (H100, PACKAGES, "auto", {"dtype": torch.float32}, "efficient"),
        (H100, PACKAGES, "auto", {"head_dim": 100}, "plain"),
        (H100, PACKAGES, "auto", {"head_dim": 512}, "efficient"),
        ((7, 5), PACKAGES, "auto", {"dtype": torch.float16}, "efficient"),
        ((7, 5), PACKAGES, "auto", {}, "plain"),
    ],
)
def test_the_fastest_kernels_that_fit(card, chosen, caplog, capability, installed, preference, changes, expected):
    card(capability, *installed)
    assert chosen(preference, SMALL._replace(**changes)) == expected
    assert not caplog.messages


@pytest.mark.parametrize(
    ("preference", "cause"), [("fa3", "FlashAttention 3 is not installed"), ("cudnn", "cuDNN does not fit")]
)
def test_a_preference_that_cannot_be_met_is_pointed_out(card, chosen, caplog, preference, cause):
    card(A100)
    assert chosen(preference) == "torch"
    (warning,) = caplog.messages
    assert f"flash_attn={preference} is ignored, as {cause}" in warning


def test_cudnn_is_left_out_if_torch_refuses_it(card, chosen, monkeypatch):
    card(H100)
    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda call: False)
    assert chosen() == "torch"


@pytest.mark.parametrize("version", [lambda: 91500, lambda: 1 / 0], ids=["old", "too old for torch to name"])
def test_an_old_cudnn_is_dropped_with_a_warning(card, chosen, monkeypatch, caplog, version):
    card(H100)
    monkeypatch.setattr(torch.backends.cudnn, "version", version)
    assert chosen() == "torch"
    assert "without cuDNN" in caplog.text


def spoil(monkeypatch, name, change):
    sound = getattr(kernel_doubles, name)
    monkeypatch.setattr(kernel_doubles, name, lambda *args, **named: change(sound, args, named))


@pytest.mark.parametrize(
    ("function", "change", "cause"),
    [
        ("_flash_attn_fwd", lambda *_: 1 / 0, "division by zero"),
        ("_flash_attn_fwd", lambda call, args, named: call(*args, **named | {"window_size_left": None}), "differs"),
        ("_flash_attn_bwd", lambda call, args, named: [grad * 0.9 for grad in call(*args, **named)], "differs"),
        ("_flash_attn_bwd", lambda call, args, named: [grad * torch.nan for grad in call(*args, **named)], "nan"),
    ],
    ids=["it raises", "it ignores the window", "its gradients are off", "its gradients are not numbers"],
)
def test_a_kernel_that_fails_on_one_rank_is_dropped_on_all(card, chosen, monkeypatch, caplog, function, change, cause):
    card(B200, *PACKAGES)

    def one_rank():
        if this_rank() == 1:
            spoil(monkeypatch, function, change)
        return chosen(world=join_cpu_world()), caplog.messages

    for kernels, (warning,) in run_ranks(2, one_rank):
        assert kernels == "cudnn fa2"
        assert "without FlashAttention 4, which failed the self-check on rank 1" in warning
        assert cause in warning


def test_a_package_that_does_not_import_is_dropped_with_its_error(card, chosen, monkeypatch, caplog):
    card(A100, "flash-attn")
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", None)
    assert chosen() == "torch"
    assert "flash_attn.flash_attn_interface" in caplog.text


def test_the_self_check_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    choose_kernels("auto", SMALL, World())
    assert torch.equal(before, torch.get_rng_state())


def calls_of(lengths, size=1, rank=0, kernels=ON_AN_H100, window=None, parents=()):
    made = Schedule(make_plan(lengths, size, size > 1, parents), rank, QWEN3_8B, kernels, Mask(window))
    return [*made.diagonal, *made.local, *(call for calls in made.remote for call in calls)]


def shape_of(blocks):
    return blocks.queries.bounds[-1], blocks.keys.bounds[-1], blocks.causal


def area_of(blocks):
    return sum(
        (rows.stop - rows.start) * (columns.stop - columns.start) / (1 + blocks.causal)
        for rows, columns in blocks.slices()
    )


@pytest.mark.parametrize("size", [1, 4])
def test_ever_changing_lengths_build_few_cudnn_plans_and_leave_it_most_of_the_work(monkeypatch, size):
    monkeypatch.setattr(CudnnKernel, "area_worth_a_plan", 0)  # as late in a run
    draws, shapes, areas = random.Random(0), set(), dict.fromkeys(ON_AN_H100, 0)
    for _ in range(1000):
        for kernel, blocks in calls_of([size * draws.randrange(8192, 32768)], size, draws.randrange(size)):
            areas[kernel] += area_of(blocks)
            shapes |= {shape_of(blocks)} if kernel is not TORCH else set()
    assert len(shapes) <= (2 * 16 + 1) * (1 if size == 1 else 3)  # two doublings; a ring adds two shapes of block
    assert areas[TORCH] < 0.05 * sum(areas.values())


@pytest.mark.parametrize(("length", "first_use"), [(32_000, 1), (8000, 1), (4100, 2), (2100, 8), (2000, None)])
def test_a_shape_gets_a_plan_once_it_has_come_up_often_enough(length, first_use):
    kernels = CudnnKernel(), TORCH
    uses = (step for step in range(1, 200) if calls_of([length], kernels=kernels)[0].kernel is not TORCH)
    assert next(uses, None) == first_use


@pytest.mark.parametrize("rank", [0, 3, 7])
def test_the_first_long_sample_of_a_run_goes_to_cudnn_in_every_ring_step(rank):
    cudnn = CudnnKernel()
    assert [kernel for kernel, _ in calls_of([131_072], 8, rank, [cudnn, TORCH])] == [cudnn] * 8


def test_a_block_counts_for_a_plan_once_for_each_ring_step_that_runs_it():
    cudnn = CudnnKernel()  # one block of 2,048 x 4,096 is half of what repays a plan
    assert [kernel for kernel, _ in calls_of([32_768], 8, 0, [cudnn, TORCH])] == [TORCH, *[cudnn] * 7]


def test_a_trees_irregular_shape_gets_a_plan_only_once_it_has_repaid_one():
    cudnn = CudnnKernel()
    answer_against_history = Block(range(4096), range(20_480), causal=False)
    assert [cudnn.corner_of(answer_against_history) for _ in range(4)] == [None, None, None, (4096, 20_480)]


def test_the_efficient_kernels_workspace_stays_within_twice_its_tokens():
    calls = calls_of([3000, *[50] * 40, 1000, 900], kernels=[EfficientKernel()])
    assert all(len(blocks) * blocks.queries.max_seqlen <= 2 * blocks.queries.bounds[-1] for _, blocks in calls)


def test_long_blocks_are_never_copied_to_share_a_call():
    calls = calls_of([50_000, *[50] * 40, 60_000, *[50] * 40, 9000], kernels=[TORCH])
    assert all(isinstance(blocks.queries.index, slice) for _, blocks in calls if blocks.queries.max_seqlen > 50)


@pytest.mark.parametrize("place", [0, 500, 1000])
def test_one_long_block_shares_no_call_with_a_thousand_short_ones(place):
    lengths = [50] * 1000
    lengths.insert(place, 100_000)
    calls = calls_of(lengths, kernels=[TORCH])
    assert len(calls) <= 3
    assert [len(blocks.queries.bounds) < 20 for _, blocks in calls if blocks.queries.max_seqlen > 50] == [True]


def test_no_call_has_more_blocks_than_a_grid_holds():
    made = Schedule(make_plan([1] * 66_000, 1), 0, SMALL, [TORCH])
    assert [len(blocks.queries.bounds) - 1 for _, blocks in made.diagonal] == [65_535, 465]


@pytest.mark.parametrize("window", [None, 4096])
@pytest.mark.parametrize("lengths", [[2**19], [2**20 + 5], [300_000, 300_000]], ids=str)
def test_no_call_outgrows_32_bit_offsets(lengths, window):
    for _, blocks in calls_of(lengths, window=window):
        added = 128 * (len(blocks.queries.bounds) - 1)
        assert (max(shape_of(blocks)[:2]) + added) * 32 * 128 < 2**31


@pytest.mark.parametrize("kernel", [CpuFlashKernel(), PLAIN], ids=["without a window", "with its own"])
@pytest.mark.parametrize("window", [None, 5, 70])
def test_blocks_that_are_cut_to_fit_give_the_textbook_result(monkeypatch, kernel, window):
    monkeypatch.setattr("llamafactory_sp.attention.calls.MAX_ELEMENTS", (128 + 20) * 4 * 64)
    lengths, parents = [75, 30, 45, 9, 64], [None, 0, 0, 1, None]
    problem = random_problem(lengths)
    results = ring_in_process(problem, make_plan(lengths, 2, parents=parents), kernel, window=window)
    torch.testing.assert_close(results, textbook(problem, lengths, window, parents), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("window", [None, 128])
@pytest.mark.parametrize("size", [1, 8, 64])
def test_the_calls_for_a_trajectory_grow_with_the_ring_steps_and_not_with_its_turns_squared(size, window):
    for turns in (25, 200):
        lengths, parents = trajectory(turns)
        calls = calls_of(lengths, size, size // 2, [TORCH], window, parents)
        assert len(calls) <= 3 * size + 10 + 2 * sum(lengths) / size / MAX_COPIED_TOKENS


def test_a_kernel_with_a_window_of_its_own_takes_a_pack_in_one_call():
    ((kernel, blocks),) = calls_of([30_000, 100, 9000], window=4096)
    assert (kernel, blocks.window) == (TORCH, 4096)
