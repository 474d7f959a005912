"""`parallelize` and `log_probs` against stock transformers, which takes one whole sample at a time."""

import copy
import inspect

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

import llamafactory_sp as sp
from llamafactory_sp.attention.kernels.cpu import CpuFlashKernel
from llamafactory_sp.devices import compiling
from llamafactory_sp.families import TEXT_FAMILIES
from llamafactory_sp.library import api
from tests.support.models import tiny_config, token_rows, with_lasting_states
from tests.support.ranks import run_ranks
from tests.support.sweep import swept, with_own_code
from tests.support.training import assert_gradients_equal, load_stock, step_in_float64, stock_outputs

PROMPT = token_rows((150, 0))[0]["input_ids"]


def rollout(answer):
    return {"input_ids": PROMPT + answer, "labels": [-100] * len(PROMPT) + answer}


# Answers that fork, are equal, or end inside another; then texts with all labels, none, and a single token.
ANSWERS = [[5, 6, 7, 8, 9], [5, 6, 9], [5, 6, 9], [5, 6], list(range(20, 60))]
SAMPLES = [*map(rollout, ANSWERS), *token_rows((9, 0), (23, 23), (1, 1))]
OTHER_SAMPLES = token_rows((5, 2), (41, 30))


def tiny(model_type="llama", **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(model_type, **settings), attn_implementation="eager")
    return with_lasting_states(model)


def with_lora(model, **settings):
    torch.manual_seed(0)
    settings = {"target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"} | settings
    return get_peft_model(model, LoraConfig(**settings))


def stock_log_probs(model, samples):
    values = []
    for sample in samples:
        labels = torch.tensor(sample["labels"])[1:]
        all_tokens = stock_outputs(model, sample).logits[0, :-1].float().log_softmax(-1)
        values.append(all_tokens[labels != -100].gather(1, labels[labels != -100, None])[:, 0])
    return values


def loss_on(log_probs):
    """Not linear, and different for each sample and token, so that a value in the wrong place would show."""
    loss = 0
    for number, values in enumerate(log_probs):
        weights = torch.linspace(0.5, 1.5, len(values))
        loss = loss + (number - 2.5) * (weights * values).sum() + 0.01 * values.sum().square()
    return loss


def gradients(model):
    grads = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return {name: grad.full_tensor() if hasattr(grad, "full_tensor") else grad for name, grad in grads.items()}


def assert_stock_gradients(ours, stock, loss_of, tolerance=1e-5):
    stock.zero_grad()
    loss_of(stock).backward()
    expected = copy.deepcopy(gradients(stock))
    assert_gradients_equal(ours, expected, tolerance, None, lambda: step_in_float64(stock, loss_of)[1])


def assert_values_close(ours, expected, tolerance=1e-4):
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=0)


def with_fsdp(model, **settings):
    for layer in model.get_decoder().layers:
        fully_shard(layer, **settings)
    return fully_shard(model, **settings)


def on_ranks(size, function):
    def one_rank():
        dist.init_process_group("gloo")
        return function()

    return run_ranks(size, one_rank)


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr(compiling, "_optimised", lambda function: function)


@pytest.mark.parametrize(
    ("model_type", "size", "wrap"),
    [
        ("llama", 3, DistributedDataParallel),
        ("lfm2", 2, with_fsdp),
        pytest.param("gemma3_text", 2, with_fsdp, marks=pytest.mark.sweep),
        pytest.param("gpt_oss", 2, DistributedDataParallel, marks=pytest.mark.sweep),
        pytest.param("qwen3_5_text", 2, with_fsdp, marks=pytest.mark.sweep),
        pytest.param("nemotron_h", 2, DistributedDataParallel, marks=pytest.mark.sweep),
    ],
)
def test_values_and_gradients_are_those_of_one_device(model_type, size, wrap):
    model = tiny(model_type)

    def one_rank():
        wrapped = wrap(sp.parallelize(model))
        model.activation_checkpointing_enable()
        values = sp.log_probs(wrapped, SAMPLES)
        loss_on(values).backward()
        return [each.detach() for each in values], gradients(model)

    by_rank = on_ranks(size, one_rank)
    values, ours = by_rank[-1]
    assert_values_close(values, stock_log_probs(model, SAMPLES))
    assert_values_close(values, by_rank[0][0], tolerance=0)
    assert_stock_gradients(ours, model, lambda stock: loss_on(stock_log_probs(stock, SAMPLES)))


@pytest.mark.parametrize(
    ("wrap", "mode"), [(DistributedDataParallel, "zigzag-ring"), (with_fsdp, "ulysses")], ids=["ddp", "fsdp2"]
)
def test_several_groups_with_several_calls_before_one_backward_pass(wrap, mode):
    model = tiny()
    reference = tiny("qwen2").requires_grad_(False)
    by_group = [SAMPLES, OTHER_SAMPLES]

    def group_loss(log_probs, policy, samples):
        first = log_probs(policy, samples)
        second = log_probs(policy, samples[::-1])
        with torch.no_grad():
            assert not log_probs(policy, samples[:1])[0].requires_grad
        of_reference = log_probs(reference.to(first[0].dtype), samples)
        return loss_on([ours - theirs for ours, theirs in zip(first, of_reference, strict=True)]) + loss_on(second)

    def one_rank():
        model.activation_checkpointing_enable()
        for each in (model, reference):
            sp.parallelize(each, sequence_parallel_size=2, sequence_parallel_mode=mode)
        wrapped = wrap(model)
        group_loss(sp.log_probs, wrapped, by_group[dist.get_rank() // 2]).backward()
        return gradients(model)

    def mean_loss(stock):
        return sum(group_loss(stock_log_probs, stock, samples) for samples in by_group) / 2

    assert_stock_gradients(on_ranks(4, one_rank)[0], model, mean_loss)


def test_a_group_without_labels_keeps_up_with_the_others():
    model = tiny()
    by_group = [OTHER_SAMPLES, token_rows((1, 0))]

    def one_rank():
        wrapped = with_fsdp(sp.parallelize(model, sequence_parallel_size=2))
        loss_on(sp.log_probs(wrapped, by_group[dist.get_rank() // 2])).backward()
        return gradients(model)

    ours = on_ranks(4, one_rank)[0]
    assert_stock_gradients(ours, model, lambda stock: loss_on(stock_log_probs(stock, OTHER_SAMPLES)) / 2)


@pytest.mark.parametrize("wrap", [DistributedDataParallel, with_fsdp], ids=["ddp", "fsdp2"])
def test_lora_with_fused_layers_and_its_base_as_the_reference(uncompiled, wrap):
    model = with_lora(tiny(), modules_to_save=["lm_head"])

    def one_rank():
        wrapped = wrap(sp.parallelize(model, fused_kernels=True))
        sp.log_probs(wrapped, OTHER_SAMPLES)[0].sum().mul(0).backward()
        with torch.no_grad(), model.disable_adapter():
            reference = sp.log_probs(model, SAMPLES)
        loss_on(sp.log_probs(wrapped, SAMPLES)).backward()
        return reference, gradients(model)

    reference, ours = on_ranks(2, one_rank)[0]
    assert_values_close(reference, stock_log_probs(tiny(), SAMPLES))
    assert_stock_gradients(ours, model, lambda stock: loss_on(stock_log_probs(stock, SAMPLES)))


@pytest.mark.parametrize("by", ["autocast", "fsdp2"])
def test_mixed_precision_gets_kernels_that_are_checked_in_its_type(monkeypatch, by):
    model = tiny(initializer_range=0.05)
    checked = []
    choose = api.choose_attention
    monkeypatch.setattr(api, "choose_attention", lambda *a, **k: checked.append(a[1]) or choose(*a, **k))

    def one_rank():
        sp.parallelize(model)
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        wrapped = with_fsdp(model, mp_policy=policy) if by == "fsdp2" else DistributedDataParallel(model)
        with torch.autocast("cpu", torch.bfloat16, enabled=by == "autocast"):
            with torch.no_grad():
                sp.log_probs(wrapped, SAMPLES)
            values = sp.log_probs(wrapped, SAMPLES)
        loss_on(values).backward()
        assert checked == [torch.bfloat16]
        return [each.detach() for each in values], gradients(model)

    values, ours = on_ranks(2, one_rank)[0]
    assert_values_close(values, stock_log_probs(model, SAMPLES), tolerance=0.02)
    assert_stock_gradients(ours, model, lambda stock: loss_on(stock_log_probs(stock, SAMPLES)), tolerance=0.03)


def test_a_shared_start_is_computed_once_and_attention_is_not_recomputed(monkeypatch):
    model = sp.parallelize(tiny())
    model.activation_checkpointing_enable()
    tokens = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, output: tokens.append(inputs[0].numel()))
    values = sp.log_probs(model, [rollout([first, 8, 9]) for first in range(10, 18)])
    assert tokens == [len(PROMPT) + 8 * 3]
    monkeypatch.setattr(CpuFlashKernel, "forward", None)
    loss_on(values).backward()


def test_positions_that_stretch_with_a_samples_length():
    stock = tiny(max_position_embeddings=152, rope_parameters={"rope_type": "dynamic", "factor": 4.0})
    values = sp.log_probs(sp.parallelize(copy.deepcopy(stock)), SAMPLES)
    assert_values_close(values, stock_log_probs(stock, SAMPLES))


def test_text_on_a_vision_model(tiny_model):
    stock = load_stock(tiny_model("qwen2_vl"))
    values = sp.log_probs(sp.parallelize(copy.deepcopy(stock)), OTHER_SAMPLES)
    assert_values_close(values, stock_log_probs(stock, OTHER_SAMPLES))


QUICK_FAMILIES = ("llama", "llama4_text", "granitemoehybrid")


@pytest.mark.parametrize("fused_kernels", [False, True], ids=["plain", "fused"])
@pytest.mark.parametrize(
    "model_type",
    [name if name in QUICK_FAMILIES else swept(name) for name in with_own_code(TEXT_FAMILIES)],
)
def test_the_ordinary_forward_and_generate_still_work(uncompiled, model_type, fused_kernels):
    stock = tiny(model_type)
    model = sp.parallelize(copy.deepcopy(stock), fused_kernels=fused_kernels)
    model.activation_checkpointing_enable()
    assert model.state_dict().keys() == stock.state_dict().keys()
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)

    input_ids = torch.tensor([PROMPT[:20], PROMPT[20:40]])
    batch = {"input_ids": input_ids, "attention_mask": torch.tensor([[1] * 20, [0] * 3 + [1] * 17])}
    labels = input_ids.masked_fill(torch.arange(20) < 4, -100)

    def both_losses(model, log_probs=stock_log_probs):
        """One backward pass recomputes layers of both kinds of call."""
        ours = log_probs(model, OTHER_SAMPLES)
        return torch.cat(ours).mean() + model(**batch, labels=labels, use_cache=False).loss

    both_losses(model, sp.log_probs).backward()
    assert_stock_gradients(gradients(model), stock, both_losses, tolerance=1e-4)

    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    with torch.inference_mode():
        ours, expected = (each.eval().generate(**batch, **settings).logits for each in (model, stock))
    assert_values_close(ours, expected, tolerance=1e-3 if fused_kernels else 0)


def test_a_copy_and_an_adapter_may_follow_parallelize(uncompiled):
    def one_rank():
        model = sp.parallelize(tiny(), fused_kernels=True)
        frozen = copy.deepcopy(model)
        adapted = with_lora(model, target_modules=["q_proj", "lm_head"])
        with torch.inference_mode():
            return sp.log_probs(frozen, SAMPLES), sp.log_probs(adapted, SAMPLES)

    frozen, adapted = on_ranks(2, one_rank)[0]
    assert_values_close(frozen, stock_log_probs(tiny(), SAMPLES))
    assert_values_close(adapted, stock_log_probs(with_lora(tiny(), target_modules=["q_proj", "lm_head"]), SAMPLES))


def test_a_fused_layer_follows_a_switch_of_adapters(uncompiled):
    stock = with_lora(tiny())
    model = sp.parallelize(copy.deepcopy(stock), fused_kernels=True)
    for each in (stock, model):
        torch.manual_seed(1)
        each.add_adapter("other", LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        each.set_adapter("other")
    assert_values_close(sp.log_probs(model, SAMPLES), stock_log_probs(stock, SAMPLES))


@pytest.mark.parametrize("kind", ["reentrant", "torch's wrapper"])
def test_other_kinds_of_activation_checkpointing(uncompiled, kind):
    stock = tiny("lfm2")
    model = sp.parallelize(copy.deepcopy(stock), fused_kernels=True)
    if kind == "reentrant":
        model.activation_checkpointing_enable({"use_reentrant": True})
    else:
        layers = list(model.get_decoder().layers)
        apply_activation_checkpointing(model, check_fn=lambda module: module in layers)
    loss_on(sp.log_probs(model, OTHER_SAMPLES)).backward()
    ours = {name: weight.grad for name, weight in zip(dict(stock.named_parameters()), model.parameters(), strict=True)}
    assert_stock_gradients(ours, stock, lambda stock: loss_on(stock_log_probs(stock, OTHER_SAMPLES)))


@pytest.mark.sweep
def test_hybrid_mode_on_a_model_that_fsdp2_has_sharded_already(uncompiled):
    model = tiny()

    def one_rank():
        sp.parallelize(with_fsdp(model), sequence_parallel_mode="hybrid", ulysses_size=2, fused_kernels=True)
        loss_on(sp.log_probs(model, SAMPLES)).backward()
        return gradients(model)

    assert_stock_gradients(on_ranks(4, one_rank)[0], model, lambda stock: loss_on(stock_log_probs(stock, SAMPLES)))


@pytest.mark.sweep
def test_an_untested_family_that_passes_the_probe():
    stock = tiny("cohere")
    assert_values_close(sp.log_probs(sp.parallelize(copy.deepcopy(stock)), SAMPLES), stock_log_probs(stock, SAMPLES))
