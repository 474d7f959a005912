import pytest
import torch
from torch.utils.checkpoint import checkpoint

from llamafactory_sp.attention.kernels.cpu import CpuFlashKernel
from llamafactory_sp.attention.micro_batch import AttentionSettings, MicroBatchAttention
from llamafactory_sp.sharding.world import Group
from tests.support.attention import SCALE, make_plan, random_problem, textbook

LENGTHS = [20, 11]


@pytest.fixture
def kernel_inputs(monkeypatch):
    calls, forward = [], CpuFlashKernel.forward
    monkeypatch.setattr(CpuFlashKernel, "forward", lambda self, *args: calls.append(args[0]) or forward(self, *args))
    return calls


def make_attention(keep=False):
    return MicroBatchAttention(make_plan(LENGTHS, 1), Group(), AttentionSettings(keep_results=keep))


@pytest.mark.parametrize(("keep", "calls"), [(True, 1), (False, 2)])
def test_kept_results_spare_the_recomputation(kernel_inputs, keep, calls):
    problem, attention = random_problem(LENGTHS), make_attention(keep)
    inputs = [tensor.clone().requires_grad_() for tensor in problem[:3]]
    output = checkpoint(attention, "layer", *inputs, SCALE, use_reentrant=False)
    attention.finish_forward()
    gradients = torch.autograd.grad(output, inputs, problem.grad_output)
    torch.testing.assert_close([output, *gradients], textbook(problem, LENGTHS))
    assert len(kernel_inputs) == calls


def test_a_layer_that_attends_twice_does_not_mix_up_its_results():
    def gradient(keep):
        problem, attention = random_problem(LENGTHS), make_attention(keep)
        hidden = query = problem.query.requires_grad_()
        for _ in range(2):
            hidden = checkpoint(attention, "shared", hidden, problem.key, problem.value, SCALE, use_reentrant=False)
        attention.finish_forward()
        return torch.autograd.grad(hidden, query, problem.grad_output)

    torch.testing.assert_close(gradient(keep=True), gradient(keep=False))


def test_autocast_reaches_the_kernel_as_one_16_bit_type(kernel_inputs):
    query, key, value, _ = random_problem(LENGTHS).to(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        make_attention()("layer", query, key, value.bfloat16(), SCALE)
    assert [tensor.dtype for tensor in kernel_inputs[0]] == [torch.bfloat16] * 3
