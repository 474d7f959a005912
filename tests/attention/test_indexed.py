"""Indexed attention on shards, against a dense softmax in float64 under a mask that is picked one query at a time."""

import threading
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from llamafactory_sp.attention.indexed import attending, picking, plain
from llamafactory_sp.attention.indexed.interface import PickRule
from llamafactory_sp.attention.indexed.shard import Index, IndexedKernels, ShardIndexing
from llamafactory_sp.sharding.key_table import KeyTable
from llamafactory_sp.sharding.nesting import GroupPlan
from llamafactory_sp.sharding.planner import Planner
from tests.support.attention import SCALE, allowed_pairs, random_forest
from tests.support.ranks import TIMEOUT, run_virtual_ranks

HEADS = 4
ROTATED = 2
UNROTATED = 3
VALUE = 4
LATENT = 6


class ThreadPeers:
    """The two collectives of `Peers`, among threads."""

    def __init__(self, size):
        self.size = size
        self._barrier = threading.Barrier(size, timeout=TIMEOUT / 4)
        self._slots = [None] * size

    def of(self, rank):
        def all_gather(own):
            self._slots[rank] = own
            self._barrier.wait()
            by_rank = torch.stack(self._slots)
            self._barrier.wait()
            return by_rank

        return SimpleNamespace(
            size=self.size, all_gather=all_gather, reduce_scatter=lambda by_rank: all_gather(by_rank).sum(0)[rank]
        )


def random_layer(num_tokens, is_latent):
    """Return the tensors with an entry for each token, and the weights. Two indexer heads leave many scores at zero."""
    generator = torch.Generator().manual_seed(0)
    by_token = {
        "query": (HEADS, UNROTATED + ROTATED),
        "rows": (1, LATENT + ROTATED) if is_latent else (2, UNROTATED + ROTATED + VALUE),
        "grad_output": (HEADS, VALUE),
        "index_query": (2, 5),
        "index_weights": (2,),
        "index_key": (5,),
    }
    weights = {"sinks": (HEADS,)} | ({"expansion": (HEADS, UNROTATED + VALUE, LATENT)} if is_latent else {})

    def random(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    tokens = {name: random(num_tokens, *shape) for name, shape in by_token.items()}
    return tokens, {name: random(*shape) for name, shape in weights.items()}


def pool(members):
    """It tells a pool's tokens apart, so that a wrong order would show."""
    return (members * torch.arange(1, 1 + members.shape[1])[:, None]).sum(1)


def picked_pairs(tokens, forest, rule):
    """Each query takes the best pools of its own path, the later ones in a tie, and the tokens after the last pool."""
    sees = allowed_pairs(forest[0], parents=forest[1])
    picked = torch.zeros_like(sees)
    for query, row in enumerate(sees):
        path = row.nonzero()[:, 0]
        pooled_length = len(path) - len(path) % rule.pool_size
        pools = path[:pooled_length].view(-1, rule.pool_size)
        by_head = tokens["index_query"][query] @ pool(tokens["index_key"][pools]).T
        scores = (tokens["index_weights"][query] @ by_head.relu()).tolist()
        ranking = sorted(range(len(pools)), key=lambda number: (scores[number], number), reverse=True)
        picked[query, pools[ranking[: rule.budget // rule.pool_size]].flatten()] = True
        picked[query, path[pooled_length:]] = True
    return picked


def textbook(tokens, weights, picked):
    """Return the output and the gradients, with every head's keys and values written out."""
    leaves = {name: tensor.clone().requires_grad_() for name, tensor in (tokens | weights).items()}
    if "expansion" in weights:
        latent, rotated = leaves["rows"][:, 0].split([LATENT, ROTATED], -1)
        key, value = torch.einsum("tc,hdc->thd", latent, leaves["expansion"]).split([UNROTATED, VALUE], -1)
        key = torch.cat([key, rotated[:, None].expand(-1, HEADS, -1)], -1)
    else:
        key, value = leaves["rows"].repeat_interleave(2, dim=1).split([UNROTATED + ROTATED, VALUE], -1)
    scores = (SCALE * torch.einsum("qhd,khd->hqk", leaves["query"], key)).masked_fill(~picked, -torch.inf)
    scores = torch.cat([scores, leaves["sinks"][:, None, None].expand(-1, len(key), 1)], -1)
    output = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :-1], value)
    output.backward(tokens["grad_output"])
    return output.detach(), {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}


def on_shards(tokens, weights, plan, rule):
    """Return the same from all ranks. A token may have several copies, which share its output's gradient."""
    indices = [torch.from_numpy(index) for index in plan.token_indices()]
    copies = torch.bincount(torch.cat(indices) + 1)[1:]
    tokens = tokens | {"grad_output": tokens["grad_output"] / copies[:, None, None]}
    peers = ThreadPeers(plan.size)

    def one_rank(rank, transport):
        leaves = {name: tensor.clone().requires_grad_() for name, tensor in (tokens | weights).items()}
        # Padding holds large values, so that a leak from it would show.
        own = {name: torch.cat([leaves[name], 9 + 0 * leaves[name][:1]])[indices[rank]] for name in tokens}
        layout = KeyTable(GroupPlan.of(plan).parts, rank)
        indexing = ShardIndexing(layout, [peers.of(rank)], IndexedKernels(), torch.device("cpu"))
        index = Index(own["index_query"], own["index_weights"], own["index_key"], pool if rule.pool_size > 1 else None)
        picks = indexing.pick(index, rule)
        output = indexing.attend(own["query"], own["rows"], picks, SCALE, **{name: leaves[name] for name in weights})
        output.backward(own["grad_output"].detach() * (indices[rank] >= 0)[:, None, None])
        return output.detach(), leaves

    outputs, leaves_by_rank = zip(*run_virtual_ranks(plan.size, one_rank), strict=True)
    gradients = {name: sum(leaves[name].grad for leaves in leaves_by_rank) for name in ("query", "rows", *weights)}
    return torch.cat(indices), torch.cat(outputs), gradients


@settings(max_examples=40)
@given(
    forest=st.builds(random_forest, st.integers(0, 10**6), st.integers(1, 9), st.sampled_from([3, 12, 30])),
    planner=st.builds(
        Planner, size=st.integers(1, 5), crossover=st.just(20), split_all=st.booleans(), shares_all=st.booleans()
    ),
    rule=st.sampled_from([PickRule(1), PickRule(6), PickRule(4, 4), PickRule(7, 3), PickRule(500)]),
    is_latent=st.booleans(),
)
def test_every_layout_picks_the_same_keys_and_gives_the_textbook_gradients(forest, planner, rule, is_latent):
    tokens, weights = random_layer(sum(forest[0]), is_latent)
    expected_output, expected_gradients = textbook(tokens, weights, picked_pairs(tokens, forest, rule))
    with pytest.MonkeyPatch.context() as patch:  # so that every loop has several tiles
        patch.setattr(attending, "TILE_TOKENS", 17)
        patch.setattr(picking, "CPU_TILE_SCORES", 150)
        patch.setattr(plain, "CPU_TILE_VALUES", 300)
        index, output, gradients = on_shards(tokens, weights, planner.plan(*forest), rule)
    torch.testing.assert_close(output[index >= 0], expected_output[index[index >= 0]])
    torch.testing.assert_close(gradients, expected_gradients)


def test_a_pool_that_a_fork_cuts_starts_in_the_ancestor():
    plan = Planner(size=1, crossover=20, shares_all=True).plan([5, 4, 2], [None, 0, 0])
    (token_of_row,) = plan.token_indices()
    pools = token_of_row[KeyTable(GroupPlan.of(plan).parts, 0).pools(3)]
    assert sorted(pools.tolist()) == [[0, 1, 2], [3, 4, 5], [3, 4, 9], [6, 7, 8]]
