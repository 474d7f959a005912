"""Digests that tell whether two machines, or two runs, hold the same samples."""

from collections.abc import Iterable

import numpy as np
import xxhash

from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.samples.sample import Sample, Samples
from llamafactory_sp.distributed.world import World


def quick_fingerprint(samples: Samples) -> str:
    """Return a digest of all lengths, and of the tokens of about a thousand samples."""
    count = len(samples.lengths)
    spread = _sum_of_digests(samples, range(0, count, max(count // 1000, 1)))
    return xxhash.xxh3_128_hexdigest(samples.lengths.astype("<i8").tobytes(), seed=spread % 2**64)


def full_fingerprint(packs: Packs, world: World) -> str:
    """Return a digest of every token, label and pack. All ranks call this together, and share the work.

    Checkpoints store it, so it must never change.
    """
    share = _sum_of_digests(packs.samples, range(world.rank, len(packs.samples.lengths), world.size))
    return xxhash.xxh3_128_hexdigest(packs.lengths.astype("<i8").tobytes(), seed=sum(world.gather(share)) % 2**64)


def ordered_fingerprint(packs: Iterable[Iterable[Sample]]) -> str:
    """Return such a digest for a stream's buffer, whose packs come in the order of training."""
    digest = xxhash.xxh3_128()
    for pack in packs:
        digest.update(sum(_digest(sample, index) for index, sample in enumerate(pack)).to_bytes(16, "little"))
    return digest.hexdigest()


def _sum_of_digests(samples: Samples, indices: range) -> int:
    return sum(_digest(samples[index], index) for index in indices)


def _digest(sample: Sample, index: int) -> int:
    content = sample.input_ids.astype("<i4").tobytes() + sample.labels.astype("<i4").tobytes()
    if sample.tree:
        content += sample.tree.to_json().encode()
    if sample.is_weighted:
        content += np.asarray(sample.weight, "<f4").tobytes()
    return xxhash.xxh3_64_intdigest(content, seed=index)
