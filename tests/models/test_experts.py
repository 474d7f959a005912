"""Routed experts on our grouped products and on SonicMoE, against transformers' loop over the experts."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM
from transformers.integrations import sonicmoe

from llamafactory_sp.attention.kernels.interface import HeadSpec
from llamafactory_sp.distributed.world import World
from llamafactory_sp.models.fused.choice import Fused, Sizes, choose_fused, fuse_layers
from llamafactory_sp.models.fused.expert_activation import Gate, gate_of
from tests.support.models import tiny_config, token_rows
from tests.support.training import assert_gradients_equal, gradients_of, stock_loss

ROWS = token_rows((40, 30), (1, 1), (3, 2))
SIZES = Sizes(HeadSpec(torch.device("cpu"), torch.float32, 4, 2, 8), 32, 64)


@pytest.fixture(autouse=True)
def _uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


def looping_model(model_type, **config):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(model_type, **config), attn_implementation="eager")
    model.set_experts_implementation("eager")
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(std=0.3)
    return model


def assert_same_gradients(ours, stock):
    assert_gradients_equal(*(gradients_of(model, stock_loss(model, ROWS)) for model in (ours, stock)), 1e-5, None)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("qwen3_moe", {}),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}),
        ("mixtral", {"hidden_act": "relu"}),
        ("gpt_oss", {}),
        ("llama4_text", {"num_experts_per_tok": 2}),
    ],
    ids=["idle experts", "GELU", "another activation", "biases and clamps", "scaled inputs"],
)
def test_fused_experts_give_the_loops_gradients(model_type, config):
    stock = looping_model(model_type, **config)
    ours = copy.deepcopy(stock)
    assert fuse_layers(ours, [Fused.EXPERTS]) == [Fused.EXPERTS]
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize("form", Gate)
def test_each_fused_gate_has_autograds_gradients_beyond_the_clamps_too(form):
    torch.manual_seed(0)
    inputs = [(9 * torch.randn(50, 16)).double().requires_grad_(), torch.rand(50, 1).double().requires_grad_()]
    ours, plain = form.fused()(*inputs), form.plain(inputs[0]) * inputs[1]
    grad = torch.randn_like(ours)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, grad) for output in (ours, plain)))


def test_gpt_oss_has_the_clamped_gate():
    assert gate_of(looping_model("gpt_oss").model.layers[0].mlp.experts._apply_gate) is Gate.CLAMPED


def stand_in_for_sonic_moe(monkeypatch, error=0.0):
    """Its kernels need a Hopper card. This has their signature, and their layout of the weights."""

    def kernel(x, scores, tokens, experts, w1, b1, w2, b2, *, E, activation_type, concat_layout, **_):
        assert (activation_type, concat_layout, w1.shape[2], w1.dtype) == ("swiglu", True, E, x.dtype)
        gate, up = torch.einsum("rh,ihr->ri", x[tokens], w1[..., experts]).chunk(2, -1)
        rows = torch.einsum("ri,hir->rh", functional.silu(gate) * up, w2[..., experts])
        calls.append(x.dtype)
        return torch.zeros_like(x).index_add(0, tokens, rows * scores[:, None] * (1 + error)), None

    calls = []
    loaded = sonicmoe.SonicMoE(SimpleNamespace(SWIGLU="swiglu"), kernel)
    monkeypatch.setattr(sonicmoe, "load_sonicmoe_kernel", lambda: loaded)
    return calls


@pytest.mark.parametrize(("model_type", "used"), [("qwen3_moe", Fused.SONIC_MOE), ("gpt_oss", Fused.EXPERTS)])
def test_sonic_moe_takes_plain_swiglu_experts_in_the_compute_type(monkeypatch, model_type, used):
    calls = stand_in_for_sonic_moe(monkeypatch)
    stock = looping_model(model_type)
    ours = copy.deepcopy(stock)
    assert fuse_layers(ours, choose_fused([Fused.EXPERTS, Fused.SONIC_MOE], SIZES, World())) == [used]
    assert_same_gradients(ours, stock)
    calls.clear()
    with torch.autocast("cpu", torch.bfloat16):
        stock_loss(ours, ROWS[:1])
    assert calls == [torch.bfloat16] * 2 * (used == Fused.SONIC_MOE)


def test_a_sonic_moe_that_computes_wrongly_is_dropped(monkeypatch):
    stand_in_for_sonic_moe(monkeypatch, error=0.02)
    assert choose_fused([Fused.EXPERTS, Fused.SONIC_MOE], SIZES, World()) == (Fused.EXPERTS,)
