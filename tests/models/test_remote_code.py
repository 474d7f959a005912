"""A repository's own code under the name of a family that we know."""

import json
import shutil

import pytest
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaAttention

import llamafactory_sp
from llamafactory_sp.sharding.ring_blocks import RankBlocks
from tests.support.models import token_rows
from tests.support.ranks import run_ranks
from tests.support.steps import ROWS, check
from tests.support.sweep import swept
from tests.support.training import (
    assert_gradients_equal,
    assert_step_matches_stock,
    gradients_of,
    step_in_float64,
    stock_loss,
    train_on_ranks,
)

MODEL = """
import torch
from torch.nn import functional
from transformers.models.llama import modeling_llama as llama


class Attention(llama.LlamaAttention):
    def alone(self, hidden_states, position_embeddings, **unused):
        parts = (self.q_proj, self.k_proj, self.v_proj)
        query, key, value = (part(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for part in parts)
        query, key = llama.apply_rotary_pos_emb(query, key, *position_embeddings)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2)), None

    def forward(self, hidden_states, **named):
        stock = super().forward
        return {forward}


class Model(llama.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.self_attn.__class__ = Attention
"""
ALONE = "self.alone(hidden_states, **named)"
SOUND = "stock(2 * hidden_states, **named)"
ILL_CONDITIONED = "stock(4 * hidden_states, **named)"  # its attention is so sharp that it magnifies rounding


@pytest.fixture
def repository(step_of, tiny_model, tmp_path):
    def options(forward, size=2):
        folder = shutil.copytree(tiny_model(num_hidden_layers=4), tmp_path / "repository")
        (folder / "own.py").write_text(MODEL.format(forward=forward))
        config = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "own.Model"}}
        (folder / "config.json").write_text(json.dumps(config))
        return step_of(folder, size) | {"trust_remote_code": True, "sequence_parallel_split": "all"}

    return options


def load_own_code(options):
    settings = {"trust_remote_code": True, "attn_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(options["model_name_or_path"], **settings)
    assert type(model).__name__ == "Model"
    return model


def assert_every_rank_refuses(options, message):
    def one_rank():
        with pytest.raises(llamafactory_sp.UserError, match=message):
            llamafactory_sp.train(options, train_dataset=ROWS)

    run_ranks(2, one_rank)


@pytest.mark.parametrize(
    ("forward", "feature"),
    [
        (ALONE, "attention of its own, outside"),
        (f"{ALONE} if self.layer_idx == 3 else stock(hidden_states, **named)", "attention of its own in layer 3"),
        ("stock(hidden_states + hidden_states.cumsum(1) / 9, **named)", "something besides plain attention"),
    ],
    ids=["every layer", "the last layer", "beside our attention"],
)
def test_code_that_bypasses_the_ring_is_refused(repository, forward, feature):
    assert_every_rank_refuses(repository(forward), f"{feature}.* remove trust_remote_code.* sequence_parallel_size: 1")


def test_a_bypass_that_only_long_samples_take_is_refused_before_any_step(repository, tmp_path):
    options = repository(f"{ALONE} if hidden_states.shape[1] > 100 else stock(hidden_states, **named)")
    assert_every_rank_refuses(options, "cannot be sharded exactly: it has attention of its own")
    assert not list((tmp_path / "out").glob("*.safetensors"))


def test_the_loaded_model_is_checked_even_if_no_config_tells(step_of, monkeypatch):
    monkeypatch.setattr(LlamaAttention, "forward", lambda self, hidden_states, **_: (self.o_proj(hidden_states), None))
    assert_every_rank_refuses(step_of("llama"), "attention of its own")


@pytest.mark.parametrize(
    ("forward", "size"), [(SOUND, 2), swept(SOUND, 3), (ALONE, 1)], ids=["sound", "3", "unsharded"]
)
def test_the_repositorys_code_is_what_trains(repository, forward, size):
    options = repository(forward, size)
    check(options, before=load_own_code(options))


def test_the_comparison_allows_for_stocks_own_rounding(repository):
    options = repository(ILL_CONDITIONED)
    model = load_own_code(options)
    _, exact = step_in_float64(model, lambda model: stock_loss(model, ROWS))
    with pytest.raises(AssertionError):
        assert_gradients_equal(gradients_of(model, stock_loss(model, ROWS)), exact, 1e-5, None)
    check(options, before=load_own_code(options))


@pytest.mark.parametrize("forward", [SOUND, swept(ILL_CONDITIONED)], ids=["sound", "ill-conditioned"])
def test_a_dropped_block_still_fails_the_comparison(repository, monkeypatch, forward):
    all_blocks = RankBlocks.against

    def without_the_smallest(own, source, mask):
        blocks = all_blocks(own, source, mask)
        if (own._rank, source) != (1, 0):
            return blocks
        return tuple(sorted(blocks, key=lambda block: len(block.queries) * len(block.keys))[1:])

    monkeypatch.setattr(RankBlocks, "against", without_the_smallest)
    options = repository(forward)
    rows = token_rows((301, 100), (21, 9))
    train_on_ranks(2, options, train_dataset=rows)
    with pytest.raises(AssertionError, match="the loss is"):
        assert_step_matches_stock(options, rows, before=load_own_code(options))
    # The gradients must give it away too, as they would have to if only the backward pass dropped it.
    monkeypatch.setattr("tests.support.training._assert_loss_equal", lambda *_: None)
    with pytest.raises(AssertionError, match="the gradient of"):
        assert_step_matches_stock(options, rows, before=load_own_code(options))


@pytest.mark.sweep
def test_without_trust_transformers_own_code_trains(repository):
    check(repository(ALONE) | {"trust_remote_code": False})
