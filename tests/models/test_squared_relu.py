"""The fused squared ReLU. test_fused.py compares it with the stock one inside Nemotron-H."""

import torch
from transformers.activations import ACT2FN

from llamafactory_sp.models.fused.choice import Fused, fuse_layers
from llamafactory_sp.models.fused.squared_relu import fused_squared_relu_forward
from tests.support.training import load_stock


def test_the_result_and_the_gradient_are_the_stock_ones():
    hidden = torch.randn(2, 9, 5, requires_grad=True)
    grad = torch.randn_like(hidden)
    activation = ACT2FN["relu2"]
    with torch.compiler.set_stance("force_eager"):
        outputs = [forward(hidden) for forward in (fused_squared_relu_forward(activation), activation)]
        ours, stock = ([output, *torch.autograd.grad(output, hidden, grad)] for output in outputs)
    torch.testing.assert_close(ours, stock)


def test_it_replaces_the_activation_of_nemotrons_mlps_and_experts_and_no_other(tiny_model):
    model = load_stock(tiny_model("nemotron_h"))
    assert fuse_layers(model, [Fused.SQUARED_RELU]) == [Fused.SQUARED_RELU]
    replaced = {name for name, module in model.named_modules() if "forward" in vars(module)}
    assert replaced == {name for name, _ in model.named_modules() if name.endswith(".act_fn")}
    assert any(".experts." in name for name in replaced)
    assert fused_squared_relu_forward(ACT2FN["relu"]) is None
