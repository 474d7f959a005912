import pytest
import torch
from torch.utils.checkpoint import checkpoint

from llamafactory_sp.attention.kernels.cpu import CpuFlashKernel
from llamafactory_sp.attention.kernels.interface import Qkv, Softmax
from llamafactory_sp.attention.micro_batch import AttentionSettings, MicroBatchAttention
from llamafactory_sp.distributed.mesh import CpGroup
from llamafactory_sp.sharding.mask import Mask
from llamafactory_sp.sharding.nesting import GroupPlan
from tests.support.attention import (
    SCALE,
    SOFTMAX,
    make_plan,
    random_images,
    random_problem,
    shard_of,
    textbook,
    unshard,
)
from tests.support.ranks import run_group
from tests.support.sweep import swept

LENGTHS = [20, 11]


@pytest.fixture
def kernel_inputs(monkeypatch):
    calls, forward = [], CpuFlashKernel.forward
    monkeypatch.setattr(CpuFlashKernel, "forward", lambda self, *args: calls.append(args[0]) or forward(self, *args))
    return calls


def make_attention(keep=False):
    attention = MicroBatchAttention(GroupPlan.of(make_plan(LENGTHS, 1)), CpGroup(), AttentionSettings())
    attention.stash = (lambda tensor: lambda: tensor) if keep else None
    return attention


@pytest.mark.parametrize(("keep", "calls"), [(True, 1), (False, 2)])
def test_kept_results_spare_the_recomputation(kernel_inputs, keep, calls):
    problem, attention = random_problem(LENGTHS), make_attention(keep)
    inputs = [tensor.clone().requires_grad_() for tensor in problem[:3]]
    output = checkpoint(attention, "layer", Qkv(*inputs), SOFTMAX, use_reentrant=False)
    attention.finish_forward()
    gradients = torch.autograd.grad(output, inputs, problem.grad_output)
    torch.testing.assert_close([output, *gradients], textbook(problem, LENGTHS))
    assert len(kernel_inputs) == calls


def test_a_layer_that_attends_twice_does_not_mix_up_its_results():
    def gradient(keep):
        problem, attention = random_problem(LENGTHS), make_attention(keep)
        hidden = query = problem.query.requires_grad_()
        for _ in range(2):
            hidden = checkpoint(
                attention, "shared", Qkv(hidden, problem.key, problem.value), SOFTMAX, use_reentrant=False
            )
        attention.finish_forward()
        return torch.autograd.grad(hidden, query, problem.grad_output)

    torch.testing.assert_close(gradient(keep=True), gradient(keep=False))


def test_autocast_reaches_the_kernel_as_one_16_bit_type(kernel_inputs):
    query, key, value, _ = random_problem(LENGTHS).to(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        make_attention()("layer", Qkv(query, key, value.bfloat16()), SOFTMAX)
    assert [tensor.dtype for tensor in kernel_inputs[0]] == [torch.bfloat16] * 3


@pytest.mark.parametrize(("size", "ulysses_size"), [(3, 1), (2, 2), (3, 3), (4, 4), (4, 2), (6, 3)])
def test_every_mode_matches_the_textbook_at_any_head_count(size, ulysses_size):
    """With a window, trees, sinks, softcap and narrow values, and also with none of them."""
    lengths, parents = [99, 20, 1, 33, 3, 2, 2, 9, 31, 64, 8], [None, 0, 1, 1, None, 4, 4, 0, 0, None, None]
    cases = [(heads, rich) for heads in [(7, 1), (14, 2), (9, 3), (2, 2)] for rich in (False, True)]

    def set_up(heads, rich):
        problem = random_problem(lengths, *heads)
        if not rich:
            return problem, {"window": None, "sinks": None, "softcap": None, "parents": ()}
        narrow = problem._replace(value=problem.value[..., :4], grad_output=problem.grad_output[..., :4])
        return narrow, {
            "window": 20,
            "sinks": torch.linspace(-1, 3, heads[0]).double(),
            "softcap": 2.0,
            "parents": parents,
        }

    def one_case(group, problem, pattern):
        plan = make_plan(lengths, size, parents=pattern["parents"])
        shard = shard_of(problem, plan, group.rank)
        inputs = [tensor.requires_grad_() for tensor in (*shard[:3], pattern["sinks"]) if tensor is not None]
        softmax = Softmax(SCALE, pattern["softcap"])
        output = MicroBatchAttention(GroupPlan.of(plan), group, AttentionSettings())(
            "layer", Qkv(*inputs[:3]), softmax, Mask(pattern["window"]), pattern["sinks"]
        )
        return [output.detach(), *torch.autograd.grad(output, inputs, shard.grad_output)]

    by_rank = run_group(
        size, lambda group: [one_case(group, *set_up(*case)) for case in cases], ulysses_size=ulysses_size
    )
    for case, results in zip(cases, zip(*by_rank, strict=True), strict=True):
        problem, pattern = set_up(*case)
        ours = unshard([result[:4] for result in results], make_plan(lengths, size, parents=pattern["parents"]))
        ours += [sum(result[4] for result in results)] if case[1] else []
        torch.testing.assert_close(ours, textbook(problem, lengths, **pattern), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(("size", "ulysses_size"), [swept(3, 1), swept(3, 3), (4, 2)])
def test_every_mode_attends_both_ways_in_images_that_cross_the_edges_of_shards(size, ulysses_size):
    lengths, parents = [99, 20, 40, 33, 64, 8], [None, 0, 1, 1, None, None]
    (images, is_image), problem = random_images(lengths), random_problem(lengths)
    plan = make_plan(lengths, size, parents=parents).with_images(is_image)
    masks = [Mask(window, None, True, spares) for window, spares in ((None, False), (5, False), (5, True))]
    assert plan.longest_image > max(map(len, plan.split_ranges)) / 2

    def one_mask(group, mask):
        shard = shard_of(problem, plan, group.rank)
        inputs = [tensor.requires_grad_() for tensor in shard[:3]]
        output = MicroBatchAttention(GroupPlan.of(plan), group, AttentionSettings())(
            "layer", Qkv(*inputs), SOFTMAX, mask
        )
        return [output.detach(), *torch.autograd.grad(output, inputs, shard.grad_output)]

    by_rank = run_group(size, lambda group: [one_mask(group, mask) for mask in masks], ulysses_size=ulysses_size)
    for mask, results in zip(masks, zip(*by_rank, strict=True), strict=True):
        spared = images * mask.window_spares_images
        expected = textbook(problem, lengths, mask.window, parents, images=images, spared=spared)
        torch.testing.assert_close(unshard(results, plan), expected, rtol=1e-10, atol=1e-10)
