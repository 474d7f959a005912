"""The fused gated norm against the families' own. test_fused.py compiles it, inside whole models."""

import pytest
import torch
from transformers.models.falcon_h1.modeling_falcon_h1 import FalconH1RMSNormGated
from transformers.models.granitemoehybrid.modeling_granitemoehybrid import GraniteMoeHybridRMSNormGated
from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearRMSNormGated
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHRMSNormGated
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated

from llamafactory_sp.attention.kernels.interface import HeadSpec
from llamafactory_sp.attention.recurrent.selection import Mixing, RecurrentSpec
from llamafactory_sp.models.fused import gated_norm
from llamafactory_sp.models.fused.choice import Fused, fuse_layers
from llamafactory_sp.models.fused.gated_norm import check_gated_norm, fused_gated_norm_forward
from tests.support.training import load_stock

NORMS = {
    "delta net": lambda: Qwen3_5RMSNormGated(12, eps=0.01),
    "sigmoid": lambda: KimiLinearRMSNormGated(12, eps=0.01),
    "counted groups": lambda: FalconH1RMSNormGated(12, eps=0.01, n_groups=3, norm_before_gate=False),
    "counted groups, gated last": lambda: FalconH1RMSNormGated(12, eps=0.01, n_groups=2, norm_before_gate=True),
    "one group": lambda: GraniteMoeHybridRMSNormGated(12, 12, eps=0.01),
    "three groups": lambda: NemotronHRMSNormGated(12, 4, eps=0.01),
}


@pytest.fixture(autouse=True)
def _uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize("kind", NORMS)
def test_the_result_and_the_gradients_are_the_stock_ones(kind, is_trained):
    torch.manual_seed(0)
    norm = NORMS[kind]().requires_grad_(is_trained)
    norm.weight.data.normal_()
    hidden, gate = (torch.randn(9, 12, requires_grad=True) for _ in range(2))
    inputs = [hidden, gate, norm.weight] if is_trained else [hidden, gate]
    grad = torch.randn(9, 12)
    outputs = [forward(hidden, gate) for forward in (fused_gated_norm_forward(norm), norm)]
    ours, stock = ([output, *torch.autograd.grad(output, inputs, grad)] for output in outputs)
    torch.testing.assert_close(ours, stock)


def test_a_norm_with_another_gate_keeps_its_own_code():
    norm = NORMS["delta net"]()
    norm.activation = "gelu"
    assert fused_gated_norm_forward(norm) is None


@pytest.mark.parametrize("model_type", ["qwen3_next", "qwen3_5_moe_text", "granitemoehybrid", "nemotron_h"])
def test_each_family_gets_it(tiny_model, model_type):
    assert fuse_layers(load_stock(tiny_model(model_type)), [Fused.GATED_NORM]) == [Fused.GATED_NORM]


@pytest.mark.parametrize("rule", [Mixing.DELTA_RULE, Mixing.KIMI_DELTA_RULE, Mixing.MAMBA2])
def test_the_self_check_passes_sound_code_and_finds_a_wrong_gradient(monkeypatch, rule):
    def swapped(*arguments):
        grad_hidden, grad_gate, terms = gated_norm._gated_norm_gradients(*arguments)
        return grad_gate, grad_hidden, terms

    arguments = RecurrentSpec(4, rule, 4, 2, 8, 8), HeadSpec(torch.device("cpu"), torch.bfloat16, 4, 2, 8), 24
    check_gated_norm(*arguments)
    monkeypatch.setattr(gated_norm, "_fused_gated_norm_gradients", swapped)
    with pytest.raises(ValueError, match="differs from plain torch"):
        check_gated_norm(*arguments)
