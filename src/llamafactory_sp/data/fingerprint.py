"""Digests that tell whether two machines, or two runs, hold the same samples."""

import xxhash

from llamafactory_sp.data.packing import Packs
from llamafactory_sp.data.samples import Samples
from llamafactory_sp.distributed.world import World


def quick_fingerprint(samples: Samples) -> str:
    """Of all lengths, and of the tokens of about a thousand samples."""
    count = len(samples.lengths)
    spread = _sum_of_digests(samples, range(0, count, max(count // 1000, 1)))
    return xxhash.xxh3_128_hexdigest(samples.lengths.astype("<i8").tobytes(), seed=spread % 2**64)


def full_fingerprint(packs: Packs, world: World) -> str:
    """Of every token, label and pack. Checkpoints store it, so it must never change. The ranks share the work."""
    share = _sum_of_digests(packs.samples, range(world.rank, len(packs.samples.lengths), world.size))
    return xxhash.xxh3_128_hexdigest(packs.lengths.astype("<i8").tobytes(), seed=sum(world.gather(share)) % 2**64)


def _sum_of_digests(samples: Samples, indices: range) -> int:
    total = 0
    for index in indices:
        sample = samples[index]
        content = sample.input_ids.astype("<i4").tobytes() + sample.labels.astype("<i4").tobytes()
        content += sample.tree.to_json().encode() if sample.tree else b""
        total += xxhash.xxh3_64_intdigest(content, seed=index)
    return total
