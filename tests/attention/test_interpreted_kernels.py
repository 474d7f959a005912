"""Our calls of flash-linear-attention's real kernels, which Triton's interpreter runs on the CPU.

They run in float16, as the interpreter multiplies bfloat16 wrongly.
"""

import multiprocessing
from importlib.util import find_spec

import pytest
import torch

from llamafactory_sp.attention.kernels.interface import HeadSpec
from llamafactory_sp.attention.recurrent import selection
from llamafactory_sp.attention.recurrent.convolution import fla_convolution
from llamafactory_sp.attention.recurrent.delta_rule import fla_delta_rule
from llamafactory_sp.attention.recurrent.mamba2 import fla_mamba2
from llamafactory_sp.attention.recurrent.selection import Mixing, RecurrentSpec, choose_recurrent_kernels
from llamafactory_sp.attention.recurrent.shard import RecurrentKernels
from llamafactory_sp.distributed.world import World
from tests.support.attention import make_plan, relative_errors
from tests.support.recurrent import Problem
from tests.support.traced.private_triton import start_interpreter

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.skipif(not find_spec("triton"), reason="this build of torch has no Triton"),
]
FLA = RecurrentKernels(fla_convolution, fla_delta_rule, fla_mamba2)
TOLERANCE = 2 * torch.finfo(torch.float16).eps
# With three ranks, the first sample's chunks cross a tile's edge, and the others' are shorter than the convolution.
LENGTHS = [400, 1, 9]
PLANS = {"split and whole": (2, False), "all split": (3, True)}


@pytest.fixture(scope="module")
def interpreted():
    """Calls a function in a process that interprets. Triton decides that as a kernel is defined, so it is a new one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        patch.setenv("FLA_CACHE_RESULTS", "0")  # or the untuned choices would be saved
        pool = multiprocessing.get_context("spawn").Pool(1, start_interpreter)
    with pool:
        yield lambda function, *args: pool.apply_async(function, args).get(timeout=280)


def errors_in_shards(kind, size, split_all):
    heads = 40 if kind == "convolution" else 2
    problem = Problem(kind, LENGTHS, heads=heads, groups=1, key_width=32, value_width=16)
    plan = make_plan(LENGTHS, size, split_all)
    results = problem.in_threads(plan, FLA, torch.float16)
    return relative_errors(results, problem.in_threads(plan)), relative_errors(results, problem.textbook())


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("kind", ["convolution", "delta rule", "mamba2"])
def test_outputs_and_gradients_agree_with_plain_torch_and_the_textbook(interpreted, kind, plan):
    against_plain_torch, against_textbook = interpreted(errors_in_shards, kind, *PLANS[plan])
    assert max(against_plain_torch) < TOLERANCE
    assert max(against_textbook) < TOLERANCE


class OnACard(HeadSpec):
    capability = (9, 0)


def kernels_chosen(rule):
    selection._CHECKED_LENGTHS = (150, 1, 77)
    heads = OnACard(torch.device("cpu"), torch.float16, 4, 2, 8)
    return choose_recurrent_kernels(RecurrentSpec(4, rule, 2, 1, 32, 32), heads, World())


@pytest.mark.parametrize(("rule", "field"), [(Mixing.DELTA_RULE, "delta_rule"), (Mixing.MAMBA2, "mamba2")])
def test_the_real_kernels_pass_the_self_check(interpreted, rule, field):
    kernels = interpreted(kernels_chosen, rule)
    assert kernels.convolution is FLA.convolution
    assert getattr(kernels, field) is getattr(FLA, field)
