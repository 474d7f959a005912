"""Attention problems, their textbook solution, and the way to and from shards."""

import random
from typing import NamedTuple

import numpy as np
import torch

from llamafactory_sp.attention.kernels.interface import HeadSpec, Qkv, Softmax
from llamafactory_sp.attention.merge import plain_merge
from llamafactory_sp.attention.ring import NativeRing
from llamafactory_sp.attention.schedule import Schedule
from llamafactory_sp.sharding.blocks import consecutive
from llamafactory_sp.sharding.mask import Mask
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


def make_plan(lengths, size, split_all=False, parents=()):
    return Planner(size=size, crossover=100, split_all=split_all, shares_all=True).plan(lengths, parents)


def random_problem(lengths, heads=4, num_kv_heads=2, width=8, value_width=None):
    generator = torch.Generator().manual_seed(0)
    value_width = value_width or width
    sizes = [(heads, width), (num_kv_heads, width), (num_kv_heads, value_width), (heads, value_width)]
    shapes = [(sum(lengths), *size) for size in sizes]
    return Problem(*(torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes))


def random_forest(seed, segments=14, longest=40):
    """The lengths and parents of a few deep trees, in which about half of the segments have at most three tokens."""
    draws = random.Random(seed)
    lengths = [draws.randint(1, draws.choice([3, longest])) for _ in range(segments)]
    return lengths, [draws.choice([None, *range(at), *range(at)[-2:]]) for at in range(segments)]


def trajectory(turns):
    """Each turn adds to the history, and has an answer with a thought that later turns do not see."""
    draws = random.Random(0)
    lengths = [draws.randint(*bounds) for bounds in ((100, 900), (200, 3000)) for _ in range(turns)]
    return lengths, [None, *range(turns - 1), *range(turns)]


def allowed_pairs(lengths, window=None, parents=(), period=None, images=(), spared=()):
    """Each token sees itself, and what the token before it sees.

    `images` are ranges of tokens that see each other, and `spared` those that do so whatever the window.
    """
    sees, position, last_tokens = torch.eye(sum(lengths), dtype=torch.bool), [], []
    for length, parent in zip(lengths, parents or [None] * len(lengths), strict=True):
        before = None if parent is None else last_tokens[parent]
        for token in range(len(position), len(position) + length):
            position.append(0 if before is None else position[before] + 1)
            sees[token] |= sees[token if before is None else before]
            before = token
        last_tokens.append(before)
    position = torch.tensor(position)
    for image in images:
        sees[image.start : image.stop, image.start : image.stop] = True
    if period:
        sees &= position[:, None] // period == position // period
    sees &= position[:, None] - position < (window or len(position))
    for image in spared:
        sees[image.start : image.stop, image.start : image.stop] = True
    return sees


def random_images(lengths, seed=0):
    """Up to two in a segment, never at its end, where a closing token stands. Also each token's flag."""
    draws, images, is_image = random.Random(seed), [], np.zeros(sum(lengths), bool)
    for tokens in consecutive(lengths):
        edges = sorted(draws.sample(tokens, min(len(tokens) // 2, 2) * 2))
        images += [range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
    is_image[[token for image in images for token in image]] = True
    return images, is_image


def textbook(problem, lengths, window=None, parents=(), softcap=None, sinks=None, **rules):
    """The output and the gradients, by autograd through a dense softmax in float64."""
    query, key, value = inputs = [tensor.double().clone().requires_grad_() for tensor in problem[:3]]
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * SCALE
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    scores = scores.masked_fill(~allowed_pairs(lengths, window, parents, **rules).to(query.device), -torch.inf)
    if sinks is not None:
        inputs.append(sinks.clone().requires_grad_())
        scores = torch.cat([scores, inputs[-1][:, None, None].expand(-1, len(query), 1)], -1)
    output = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value)
    return [output.detach(), *torch.autograd.grad(output, inputs, problem.grad_output.double())]


def shard_of(problem, plan, rank):
    """Padding rows hold large inputs, so that a leak from them would show, and no gradient."""
    index = torch.from_numpy(plan.token_indices()[rank])
    fills = (3.0, 3.0, 99.0, 0.0)
    return Problem(
        *(torch.cat([t, torch.full_like(t[:1], fill)])[index] for t, fill in zip(problem, fills, strict=True))
    )


def unshard(results, plan):
    index = torch.cat(list(map(torch.from_numpy, plan.token_indices())))
    order = index.argsort()[(index < 0).sum() :]
    return [torch.cat(shards)[order] for shards in zip(*results, strict=True)]


def run_engine(engine, shard, softmax=SOFTMAX):
    inputs = Qkv(*shard[:3])
    merged = engine.forward(inputs, softmax)
    return [merged.output, *engine.backward(shard.grad_output, inputs, merged, softmax)]


def heads_of(problem):
    return HeadSpec.of(Qkv(*problem[:3]).head_shape, problem.query.device, problem.query.dtype)


def ring_in_process(problem, plan, *kernels, window=None, softcap=None, merge=plain_merge, **rules):
    def one_rank(rank, transport):
        engine = NativeRing(Schedule(plan, rank, heads_of(problem), kernels, Mask(window, **rules)), transport, merge)
        return run_engine(engine, shard_of(problem, plan, rank), Softmax(SCALE, softcap))

    return unshard(run_virtual_ranks(plan.size, one_rank), plan)


def relative_errors(results, expected):
    return [
        ((ours.double() - theirs).norm() / theirs.norm()).item() for ours, theirs in zip(results, expected, strict=True)
    ]
