"""Recurrences and convolutions in shards, against each sample on its own, a token at a time in float64."""

from contextlib import nullcontext

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from llamafactory_sp.attention.kernels.interface import HeadSpec
from llamafactory_sp.attention.recurrent import head_slices, mamba2, roles, runs
from llamafactory_sp.attention.recurrent.convolution import fla_convolution
from llamafactory_sp.attention.recurrent.delta_rule import fla_delta_rule, fla_kimi_delta_rule
from llamafactory_sp.attention.recurrent.selection import (
    Mixing,
    RecurrentSpec,
    choose_recurrent_kernels,
    describe_recurrent,
)
from llamafactory_sp.attention.recurrent.shard import RecurrentKernels, ShardRecurrence
from llamafactory_sp.distributed.world import World
from llamafactory_sp.sharding.plan import ShardingPlan
from tests.support import recurrent_doubles
from tests.support.attention import make_plan, random_forest, relative_errors
from tests.support.recurrent import PLAIN, Problem
from tests.support.sweep import swept

LIBRARIES = RecurrentKernels(fla_convolution, fla_delta_rule, mamba2.mamba_ssm_mamba2)
FLA_ALONE = LIBRARIES._replace(mamba2=mamba2.fla_mamba2)
KIMI = "kimi delta rule"
RULES = ["delta rule", KIMI, "mamba2"]
each_kind = pytest.mark.parametrize("kind", ["convolution", *RULES])
LENGTHS = [45, 1, 7, 2, 12]


@pytest.fixture
def _small_tiles(monkeypatch):
    monkeypatch.setattr(runs, "TILE_TOKENS", 4)


@pytest.fixture
def installed(monkeypatch):
    return lambda *packages: recurrent_doubles.install(monkeypatch, *packages or recurrent_doubles.PACKAGES)


def kernels_for(kind, kernels=LIBRARIES):
    return kernels._replace(delta_rule=fla_kimi_delta_rule) if kind == KIMI and kernels != PLAIN else kernels


def check(problem, size, split_all=False, kernels=PLAIN):
    results = problem.in_threads(make_plan(problem.lengths, size, split_all, problem.parents), kernels)
    torch.testing.assert_close(results, problem.textbook(), rtol=1e-10, atol=1e-10)


@each_kind
@pytest.mark.usefixtures("_small_tiles")
@pytest.mark.parametrize(("size", "split_all"), [(1, False), (2, False), (3, True), (5, False)])
def test_outputs_and_gradients(kind, size, split_all):
    check(Problem(kind, LENGTHS, heads=4, groups=2), size, split_all)


@each_kind
@pytest.mark.usefixtures("_small_tiles")
@pytest.mark.parametrize("seed", [0, 1, 2, *map(swept, range(3, 15))])
def test_random_forests(monkeypatch, kind, seed):
    monkeypatch.setattr(roles, "TILE_TOKENS", 2)
    lengths, parents = random_forest(seed, longest=9)
    size, split_all = [(1, False), (3, False), (2, True), (7, True), (4, False)][seed % 5]
    check(Problem(kind, lengths, heads=4, groups=2, width=6, parents=parents), size, split_all)


MIXED_FOREST = {
    "lengths": [20, 9, 2, 6, 3, 1, 2, 1, 2, 3, 4, 1, 1, 2],
    "parents": [None, 0, 0, None, None, 4, 4, 5, 5, None, None, 10, 10, 10],
}


@each_kind
def test_split_and_whole_trees_beside_samples_without_forks_by_the_libraries(installed, kind):
    installed()
    problem = Problem(kind, **MIXED_FOREST)
    owners = [None, None, 0, 0, 1]  # for each tree
    strands = []
    for strand in make_plan(problem.lengths, 1, parents=problem.parents).strands:
        if not strand.chains[0].depth:
            owner = owners.pop(0)
        strands.append(strand._replace(owner=owner))
    results = problem.in_threads(ShardingPlan(3, tuple(strands)), kernels_for(kind))
    torch.testing.assert_close(results, problem.textbook(), rtol=1e-10, atol=1e-10)


def test_only_runs_between_two_forks_of_a_whole_tree_compute_a_summary():
    calls = []

    def noting(inputs, own_runs, initial):
        calls.append((sorted(own_runs.lengths), inputs.value.shape[2], initial is not None))
        return PLAIN.delta_rule(inputs, own_runs, initial)

    problem = Problem("delta rule", [5, 2, 4, 6, 3, 7], parents=[None, 0, 0, 2, 2, None])
    check(problem, 1, kernels=PLAIN._replace(delta_rule=noting))
    assert calls == [([4], 6, True), ([5], 2, True), ([2, 3, 6], 2, True), ([7], 2, False)]
    assert problem.traffic == [[]]


@each_kind
def test_many_more_ranks_than_heads_with_chunks_of_one_token(kind):
    check(Problem(kind, [23], width=6), 12, split_all=True)


@each_kind
def test_a_rank_with_one_token_of_padding(kind):
    plan = make_plan([9], 3)
    plan = type(plan)(3, (plan.strands[0]._replace(owner=1),))
    problem = Problem(kind, [9])
    torch.testing.assert_close(problem.in_threads(plan), problem.textbook())
    assert problem.traffic == [[], [], []]


@pytest.mark.parametrize("size", [1, 2])
def test_channels_that_forget_at_once_beside_channels_that_last(size):
    """In float32, a key that was divided by its decay would overflow, and a difference of sums would lose digits."""
    problem = Problem(KIMI, [150, 3])
    log_decay = problem.by_token[-1]
    log_decay[:, :, 0] = -200
    log_decay[::7, :, 1] = -1e6
    log_decay[:, :, 2] = -5
    results = problem.in_threads(make_plan(problem.lengths, size), dtype=torch.float32)
    assert max(relative_errors(results, problem.textbook())) < 1e-6


@pytest.mark.parametrize("width", [1, 2])
def test_the_narrowest_convolutions(width):
    check(Problem("convolution", LENGTHS, width=width), 2)


@pytest.mark.sweep
@each_kind
@pytest.mark.parametrize("split_all", [False, True])
@pytest.mark.parametrize("size", [2, 3, 4, 7, 8, 16, 64])
def test_larger_groups_and_packs(kind, size, split_all):
    check(Problem(kind, [700, 1, 129, 64, 3, 65, 2, 128], heads=6, groups=3), size, split_all)


@each_kind
def test_no_bit_of_one_sample_reaches_another(kind):
    problem, plan = Problem(kind, LENGTHS), make_plan(LENGTHS, 2)
    assert {None, 0, 1} == set(plan.owners)
    before = problem.in_threads(plan)
    is_edited = (torch.arange(len(LENGTHS)) % 2 == 0).repeat_interleave(torch.tensor(LENGTHS))
    for tensor in (*problem.by_token, problem.grad_output):
        tensor[is_edited] *= 1.5
    for first, second in list(zip(before, problem.in_threads(plan), strict=True))[: 1 + len(problem.by_token)]:
        assert torch.equal(first[~is_edited], second[~is_edited])
        assert not torch.equal(first[is_edited], second[is_edited])


@each_kind
def test_what_a_rank_receives_grows_with_neither_the_length_nor_the_group(kind):
    def most_received(length, size):
        problem = Problem(kind, [length], heads=8)
        problem.in_threads(make_plan([length], size, split_all=True))
        assert len(set(map(len, problem.traffic))) == 1
        return max(map(sum, problem.traffic))

    assert most_received(64, 4) == most_received(640, 4) == most_received(64, 8)


class _LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.elements = max([self.elements, *(one.numel() for one in tree_leaves(result) if torch.is_tensor(one))])
        return result


@pytest.mark.parametrize("kind", RULES)
def test_plain_torch_keeps_only_its_inputs_and_works_in_linear_memory_at_a_million_tokens(monkeypatch, kind):
    """On the meta device, at the width of Granite 4 Small's and Qwen3-Next's heads."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which that device lacks

    def elements(length):
        problem, kept = Problem(kind, [1], heads=2, key_width=128, value_width=128), []
        inputs = [one.expand(length, *one.shape[1:]) for one in problem.by_token] + problem.weights
        inputs = [torch.empty(one.shape, device="meta", requires_grad=True) for one in inputs]
        recurrence = ShardRecurrence(make_plan([length], 1), 0, None, PLAIN, torch.device("meta"))
        with _LargestTensor() as largest, saved_tensors_hooks(lambda one: kept.append(one) or one, lambda one: one):
            problem.run(recurrence, *inputs)
        assert sum(one.numel() for one in kept) <= 2 * sum(one.numel() for one in inputs)
        return largest.elements

    assert elements(2**20) <= 2**20 * 2 * 128


@pytest.mark.usefixtures("_small_tiles")
@pytest.mark.parametrize("kind", RULES)
def test_plain_torch_takes_a_long_shard_one_head_at_a_time(monkeypatch, kind):
    monkeypatch.setattr(head_slices, "PLAIN_ELEMENTS", 1)
    check(Problem(kind, [21, 3], heads=6, groups=3), 2)


@each_kind
@pytest.mark.parametrize(("size", "split_all"), [(2, False), (3, True)])
def test_the_calls_of_the_libraries(installed, kind, size, split_all):
    installed()
    check(Problem(kind, LENGTHS, heads=4, groups=2), size, split_all, kernels_for(kind))
    assert {name for name, _ in recurrent_doubles.calls} == {kind}


@pytest.mark.parametrize(("heads", "groups"), [(2, 1), (8, 1), (12, 3)])
def test_mamba2_by_flash_linear_attention(installed, heads, groups):
    installed("fla-core")
    check(Problem("mamba2", LENGTHS, heads=heads, groups=groups), 2, kernels=FLA_ALONE)


@each_kind
@pytest.mark.parametrize("kernels", [PLAIN, LIBRARIES], ids=["plain", "libraries"])
def test_sharding_adds_little_to_the_rounding_of_bfloat16(installed, kind, kernels):
    installed()
    problem = Problem(kind, [96], heads=16, key_width=8, value_width=8)
    results = problem.in_threads(make_plan([96], 3, split_all=True), kernels_for(kind, kernels), torch.bfloat16)
    assert results[0].dtype == torch.bfloat16
    assert max(relative_errors(results, problem.textbook())) < torch.finfo(torch.bfloat16).eps


def test_no_call_of_mamba_ssm_overflows_its_offsets(installed, monkeypatch):
    installed()
    monkeypatch.setattr(mamba2, "_LIBRARY_TILE", 4)
    monkeypatch.setattr(mamba2, "LIBRARY_ELEMENTS", 500)
    check(Problem("mamba2", [20, 5], heads=6, groups=2, value_width=8), 1, kernels=LIBRARIES)
    assert len(recurrent_doubles.calls) == 4
    assert max(span for _, span in recurrent_doubles.calls) <= 500


@pytest.fixture
def choose(monkeypatch):
    def on_a_card(rule, dtype=torch.bfloat16, capability=(9, 0)):
        monkeypatch.setattr(HeadSpec, "capability", capability)
        heads = HeadSpec(torch.device("cpu"), dtype, 4, 2, 8)
        return choose_recurrent_kernels(RecurrentSpec(4, rule, 4, 2, 8, 8), heads, World())

    return on_a_card


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_installed_libraries_are_checked_and_used(installed, choose, caplog, dtype):
    installed()
    assert choose(Mixing.DELTA_RULE, dtype) == LIBRARIES._replace(mamba2=PLAIN.mamba2)
    assert choose(Mixing.KIMI_DELTA_RULE, dtype) == kernels_for(KIMI)._replace(mamba2=PLAIN.mamba2)
    assert choose(Mixing.MAMBA2, dtype) == LIBRARIES._replace(delta_rule=PLAIN.delta_rule)
    assert {name for name, _ in recurrent_doubles.calls} == {"convolution", *RULES}
    assert warnings_in(caplog) == []


def test_the_default_installation_has_a_kernel_for_mamba2(installed, choose, caplog):
    installed("fla-core")
    kernels = choose(Mixing.MAMBA2)
    assert kernels == FLA_ALONE._replace(delta_rule=PLAIN.delta_rule)
    assert describe_recurrent(kernels, RecurrentSpec(4, Mixing.MAMBA2)).endswith("scan by flash-linear-attention")
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("rule", [None, Mixing.DELTA_RULE])
def test_the_slow_path_on_a_gpu_is_named_once_with_its_cure(installed, choose, caplog, rule):
    installed("mamba-ssm")
    assert choose(rule) == PLAIN
    (warning,) = warnings_in(caplog)
    assert warning.count("pip install") == warning.count("fla-core") == 1


def test_float32_and_the_cpu_take_plain_torch(installed, choose, caplog):
    installed()
    assert choose(Mixing.MAMBA2, capability=(0, 0)) == PLAIN
    assert warnings_in(caplog) == []
    assert choose(Mixing.MAMBA2, torch.float32) == PLAIN
    assert ["set bf16: true" in warning for warning in warnings_in(caplog)] == [True]


def _leaking(real, *args, seq_idx, **settings):
    return real(*args, seq_idx=0 * seq_idx, **settings)


def _without_the_last_states_gradient(real, *args, **settings):
    output, final = real(*args, **settings)
    return output, None if final is None else final.detach() + 0 * final


def _without_the_first_states_gradient(real, *args, initial_state, **settings):
    state = None if initial_state is None else initial_state.detach() + 0 * initial_state
    return real(*args, initial_state=state, **settings)


def _with_one_decay_for_each_head(real, *args, g, **settings):
    return real(*args, g=g.mean(-1, keepdim=True).expand_as(g), **settings)


def _raising(real, *args, **settings):
    raise RuntimeError("Triton is too old")


@pytest.mark.parametrize(
    ("rule", "function", "fault", "field", "next_best"),
    [
        (Mixing.MAMBA2, "mamba_chunk_scan_combined", _leaking, "mamba2", FLA_ALONE),
        (Mixing.DELTA_RULE, "chunk_gated_delta_rule", _without_the_last_states_gradient, "delta_rule", PLAIN),
        (Mixing.DELTA_RULE, "chunk_gated_delta_rule", _without_the_first_states_gradient, "delta_rule", PLAIN),
        (Mixing.KIMI_DELTA_RULE, "chunk_kda", _with_one_decay_for_each_head, "delta_rule", PLAIN),
        (Mixing.MAMBA2, "causal_conv1d", _raising, "convolution", PLAIN),
        (Mixing.MAMBA2, "causal_conv1d", _without_the_first_states_gradient, "convolution", PLAIN),
    ],
)
def test_a_faulty_kernel_is_dropped_alone(
    installed, choose, monkeypatch, caplog, rule, function, fault, field, next_best
):
    installed()
    sound, real = choose(rule), getattr(recurrent_doubles, function)
    monkeypatch.setattr(recurrent_doubles, function, lambda *args, **settings: fault(real, *args, **settings))
    assert choose(rule) == sound._replace(**{field: getattr(next_best, field)}) != sound
    assert "failed the self-check" in caplog.text
