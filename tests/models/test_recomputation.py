"""The activation budget, and offloading to the host."""

import copy
import weakref
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from llamafactory_sp.devices import offload
from llamafactory_sp.devices.offload import HostStore
from llamafactory_sp.distributed.world import World
from llamafactory_sp.models.bridge import connect
from llamafactory_sp.models.fused.choice import Fused, fuse_layers
from llamafactory_sp.models.memory import tiled_mlp
from llamafactory_sp.models.memory.activation_budget import ActivationBudget, Footprint, Keeping, choose_keeping
from llamafactory_sp.models.memory.kept_products import Product
from llamafactory_sp.models.memory.recomputation import Recomputation
from tests.support.engines import AT_SCALE
from tests.support.models import tiny_config, token_rows
from tests.support.ranks import join_cpu_world, run_ranks, this_rank
from tests.support.training import (
    ONE_REVEALING_STEP,
    assert_gradients_equal,
    assert_step_matches_stock,
    gradients_of,
    shard_loss,
    stock_loss,
    train_on_ranks,
)

LAYERS, MIB = 6, 2**20
CPU = torch.device("cpu")


def tiny(model_type, **config):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(tiny_config(model_type, **{"num_hidden_layers": LAYERS} | config))


class Bench:
    """A model under a `Recomputation`, which notes the layers that are computed again."""

    def __init__(self, mib=None, host=None, stock=None, fused=(), tiles_mlp=False, **settings):
        torch.manual_seed(0)
        self.stock = stock or tiny("llama")
        model = copy.deepcopy(self.stock)
        fuse_layers(model, fused)
        connect(model, tiles_mlp=tiles_mlp)
        model.activation_checkpointing_enable()
        budget = mib and ActivationBudget(mib / 1024, World(), **settings)
        self.model, self.recomputation = model, Recomputation(keeps_attention=True, host=host, budget=budget)
        self.recomputation.connect(model)
        self._calls = []
        for number, layer in enumerate(model.model.layers):
            layer.mlp.register_forward_pre_hook(lambda *_, number=number: self._calls.append(number))

    def loss(self, rows):
        self._calls.clear()
        return shard_loss(self.model, rows, self.recomputation)

    def recomputed(self, length):
        rows = token_rows((length, 5))
        expected = gradients_of(self.stock, stock_loss(self.stock, rows))
        assert_gradients_equal(gradients_of(self.model, self.loss(rows)), expected, 1e-5, None)
        return sorted(self._calls[len(self.model.model.layers) :])


class LiveMemory(TorchDispatchMode):
    """What was allocated under it and is still held."""

    def __init__(self, model):
        super().__init__()
        self._weights = {weight.untyped_storage() for weight in model.parameters()}
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        result = operator(*args, **kwargs or {})
        self._storages |= {leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)}
        return result

    @property
    def bytes(self):
        return sum(storage.nbytes() for storage in self._storages if storage not in self._weights)


def bytes_held(bench, length, autocasts=False):
    """Return what the layers of a forward pass leave for the backward pass."""
    with LiveMemory(bench.model) as memory, torch.autocast("cpu", torch.bfloat16, enabled=autocasts):
        loss = bench.loss(token_rows((length, 1)))
    of_the_head = bench.model.lm_head.weight.nbytes + 2 * length * 32 * 4  # and of the last norm
    return memory.bytes - of_the_head if loss.requires_grad else None


def test_short_micro_batches_skip_recomputation_and_long_ones_keep_their_last_layers():
    bench = Bench(mib=2)
    assert bench.recomputed(100) == [0, 1, 2, 3, 4, 5]  # which measures them
    assert bench.recomputed(100) == []
    assert bench.recomputed(300) == [0, 1, 2]
    assert bench.recomputed(1500) == [0, 1, 2, 3, 4, 5]
    assert bench.recomputed(10) == []


@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("first", [20, 500])
def test_what_a_forward_pass_holds_fills_the_budget_to_within_a_layer(first, autocasts):
    held = partial(bytes_held, Bench(mib=2), autocasts=autocasts)
    held(first)
    assert held(250) <= 2 * MIB
    for length in (250, 350):
        assert 2 * MIB - length * 2200 < held(length) <= 2 * MIB


@pytest.mark.parametrize("lengths", [(300, 250), (40, 600, 250)], ids=str)
def test_a_shard_of_one_tile_keeps_to_a_budget_that_was_measured_on_several(monkeypatch, lengths):
    monkeypatch.setattr(tiled_mlp, "TILE_TOKENS", 256)
    bench = Bench(mib=1.5, tiles_mlp=True)
    assert max(bytes_held(bench, length) for length in lengths) <= 1.5 * MIB


def test_under_zero3_the_choice_stays_that_of_the_longest_micro_batch():
    bench = Bench(mib=2, holds_steady=True)
    assert [bench.recomputed(length) for length in (300, 300, 10, 100)][1:] == [[0, 1, 2]] * 3


def test_the_automatic_budget_leaves_a_tenth_of_the_fullest_card_and_room_for_longer_shards(monkeypatch, caplog):
    def whole_layers(budget, tokens):
        return sum(layer.is_whole for layer in budget.keeping(tokens) or ())

    def one_rank():
        free, reserved, peak = (20, 50, 40) if this_rank() else (40, 30, 20)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free * 2**30, 80 * 2**30))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: reserved * 2**30)
        monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: peak * 2**30)
        monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0)
        budget, kept = ActivationBudget(None, join_cpu_world()), []
        budget.record(999 + this_rank(), [Footprint(2**30 * (1 + this_rank()), 0)] * 36)
        for held, was_skipped in ((9, this_rank()), (9, False), (3, False), (9, False)):
            kept.append(whole_layers(budget, 1000))
            budget.note_checkpoints(held * 2**30)
            budget.finish_step(was_skipped=was_skipped)
        return [*kept, whole_layers(budget, 2000)], caplog.messages

    # The 30 GiB that are left less 8, and the 3 that checkpoints took in the second step that was taken.
    # At twice the length a layer takes 4 GiB, and its temporaries grow by up to 6.
    assert run_ranks(2, one_rank) == [([0, 0, 0, 12, 4], ["Activation budget: 25.0 GiB for each rank."])] * 2


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (20, [Keeping(), Keeping()]),
        (25, [Keeping(), Keeping(products={1})]),
        (40, [Keeping(products={1}), Keeping(products={0, 1})]),
        (84, [Keeping(products={0, 1})] * 2),
        (85, [Keeping(products={0, 1}), Keeping(is_whole=True)]),
        (120, [Keeping(is_whole=True)] * 2),
    ],
)
def test_the_budget_goes_to_the_deepest_products_first_and_to_whole_layers_last(budget, expected):
    layer = Footprint(whole=60, checkpointed=10, products=(Product(10, depth=4096), Product(5, depth=12288)))
    assert choose_keeping([layer, layer], budget) == expected


def operations_of(bench, length):
    """Of the dense products in a step's backward pass, once its gradients have been compared with stock's."""
    for _ in range(2):  # the first pass measures the layers
        recomputed = bench.recomputed(length)
    loss = bench.loss(token_rows((length, 5)))
    with FlopCounterMode(display=False, custom_mapping=IN_PLACE_PRODUCTS) as counter:
        loss.backward()
    return counter.get_total_flops(), recomputed


IN_PLACE_PRODUCTS = {
    torch.ops.aten.addmm_: lambda total, left, right, **_: 2 * left.numel() * right[1],
    torch.ops.aten._grouped_mm: lambda left, right, *_, **__: 2 * left.numel() * right[-1],
}


def with_lora(model):
    settings = LoraConfig(target_modules=["q_proj", "v_proj", "up_proj", "down_proj"], init_lora_weights=False, r=2)
    return inject_adapter_in_model(settings, model)


def with_lora_on_experts(model):
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    settings = LoraConfig(target_modules=["q_proj"], target_parameters=stacks, init_lora_weights=False, r=2)
    return inject_adapter_in_model(settings, model)


@pytest.mark.parametrize(
    ("model_type", "prepare"),
    [
        ("llama", None),
        ("llama", with_lora),
        ("gemma3_text", None),
        ("qwen3_moe", None),
        ("qwen3_moe", with_lora_on_experts),
    ],
    ids=["full", "lora", "a norm after the MLP", "experts", "adapted experts"],
)
def test_kept_products_spare_all_recomputed_products_in_less_memory_than_whole_layers(model_type, prepare):
    def bench(mib):
        stock = tiny(model_type, num_hidden_layers=2)
        return Bench(mib, stock=prepare(stock) if prepare else stock, fused=[Fused.PROJECTION, Fused.EXPERTS])

    with torch.compiler.set_stance("force_eager"):
        whole = bench(100)
        never_recomputing, _ = operations_of(whole, 200)
        (footprints,) = whole.recomputation.budget._measured.values()
        needed = sum(layer.checkpointed + sum(one.bytes for one in layer.products) for layer in footprints)
        keeping = bench(needed / MIB)
        operations, _ = operations_of(keeping, 200)
        assert operations_of(bench(None), 200)[0] > 1.25 * never_recomputing
    assert not any(layer.is_whole for layer in keeping.recomputation.budget.keeping(200))
    routers = 2 * (2 * 200 * 32 * 32) * (model_type == "qwen3_moe")  # which are no linear layers
    assert operations == never_recomputing + routers
    assert needed < 0.75 * sum(layer.whole for layer in footprints)


def test_a_kept_product_that_the_layer_writes_to_is_computed_again():
    stock = tiny("llama", num_hidden_layers=2)
    for layer in stock.model.layers:
        layer.self_attn.v_proj.register_forward_hook(lambda module, inputs, output: output.mul_(3))
    bench = Bench(0.4, stock=stock, fused=[Fused.PROJECTION])
    for _ in range(2):
        bench.recomputed(200)
    assert all({0, 1, 2} <= layer.products for layer in bench.recomputation.budget.keeping(200))


@pytest.mark.parametrize(("model_type", "more_passes"), [("llama", 0), ("gemma3_text", 1)])
def test_a_tiled_mlp_runs_a_third_time_only_if_a_norm_needs_its_result(monkeypatch, model_type, more_passes):
    monkeypatch.setattr(tiled_mlp, "TILE_TOKENS", 64)
    plain, tiled = (
        operations_of(Bench(stock=tiny(model_type, num_hidden_layers=2), tiles_mlp=tiles), 200)[0]
        for tiles in (False, True)
    )
    gate_and_up = 2 * (2 * 200 * 32 * 2 * 48)
    assert tiled - plain == more_passes * gate_and_up


@pytest.mark.on_gpus_too
@pytest.mark.parametrize(
    ("engine", "model_type", "settings"),
    [
        ("ddp", "qwen3_5_text", {"keep_attention_results": False}),
        ("zero3", "llama", {"tiled_mlp": True}),
        ("fsdp2", "qwen3_moe", {"use_unsloth_gc": True}),
    ],
)
def test_ranks_with_unequal_shards_agree_on_the_layers(run_options, tiny_model, engine, model_type, settings):
    rows = token_rows((100, 9), (8, 3), (9, 2), (11, 4), (120, 50), (13, 2), (30, 30), (31, 2))
    options = run_options | ONE_REVEALING_STEP | AT_SCALE[engine] | settings | {"disable_shuffling": True}
    options |= {"sequence_parallel_size": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    options |= {"activation_budget_gib": 0.2 / 1024, "model_name_or_path": tiny_model(model_type)}
    train_on_ranks(2, options, train_dataset=rows)
    assert_step_matches_stock(options, rows)


class LateStreams(TorchDispatchMode):
    """Streams at their worst: a copy on the side stream happens only once the compute stream waits for it."""

    def __init__(self):
        super().__init__()
        self.events, self._pending, self._has_waited = [], [], False

    def Stream(self):
        return type("Side", (), {"wait_stream": lambda *_: setattr(self, "_has_waited", True)})()

    def current_stream(self):
        return self

    def wait_stream(self, side):
        for target, source in self._pending:
            target.copy_(source)
        self._pending.clear()
        self.events.append("wait")

    @contextmanager
    def stream(self, side):
        assert self._has_waited, "the side stream did not wait for the work before it"
        self.events.append("copy")
        with self:
            yield
        self._has_waited = False

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        assert (operator, args[2]) == (torch.ops.aten.copy_.default, True)
        self._pending.append(args[:2])
        return args[0].fill_(255)  # not a number, in any type


@pytest.fixture
def streams(monkeypatch):
    monkeypatch.setattr(offload, "SLAB_BYTES", 2**12)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "get_device_module", lambda device: late)
        late = LateStreams()
        late.store = HostStore(CPU)
    return late


def test_offloaded_layers_return_while_the_layer_after_them_runs_backward(streams):
    bench = Bench(host=streams.store)
    for layer in bench.model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda *_: streams.events.append("compute"))
    assert len(bench.recomputed(50)) == LAYERS
    layer = ["copy"] * 3  # its input, and attention's output and log-sum-exp
    forward = [*layer, "compute", "wait"] * LAYERS
    backward = [*layer, *["wait", *layer, "compute"] * (LAYERS - 1), "wait", "compute"]
    assert streams.events == ["wait", *forward, *backward]


def test_host_memory_is_used_again_and_exceeds_the_tensors_by_less_than_a_slab(streams):
    bench = Bench(host=streams.store)
    for length in (50, 21, 50, 33):
        bench.recomputed(length)
    needed = LAYERS * 50 * (32 + 32 + 4) * 4
    assert needed <= sum(slab.nbytes for slab in streams.store._slabs) < needed + offload.SLAB_BYTES


def test_frozen_layers_hold_no_host_memory(streams):
    bench = Bench(host=streams.store)
    bench.model.disable_input_require_grads()
    for model in (bench.model, bench.stock):
        model.requires_grad_(False).model.layers[-1].requires_grad_()
    assert bench.recomputed(50) == [LAYERS - 1]
    assert sum(slab.nbytes for slab in streams.store._slabs) < 50 * (32 + 32 + 4) * 4 + offload.SLAB_BYTES


def test_offloading_frees_the_device():
    held = []
    for host in (None, HostStore(CPU)):
        bench = Bench(host=host)
        bench.recomputed(8)  # which allocates the slab
        with LiveMemory(bench.model) as memory:
            memory._weights |= {slab.untyped_storage() for slab in getattr(host, "_slabs", ())}
            loss = bench.loss(token_rows((400, 1)))
        held.append(memory.bytes if loss.requires_grad else None)
    assert held[0] - held[1] == LAYERS * 400 * (32 + 32 + 4) * 4
