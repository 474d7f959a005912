"""What the samples of a fixed group ask of the ranks, in pieces that can move to other ranks on their own.

Samples with a long common start form one *bundle*, since apart each would have to compute that start again.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from llamafactory_sp.data.batching.shards import ShardBuilder
from llamafactory_sp.data.media.features import FeatureNumbers
from llamafactory_sp.data.samples.radix_tree import common_length
from llamafactory_sp.data.samples.sample import Sample
from llamafactory_sp.sharding.forest import Forest
from llamafactory_sp.sharding.placing import Work
from llamafactory_sp.sharding.sharing import BRANCH_COST, FORK_COST

_COPY_SHARE = 0.03
"""A bundle ends where the next one has to copy a start of at most this share of either's tokens."""


class Bundle(NamedTuple):
    members: list[int]
    work: Work
    """No plan computes more."""


def bundle(members: list[int], samples: Sequence[Sample], builder: ShardBuilder) -> list[Bundle]:
    """Cut the samples into bundles. `members` has the number of each sample."""
    cost = builder.planner.cost
    bundles: list[Bundle] = []
    for index, common in _with_common_starts(samples, builder):
        segments = _segments(samples[index], builder)
        tokens = sum(map(len, segments))
        own_cost = sum(cost(segment.stop) - cost(segment.start) for segment in segments)
        if not bundles or common <= _COPY_SHARE * max(bundles[-1].work.tokens, tokens):
            bundles.append(Bundle([members[index]], Work(tokens, own_cost)))
            continue
        saved = _surely_shared(common, tokens, builder)
        earlier, work = bundles[-1]
        earlier.append(members[index])
        bundles[-1] = Bundle(earlier, Work(work.tokens + tokens - saved, work.cost + own_cost - cost(saved)))
    return bundles


def _with_common_starts(samples: Sequence[Sample], builder: ShardBuilder) -> list[tuple[int, int]]:
    """Sort the samples by their tokens. Return each one's index, and how many it has in common with the one before."""
    if not builder.shares_prefixes or len(samples) < 2:
        return [(index, 0) for index in range(len(samples))]
    features = FeatureNumbers(builder.vision)
    starts = [_start(sample, features) for sample in samples]
    order = sorted(range(len(samples)), key=lambda index: starts[index].tobytes())
    commons = [0]
    for before, index in pairwise(order):
        commons.append(common_length(starts[before], starts[index]))
    return list(zip(order, commons, strict=True))


def _start(sample: Sample, features: FeatureNumbers) -> np.ndarray:
    """Return the keys of a sample's tokens. Of a tree or a pair, only the first sequence is compared."""
    first = sample.sequence(0)
    keys = features.keys(first.input_ids, first.media) if first.media else first.input_ids
    return keys.astype(np.int32, copy=False)


def _segments(sample: Sample, builder: ShardBuilder) -> list[range]:
    """Return the positions of each run of tokens that the sample makes the model compute."""
    tree = sample.tree
    shares = builder.shares_prefixes
    if tree and shares:
        ends = Forest(tree.lengths, tree.parents).ends
        return [range(end - length, end) for end, length in zip(ends, tree.lengths, strict=True)]
    if tree:
        return [range(length) for length in tree.path_lengths()]
    if not sample.rejected_from:
        return [range(len(sample.input_ids))]
    chosen, rejected = np.split(sample.input_ids, [sample.rejected_from])
    common = _surely_shared(common_length(chosen, rejected), len(rejected), builder) if shares else 0
    return [range(len(chosen)), range(common, len(rejected))]


def _surely_shared(common: int, length: int, builder: ShardBuilder) -> int:
    """Return the length of a common start, or 0 if it is so short that the planner may rather copy it."""
    return common if common >= FORK_COST + builder.planner.state_cost + BRANCH_COST * length else 0
