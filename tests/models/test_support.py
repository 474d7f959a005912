"""The model folders here hold no weights, so each refusal is shown to come before they would load."""

import pytest
from transformers import AutoConfig

import llamafactory_sp
from llamafactory_sp.families.family import FAMILIES, Family
from llamafactory_sp.models.checks.probe import obstacle
from llamafactory_sp.models.checks.support import check_model
from llamafactory_sp.training.options import parse_options
from tests.support.models import byte_tokenizer, token_rows
from tests.support.ranks import run_ranks


@pytest.mark.parametrize(
    ("model_type", "settings", "feature"),
    [
        ("jamba", {}, "(mamba|linear_attention) layers"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "two-way attention"),
        ("falcon", {}, "attention of its own"),
        ("bloom", {}, "attention of its own"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "two-way attention"),
        ("llama", {"is_causal": False}, "two-way attention"),
        ("mllama", {}, "cross-attention"),
        ("bert", {}, "neither causal nor a sliding window"),
        ("zaya", {}, "layers|mixes its tokens|could not be checked"),
    ],
)
def test_what_cannot_be_sharded_is_named(model_type, settings, feature):
    options = parse_options({"model_name_or_path": "a model", "sequence_parallel_size": 2, "cutoff_len": 64})
    with pytest.raises(
        llamafactory_sp.UserError, match=rf"\({model_type}\) cannot be sharded exactly: it has .*({feature})"
    ):
        check_model(AutoConfig.for_model(model_type, **settings), options, 100)


@pytest.mark.parametrize("model_type", ["gemma", "gpt_neox", "olmo3", "phimoe", "smollm3", "llava", "llama4"])
def test_a_full_size_untested_family_passes_with_a_notice(caplog, monkeypatch, model_type):
    monkeypatch.delitem(FAMILIES, model_type, raising=False)
    options = parse_options({"sequence_parallel_size": 2})
    assert check_model(AutoConfig.for_model(model_type), options, 100).is_shardable
    assert "Run `verify`" in caplog.text


def test_a_spec_registers_itself_and_is_asked(monkeypatch, caplog):
    monkeypatch.setitem(FAMILIES, "gemma", Family)

    class Gemma(Family):
        model_types = ("gemma",)
        is_tested = has_learned_positions = True

    config = AutoConfig.for_model("gemma", max_position_embeddings=64)
    assert check_model(config, parse_options({"cutoff_len": 64}), 100).is_shardable
    assert caplog.messages == []
    with pytest.raises(llamafactory_sp.UserError, match="past the 64 learned positions"):
        check_model(config, parse_options({"cutoff_len": 65}), 100)


def test_the_probe_itself_sees_a_convolution(monkeypatch):
    monkeypatch.delitem(FAMILIES["lfm2"].recurrent_forwards, "Lfm2ShortConv")
    config = AutoConfig.for_model("lfm2", layer_types=["full_attention", "conv"] * 16)
    assert "in layer 1" in obstacle(config, trust_remote_code=False)


@pytest.mark.parametrize(
    ("model_type", "settings", "options", "message"),
    [
        ("paligemma", {}, {}, r"\(paligemma\) cannot be sharded exactly: .* Save its language model"),
        ("t5", {}, {}, "has an encoder"),
        ("vit", {}, {}, "has no one language model"),
        ("deepseek_v3", {}, {"moe_aux_loss_coef": 0.1}, "needs a balancing loss"),
        ("gpt2", {"n_positions": 64}, {}, "cutoff_len=128 is past the 64 learned positions"),
        ("gpt2", {}, {"rope_scaling": "yarn"}, "rope_scaling needs"),
        ("llama", {"vocab_size": 259}, {"template": "llama3"}, "resize_vocab"),
        ("llama", {}, {"ring_engine": "ring-flash-attn"}, "needs the flash-attn kernel"),
        (
            "bloom",
            {},
            {"fused_kernels": True, "activation_budget_gib": 1},
            "(?s)budget_gib needs our .*fused_kernels needs",
        ),
        ("llama", {}, {"fp16": True}, "fp16 needs a GPU"),
        ("llama", {}, {"dataloader_drop_last": True, "per_device_train_batch_size": 2}, "leaves no step"),
        ("llama", {}, {}, "The weights of .* could not be loaded"),
    ],
)
def test_refusals(run_options, tmp_path, model_type, settings, options, message):
    AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    options = run_options | {"model_name_or_path": tmp_path / "model"} | options
    with pytest.raises(llamafactory_sp.UserError, match=message):
        llamafactory_sp.train(options, train_dataset=token_rows((4, 2)))


def test_more_ranks_than_gpus_stops_every_rank(run_options, monkeypatch):
    import torch

    connect = torch.distributed.init_process_group
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    backends = []
    monkeypatch.setattr(
        torch.distributed,
        "init_process_group",
        lambda backend, **rest: backends.append(backend) or connect("gloo", **rest),
    )

    def one_rank():
        with pytest.raises(llamafactory_sp.UserError, match=r"More ranks .* GPUs \(1\). Use --nproc_per_node 1"):
            llamafactory_sp.train(run_options)
        return backends

    assert run_ranks(2, one_rank) == [["nccl"], ["nccl"]]
