"""What `parallelize` and `log_probs` refuse."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PrefixTuningConfig, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM, LlamaForCausalLM

import llamafactory_sp as sp
from tests.support.models import tiny_config
from tests.support.ranks import run_ranks

GOOD = {"input_ids": [3, 4, 5], "labels": [-100, 4, 5]}


def tiny(model_type="llama", **settings):
    return AutoModelForCausalLM.from_config(tiny_config(model_type, **settings))


@pytest.fixture(scope="module")
def model():
    return sp.parallelize(tiny("gpt2")).eval()


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (GOOD, "a dict for each sample, not a dict"),
        ([], "samples is empty"),
        ([GOOD, [3, 4]], r"samples\[1\] must be a dict with input_ids and labels"),
        ([{"input_ids": [3, 4]}], "must be a dict with input_ids and labels"),
        ([GOOD | {"labels": [4, 5]}], "2 labels for 3 input_ids"),
        ([GOOD | {"input_ids": torch.tensor([[3, 4, 5]])}], "1-D tensor"),
        ([GOOD | {"input_ids": torch.ones(3, dtype=torch.bfloat16)}], "integers"),
        ([GOOD | {"input_ids": [[3], [4, 5]]}], "integers"),
        ([GOOD | {"labels": [False, True, True]}], "integers"),
        ([{"input_ids": [], "labels": []}], "one or more"),
        ([GOOD | {"input_ids": [3, -100, 5]}], "input_ids .* holds -100"),
        ([GOOD | {"labels": [3, 4, 259]}], "holds 259, outside the model's 259 tokens"),
        ([GOOD | {"attention_mask": [0, 1, 1]}], "Remove the padding"),
        ([GOOD | {"pixel_values": torch.zeros(3)}], "has pixel_values"),
        ([{"input_ids": [3] * 513, "labels": [3] * 513}], "only 512 learned positions"),
    ],
)
def test_bad_samples(model, samples, message):
    with pytest.raises(sp.UserError, match=message):
        sp.log_probs(model, samples)


def test_tensors_arrays_and_the_callers_own_keys_are_taken(model):
    sample = {"input_ids": torch.tensor([3, 4, 5]), "labels": np.int32([-100, 4, 5]), "attention_mask": [1] * 3}
    ours, plain = sp.log_probs(model, [sample | {"reward": 1.0}, GOOD])
    torch.testing.assert_close(ours, plain)


class WithOwnForward(LlamaForCausalLM):
    def forward(self, **inputs):
        return super().forward(**inputs).logits / 2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: "a/name", "one of transformers.* not a str"),
        (lambda: AutoModel.from_config(tiny_config("llama")), "with a head"),
        (lambda: WithOwnForward(tiny_config("llama")), "a forward of its own"),
        (lambda: tiny("falcon", alibi=True), "ALiBi"),
        (lambda: tiny("bloom"), "cannot be sharded exactly"),
        (lambda: tiny().double(), "cannot compute in torch.float64"),
        (lambda: sp.parallelize(tiny()), "parallelized already"),
        (lambda: get_peft_model(tiny(), PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)), "adapter"),
        (lambda: get_peft_model(tiny(), LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[3])), "adapter"),
    ],
)
def test_models_that_would_not_be_exact(build, message):
    model = build()
    with pytest.raises(sp.UserError, match=message):
        sp.parallelize(model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sequence_parallel_size": 2}, "does not divide the number of ranks, which is 1"),
        ({"sequence_parallel_size": 0}, "sequence_parallel_size"),
        ({"sequence_parallel_mode": "rings"}, "zigzag-ring"),
        ({"ulysses_size": 2}, "needs sequence_parallel_mode"),
        ({"dtype": "bf16"}, "Use torch.bfloat16"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(sp.UserError, match=message):
        sp.parallelize(tiny(), **arguments)


def test_a_model_that_is_not_prepared_or_has_moved():
    with pytest.raises(sp.UserError, match=r"parallelize\(model\) first"):
        sp.log_probs(tiny(), [GOOD])
    with pytest.raises(sp.UserError, match="on meta, but was parallelized for cpu"):
        sp.log_probs(sp.parallelize(tiny()).to("meta"), [GOOD])


def test_launched_ranks_must_have_joined(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(sp.UserError, match="init_process_group"):
        sp.parallelize(tiny())


def test_one_ranks_mistake_is_raised_on_all_and_they_can_go_on():
    def one_rank():
        dist.init_process_group("gloo")
        is_last = dist.get_rank() == 3
        model = tiny()
        with pytest.raises(sp.UserError, match="ALiBi"):
            sp.parallelize(tiny("falcon", alibi=True) if is_last else model)
        with pytest.raises(sp.UserError, match="different models or arguments"):
            sp.parallelize(model, sequence_parallel_size=4 if is_last else 2)
        sp.parallelize(model, sequence_parallel_size=2)
        with pytest.raises(sp.UserError, match="holds 999"):
            sp.log_probs(model, [GOOD | {"labels": [3, 4, 999 if is_last else 5]}])
        with pytest.raises(sp.UserError, match="Ranks 2 and 3 passed different samples"):
            sp.log_probs(model, [GOOD | {"labels": [-100, 4, 6 if is_last else 5]}])
        return len(sp.log_probs(model, [GOOD])[0])

    assert run_ranks(4, one_rank) == [2] * 4
