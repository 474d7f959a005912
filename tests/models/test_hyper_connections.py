"""The fused hyper-connections and the grouped norm against the families' own."""

import copy
from types import SimpleNamespace

import pytest
import torch
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextHyperConnection
from transformers.models.hy_v4.modeling_hy_v4 import HYV4HyperConnection, HYV4HyperHead
from transformers.models.qwen4.modeling_qwen4 import Qwen4TextGatedResidual

from llamafactory_sp.models.fused import hyper_connections
from llamafactory_sp.models.fused.hyper_connections import StreamSpec, check_connections, fused_connection_forward
from llamafactory_sp.models.fused.norm import fused_norm_forward
from llamafactory_sp.models.fused.projection import fused_projection_forward

CONFIG = SimpleNamespace(hidden_size=8, rms_norm_eps=0.01, hc_count=3, hc_lowrank=5)
vars(CONFIG).update(hc_mult=3, hc_eps=0.02, hc_magnitude=1.5, hc_sinkhorn_iters=3)
# Each kind, and the shape of a token's streams.
CONNECTIONS = {
    "gated residual": (lambda: Qwen4TextGatedResidual(CONFIG), [24]),
    "last gated residual": (lambda: Qwen4TextGatedResidual(CONFIG, use_combine=False), [24]),
    "independent streams": (lambda: HYV4HyperConnection(CONFIG), [3, 8]),
    "head": (lambda: HYV4HyperHead(CONFIG), [3, 8]),
    "exchanging streams": (lambda: Glm5NextTextHyperConnection(CONFIG), [3, 8]),
}


@pytest.fixture(autouse=True)
def _uncompiled():
    torch.manual_seed(0)
    with torch.compiler.set_stance("force_eager"):
        yield


def stock_and_fused(kind):
    build, shape = CONNECTIONS[kind]
    stock = build()
    for weight in stock.parameters():
        weight.data.normal_(std=0.5)
    fused = copy.deepcopy(stock)
    fused.forward = fused_connection_forward(fused)
    if "gated" in kind:
        fused.hc_norm.forward = fused_norm_forward(fused.hc_norm, feeds_projections=False)
        fused.input_mix_weight_down.forward = fused_projection_forward(fused.input_mix_weight_down)
    return stock, fused, torch.randn(2, 7, *shape)


def results(module, streams):
    outputs = module(streams)
    return outputs if isinstance(outputs, tuple) else (outputs,)


@pytest.mark.parametrize("kind", CONNECTIONS)
def test_the_results_and_the_gradients_are_the_stock_ones(kind):
    stock, fused, streams = stock_and_fused(kind)
    expected = results(stock, streams.requires_grad_())
    ours = results(fused, streams)
    torch.testing.assert_close(ours, expected)
    grads = [torch.randn_like(output) for output in expected]
    torch.testing.assert_close(
        torch.autograd.grad(ours, [streams, *fused.parameters()], grads),
        torch.autograd.grad(expected, [streams, *stock.parameters()], grads),
    )


@pytest.mark.parametrize(("kind", "uses_autocast"), [("independent streams", True), ("exchanging streams", False)])
def test_a_projection_that_stock_runs_in_float32_keeps_that_precision(kind, uses_autocast):
    stock, fused, streams = stock_and_fused(kind)
    with torch.autocast("cpu", torch.bfloat16, enabled=uses_autocast):
        *expected_weights, expected_mix = stock(streams.bfloat16())
        *weights, mix = fused(streams.bfloat16())
    torch.testing.assert_close(weights, expected_weights)  # in float32, where a downcast shows
    torch.testing.assert_close(mix, expected_mix)


@pytest.mark.parametrize("kind", CONNECTIONS)
def test_a_connection_that_computes_something_else_keeps_its_own_code(monkeypatch, kind):
    stock, _, _ = stock_and_fused(kind)
    forward = type(stock).forward
    monkeypatch.setattr(type(stock), "forward", lambda module, streams: forward(module, streams.flip(-1)))
    assert fused_connection_forward(stock) is None


@pytest.mark.parametrize("gates_values", [True, False])
def test_the_self_check_passes_sound_code_and_finds_a_wrong_gradient(monkeypatch, gates_values):
    def halved(*arguments):
        grad_streams, grad_logits = hyper_connections._mix_gradients(*arguments)
        return grad_streams, grad_logits / 2

    arguments = torch.randn(24, 32).bfloat16(), StreamSpec(4, gates_values)
    check_connections(*arguments)
    monkeypatch.setattr(hyper_connections, "_fused_mix_gradients", halved)
    with pytest.raises(ValueError, match="differs from plain torch"):
        check_connections(*arguments)
