import pytest
import torch

from llamafactory_sp.attention import running_total
from llamafactory_sp.attention.kernels.cpu import CpuFlashKernel
from llamafactory_sp.attention.kernels.tiled import TiledKernel
from llamafactory_sp.attention.ring import NativeRing
from llamafactory_sp.attention.schedule import Schedule
from llamafactory_sp.sharding.mask import Mask
from tests.support.attention import (
    heads_of,
    make_plan,
    random_forest,
    random_images,
    random_problem,
    relative_errors,
    ring_in_process,
    run_engine,
    shard_of,
    textbook,
)

MIXED = [150, 1, 2, 33, 7, 9, 64, 8]


@pytest.mark.parametrize("kernel", [CpuFlashKernel(), TiledKernel(tile=11)], ids=["fused", "tiled"])
@pytest.mark.parametrize("split_all", [False, True])
@pytest.mark.parametrize("size", [1, 3, 8, 16])
def test_output_and_gradients_match_the_textbook(size, split_all, kernel):
    problem = random_problem(MIXED)
    results = ring_in_process(problem, make_plan(MIXED, size, split_all), kernel)
    torch.testing.assert_close(results, textbook(problem, MIXED), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("forest", [(MIXED, ()), random_forest(1), random_forest(2)], ids=["plain", "trees", "others"])
@pytest.mark.parametrize("window", [None, 1, 8, 50])
@pytest.mark.parametrize(("size", "split_all"), [(1, False), (3, False), (8, True)])
@pytest.mark.parametrize("kernel", [CpuFlashKernel(), TiledKernel(tile=23)], ids=["cut", "the kernel's own"])
def test_windows_and_trees_match_the_textbook(kernel, size, split_all, window, forest):
    (lengths, parents), problem = forest, random_problem(forest[0])
    results = ring_in_process(problem, make_plan(lengths, size, split_all, parents), kernel, window=window)
    torch.testing.assert_close(results, textbook(problem, lengths, window, parents), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("rule", [{"period": 1}, {"period": 13}, {"window": None}, {"window": 5}], ids=str)
@pytest.mark.parametrize(("size", "split_all"), [(1, False), (3, False), (8, True)])
def test_chunks_and_whole_images_in_trees_match_the_textbook(size, split_all, rule):
    lengths, parents = random_forest(1)
    problem, (images, is_image) = random_problem(lengths), random_images(lengths)
    plan, has_images = make_plan(lengths, size, split_all, parents).with_images(is_image), "window" in rule
    results = ring_in_process(problem, plan, CpuFlashKernel(), sees_whole_images=has_images, **rule)
    expected = textbook(problem, lengths, parents=parents, images=images * has_images, **rule)
    torch.testing.assert_close(results, expected, rtol=1e-11, atol=1e-11)


def test_softcap_matches_the_textbook():
    problem = random_problem(MIXED)
    results = ring_in_process(problem, make_plan(MIXED, 3), TiledKernel(tile=11), window=20, softcap=0.7)
    torch.testing.assert_close(results, textbook(problem, MIXED, 20, softcap=0.7), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize(("heads", "num_kv_heads"), [(7, 1), (14, 2)])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_head_counts_do_not_limit_the_size(size, heads, num_kv_heads):
    problem = random_problem([37], heads, num_kv_heads)
    results = ring_in_process(problem, make_plan([37], size), CpuFlashKernel())
    torch.testing.assert_close(results, textbook(problem, [37]), rtol=1e-11, atol=1e-11)


def test_scores_far_apart_do_not_overflow():
    problem = random_problem([64])
    problem.key[:8] *= 200
    results = ring_in_process(problem.to(torch.float32), make_plan([64], 4), CpuFlashKernel())
    assert max(relative_errors(results, textbook(problem, [64]))) < 1e-3


@pytest.mark.parametrize("ring_size", [8, 32])
def test_bfloat16_error_does_not_grow_with_the_size(ring_size):
    problem = random_problem([512], width=32).to(torch.bfloat16)
    expected = textbook(problem, [512])
    alone, ring = (
        relative_errors(ring_in_process(problem, make_plan([512], size), CpuFlashKernel()), expected)
        for size in (1, ring_size)
    )
    assert all(error <= 2 * baseline for error, baseline in zip(ring, alone, strict=True))


class Recorder(CpuFlashKernel):
    """Is both the kernel and the transport of one rank, to show the order of their calls."""

    def __init__(self):
        self.events = []
        self.sent = []
        self.received = []

    def forward(self, *args):
        self.events.append("compute")
        return super().forward(*args)

    def backward(self, *args):
        self.events.append("compute")
        return super().backward(*args)

    def shift(self, outgoing, incoming, hop):
        self.events.append("send")
        self.sent.append(outgoing)  # kept alive, so that no address is used twice by chance
        self.received.append(incoming)
        incoming.copy_(outgoing)
        return lambda: self.events.append("wait")


def record(lengths, size, window=None, value_width=None, layers=1):
    recorder = Recorder()
    plan = make_plan(lengths, size)
    problem = random_problem(lengths, value_width=value_width)
    engine = NativeRing(Schedule(plan, 1, heads_of(problem), [recorder], Mask(window)), recorder)
    for _ in range(layers):
        run_engine(engine, shard_of(problem, plan, 1))
    return recorder


def test_transfers_overlap_the_kernels_and_carry_only_split_unexpanded_keys():
    recorder = record([120, 5, 5, 5], 3)
    forward = "send compute wait send compute wait compute"
    backward = "send compute wait send compute send wait compute wait send wait"
    assert " ".join(recorder.events) == f"{forward} {backward}"
    assert {tensor.numel() for tensor in recorder.sent} == {40 * 2 * (8 + 8)}


def test_narrow_values_travel_unpadded():
    assert {tensor.numel() for tensor in record([120], 3, value_width=4).sent} == {40 * 2 * (8 + 4)}


def test_four_buffers_serve_every_hop_of_every_layer():
    recorder = record([160], 8, layers=3)
    assert len(recorder.sent) == 3 * 3 * 7
    assert len({tensor.data_ptr() for tensor in recorder.sent + recorder.received}) == 4


@pytest.mark.parametrize("most_bytes", [1, 20_000])
def test_parts_that_are_added_early_to_spare_memory_give_the_textbook_result(monkeypatch, most_bytes):
    monkeypatch.setattr(running_total, "MAX_HELD_BYTES", most_bytes)
    problem = random_problem(MIXED)
    results = ring_in_process(problem, make_plan(MIXED, 8, split_all=True), CpuFlashKernel())
    torch.testing.assert_close(results, textbook(problem, MIXED), rtol=1e-11, atol=1e-11)


def test_whole_samples_need_no_transfer():
    assert record([20, 20, 20], 3).events == ["compute", "compute"]


def test_under_a_short_window_keys_visit_the_two_neighbours_only():
    assert record([320], 16, window=8).events.count("send") == 2 + 2 * 2
