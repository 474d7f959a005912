import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from llamafactory_sp import zigzag_merge, zigzag_split


def test_rank_r_holds_chunks_r_and_its_mirror():
    assert zigzag_split("abcdefghijk", 3, "-") == [list("abk-"), list("cdij"), list("efgh")]


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_lists_shorter_or_longer_than_twice_the_size_lose_nothing(size):
    for length in (0, 1, 2, 5, 2 * size - 1, 2 * size + 1):
        paths = [f"{number}.png" for number in range(length)]
        assert sorted(path for shard in zigzag_split(paths, size, None) for path in shard if path) == paths


@given(st.lists(st.integers(0, 9), max_size=200), st.integers(1, 16))
@example([], 2)
def test_merge_undoes_split_with_the_least_padding(values, size):
    shards = zigzag_split(values, size, -1)
    assert zigzag_merge(shards, len(values)) == values
    assert len({len(shard) for shard in shards}) == 1
    padded = sum(map(len, shards))
    assert padded % (2 * size) == 0
    assert 0 <= padded - len(values) < 2 * size


@given(st.integers(1, 20), st.integers(1, 16))
def test_every_rank_has_the_same_causal_work(chunk, size):
    assert len({sum(shard) for shard in zigzag_split(range(2 * size * chunk), size, None)}) == 1


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="size must be at least 1"):
        zigzag_split([1], 0, 0)
    with pytest.raises(ValueError, match="shards of 4"):
        zigzag_merge([[1, 2], [3, 4]], 7)
