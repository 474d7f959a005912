"""flash-linear-attention and mamba-ssm themselves. One GPU plays every rank of a group."""

from importlib.util import find_spec

import pytest
import torch

from llamafactory_sp.attention.kernels.interface import HeadSpec
from llamafactory_sp.attention.recurrent.selection import Mixing, RecurrentSpec, choose_recurrent_kernels
from llamafactory_sp.distributed.world import World
from tests.support.attention import make_plan, relative_errors
from tests.support.recurrent import PLAIN, Problem

pytestmark = [
    pytest.mark.on_gpus_too,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU; run `make test-gpu` on one"),
]
WORLD = World(uses_gpu=True)
LENGTHS = [1100, 1, 333, 40, 7]


@pytest.mark.parametrize(("size", "split_all"), [(1, False), (2, False), (5, True)])
@pytest.mark.parametrize(
    ("kind", "rule", "module"),
    [("convolution", None, "fla"), ("delta rule", Mixing.DELTA_RULE, "fla"), ("mamba2", Mixing.MAMBA2, "mamba_ssm")],
)
def test_the_libraries_pass_the_self_check_and_are_right_in_shards(kind, rule, module, size, split_all):
    if not find_spec(module):
        pytest.skip(f"{module} is not installed")
    spec, heads = RecurrentSpec(4, rule, 16, 2, 64, 64), HeadSpec(WORLD.device, torch.bfloat16, 32, 8, 128)
    kernels, field = choose_recurrent_kernels(spec, heads, WORLD), kind.replace(" ", "_")
    assert getattr(kernels, field) is not getattr(PLAIN, field)
    problem = Problem(kind, LENGTHS, *spec[2:])
    results = problem.in_threads(make_plan(LENGTHS, size, split_all), kernels, heads.dtype, WORLD.device)
    assert max(relative_errors(results, problem.textbook())) < 2 * torch.finfo(heads.dtype).eps
