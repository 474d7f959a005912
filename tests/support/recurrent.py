"""Recurrent problems, their solution a token at a time, and a group of threads that solves them in shards."""

import queue
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import zip_longest

import torch
from torch.nn import functional

from llamafactory_sp.attention.recurrent.delta_rule import DeltaInputs
from llamafactory_sp.attention.recurrent.mamba2 import MambaInputs
from llamafactory_sp.attention.recurrent.shard import RecurrentKernels, ShardRecurrence
from tests.support.ranks import TIMEOUT

PLAIN = RecurrentKernels()


def textbook_convolution(tokens, filters, bias, silu=True):
    output = functional.conv1d(tokens.T, filters[:, None], bias, padding=filters.shape[1] - 1, groups=len(filters))
    output = output[:, : len(tokens)].T
    return functional.silu(output) if silu else output


def textbook_delta_rule(query, key, value, write, log_decay, state=None):
    """The output and the last state."""
    query, key = (one / (one.square().sum(-1, keepdim=True) + 1e-6).sqrt() for one in (query, key))
    query, key = (one.repeat_interleave(value.shape[1] // one.shape[1], 1) for one in (query, key))
    state, outputs = value.new_zeros((*key.shape[1:], value.shape[2])) if state is None else state, []
    for q, k, v, beta, decay in zip(query, key, value, write, log_decay.exp(), strict=True):
        state = decay.reshape(len(state), -1, 1) * state
        state = state + (beta[:, None] * k)[..., None] * (v[:, None] - k[:, None] @ state)
        outputs.append((q[:, None] @ state)[:, 0] / k.shape[1] ** 0.5)
    return torch.stack(outputs), state


def textbook_mamba2(query, key, value, step, rate, skip):
    query, key = (one.repeat_interleave(value.shape[1] // one.shape[1], 1) for one in (query, key))
    state, outputs = 0, []
    for q, k, v, dt in zip(query, key, value, step, strict=True):
        state = (dt * rate[0]).exp()[:, None, None] * state + (dt[:, None] * k)[..., None] * v[:, None]
        outputs.append((q[:, None] @ state)[:, 0] + skip.T * v)
    return torch.stack(outputs)


class Problem:
    """`by_token` is sharded, and every rank has the `weights`. States last for dozens of tokens."""

    def __init__(self, kind, lengths, heads=2, groups=1, key_width=4, value_width=2, width=4, parents=()):
        generator, self.lengths = torch.Generator().manual_seed(0), lengths
        self.parents = parents
        self.kind = kind.removeprefix("kimi ")
        draw, tokens = {"generator": generator, "dtype": torch.float64}, sum(lengths)
        normal, uniform = partial(torch.randn, **draw), partial(torch.rand, **draw)
        qkv = [*normal(2, tokens, groups, key_width), normal(tokens, heads, value_width)]
        self.by_token, self.weights = {
            "convolution": ([normal(tokens, heads)], [normal(heads, width), normal(heads)]),
            "delta rule": ([*qkv, 0.3 * uniform(tokens, heads), -0.03 * uniform(tokens, heads)], []),
            "mamba2": ([*qkv, 0.1 * uniform(tokens, heads)], [-0.5 * uniform(1, heads), normal(1, heads)]),
        }[self.kind]
        if kind == "kimi delta rule":
            self.by_token[-1] = -0.06 * uniform(tokens, heads, key_width) * uniform(heads, key_width)
        self.grad_output = normal(tokens, heads) if kind == "convolution" else normal(tokens, heads, value_width)

    def textbook(self):
        """The output and the gradients, with each segment as the end of a sample of its own."""
        solve = {
            "convolution": textbook_convolution,
            "delta rule": lambda *inputs: textbook_delta_rule(*inputs)[0],
            "mamba2": textbook_mamba2,
        }[self.kind]
        by_token, weights = ([one.clone().requires_grad_() for one in part] for part in (self.by_token, self.weights))
        paths, outputs = [], []
        for own, parent in zip_longest(torch.arange(sum(self.lengths)).split(self.lengths), self.parents):
            paths.append(own if parent is None else torch.cat([paths[parent], own]))
            outputs.append(solve(*(tensor[paths[-1]] for tensor in by_token), *weights)[-len(own) :])
        output = torch.cat(outputs)
        return [output.detach(), *torch.autograd.grad(output, by_token + weights, self.grad_output)]

    def run(self, recurrence, *inputs):
        if self.kind == "convolution":
            tokens, *weights = inputs
            return torch.cat(recurrence.convolve(tokens.chunk(2, 1), *weights, silu=True), 1)
        if self.kind == "mamba2":
            return recurrence.mamba2(MambaInputs(*inputs))
        return recurrence.delta_rule(DeltaInputs(*inputs))

    def in_threads(self, plan, kernels=PLAIN, dtype=torch.float64, device="cpu"):
        """The same under a plan. `traffic` then lists, for each rank, the elements that each exchange brought it."""
        queues = [[queue.SimpleQueue() for _ in range(plan.size)] for _ in range(plan.size)]
        self.traffic = [[] for _ in range(plan.size)]
        indices = list(map(torch.from_numpy, plan.token_indices()))
        wide = torch.promote_types(dtype, torch.float32)
        narrow_count = {"convolution": 3, "delta rule": 4, "mamba2": 3}[self.kind]

        def one_rank(rank):
            def shard(tensor, padding):
                return torch.cat([tensor, padding])[indices[rank]]

            # Padding holds a real token's inputs, so that a leak from it would show.
            tensors = [shard(tensor, tensor[:1]) for tensor in self.by_token] + self.weights
            inputs = [
                tensor.to(device, dtype if number < narrow_count else wide, copy=True).requires_grad_()
                for number, tensor in enumerate(tensors)
            ]
            exchange = partial(_ThreadExchange.apply, rank, queues, self.traffic[rank])
            output = self.run(ShardRecurrence(plan, rank, exchange, kernels, torch.device(device)), *inputs)
            grad_output = shard(self.grad_output, 0 * self.grad_output[:1]).to(output)
            with torch.autograd.set_multithreading_enabled(False):  # a GPU's one thread could not wait for itself
                return [tensor.cpu() for tensor in (output.detach(), *torch.autograd.grad(output, inputs, grad_output))]

        with ThreadPoolExecutor(plan.size) as pool:
            results = list(zip(*pool.map(one_rank, range(plan.size)), strict=True))
        index, sharded = torch.cat(indices), 1 + len(self.by_token)
        order = index.argsort()[(index < 0).sum() :]
        return [torch.cat(shards)[order] for shards in results[:sharded]] + list(map(sum, results[sharded:]))


class _ThreadExchange(torch.autograd.Function):
    """Like NCCL, it matches calls by their order, and needs every rank in each."""

    @staticmethod
    def forward(ctx, rank, queues, traffic, rows, sent, received):
        ctx.group, ctx.way_back = (rank, queues, traffic), (received, sent)
        for outgoing, part in zip(queues[rank], rows.detach().split(sent), strict=True):
            outgoing.put(part.clone())
        parts = [of_source[rank].get(timeout=TIMEOUT / 4) for of_source in queues]
        assert [(part.shape, part.dtype) for part in parts] == [((n, *rows.shape[1:]), rows.dtype) for n in received]
        traffic.append(sum(part.numel() for part in parts))
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, grad):
        return None, None, None, _ThreadExchange.apply(*ctx.group, grad, *ctx.way_back), None, None
