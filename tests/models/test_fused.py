"""The fused functions, compiled as on a GPU, against stock transformers."""

import copy
from contextlib import nullcontext
from functools import cache, partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from llamafactory_sp.attention.kernels.cpu import CpuFlashKernel
from llamafactory_sp.attention.kernels.interface import HeadSpec
from llamafactory_sp.attention.merge import fused_merge
from llamafactory_sp.attention.micro_batch import AttentionSettings
from llamafactory_sp.config.options import LoraOptions
from llamafactory_sp.devices import compiling
from llamafactory_sp.distributed.world import World
from llamafactory_sp.families import TEXT_FAMILIES, decoder_of
from llamafactory_sp.models.anatomy import without_adapter
from llamafactory_sp.models.bridge import connect
from llamafactory_sp.models.fused import norm
from llamafactory_sp.models.fused.choice import Fused, Sizes, choose_fused, fuse_layers
from llamafactory_sp.models.fused.hyper_connections import ConnectionKind
from llamafactory_sp.models.head import LossRule
from llamafactory_sp.models.loading.pretrained import quantisation
from tests.support.attention import make_plan, random_problem, relative_errors, ring_in_process, textbook
from tests.support.engines import AT_SCALE
from tests.support.models import (
    IDLE_TOWERS,
    VOCABULARY_SIZE,
    random_model,
    tiny_config,
    token_rows,
    with_lasting_states,
)
from tests.support.sweep import swept, swept_if_akin, with_own_code
from tests.support.training import (
    ONE_REVEALING_STEP,
    assert_adapter_step_matches_stock,
    assert_gradients_equal,
    assert_step_matches_stock,
    gradients_of,
    gradients_under_sdpa,
    load_stock,
    log_of_training,
    run_training,
    save_adapter,
    shard_loss,
    step_in_float64,
    stock_loss,
)

ROWS = token_rows((61, 30), (9, 9), (1, 1), (37, 20))
TINY = Sizes(HeadSpec(torch.device("cpu"), torch.float32, 4, 2, 8), 32, VOCABULARY_SIZE)
ALL_WORK = tuple(work for work in Fused if work is not Fused.SONIC_MOE)  # which needs a GPU
LAYER_WORK = {Fused.NORM, Fused.ROPE, Fused.ACTIVATION}
# Their own code differs from ours, or lies inside the experts.
LEFT_ALONE = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "qwen2_moe", "gemma2", "gemma3_text", "phi3"), frozenset()),
    **dict.fromkeys(
        ("gemma4_text", "granite", "olmo2", "deepseek_v3", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
        frozenset(),
    ),
    **dict.fromkeys(("lfm2", "lfm3", "olmo_hybrid", "falcon_h1"), frozenset()),
    "mixtral": {Fused.ACTIVATION},
    "qwen3_moe": {Fused.ACTIVATION},
    "gpt_oss": {Fused.ACTIVATION, Fused.ROPE},
    "gpt2": LAYER_WORK,
    "cohere": {Fused.NORM, Fused.ROPE},
}
# Between them, these take every branch of the compiled functions. The others run the same functions uncompiled.
COMPILED = ("llama", "gemma2", "qwen3_5_text")


@pytest.fixture(scope="module", autouse=True)
def _compiled_once():
    """Forked ranks inherit the code."""
    assert choose_fused(ALL_WORK, TINY, World()) == ALL_WORK


def stock_model(model_type, **config):
    torch.manual_seed(0)
    model = random_model(tiny_config(model_type, **config), attn_implementation="eager")
    for name, weight in model.named_parameters():
        if "norm" in name or "bias" in name:
            weight.data += 0.3 * torch.randn_like(weight)  # they start at 0 or 1, which would hide a mix-up
    return with_lasting_states(model)


def fused_copy(stock):
    ours = copy.deepcopy(stock)
    in_use = fuse_layers(without_adapter(ours), ALL_WORK)
    connect(ours, LossRule(is_fused=True))
    ours.activation_checkpointing_enable()
    return ours, set(in_use)


def fused_loss(model, rows=ROWS):
    return shard_loss(model, rows, settings=AttentionSettings(merge=fused_merge))


def assert_matches(ours, stock):
    loss, expected = fused_loss(ours), stock_loss(stock, ROWS)
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    has_sdpa = decoder_of(stock.config).has_exact_sdpa
    other_stock = (lambda: gradients_under_sdpa(stock, lambda model: stock_loss(model, ROWS))) if has_sdpa else None
    exact = cache(lambda: step_in_float64(stock, lambda model: stock_loss(model, ROWS))[1])
    assert_gradients_equal(gradients_of(ours, loss), gradients_of(stock, expected), 1e-5, other_stock, exact)


@pytest.mark.parametrize("model_type", swept_if_akin([*with_own_code([*TEXT_FAMILIES, *IDLE_TOWERS]), "cohere"]))
def test_every_family_keeps_its_loss_and_gradients(model_type):
    stock = stock_model(model_type, attn_pdrop=0.0)
    ours, in_use = fused_copy(stock)
    if model_type in LEFT_ALONE:
        assert LAYER_WORK - in_use == LEFT_ALONE[model_type]
    assert (Fused.CONNECTIONS in in_use) == any(map(ConnectionKind.of, stock.modules()))
    with nullcontext() if model_type in COMPILED else torch.compiler.set_stance("force_eager"):
        assert_matches(ours, stock)
    assert not any("forward" in vars(module) for module in stock.modules())


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl", "smolvlm"])
def test_a_vision_models_decoder_is_fused_and_its_tower_left_alone(tiny_model, model_type):
    stock = load_stock(tiny_model(model_type))
    ours = copy.deepcopy(stock)
    assert set(fuse_layers(ours, ALL_WORK)) >= LAYER_WORK
    assert all(
        "language_model" in name or "text_model" in name
        for name, module in ours.named_modules()
        if "forward" in vars(module)
    )
    with torch.compiler.set_stance("force_eager"):
        gradients = [gradients_of(model, stock_loss(model, ROWS)) for model in (ours, stock)]
    assert_gradients_equal(*gradients, 1e-5, None)


@pytest.mark.parametrize("config", [{"hidden_act": "relu"}, {"hidden_act": "gelu"}, {"hidden_act": "prelu"}], ids=str)
def test_an_mlp_with_another_activation_keeps_its_own_code(config):
    assert Fused.ACTIVATION not in fused_copy(stock_model("llama", **config))[1]


def test_a_norm_that_differs_slightly_keeps_its_own_code():
    class OutsideRMSNorm(torch.nn.Module):
        eps = 1e-6

        def forward(self, hidden):
            return self.weight * hidden / (hidden.square().mean(-1, keepdim=True).sqrt() + self.eps)

    assert norm.fused_norm_forward(OutsideRMSNorm(), feeds_projections=False) is None


def with_adapter(model, **settings):
    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False, r=4, **settings))


@pytest.mark.parametrize(
    ("settings", "is_fused"), [({"bias": "all", "use_rslora": True}, True), ({"use_dora": True}, False)], ids=str
)
def test_lora_keeps_its_loss_and_gradients(settings, is_fused):
    stock = with_adapter(stock_model("llama", attention_bias=True), **settings)
    stock.base_model.model.model.layers[0].mlp.up_proj.base_layer.requires_grad_()
    ours, _ = fused_copy(stock)
    assert ("forward" in vars(without_adapter(ours).model.layers[0].mlp.up_proj)) == is_fused
    with torch.compiler.set_stance("force_eager"):
        assert_matches(ours, stock)
        with torch.no_grad(), ours.disable_adapter(), stock.disable_adapter():
            torch.testing.assert_close(fused_loss(ours), stock_loss(stock, ROWS))


def test_qlora_keeps_its_loss_and_gradients(tiny_model):
    def load():
        config = AutoConfig.from_pretrained(tiny_model())
        placement = quantisation(config, LoraOptions(quantization_bit=4), torch.float32, torch.device("cpu"))
        return with_adapter(AutoModelForCausalLM.from_pretrained(tiny_model(), **placement)).train()

    ours, stock = load(), load()
    assert Fused.PROJECTION in fuse_layers(without_adapter(ours), [Fused.PROJECTION])
    assert_gradients_equal(*(gradients_of(model, stock_loss(model, ROWS)) for model in (ours, stock)), 1e-5, None)


def test_lora_dropout_is_drawn_as_peft_draws_it_also_in_recomputation():
    stock = with_adapter(stock_model("llama"), lora_dropout=0.3)
    ours, _ = fused_copy(stock)
    gradients = []
    for model, loss_of in ((ours, fused_loss), (stock, stock_loss)):
        torch.manual_seed(2)
        with torch.compiler.set_stance("force_eager"):
            gradients.append(gradients_of(model, loss_of(model, ROWS[:1])))
    assert_gradients_equal(*gradients, 1e-5, None)


def test_under_autocast_the_gradients_err_no_more_than_stock():
    stock = stock_model("llama")
    ours, _ = fused_copy(stock)
    exact = gradients_of(stock, stock_loss(stock, ROWS))
    with torch.autocast("cpu", torch.bfloat16):
        losses = fused_loss(ours), stock_loss(stock, ROWS)
    our_error, stock_error = (
        sum((gradient - exact[name]).square().sum() for name, gradient in gradients_of(model, loss).items()).sqrt()
        for model, loss in zip((ours, stock), losses, strict=True)
    )
    assert our_error < 1.2 * stock_error


def test_no_length_compiles_anything_again():
    ours, _ = fused_copy(stock_model("llama"))
    fused_loss(ours).backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        with torch.autocast("cpu", torch.float16, enabled=False):
            fused_loss(ours).backward()
        for shape in [(1, 1), (2, 1), (3, 2), (8, 8), (32, 0), (259, 100), (4200, 513)]:
            gradients = gradients_of(ours, fused_loss(ours, token_rows(shape)))
            assert all(gradient.isfinite().all() for gradient in gradients.values())


@pytest.mark.parametrize("window", [None, 8])
def test_the_fused_merge_serves_every_ring_without_compiling_again(window):
    lengths = [150, 1, 33, 7]
    problem = random_problem(lengths).to(torch.float32)
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in (2, 3):
            plan = make_plan(lengths, size)
            results = ring_in_process(problem, plan, CpuFlashKernel(), window=window, merge=fused_merge)
            assert max(relative_errors(results, textbook(problem, lengths, window))) < 1e-6


def test_no_layer_reads_a_value_on_the_host():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args, kwargs=None):
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
                by_mask = operator is not torch.ops.aten.index.Tensor or args[1][0].dtype == torch.bool
                waits.extend([operator] * by_mask)
            return operator(*args, **kwargs or {})

    waits = []
    ours, _ = fused_copy(with_adapter(stock_model("mistral")))
    for layer in without_adapter(ours).model.layers:
        layer.register_forward_pre_hook(lambda *_: watch.__enter__() and None)
        layer.register_forward_hook(lambda *_: watch.__exit__(None, None, None))
    watch = Watch()
    with torch.compiler.set_stance("force_eager"):
        loss = fused_loss(ours)
        with watch:
            loss.backward()
            assert waits == []
            loss.item()
    assert len(waits) == 1


def test_without_a_compiler_there_is_one_notice_and_the_rest_stays(monkeypatch, caplog):
    def fail(function):
        raise RuntimeError("No working C++ compiler found\nin any of these places")

    monkeypatch.setattr(compiling, "_optimised", fail)
    assert choose_fused([Fused.HEAD, Fused.NORM, Fused.PROJECTION], TINY, World()) == (Fused.PROJECTION,)
    (warning,) = caplog.messages
    assert "the fused head, the fused norms" in warning
    assert warning.endswith("No working C++ compiler found")


def test_a_function_with_a_wrong_gradient_is_dropped(monkeypatch, caplog):
    sound = norm._fused_gradients
    monkeypatch.setattr(norm, "_fused_gradients", lambda *args: [1.01 * grad for grad in sound(*args)])
    assert set(ALL_WORK) - set(choose_fused(ALL_WORK, TINY, World())) == {Fused.NORM}
    assert "differs from plain torch by 1.0%" in caplog.text


@pytest.mark.on_gpus_too
@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("engine", ["ddp", "zero3", swept("fsdp2")])
def test_a_fused_step_on_two_ranks_is_the_stock_step(run_options, tmp_path, engine, method):
    options = run_options | ONE_REVEALING_STEP | AT_SCALE[engine] | {"fused_kernels": True, "finetuning_type": method}
    options |= {"sequence_parallel_size": 2, "gradient_accumulation_steps": len(ROWS), "activation_budget_gib": 1}
    if method == "lora":
        options["adapter_name_or_path"] = str(save_adapter(options["model_name_or_path"], tmp_path / "adapter"))
    log, _ = run_training(2, partial(log_of_training, options, train_dataset=ROWS))
    (assert_step_matches_stock if method == "full" else assert_adapter_step_matches_stock)(options, ROWS)
    assert "Fused: head, norms, RoPE, activation, merge, projections." in log
