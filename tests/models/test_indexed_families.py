"""What only some of the types with indexed attention have. test_families.py takes one step with the others."""

import copy
from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig
from transformers.models.qwen4.modeling_qwen4 import Qwen4TextRMSNorm

from llamafactory_sp import UserError, parallelize, train
from llamafactory_sp.config.options import LoraOptions, VisionOptions
from llamafactory_sp.devices import compiling
from llamafactory_sp.families import decoder_of
from llamafactory_sp.models.bridge import connect
from llamafactory_sp.models.checks.probe import obstacle
from llamafactory_sp.models.checks.shrinking import shrunk
from llamafactory_sp.models.checks.support import check_model
from llamafactory_sp.models.fused.norm import fused_norm_forward
from llamafactory_sp.models.memory import tiled_mlp
from llamafactory_sp.models.tuning.methods import add_adapter
from llamafactory_sp.training.options import parse_options
from tests.support.engines import AT_SCALE
from tests.support.models import token_rows
from tests.support.steps import check, stored_names
from tests.support.training import (
    assert_adapter_step_matches_stock,
    assert_gradients_equal,
    flattened,
    gradients_of,
    load_stock,
    load_with_adapter,
    save_adapter,
    shard_loss,
    stock_loss,
    train_on_ranks,
)

pytestmark = pytest.mark.sweep

ROWS = token_rows((1, 1), (21, 9), (30, 30), (101, 60), (13, 2))
SPLIT = {"sequence_parallel_split": "all"}


@pytest.mark.parametrize(
    ("model_type", "size", "settings"),
    [
        ("mistral_large4", 3, SPLIT),
        ("glm5_next", 2, SPLIT | AT_SCALE["zero3"] | {"moe_aux_loss_coef": 0.5}),
        ("hy_v4_vl", 2, {"tiled_mlp": True}),
    ],
)
def test_a_decoder_that_comes_only_with_towers_takes_the_stock_step(step_of, monkeypatch, model_type, size, settings):
    monkeypatch.setattr(tiled_mlp, "TILE_TOKENS", 50)
    options = step_of(model_type, size) | settings
    check(options, rows=ROWS)
    assert stored_names(options["output_dir"]) == stored_names(options["model_name_or_path"])


def test_ngrams_end_at_eos_and_at_each_samples_start(step_of):
    """The short rows have chunks of a token or two, so a halo spans several ranks."""
    eos = 9
    rows = token_rows((101, 100), (7, 6), (12, 11))
    for row in rows:
        for position in {2, 5, 6, 24, 25, 50} & set(range(len(row["input_ids"]))):
            row["input_ids"][position] = eos
    options = step_of("qwen4_moe_text", 2, eos_token_id=eos) | SPLIT | AT_SCALE["fsdp2"]
    check(options | {"moe_aux_loss_coef": 0.5}, rows=rows)


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("glm5_next", {"index_kpool_always_select_tail": False}, "first tokens that attend to later ones"),
        ("glm5_next", {"index_topk": 0}, "an indexer that picks nothing"),
        ("qwen4_exp", {}, "indexed layers without an indexer_budget"),
    ],
)
def test_picks_that_cannot_be_exact_are_refused_by_the_config(model_type, settings, cause):
    options = parse_options({"model_name_or_path": "a model", "sequence_parallel_size": 2})
    with pytest.raises(UserError, match=f"cannot be sharded exactly: it has {cause}"):
        check_model(AutoConfig.for_model(model_type, text_config=settings), options, 100)


@pytest.mark.parametrize("model_type", ["deepseek_v32", "mistral_large4", "glm5_next", "qwen4_moe_text"])
def test_a_shrunk_model_must_choose_its_picks_and_passes_the_probe(model_type):
    config = AutoConfig.for_model(model_type)
    rules = {spec.rule for spec in decoder_of(shrunk(config, 128)).indexed_layers.values()}
    assert [rule.most_picks < 12 for rule in rules] == [True]  # the probe's shorter sample has 12 tokens
    assert obstacle(config, trust_remote_code=False) is None


@pytest.mark.parametrize(
    "settings",
    [
        {"finetuning_type": "lora", "lora_target": "o_proj,wq_b"},
        {"finetuning_type": "lora", "additional_target": "indexer"},
        {"finetuning_type": "freeze", "freeze_trainable_modules": "mlp,k_norm"},
    ],
    ids=str,
)
def test_naming_an_indexers_layer_is_refused_without_the_weights(step_of, settings):
    with pytest.raises(UserError, match=f"{list(settings)[1]}=\\w+ names only the indexer of deepseek_v32"):
        train(step_of("deepseek_v32", 1, weights=False) | settings, train_dataset=ROWS)


def test_a_name_that_an_indexer_shares_means_only_the_other_modules(tiny_model, tmp_path):
    """No linear layer of today's types has such a name, so each attention module gets one here."""

    def load(folder):
        model = load_stock(folder)
        for layer in model.get_decoder().layers:
            layer.self_attn.wk = torch.nn.Linear(2, 2)
        return model

    base = tiny_model("mistral_large4")
    lora = LoraOptions(lora_target=("wk", "o_proj"), additional_target=("softmax_scaling",))
    add_adapter(load(base), lora, VisionOptions(), has_new_tokens=False).save_pretrained(tmp_path)
    reloaded = load_with_adapter(base, tmp_path, load)
    trained = [name for name, weight in reloaded.named_parameters() if weight.requires_grad]
    modules = Counter(name.partition(".self_attn.")[2].partition(".")[0] for name in trained)
    assert modules == dict.fromkeys(("wk", "o_proj", "softmax_scaling"), 2 * 6)


def test_an_attention_module_trains_in_full_beside_an_adapter(step_of, tmp_path):
    """PEFT's copy of it holds an indexer too."""
    options = step_of("deepseek_v32") | {"finetuning_type": "lora"}
    settings = {"target_modules": ["shared_experts.up_proj"], "modules_to_save": ["self_attn"]}
    options["adapter_name_or_path"] = str(save_adapter(options["model_name_or_path"], tmp_path / "a", **settings))
    train_on_ranks(2, options, train_dataset=ROWS)
    assert_adapter_step_matches_stock(options, ROWS)


def test_the_library_freezes_the_indexer_alone(tiny_model):
    model = parallelize(load_stock(tiny_model("deepseek_v32")))
    assert all(weight.requires_grad != (".indexer." in name) for name, weight in model.named_parameters())


@pytest.mark.parametrize("model_type", ["mistral_large4", "glm5_next", "qwen4_moe_text"])
def test_weights_in_bf16_give_the_stock_loss(tiny_model, model_type):
    """transformers keeps some of these weights in float32. A pick may fall the other way, so the check is loose."""
    folder = tiny_model(model_type)
    model = type(load_stock(folder)).from_pretrained(folder, dtype=torch.bfloat16)
    connect(model)
    loss = shard_loss(model, ROWS)
    assert loss.item() == pytest.approx(stock_loss(load_stock(folder), ROWS).item(), rel=0.02)
    assert flattened(gradients_of(model, loss)).isfinite().all()


@pytest.mark.parametrize("group_size", [24, None])
def test_a_norm_over_groups_is_not_taken_for_one_over_all_values(monkeypatch, group_size):
    """Each group is as wide as the trial by which norms are matched."""
    monkeypatch.setattr(compiling, "_optimised", lambda function: function)
    norm = Qwen4TextRMSNorm(48, group_size=group_size)
    hidden = torch.randn(1, 5, 48) * torch.arange(48)
    torch.testing.assert_close(fused_norm_forward(norm, feeds_projections=False)(hidden), norm(hidden))


def test_ngram_embeddings_that_train_in_full_beside_an_adapter_look_back_along_samples(tiny_model):
    settings = LoraConfig(target_modules=["o_proj"], modules_to_save=["ple"])
    stock = get_peft_model(load_stock(tiny_model("qwen4_moe_text")), settings)
    model = copy.deepcopy(stock)
    connect(model)
    torch.testing.assert_close(shard_loss(model, ROWS), stock_loss(stock, ROWS))


def test_dynamic_rope_keeps_the_frequencies_that_mistral_learns(tiny_model):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    stock = load_stock(tiny_model("mistral_large4", rope_parameters=rope, max_position_embeddings=24))
    stock.get_decoder().rotary_emb.alpha.data.normal_()
    model = copy.deepcopy(stock)
    connect(model)
    input_ids = torch.tensor([ROWS[3]["input_ids"]])
    row = {"input_ids": ROWS[3]["input_ids"], "labels": ROWS[3]["input_ids"]}
    expected = gradients_of(stock, stock(input_ids=input_ids, labels=input_ids).loss)
    assert_gradients_equal(gradients_of(model, shard_loss(model, [row])), expected, 1e-5, None)
