"""LoRA and QLoRA on routed experts as grouped products, against PEFT's merged weights."""

import copy
import json

import pytest
import torch
from bitsandbytes import functional as bnb
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import ParamWrapper
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from llamafactory_sp import UserError
from llamafactory_sp.config.options import LoraOptions, ModelOptions, VisionOptions
from llamafactory_sp.models import packed_stacks
from llamafactory_sp.models.anatomy import adapter_off, without_adapter
from llamafactory_sp.models.expert_stacks import expert_stacks
from llamafactory_sp.models.fused.choice import Fused, fuse_layers
from llamafactory_sp.models.loading.pretrained import load_config, load_weights, quantisation
from llamafactory_sp.models.packed_stacks import PackedStack, unpack_stacks
from llamafactory_sp.models.tuning.adapters import load_adapter, read_base_changes, save_base_changes
from llamafactory_sp.models.tuning.methods import add_adapter
from tests.support.models import tiny_config, token_rows
from tests.support.sweep import swept
from tests.support.training import assert_gradients_equal, gradients_of, stock_loss

ROWS = token_rows((40, 30), (3, 2))
WIDTHS = {"intermediate_size": 24, "moe_intermediate_size": 24}  # no stack is square, which would hide a transposition
BOTH = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.fixture(autouse=True)
def _uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


def looping_model(family, **config):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(family, **WIDTHS | config), attn_implementation="eager")
    model.set_experts_implementation("eager")
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(std=0.3)
    return model


def with_adapter(model, **options):
    """Return the model with our adapter, whose second matrices are not zero."""
    model = add_adapter(model, LoraOptions(**options), VisionOptions(), has_new_tokens=False)
    torch.manual_seed(1)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data.normal_(std=0.05)
    return model


def grouped(model, fused=()):
    fuse_layers(without_adapter(model), fused)
    return model


def assert_same_step(ours, stock):
    losses = [stock_loss(model, ROWS) for model in (ours, stock)]
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-5)
    assert_gradients_equal(gradients_of(ours, losses[0]), gradients_of(stock, losses[1]), 1e-5, None)


class Operations(TorchDispatchMode):
    """Records the types of all grouped products, and the shapes of all tensors that are not views."""

    def __init__(self):
        super().__init__()
        self.grouped_types = set()
        self.new_shapes = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if operation is torch.ops.aten._grouped_mm.default:
            self.grouped_types |= {args[0].dtype, args[1].dtype}
        if isinstance(result, torch.Tensor) and not operation.is_view:
            self.new_shapes.add(tuple(sorted(result.shape)))
        return result


@pytest.mark.parametrize("fused", [(), [Fused.EXPERTS]], ids=["plain", "fused"])
@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("qwen3_moe", {}, {"lora_rank": 3, "use_rslora": True}),
        ("gpt_oss", {}, {}),
        ("llama4_text", {"num_experts_per_tok": 2}, {"lora_rank": 5}),
        swept("nemotron_h", {}, {}),
        swept("mixtral", {}, {"lora_target": ("w2",)}),
        swept("deepseek_v3", {}, {"lora_target": ("experts.gate_up_proj",)}),
        swept("ergo", {"num_experts": 4, "num_experts_per_tok": 2}, {}),
    ],
    ids=["idle experts", "biases", "transposed", "no gate", "second only", "first only", "a norm after each expert"],
)
def test_the_loss_and_the_gradients_are_pefts(family, config, options, fused):
    stock = with_adapter(looping_model(family, **config), **options)
    ours = grouped(copy.deepcopy(stock), fused)
    assert_same_step(ours, stock)
    with adapter_off(ours), torch.no_grad():
        base_loss = stock_loss(looping_model(family, **config), ROWS)
        assert stock_loss(ours, ROWS).item() == pytest.approx(base_loss.item(), rel=1e-5)


def test_a_program_may_merge_the_adapter_or_add_another():
    settings = LoraConfig(target_modules=[], target_parameters=BOTH, r=4, init_lora_weights=False)
    stock = get_peft_model(looping_model("mixtral"), settings)
    stock.add_adapter("other", copy.deepcopy(settings))
    ours = grouped(copy.deepcopy(stock))
    for model in (ours, stock):
        model.base_model.set_adapter(["default", "other"])
    assert_same_step(ours, stock)
    expected = stock_loss(stock, ROWS).item()
    ours.merge_adapter()
    assert stock_loss(ours, ROWS).item() == pytest.approx(expected, rel=1e-5)


def test_under_bfloat16_every_product_is_in_bfloat16_and_nothing_has_the_size_of_a_stack():
    model = with_adapter(looping_model("qwen3_moe").bfloat16(), lora_rank=3)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    stacks = {tuple(sorted(weight.shape)) for weight in model.parameters() if weight.ndim == 3}
    with Operations() as seen, torch.autocast("cpu", torch.bfloat16):
        stock_loss(grouped(model), ROWS).backward()
    assert seen.grouped_types == {torch.bfloat16}
    assert len(stacks) == 2
    assert not stacks & seen.new_shapes


def test_dropout_acts_on_the_adapters_input_alone():
    model = grouped(with_adapter(looping_model("mixtral"), lora_dropout=0.5)).train()
    second = without_adapter(model).model.layers[0].mlp.experts
    first = second.base_layer
    tokens = torch.randn(20, 32, requires_grad=True)
    picks = torch.arange(4).repeat_interleave(5)[:, None]  # in order, so the rows of both masks are the tokens
    weights = torch.rand(20, 1)
    torch.manual_seed(2)
    ours = second(tokens, picks, weights)

    def project(wrapper, x):
        update = wrapper.get_delta_weight("default")[picks[:, 0]]
        base = torch.einsum("toi,ti->to", wrapper.get_param()[picks[:, 0]], x)
        return base + torch.einsum("toi,ti->to", update, functional.dropout(x, 0.5))

    torch.manual_seed(2)
    gate, up = project(first, tokens).chunk(2, -1)
    expected = project(second, functional.silu(gate) * up) * weights
    inputs = [tokens, *(weight for weight in second.parameters() if weight.requires_grad)]
    grad = torch.randn_like(ours)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, grad) for output in (ours, expected)))


def dropouts_of(model):
    layers = [layer for layer in model.modules() if hasattr(layer, "lora_dropout")]
    return {(isinstance(layer, ParamWrapper), getattr(layer.lora_dropout["default"], "p", 0)) for layer in layers}


def test_an_adapter_with_dropout_loads_in_peft_and_keeps_its_dropout_when_it_is_continued(tmp_path):
    model = grouped(with_adapter(looping_model("mixtral"), lora_dropout=0.25)).eval()
    model.save_pretrained(tmp_path)
    save_base_changes(model, tmp_path)
    stock = PeftModel.from_pretrained(looping_model("mixtral"), tmp_path)
    assert stock_loss(stock, ROWS).item() == pytest.approx(stock_loss(model, ROWS).item(), rel=1e-5)
    continued = load_adapter(looping_model("mixtral"), str(tmp_path), is_trainable=True)
    assert dropouts_of(continued) == dropouts_of(model) == {(True, 0.25), (False, 0.25)}
    assert read_base_changes([str(tmp_path)])["format_version"] == 2

    # Another tool's adapter states its dropout, which PEFT would refuse.
    (tmp_path / "base_model_changes.json").unlink()
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_dropout": 0.1}))
    assert dropouts_of(load_adapter(looping_model("mixtral"), str(tmp_path))) == {(True, 0.1), (False, 0.1)}

    without_experts = with_adapter(looping_model("mixtral"), lora_dropout=0.25, lora_target=("q_proj",))
    assert without_experts.active_peft_config.lora_dropout == 0.25
    save_base_changes(without_experts, tmp_path)
    assert read_base_changes([str(tmp_path)])["format_version"] == 1  # which earlier releases can read


def load_quantised(folder, **options):
    source = ModelOptions(model_name_or_path=str(folder))
    config = load_config(source, (), 64)
    placement = quantisation(config, LoraOptions(**options), torch.float32, torch.device("cpu"))
    return load_weights(config, source, torch.float32, **placement)


def round_trip(values, bits):
    if bits == 8:
        return bnb.dequantize_blockwise(*bnb.quantize_blockwise(values, blocksize=256))
    return bnb.dequantize_4bit(*bnb.quantize_4bit(values, quant_type="nf4"))


@pytest.mark.parametrize(
    ("family", "bits", "run_values"),
    [("mixtral", 4, 2**30), swept("gpt_oss", 4, 1), swept("llama4_text", 4, 2**30), swept("mixtral", 8, 1)],
)
def test_qlora_quantises_the_experts_and_gives_pefts_step_on_their_values(
    tmp_path, monkeypatch, family, bits, run_values
):
    monkeypatch.setattr(packed_stacks, "_RUN_VALUES", run_values)
    plain = looping_model(family, hidden_size=64, head_dim=16, intermediate_size=128, intermediate_size_mlp=64)
    plain.save_pretrained(tmp_path)
    ours, stock = (load_quantised(tmp_path, quantization_bit=bits, double_quantization=False) for _ in range(2))
    assert ours.quantization_method == "bitsandbytes"
    unpack_stacks(stock)
    assert expert_stacks(ours) == expert_stacks(plain) != []
    for name in expert_stacks(plain):
        values = plain.get_parameter(name).detach()
        assert ours.get_parameter(name).nbytes == values.numel() * bits // 8
        assert stock.get_parameter(name).equal(torch.stack([round_trip(matrix, bits) for matrix in values]))
    if bits == 4:  # the 8-bit linear layers round their inputs, which magnifies any difference
        ours = grouped(with_adapter(ours)).train()
        ours.activation_checkpointing_enable()
        assert_same_step(ours, with_adapter(stock).train())


def test_experts_that_cannot_be_quantised_or_adapted_are_never_left_silently(tmp_path, caplog):
    jetmoe = AutoModelForCausalLM.from_config(tiny_config("jetmoe", kv_channels=8, num_local_experts=4))
    jetmoe.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"cannot quantise .*layers\.0.*Set quantize_experts: false"):
        load_quantised(tmp_path, quantization_bit=4)
    model = load_quantised(tmp_path, quantization_bit=4, quantize_experts=False)
    assert not any(isinstance(weight, PackedStack) for weight in model.parameters())
    with_adapter(jetmoe)
    assert "The routed experts are not adapted" in caplog.text
    with pytest.raises(UserError, match=r"trains routed experts in full.*quantize_experts: false"):
        with_adapter(looping_model("mixtral"), quantization_bit=4, additional_target=("experts",))
