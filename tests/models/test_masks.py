"""Each rule that transformers can put into a mask is followed exactly, or refused."""

import pytest
import torch
from transformers import masking_utils as stock
from transformers.models.llama import modeling_llama

from llamafactory_sp import UserError
from llamafactory_sp.models.bridge import connect
from llamafactory_sp.models.checks.probe import obstacle
from llamafactory_sp.models.forward.masks import StockMask
from llamafactory_sp.models.forward.reach import Unshardable
from tests.support.attention import allowed_pairs
from tests.support.models import tiny_config, token_rows
from tests.support.training import shard_loss, stock_loss

IMAGE = range(2, 9)
CAUSAL, BOTH, EITHER = stock.causal_mask_function, stock.and_masks, stock.or_masks
BLOCKS = stock.blockwise_overlay(torch.tensor([[0 if token in IMAGE else -1 for token in range(12)]]))
WINDOW, CHUNKS = stock.sliding_window_overlay(3), stock.chunked_overlay(5, torch.zeros(1, dtype=torch.long))


@pytest.mark.parametrize(
    "rule",
    [
        CAUSAL,
        BOTH(CAUSAL, BOTH(WINDOW, CAUSAL)),
        BOTH(CHUNKS, CAUSAL),
        EITHER(CAUSAL, BLOCKS),
        BOTH(EITHER(CAUSAL, BLOCKS), WINDOW),
        EITHER(BOTH(WINDOW, CAUSAL), BLOCKS),
    ],
)
def test_what_is_read_from_a_rule_allows_the_pairs_that_it_does(rule):
    mask, tokens = StockMask(mask_function=rule).meaning, torch.arange(12)
    in_images = [IMAGE] * mask.sees_whole_images, [IMAGE] * mask.window_spares_images
    expected = rule(torch.tensor(0), torch.tensor(0), tokens[:, None], tokens[None])
    assert torch.equal(allowed_pairs([12], mask.window, (), mask.period, *in_images), expected)


@pytest.mark.parametrize(
    "rule",
    [
        WINDOW,
        stock.bidirectional_mask_function,
        BOTH(CAUSAL, BLOCKS),
        BOTH(CAUSAL, EITHER(CAUSAL, BLOCKS)),
        BOTH(CAUSAL, WINDOW, CHUNKS),
        BOTH(EITHER(CAUSAL, BLOCKS), CHUNKS),
        BOTH(EITHER(BOTH(CAUSAL, stock.sliding_window_overlay(2)), BLOCKS), WINDOW),
        EITHER(BOTH(CAUSAL, CHUNKS), BLOCKS),
        EITHER(EITHER(CAUSAL, BLOCKS), BLOCKS),
        EITHER(CAUSAL, stock.sliding_window_bidirectional_overlay(2)),
    ],
)
def test_other_rules_are_refused(rule):
    with pytest.raises(Unshardable):
        StockMask(mask_function=rule)


def give_llama(monkeypatch, name, of_length):
    def create(**given):
        return stock.create_causal_mask(**given, **{name: of_length(given["inputs_embeds"].shape[1])})

    monkeypatch.setattr(modeling_llama, "create_causal_mask", create)


@pytest.mark.parametrize(
    ("name", "of_length", "feature"),
    [
        ("block_sequence_ids", lambda length: torch.arange(length)[None] // 4, "blocks of two-way attention"),
        ("or_mask_function", lambda length: lambda batch, head, query, key: key < 4, "neither causal nor"),
        ("and_mask_function", lambda length: lambda batch, head, query, key: key != 1, "neither causal nor"),
    ],
)
def test_a_model_with_an_overlay_of_its_own_is_refused_by_the_probe_and_when_it_runs(
    monkeypatch, name, of_length, feature
):
    give_llama(monkeypatch, name, of_length)
    assert feature in obstacle(tiny_config("llama"), trust_remote_code=False)
    connect(model := modeling_llama.LlamaForCausalLM(tiny_config("llama")))
    with pytest.raises(UserError, match=feature):
        shard_loss(model, token_rows((9, 9)))


def test_blocks_that_hold_no_token_change_nothing(monkeypatch):
    give_llama(monkeypatch, "block_sequence_ids", lambda length: torch.full((1, length), -1))
    model, rows = modeling_llama.LlamaForCausalLM(tiny_config("llama")), token_rows((9, 9), (5, 5))
    expected = stock_loss(model, rows)
    connect(model)
    torch.testing.assert_close(shard_loss(model, rows), expected, rtol=1e-5, atol=0)
