"""Models with indexed attention, beyond the one step that tests/models/test_families.py takes with each."""

import copy
import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers.models.mistral_large4.modeling_mistral_large4 import MistralLarge4TextRotaryEmbedding

import llamafactory_sp as sp
from llamafactory_sp.attention.indexed.picking import Picker
from llamafactory_sp.config.options import LoraOptions, ModelOptions
from llamafactory_sp.devices.offload import HostStore
from llamafactory_sp.families.indexers import head_weights
from llamafactory_sp.models.bridge import connect
from llamafactory_sp.models.loading.pretrained import load_config, load_weights, quantisation
from llamafactory_sp.models.memory.recomputation import Recomputation
from tests.support.engines import AT_SCALE, ENGINES
from tests.support.models import token_rows
from tests.support.ranks import run_ranks
from tests.support.steps import ROWS, check
from tests.support.sweep import swept
from tests.support.training import (
    assert_adapter_step_matches_stock,
    assert_gradients_equal,
    flattened,
    gradients_of,
    load_stock,
    save_adapter,
    shard_loss,
    stock_loss,
    train_on_ranks,
)

SHORT_ROWS = token_rows((61, 30), (5, 2), (20, 20))


@pytest.mark.on_gpus_too
@pytest.mark.parametrize(
    ("model_type", "size", "settings"),
    [
        ("deepseek_v32", 1, {}),
        ("hy_v4", 2, AT_SCALE["zero3"]),
        swept("glm_moe_dsa", 2, AT_SCALE["fsdp2"] | {"expert_parallel_size": 2, "sequence_parallel_mode": "ulysses"}),
        swept("qwen4_text", 2, AT_SCALE["fsdp2"] | {"disable_gradient_checkpointing": True}),
    ],
    ids=["one rank", "sinks under zero3", "shared picks under fsdp2", "pools without checkpoints"],
)
def test_engines_give_the_stock_step_and_leave_the_indexer_alone(step_of, model_type, size, settings):
    """The check includes the indexer's weights, whose gradient is none."""
    check(step_of(model_type, size) | settings, ranks=2 if size == 1 else 4)


def test_weight_decay_does_not_reach_the_indexer(step_of):
    options = step_of("deepseek_v32") | AT_SCALE["zero3"] | {"optim": "adamw_torch", "weight_decay": 0.5}
    train_on_ranks(2, options | {"learning_rate": 0.1}, train_dataset=SHORT_ROWS)
    before, after = (load_file(f"{options[name]}/model.safetensors") for name in ("model_name_or_path", "output_dir"))
    unchanged = {name for name in before if torch.equal(before[name], after[name]) and name.endswith(".weight")}
    assert unchanged == {name for name in before if ".indexer." in name and name.endswith(".weight")}


@pytest.mark.parametrize(("engine", "adapter"), [("zero3", {}), swept("fsdp2", {"use_dora": True})])
def test_an_adapter_on_the_folded_projection_gets_the_stock_gradient(step_of, tmp_path, engine, adapter):
    options = step_of("deepseek_v32") | AT_SCALE[engine] | {"finetuning_type": "lora"}
    targets = ["q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
    folder = save_adapter(options["model_name_or_path"], tmp_path / "adapter", target_modules=targets, **adapter)
    options["adapter_name_or_path"] = str(folder)
    train_on_ranks(2, options, train_dataset=ROWS)
    assert_adapter_step_matches_stock(options, ROWS)


def test_a_bias_in_the_folded_projection_is_refused(tiny_model):
    settings = LoraConfig(target_modules=["kv_b_proj"], lora_bias=True)
    with pytest.warns(UserWarning, match="lora_bias"):
        model = get_peft_model(load_stock(tiny_model("deepseek_v32")), settings)
    connect(model)
    with pytest.raises(sp.UserError, match="without lora_bias"):
        shard_loss(model, SHORT_ROWS)


@pytest.mark.parametrize("keeps_attention", [True, False])
def test_a_recomputation_takes_the_picks_of_the_first_pass(tiny_model, monkeypatch, keeps_attention):
    """Of the three layers, the second takes the picks of the first."""
    stock = load_stock(tiny_model("glm_moe_dsa"))
    model = copy.deepcopy(stock).train()
    model.activation_checkpointing_enable()
    connect(model)
    recomputation = Recomputation(keeps_attention=keeps_attention, host=None, budget=None)
    recomputation.connect(model)
    calls = []
    pick = Picker.pick
    monkeypatch.setattr(Picker, "pick", lambda *arguments: calls.append(arguments) or pick(*arguments))
    ours = gradients_of(model, shard_loss(model, SHORT_ROWS, recomputation))
    assert len(calls) == 2
    assert_gradients_equal(ours, gradients_of(stock, stock_loss(stock, SHORT_ROWS)), 1e-5, None)


@pytest.mark.parametrize(
    ("model_type", "every_key"), [("deepseek_v32", {"index_topk": 64}), ("qwen4_text", {"indexer_budget": 66})]
)
def test_bf16_rounds_no_more_than_stock_does(tiny_model, model_type, every_key):
    """Each query picks every key, since rounding would flip some picks, and that says nothing about the products."""
    stock = load_stock(tiny_model(model_type, mlp_layer_types=["dense", "dense"], **every_key))
    model = copy.deepcopy(stock)
    connect(model)
    exact = flattened(gradients_of(stock, stock_loss(stock, SHORT_ROWS)))
    with torch.autocast("cpu", torch.bfloat16):
        losses = {model: shard_loss(model, SHORT_ROWS), stock: stock_loss(stock, SHORT_ROWS)}
    errors = {one: (flattened(gradients_of(one, loss)) - exact).norm() for one, loss in losses.items()}
    assert 0 < errors[model] <= 2 * errors[stock]


def test_offloading_leaves_only_the_picks_that_are_shared_on_the_device(tiny_model, monkeypatch):
    """The third layer takes the picks of the second. Stock also hands the second those of the first."""
    model = load_stock(tiny_model("glm_moe_dsa", indexer_types=["full", "full", "shared"])).train()
    model.activation_checkpointing_enable()
    connect(model)
    recomputation = Recomputation(keeps_attention=False, host=HostStore(torch.device("cpu")), budget=None)
    recomputation.connect(model)
    storages = []
    pick = Picker.pick

    def noting(*arguments):
        picks = pick(*arguments)
        storages.append(weakref.ref(picks.untyped_storage()))
        return picks

    monkeypatch.setattr(Picker, "pick", noting)
    loss = shard_loss(model, SHORT_ROWS, recomputation)
    assert [storage() is not None for storage in storages] == [False, True]
    loss.backward()


@pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deep", "pickled"]
)
def test_a_copy_runs_on_a_shard_and_as_stock_does(tiny_model, copied):
    """Programs make their frozen reference so."""
    stock = load_stock(tiny_model("deepseek_v32"))
    model = copy.deepcopy(stock)
    connect(model)
    reference = copied(model)
    expected = stock_loss(stock, SHORT_ROWS)
    torch.testing.assert_close(shard_loss(reference, SHORT_ROWS), expected)
    torch.testing.assert_close(stock_loss(reference, SHORT_ROWS), expected)


def test_qlora_picks_by_the_true_weights_of_the_indexers_heads(tiny_model):
    """Left to itself, transformers quantises Hy4's `weights_proj`, and then casts that layer's input to integers."""
    source = ModelOptions(model_name_or_path=str(tiny_model("hy_v4")))
    config = load_config(source, (), 64)
    lora = LoraOptions(quantization_bit=4, quantize_experts=False)
    placement = quantisation(config, lora, torch.float32, torch.device("cpu"))
    model = load_weights(config, source, torch.float32, **placement)
    unquantised = {name.rpartition(".")[2] for name, module in model.named_modules() if type(module) is torch.nn.Linear}
    assert unquantised == {"weights_proj", "lm_head"}
    connect(model)
    torch.testing.assert_close(shard_loss(model, SHORT_ROWS), stock_loss(model, SHORT_ROWS))


def test_weights_of_heads_that_a_program_has_quantised_get_floats():
    projection = Linear4bit(64, 4, bias=False).to("cpu")
    hidden_states = torch.randn(1, 3, 64)
    expected = hidden_states[0] @ dequantize_4bit(projection.weight, projection.weight.quant_state).T
    torch.testing.assert_close(head_weights(SimpleNamespace(weights_proj=projection), hidden_states), expected)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "settings",
    [
        ENGINES["fsdp2"] | {"bf16": True},
        ENGINES["fsdp2"] | {"bf16": True, "finetuning_type": "lora"},
        ENGINES["zero3"] | {"bf16": True},
        {"pure_bf16": True},
    ],
    ids=["fsdp2", "lora under fsdp2", "zero3", "pure_bf16"],
)
def test_learned_rotary_frequencies_stay_in_float32(step_of, settings):
    options = step_of("mistral_large4") | settings

    def dtypes_in_forward():
        seen = set()
        forward = MistralLarge4TextRotaryEmbedding.forward

        def noting(module, *args, **kwargs):
            seen.add((module.alpha.dtype, module.inv_freq.dtype))
            return forward(module, *args, **kwargs)

        MistralLarge4TextRotaryEmbedding.forward = noting
        sp.train(options, train_dataset=SHORT_ROWS)
        return seen

    assert run_ranks(2, dtypes_in_forward)[0] == {(torch.float32, torch.float32)}


@pytest.mark.sweep
def test_their_own_unit_under_fsdp2_gives_them_the_stock_gradient(step_of):
    check(step_of("mistral_large4") | AT_SCALE["fsdp2"], rows=SHORT_ROWS)


@pytest.mark.parametrize("engine", ["zero2", swept("zero3_offload")])
def test_an_engine_that_would_round_them_is_refused(step_of, engine):
    def refusal():
        with pytest.raises(sp.UserError, match="would round the learned rotary frequencies"):
            sp.train(step_of("mistral_large4", 1) | ENGINES[engine] | {"bf16": True}, train_dataset=SHORT_ROWS)

    step_of("mistral_large4")  # so that the rank finds the model saved
    run_ranks(1, refusal)
