"""Attention problems, their textbook solution, and the way to and from shards."""

from typing import NamedTuple

import torch

from llamafactory_sp.attention.kernels.interface import HeadSpec, Qkv, Softmax
from llamafactory_sp.attention.merge import plain_merge
from llamafactory_sp.attention.ring import NativeRing
from llamafactory_sp.attention.schedule import Schedule
from llamafactory_sp.sharding.planner import Planner
from tests.support.ranks import run_virtual_ranks

SCALE = 0.3
SOFTMAX = Softmax(SCALE)


class Problem(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    grad_output: torch.Tensor

    def to(self, *args):
        return Problem(*(tensor.to(*args) for tensor in self))


def make_plan(lengths, size, split_all=False, branches=()):
    return Planner(size=size, crossover=100, split_all=split_all).plan(lengths, branches)


def random_problem(lengths, heads=4, num_kv_heads=2, width=8):
    generator = torch.Generator().manual_seed(0)
    shapes = [(sum(lengths), count, width) for count in (heads, num_kv_heads, num_kv_heads, heads)]
    return Problem(*(torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes))


def allowed_pairs(lengths, window=None, branches=()):
    masks = []
    for length, of_sample in zip(lengths, branches or [()] * len(lengths), strict=True):
        trunk = length - sum(of_sample)
        places = [(0, at) for at in range(trunk)]
        places += [(number, trunk + at) for number, count in enumerate(of_sample, 1) for at in range(count)]
        part, position = torch.tensor(places).T
        distance = position[:, None] - position
        masks.append((distance >= 0) & (distance < (window or length)) & ((part == 0) | (part == part[:, None])))
    return torch.block_diag(*masks)


def textbook(problem, lengths, window=None, branches=(), softcap=None, sinks=None):
    """The output and the gradients, by autograd through a dense softmax in float64."""
    query, key, value = inputs = [tensor.double().clone().requires_grad_() for tensor in problem[:3]]
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * SCALE
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    scores = scores.masked_fill(~allowed_pairs(lengths, window, branches).to(query.device), -torch.inf)
    if sinks is not None:
        inputs.append(sinks.clone().requires_grad_())
        scores = torch.cat([scores, inputs[-1][:, None, None].expand(-1, len(query), 1)], -1)
    output = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value)
    return [output.detach(), *torch.autograd.grad(output, inputs, problem.grad_output.double())]


def shard_of(problem, plan, rank):
    """Padding rows hold large inputs, so that a leak from them would show, and no gradient."""
    index = torch.from_numpy(plan.token_index(rank))
    fills = (3.0, 3.0, 99.0, 0.0)
    return Problem(
        *(torch.cat([t, torch.full_like(t[:1], fill)])[index] for t, fill in zip(problem, fills, strict=True))
    )


def unshard(results, plan):
    index = torch.cat([torch.from_numpy(plan.token_index(rank)) for rank in range(plan.size)])
    order = index.argsort()[(index < 0).sum() :]
    return [torch.cat(shards)[order] for shards in zip(*results, strict=True)]


def run_engine(engine, shard, softmax=SOFTMAX):
    inputs = Qkv(*shard[:3])
    merged = engine.forward(inputs, softmax)
    return [merged.output, *engine.backward(shard.grad_output, inputs, merged, softmax)]


def heads_of(problem):
    query, key = problem[:2]
    return HeadSpec(query.device, query.dtype, query.shape[1], key.shape[1], query.shape[2])


def ring_in_process(problem, plan, *kernels, window=None, softcap=None, merge=plain_merge):
    def one_rank(rank, transport):
        engine = NativeRing(Schedule(plan, rank, heads_of(problem), kernels, window), transport, merge)
        return run_engine(engine, shard_of(problem, plan, rank), Softmax(SCALE, softcap))

    return unshard(run_virtual_ranks(plan.size, one_rank), plan)


def relative_errors(results, expected):
    return [
        ((ours.double() - theirs).norm() / theirs.norm()).item() for ours, theirs in zip(results, expected, strict=True)
    ]
