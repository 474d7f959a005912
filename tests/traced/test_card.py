"""The traced card against figures worked out by hand, as every traced test and table rests on it."""

from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives
from torch.nn import functional

from tests.support.traced import on_the_card
from tests.support.traced.costs import _pairs
from tests.support.traced.cuda import join_ranks

MIB = 2**20


def empty(*shape, dtype=torch.bfloat16, **settings):
    return torch.empty(shape, dtype=dtype, device="cuda", **settings)


def step_of(function, *args):
    return on_the_card(_step_of, function, args)


def _step_of(card, function, args):
    with card:
        function(*args)
    return card.next_step()


def multiply(rows, inner, columns, dtype):
    empty(rows, inner, dtype=dtype) @ empty(inner, columns, dtype=dtype)


@pytest.mark.parametrize(
    ("sizes", "dtype", "flops", "traffic", "seconds"),
    [
        ((4096, 1024, 2048), torch.bfloat16, 2**34, (8 + 4 + 16) * MIB, 2**34 / 700e12),
        ((4096, 1024, 2048), torch.float32, 2**34, (16 + 8 + 32) * MIB, 2**34 / 50e12),
        ((4096, 1024, 8), torch.bfloat16, 2**26, 8 * MIB + 2**14 + 2**16, (8 * MIB + 2**14 + 2**16) / 2.8e12),
    ],
)
def test_a_product_takes_the_longer_of_its_arithmetic_and_its_traffic(sizes, dtype, flops, traffic, seconds):
    step = step_of(multiply, *sizes, dtype)
    assert [(kernel.kind, kernel.flops, kernel.bytes) for kernel in step.kernels] == [("product", flops, traffic)]
    assert step.roofline_seconds == pytest.approx(seconds)


def move_memory():
    matrix = empty(1024, 1024)  # 2 MiB
    row = empty(1024)
    total = matrix + row.expand(1024, 1024)
    total.mul_(2)
    total.T[:512].float()
    total.copy_(matrix)
    matrix.index_select(0, empty(256, dtype=torch.long))


def test_other_kernels_move_what_they_read_and_write_and_views_move_nothing():
    assert [(kernel.name, kernel.bytes) for kernel in step_of(move_memory).kernels] == [
        ("add", 4 * MIB + 2048),
        ("mul_", 4 * MIB),
        ("_to_copy", 3 * MIB),
        ("copy_", 4 * MIB),
        ("index_select", MIB),
    ]


def allocate():
    first = empty(MIB)
    view = first[:1]  # which keeps all 2 MiB alive
    del first
    second = empty(4 * MIB)
    byte = empty(1, dtype=torch.uint8)
    torch.zeros_like(second, device="meta")
    del second, byte, view
    empty(5 * MIB)


def test_the_peak_is_the_most_that_lives_at_once_in_blocks_of_512_bytes():
    assert step_of(allocate).peak_bytes == 2 * MIB + 8 * MIB + 512


def cross_to_and_from_the_host():
    torch.arange(8).to("cuda", non_blocking=True)
    numbers = torch.arange(8).to("cuda")
    assert numbers.sum().item() == 28
    assert numbers[numbers > 4].shape == (3,)
    numbers.nonzero()
    torch.cuda.synchronize()


def test_the_host_waits_for_values_for_sizes_and_for_blocking_uploads():
    causes = [wait.cause for wait in step_of(cross_to_and_from_the_host).waits]
    assert causes == ["upload", "read", "mask", "nonzero", "synchronize"]


def train_a_weight():
    weight = torch.nn.Parameter(empty(MIB, dtype=torch.float32))
    weight.grad = torch.empty_like(weight)
    torch.optim.AdamW([weight], fused=True).step()
    torch._foreach_mul_([torch.empty(8 * MIB)], 2.0)  # as clipping does to offloaded gradients


def test_fused_adam_reads_four_tensors_and_writes_three():
    (update,) = [kernel for kernel in step_of(train_a_weight).kernels if kernel.name == "_fused_adamw_"]
    assert update.bytes == pytest.approx(7 * 4 * MIB, abs=8)  # and the count of steps


def attend(width, is_masked):
    query, key, value = (empty(1, 4, 1024, width, requires_grad=True) for _ in range(3))
    mask = empty(1024, 1024, dtype=torch.bool) if is_masked else None
    functional.scaled_dot_product_attention(query, key, value, mask, is_causal=not is_masked).sum().backward()


@pytest.mark.parametrize(
    ("width", "is_masked", "library", "pairs"),
    [(128, False, "cudnn", 2**19), (128, True, "cudnn", 2**20), (512, False, "efficient", 2**19)],
)
def test_attention_computes_half_the_square_unless_it_has_a_mask(width, is_masked, library, pairs):
    step = step_of(attend, width, is_masked)
    one_product = 2 * pairs * 4 * width
    assert step.flops(f"{library} forward") == 2 * one_product
    assert step.flops(f"{library} backward") == 5 * one_product


@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize("window", [None, 100, 450, 5000])
@pytest.mark.parametrize(("queries", "keys"), [(500, 500), (300, 800), (800, 300)])
def test_the_area_of_a_block_is_that_of_its_mask(queries, keys, window, is_causal):
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    is_seen = distance < (window or torch.inf)
    if is_causal:
        is_seen &= distance >= 0
    # The area takes half of each score on the mask's two edges.
    assert _pairs(queries, keys, is_causal, window) == pytest.approx(is_seen.sum().item(), abs=queries / 2)


def transfer(how):
    join_ranks(8)
    shard = empty(32 * MIB)  # 64 MiB
    gathered = empty(256 * MIB)
    if how == "blocking":
        dist.all_gather_single(gathered, shard)
    elif how == "asynchronous":
        dist.all_gather_single(gathered, shard, async_op=True)
    elif how == "functional":  # as torch's context parallelism does it
        gathered = _functional_collectives.all_gather_single(shard, 0, dist.group.WORLD)
    else:  # as FSDP2 does it
        side = torch.cuda.Stream()
        with torch.cuda.stream(side):
            dist.all_gather_single(gathered, shard)
    multiply(4096, 4096, 4096, torch.bfloat16)
    if how == "on a stream":
        torch.cuda.current_stream().wait_stream(side)
    gathered.mul_(2)


@pytest.mark.parametrize("how", ["blocking", "asynchronous", "functional", "on a stream"])
def test_a_transfer_is_hidden_by_the_kernels_before_its_first_use(how):
    step = step_of(transfer, how)
    hidden = 0 if how == "blocking" else 2 * 4096**3 / 700e12
    assert step.sent_bytes == 7 * 64 * MIB
    assert step.exposed_seconds == pytest.approx(7 * 64 * MIB / 315e9 - hidden)


def receive_into_one_half(used_half):
    join_ranks(8)
    halves = empty(2, 32 * MIB)
    dist.irecv(halves[0], src=1)
    halves[used_half].mul_(2)


@pytest.mark.parametrize(("used_half", "seconds"), [(0, 64 * MIB / 315e9), (1, 0)])
def test_a_kernel_waits_only_for_the_part_of_a_buffer_that_it_uses(used_half, seconds):
    assert step_of(receive_into_one_half, used_half).exposed_seconds == pytest.approx(seconds)


def reduce_gradients():
    join_ranks(8)
    dist.all_reduce(empty(4 * MIB))
    dist.reduce_scatter_single(empty(MIB), empty(8 * MIB))


def test_a_ring_sends_seven_eighths_of_a_buffer_in_each_pass():
    assert step_of(reduce_gradients).sent_bytes == 2 * 7 * MIB + 14 * MIB


def run_ligers_experts():
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    hidden = empty(1024, 512, requires_grad=True)
    gate_up = empty(16, 2 * 256, 512, requires_grad=True)
    down = empty(16, 512, 256, requires_grad=True)
    chosen = empty(1024, 4, dtype=torch.int32)
    LigerFusedMoEFunction.apply(hidden, gate_up, down, chosen, empty(1024, 4)).sum().backward()


@pytest.mark.skipif(not find_spec("liger_kernel"), reason="Liger is for Linux")
def test_ligers_expert_kernels_count_as_products():
    weights_of_an_expert = 3 * 512 * 256
    assert step_of(run_ligers_experts).flops("product") == 3 * 2 * 1024 * 4 * weights_of_an_expert


def read_in_a_layer_and_outside():
    from transformers.modeling_layers import GradientCheckpointingLayer

    class Layer(GradientCheckpointingLayer):
        def forward(self, hidden):
            return hidden.sum().item()

    Layer()(empty(8))
    empty(8).sum().item()


def test_a_wait_in_a_layers_forward_pass_is_told_from_one_outside():
    assert [wait.is_in_layer for wait in step_of(read_in_a_layer_and_outside).waits] == [True, False]
