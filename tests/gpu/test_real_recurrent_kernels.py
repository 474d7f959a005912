"""flash-linear-attention and mamba-ssm themselves. One GPU plays every rank of a group."""

from importlib.util import find_spec

import pytest
import torch

from llamafactory_sp.attention.kernels.interface import HeadSpec
from llamafactory_sp.attention.recurrent import selection
from llamafactory_sp.attention.recurrent.convolution import fla_convolution
from llamafactory_sp.attention.recurrent.delta_rule import fla_delta_rule, fla_kimi_delta_rule
from llamafactory_sp.attention.recurrent.mamba2 import fla_mamba2, mamba_ssm_mamba2
from llamafactory_sp.attention.recurrent.selection import Mixing, RecurrentSpec, choose_recurrent_kernels
from llamafactory_sp.distributed.world import World
from tests.support.attention import make_plan, relative_errors
from tests.support.recurrent import Problem

pytestmark = [
    pytest.mark.on_gpus_too,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU; run `make test-gpu` on one"),
]
WORLD = World(uses_gpu=True)
LENGTHS = [1100, 1, 333, 40, 7, 90, 70, 2, 30, 65]
PARENTS = [None] * 6 + [5, 5, 6, 6]


@pytest.mark.parametrize(("size", "split_all"), [(1, False), (2, False), (5, True)])
@pytest.mark.parametrize(
    ("kind", "rule", "module", "kernel"),
    [
        ("convolution", None, "fla", fla_convolution),
        ("delta rule", Mixing.DELTA_RULE, "fla", fla_delta_rule),
        ("kimi delta rule", Mixing.KIMI_DELTA_RULE, "fla", fla_kimi_delta_rule),
        ("mamba2", Mixing.MAMBA2, "fla", fla_mamba2),
        ("mamba2", Mixing.MAMBA2, "mamba_ssm", mamba_ssm_mamba2),
    ],
)
def test_the_libraries_pass_the_self_check_and_are_right_in_shards(
    monkeypatch, kind, rule, module, kernel, size, split_all
):
    if not find_spec(module):
        pytest.skip(f"{module} is not installed")
    if kernel is fla_mamba2:
        monkeypatch.setitem(selection._FASTEST_FIRST, rule, {kernel: selection._FLA})
    spec, heads = RecurrentSpec(4, rule, 16, 2, 64, 64), HeadSpec(WORLD.device, torch.bfloat16, 32, 8, 128)
    kernels = choose_recurrent_kernels(spec, heads, WORLD)
    assert kernel in kernels
    problem = Problem(kind, LENGTHS, *spec[2:], parents=PARENTS)
    results = problem.in_threads(make_plan(LENGTHS, size, split_all, PARENTS), kernels, heads.dtype, WORLD.device)
    assert max(relative_errors(results, problem.textbook())) < 2 * torch.finfo(heads.dtype).eps
