"""The real CUDA kernels, compiled functions and streams, in this process. One GPU plays every rank of a ring."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.integrations.sonicmoe import is_sonicmoe_loadable

from llamafactory_sp.attention.kernels.cpu import CpuFlashKernel
from llamafactory_sp.attention.kernels.cudnn import CudnnKernel
from llamafactory_sp.attention.kernels.flash import TorchFlashKernel
from llamafactory_sp.attention.kernels.interface import HeadShape, HeadSpec, Qkv
from llamafactory_sp.attention.kernels.selection import BY_OPTION, FASTEST_FIRST, PLAIN, choose_kernels, is_installed
from llamafactory_sp.attention.kernels.tiled import TiledKernel
from llamafactory_sp.attention.merge import fused_merge
from llamafactory_sp.attention.micro_batch import AttentionSettings
from llamafactory_sp.attention.separate import SeparateAttention
from llamafactory_sp.devices.offload import HostStore
from llamafactory_sp.distributed.world import World
from llamafactory_sp.models.bridge import connect
from llamafactory_sp.models.fused.choice import Fused, Sizes, choose_fused, fuse_layers
from llamafactory_sp.models.head import LossRule
from llamafactory_sp.models.memory.recomputation import Recomputation
from llamafactory_sp.sharding.blocks import consecutive
from tests.support.attention import (
    SOFTMAX,
    Problem,
    heads_of,
    make_plan,
    random_problem,
    relative_errors,
    ring_in_process,
    textbook,
)
from tests.support.models import tiny_config, token_rows
from tests.support.training import assert_gradients_equal, gradients_of, shard_loss, stock_loss

pytestmark = [
    pytest.mark.on_gpus_too,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU; run `make test-gpu` on one"),
]
WORLD = World(uses_gpu=True)
QWEN3_8B = HeadSpec(WORLD.device, torch.bfloat16, 32, 8, 128)
each_kernel = pytest.mark.parametrize(
    "kernel", [one for one in FASTEST_FIRST if not isinstance(one, CpuFlashKernel)], ids=lambda kernel: kernel.name
)


@pytest.fixture(autouse=True)
def _plans_at_once(monkeypatch):
    monkeypatch.setattr(CudnnKernel, "area_worth_a_plan", 0)


def with_fallback(kernel, **changes):
    if not is_installed(kernel.package) or not kernel.fits(QWEN3_8B._replace(**changes)):
        pytest.skip(f"{kernel.name} is not installed, or does not fit")
    return [kernel] if kernel.is_varlen else [kernel, TorchFlashKernel()]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_self_check_drops_nothing(caplog, dtype):
    heads = QWEN3_8B._replace(dtype=dtype)
    usable = [name for name, kernel in BY_OPTION.items() if is_installed(kernel.package) and kernel.fits(heads)]
    for preference in ("sdpa", *usable):
        assert PLAIN not in choose_kernels(preference, heads, WORLD)
    wanted = tuple(work for work in Fused if work is not Fused.SONIC_MOE or is_sonicmoe_loadable())
    assert choose_fused(wanted, Sizes(heads, 4096, 151_936), WORLD) == wanted
    assert "self-check" not in caplog.text


@each_kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [2, 8])
def test_kernels_err_no_more_in_a_ring(kernel, dtype, size):
    kernels = with_fallback(kernel)
    for lengths, split_all in (([8500], False), ([1500, 1, 333, 40, 41, 7], False), ([700, 1, 3, 65], True)):
        problem = random_problem(lengths, width=64).to(WORLD.device, dtype)
        expected, plan = textbook(problem, lengths), make_plan(lengths, size, split_all)
        alone = relative_errors(ring_in_process(problem, make_plan(lengths, 1), *kernels), expected)
        ring = relative_errors(ring_in_process(problem, plan, *kernels), expected)
        assert max(alone) < 2 * torch.finfo(dtype).eps
        assert all(error <= 2 * baseline for error, baseline in zip(ring, alone, strict=True))


@each_kernel
@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("size", [1, 4])
def test_windows_trees_and_softcap(kernel, softcap, size):
    kernels, lengths, parents = (
        with_fallback(kernel, has_softcap=bool(softcap)),
        [700, 300, 200, 300, 90, 333, 7],
        [None, 0, 0, 1, 1, None, None],
    )
    problem, plan = (
        random_problem(lengths, width=64).to(WORLD.device, torch.bfloat16),
        make_plan(lengths, size, False, parents),
    )
    results = ring_in_process(problem, plan, *kernels, window=128, softcap=softcap)
    assert max(relative_errors(results, textbook(problem, lengths, 128, parents, softcap))) < 0.02


@pytest.mark.parametrize(
    ("shape", "softcap"),
    [(HeadShape(8, 2, 512, 512), None), (HeadShape(4, 4, 192, 128), None), (HeadShape(4, 2, 256, 256), 50.0)],
    ids=["Gemma 4", "DeepSeek", "Gemma 2"],
)
@pytest.mark.parametrize("size", [1, 8])
def test_unusual_heads_get_fused_kernels_from_torch_alone(shape, softcap, size):
    heads = HeadSpec.of(shape, WORLD.device, torch.bfloat16, has_softcap=bool(softcap))
    kernels = choose_kernels("sdpa", heads, WORLD)
    assert PLAIN not in kernels
    lengths = [4300, 1, 333, 40]
    problem = random_problem(lengths, *shape).to(WORLD.device, torch.bfloat16)
    results = ring_in_process(problem, make_plan(lengths, size), *kernels, softcap=softcap, merge=fused_merge)
    assert max(relative_errors(results, textbook(problem, lengths, softcap=softcap))) < 0.02


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_towers_windows_attend_within_themselves(dtype):
    lengths = [64] * 40 + [48, 4, 900]
    problem = random_problem(lengths, 16, 16, 80).to(WORLD.device, dtype)
    (kernel,) = choose_kernels("auto", heads_of(problem), WORLD, only_varlen=True)
    assert kernel is not PLAIN
    inputs = [tensor.clone().requires_grad_() for tensor in problem[:3]]
    output = SeparateAttention(lengths, AttentionSettings(tower_kernel=kernel))(Qkv(*inputs), SOFTMAX)
    results = [output, *torch.autograd.grad(output, inputs, problem.grad_output)]
    expected = textbook(problem, lengths, images=consecutive(lengths))
    assert max(relative_errors(results, expected)) < (0.02 if dtype == torch.bfloat16 else 1e-5)


def test_the_end_of_a_sample_beyond_32_bit_offsets():
    if torch.cuda.get_device_properties().total_memory < 70 * 2**30:
        pytest.skip("needs a card of 80 GB")
    length, window = 2**19 + 1000, 64
    problem = Problem(
        *(torch.randn(length, heads, 128, device=WORLD.device, dtype=torch.bfloat16) for heads in (32, 8, 8, 32))
    )
    results = ring_in_process(problem, make_plan([length], 1), *choose_kernels("auto", QWEN3_8B, WORLD), window=window)
    expected = textbook(Problem(*(tensor[-1000:] for tensor in problem)), [1000], window)
    assert max(relative_errors(*([tensor[-900:] for tensor in side] for side in (results, expected)))) < 0.02


@pytest.mark.parametrize("size", [2, 8])
def test_the_tiled_kernel_in_float32(size):
    lengths = [1500, 1, 333]
    problem = random_problem(lengths).to(WORLD.device, torch.float32)
    results = ring_in_process(problem, make_plan(lengths, size), TiledKernel(tile=100))
    assert max(relative_errors(results, textbook(problem, lengths))) < 1e-5


def test_fused_and_offloaded_layers_neither_wait_for_the_host_nor_compile_again():
    torch.manual_seed(0)
    config = tiny_config("qwen3", hidden_size=256, head_dim=64, num_hidden_layers=4, initializer_range=0.05)
    stock = AutoModelForCausalLM.from_config(config)
    ours = copy.deepcopy(stock).to(WORLD.device)
    fuse_layers(ours, tuple(Fused))
    connect(ours, LossRule(is_fused=True))
    ours.activation_checkpointing_enable()
    recomputation = Recomputation(keeps_attention=True, host=HostStore(WORLD.device), budget=None)
    recomputation.connect(ours)
    kernels = choose_kernels("auto", QWEN3_8B._replace(num_heads=4, num_kv_heads=2, head_dim=64), WORLD)

    def check(*shapes):
        rows = token_rows(*shapes)
        with torch.autocast(WORLD.device.type, torch.bfloat16):
            loss = shard_loss(ours, rows, recomputation, AttentionSettings(kernels=kernels, merge=fused_merge))
        gradients = {name: gradient.cpu() for name, gradient in gradients_of(ours, loss).items()}
        assert_gradients_equal(gradients, gradients_of(stock, stock_loss(stock, rows)), 0.05, None)

    check((2100, 900), (50, 50))
    for layer in ours.model.layers:
        layer.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
        layer.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"), always_call=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        check((5000, 4100), (7, 7))
        check((90, 30))
