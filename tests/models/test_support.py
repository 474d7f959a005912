"""The model folders here hold no weights, so each refusal is shown to come before they would load."""

import pytest
from transformers import AutoConfig

import llamafactory_sp
from tests.support.models import byte_tokenizer, token_rows
from tests.support.ranks import run_ranks

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}


@pytest.mark.parametrize(
    ("model_type", "settings", "options", "message"),
    [
        ("mistral", {"sliding_window": 8}, {}, "a sliding window of 8"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, {}, "a sliding window"),
        ("gemma2", {}, {}, "attention softcap"),
        ("gpt_oss", {}, {}, "attention sinks"),
        ("granite", {"logits_scaling": 8.0}, {}, "logit scaling"),
        ("mixtral", {}, {}, "mixture of experts"),
        ("qwen3_next", {}, {}, "linear_attention layers"),
        ("qwen2_vl", {}, {}, "a vision tower"),
        ("bloom", {}, {}, r"\(bloom\).*not been tested"),
        ("phi3", {"rope_parameters": LONGROPE}, {}, "longrope RoPE"),
        ("llama", {"max_position_embeddings": 64}, {"rope_scaling": "dynamic"}, "dynamic RoPE"),
        ("gpt2", {"n_positions": 64}, {}, "cutoff_len=128 is past the 64 learned positions"),
        ("gpt2", {}, {"rope_scaling": "yarn"}, "rope_scaling needs"),
        ("llama", {"vocab_size": 259}, {"template": "llama3"}, "resize_vocab"),
        ("llama", {}, {"ring_engine": "ring-flash-attn"}, "needs the flash-attn kernel"),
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
