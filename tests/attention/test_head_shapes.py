"""Each shape of heads that a model has gets kernels of its own, which are self-checked and named in the log."""

import pytest
import torch
from transformers import AutoConfig

from llamafactory_sp.attention.kernels.cpu import CpuFlashKernel
from llamafactory_sp.attention.kernels.interface import HeadShape, HeadSpec
from llamafactory_sp.attention.kernels.selection import PLAIN
from llamafactory_sp.distributed.world import World
from llamafactory_sp.families import decoder_of
from llamafactory_sp.library.kernels import choose_attention, describe_attention
from tests.support import kernel_doubles

SLIDING = HeadShape(2, 2, 256, 256)
FULL = HeadShape(2, 1, 512, 512)


@pytest.fixture
def gemma4():
    return AutoConfig.for_model(
        "gemma4_text",
        num_hidden_layers=3,
        layer_types=["sliding_attention", "sliding_attention", "full_attention"],
        num_attention_heads=2,
        num_key_value_heads=2,
        num_global_key_value_heads=1,
        attention_k_eq_v=True,
    )


@pytest.fixture
def settings_on_an_h100(card, monkeypatch):
    card(kernel_doubles.H100)
    monkeypatch.setattr(CpuFlashKernel, "fits", lambda *_: False)
    return lambda config: choose_attention(config, torch.bfloat16, World())


def test_a_family_lists_the_heads_of_each_layer(gemma4):
    assert decoder_of(gemma4).head_shapes == [SLIDING, SLIDING, FULL]
    assert decoder_of(AutoConfig.for_model("deepseek_v3")).head_shapes == [HeadShape(128, 128, 192, 128)] * 61


def test_the_log_names_the_kernels_of_each_shape(gemma4, settings_on_an_h100):
    assert describe_attention(settings_on_an_h100(gemma4), gemma4, torch.bfloat16) == [
        "Attention in bfloat16, for 2 heads of 256 on 2 KV heads: "
        "cuDNN for large blocks, then torch CUDA flash attention",
        "Attention in bfloat16, for 2 heads of 512 on 1 KV head: torch memory-efficient attention",
    ]


def test_a_kernel_that_fails_for_one_shape_still_serves_the_other(gemma4, settings_on_an_h100, monkeypatch, caplog):
    sound = kernel_doubles._backward

    def wrong_for_wide_heads(dout, *args):
        return sound(dout * (0.9 if dout.shape[-1] == 512 else 1), *args)

    monkeypatch.setattr(kernel_doubles, "_backward", wrong_for_wide_heads)
    settings = settings_on_an_h100(gemma4)
    sliding, full = (HeadSpec.of(shape, torch.device("cpu"), torch.bfloat16) for shape in (SLIDING, FULL))
    assert settings.kernels_for(full) == [PLAIN]
    assert PLAIN not in settings.kernels_for(sliding)
    assert "without torch memory-efficient attention" in caplog.text
