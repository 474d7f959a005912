"""Checksums of hundreds of gigabytes, which many threads on many machines compute side by side."""

import os
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import xxhash

from llamafactory_sp.distributed.world import World

_BLOCK_BYTES = 2**26
"""Stored checksums depend on this size, so it must never change."""
_READ_BYTES = 2**21
_THREADS = 16
_RANK_IN_NAME = re.compile(r"(?:pp_rank_|rng_state_|/__)(\d+)")  # DeepSpeed's, our own and FSDP2's files
_PART_IN_NAME = re.compile(r"model-(\d+)-of-")


class Block(NamedTuple):
    """A run of bytes that one thread hashes."""

    path: Path
    start: int
    size: int
    label: str
    """What these bytes are. It is hashed with them, so that blocks cannot trade places unnoticed."""


def blocks_of(path: Path, start: int, stop: int, label: str = "") -> list[Block]:
    return [
        Block(path, offset, min(_BLOCK_BYTES, stop - offset), f"{label} at {offset - start}")
        for offset in range(start, stop, _BLOCK_BYTES)
    ]


def hash_blocks(blocks: Sequence[Block]) -> list[int]:
    with ThreadPoolExecutor(_THREADS) as pool:  # reading and hashing both release the GIL
        return list(pool.map(_hash_block, blocks))


def combine(hashes: Iterable[int]) -> str:
    """Return the checksum of some blocks. It is a sum, so it does not matter who hashed which of them."""
    return f"{sum(hashes) % 2**64:016x}"


def _hash_block(block: Block) -> int:
    digest = xxhash.xxh3_64(block.label.encode())
    stop = block.start + block.size
    with block.path.open("rb", buffering=0) as file:
        for offset in range(block.start, stop, _READ_BYTES):
            digest.update(os.pread(file.fileno(), min(_READ_BYTES, stop - offset), offset))
    return digest.intdigest()


def file_checksums(folder: Path, sizes: dict[str, int]) -> dict[str, str]:
    """Return the checksums of a folder's files, which are given by name with their sizes."""
    blocks = []
    for name, size in sizes.items():
        blocks += blocks_of(folder / name, 0, size)
    hashes: dict[Path, list[int]] = {folder / name: [] for name in sizes}
    for block, value in zip(blocks, hash_blocks(blocks), strict=True):
        hashes[block.path].append(value)
    return {name: combine(hashes[folder / name]) for name in sizes}


def files_of_this_machine(sizes: dict[str, int], world: World) -> dict[str, int]:
    """Deal the files of a shared checkpoint out to the machines' first ranks. All ranks call this together.

    A file goes to the machine that writes it, and that reads it on a resume. That machine's page cache then spares
    the network a second transfer.
    """
    first_ranks = world.gather(world.rank - world.local_rank)
    return {name: size for name, size in sizes.items() if first_ranks[_writer_of(name) % world.size] == world.rank}


def _writer_of(name: str) -> int:
    """Return the rank that wrote a file, up to a multiple of the number of ranks. A wrong guess only costs time."""
    if rank := _RANK_IN_NAME.search(name):
        return int(rank[1])
    if part := _PART_IN_NAME.search(name):
        return int(part[1]) - 1
    return 0
