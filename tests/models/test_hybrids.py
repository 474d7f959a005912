"""The families with recurrent layers, against stock transformers. test_families.py has them on two and three ranks."""

import copy
from functools import partial

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import llamafactory_sp
from llamafactory_sp.attention.kernels.interface import HeadSpec
from llamafactory_sp.attention.recurrent import head_slices, selection
from llamafactory_sp.config.options import LoraOptions, ParallelOptions, VisionOptions
from llamafactory_sp.devices.hardware import CARDS, Cluster
from llamafactory_sp.families import decoder_of
from llamafactory_sp.models.bridge import connect
from llamafactory_sp.models.checks.shrinking import shrunk
from llamafactory_sp.models.checks.support import check_model
from llamafactory_sp.models.cost import rings_for
from llamafactory_sp.models.memory import tiled_mlp
from llamafactory_sp.models.tuning.methods import add_adapter
from llamafactory_sp.training.options import parse_options
from tests.support import recurrent_doubles
from tests.support.engines import AT_SCALE, ENGINES
from tests.support.models import tiny_config, token_rows, with_lasting_states
from tests.support.steps import stored_names
from tests.support.sweep import in_turns, swept_except
from tests.support.training import (
    assert_adapter_step_matches_stock,
    assert_gradients_equal,
    assert_step_matches_stock,
    gradients_of,
    load_stock,
    log_of_training,
    logged,
    run_training,
    save_adapter,
    shard_loss,
    stock_loss,
    train_on_ranks,
)
from tests.training.test_preferences import PAIRS, encoded_pairs, plain_loss

# The families with Mamba-2, with short convolutions, and with the gated delta rule.
KINDS = [("granitemoehybrid", "nemotron_h"), ("lfm2", "lfm2_moe"), ("qwen3_5_text", "qwen3_next", "qwen3_5_moe_text")]
ROWS = token_rows((1, 1), (5, 4), (21, 9), (150, 100), (13, 2))
PROJECTIONS = ["in_proj", "in_proj_qkv", "in_proj_qkvz", "in_proj_a", "f_b_proj", "q_proj", "v_proj"]


def grid(settings, *quick, more=()):
    """Return each kind of layer under each setting. The families of a kind take turns."""
    cases = [(family, setting) for kind in KINDS for setting, family in in_turns(settings, kind)]
    return swept_except([*cases, *more], *quick)


def check(options, ranks=None):
    train_on_ranks(ranks or options["sequence_parallel_size"], options, train_dataset=ROWS)
    assert_step_matches_stock(options, ROWS)
    assert stored_names(options["output_dir"]) == stored_names(options["model_name_or_path"])


@pytest.mark.parametrize(
    ("model_type", "engine"),
    grid(AT_SCALE, ("nemotron_h", "zero3"), ("lfm2", "fsdp2"), more=[("bailing_hybrid", "zero3")]),
)
def test_each_engine_with_recomputation_and_the_stored_names(step_of, model_type, engine):
    check(step_of(model_type) | AT_SCALE[engine])


@pytest.mark.parametrize(("model_type", "engine"), grid(["zero3", "fsdp2"]))
def test_a_group_with_nothing_to_do_hangs_no_engine(step_of, monkeypatch, model_type, engine):
    monkeypatch.setattr(head_slices, "PLAIN_ELEMENTS", 2000)  # so that only the busy group slices its heads
    check(step_of(model_type) | AT_SCALE[engine], ranks=4)


@pytest.mark.parametrize(("model_type", "size"), grid([7]))
def test_more_ranks_than_heads_with_chunks_shorter_than_the_convolution(step_of, model_type, size):
    check(step_of(model_type, size) | {"sequence_parallel_split": "all"})


SETTINGS = {
    "one rank": {"sequence_parallel_size": 1},
    "ulysses": {"sequence_parallel_mode": "ulysses"},
    "hybrid": {"sequence_parallel_size": 4, "sequence_parallel_mode": "hybrid", "ulysses_size": 2},
    "no recomputation": {"disable_gradient_checkpointing": True},
    "a budget": {"activation_budget_gib": 1},
}


@pytest.mark.parametrize(("model_type", "setting"), grid(SETTINGS))
def test_other_settings(step_of, model_type, setting):
    check(step_of(model_type) | SETTINGS[setting])


@pytest.mark.parametrize(
    ("model_type", "engine"),
    grid(AT_SCALE, ("granitemoehybrid", "ddp"), more=[("kimi_linear", "fsdp2"), ("falcon_h1", "zero3")]),
)
def test_lora(step_of, tmp_path, model_type, engine):
    options = step_of(model_type) | AT_SCALE[engine] | {"finetuning_type": "lora"}
    targets = PROJECTIONS + ["out_proj"] * (model_type not in ("nemotron_h", "falcon_h1"))
    adapter = save_adapter(options["model_name_or_path"], tmp_path / "adapter", target_modules=targets)
    options["adapter_name_or_path"] = str(adapter)
    train_on_ranks(2, options, train_dataset=ROWS)
    assert_adapter_step_matches_stock(options, ROWS)


@pytest.mark.parametrize(("model_type", "engine"), grid(["ddp", "zero3"], ("lfm2", "ddp")))
def test_dpo(step_of, model_type, engine):
    options = step_of(model_type) | AT_SCALE[engine] | {"stage": "dpo", "template": "empty", "packing": False}
    options["per_device_train_batch_size"] = len(PAIRS)
    log = run_training(2, partial(log_of_training, options, train_dataset=PAIRS))[0]
    assert "cannot share" not in log
    assert "Recurrent layers: the short convolution by plain torch" in log
    loss_of = plain_loss(options, encoded_pairs(options), load_stock(options["model_name_or_path"]))
    assert_step_matches_stock(options, None, loss_of=loss_of)


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["granitemoehybrid", "lfm2", "lfm2_moe"])
def test_tiled_mlps(step_of, monkeypatch, model_type):
    monkeypatch.setattr(tiled_mlp, "TILE_TOKENS", 50)
    check(step_of(model_type) | {"tiled_mlp": True})


@pytest.mark.sweep
def test_granites_balancing_loss(step_of):
    check(step_of("granitemoehybrid") | {"moe_aux_loss_coef": 0.5})


@pytest.mark.parametrize(("model_type", "engine"), grid(["ddp", "zero3", "fsdp2"], more=[("bailing_hybrid", "ddp")]))
def test_a_bf16_run_reaches_the_libraries(step_of, monkeypatch, model_type, engine):
    class OnACard(HeadSpec):
        capability = (9, 0)

    def choose(spec, heads, world):
        kernels = selection.choose_recurrent_kernels(spec, OnACard(*heads), world)
        recurrent_doubles.calls.clear()
        return kernels

    def train():
        llamafactory_sp.train(options, train_dataset=ROWS)
        return {name for name, _ in recurrent_doubles.calls}

    options = step_of(model_type) | ENGINES[engine] | {"bf16": True, "learning_rate": 1e-3, "use_cpu": True}
    stock = load_stock(options["model_name_or_path"])
    recurrent_doubles.install(monkeypatch, *recurrent_doubles.PACKAGES)
    monkeypatch.setattr("llamafactory_sp.library.kernels.choose_recurrent_kernels", choose)
    rules = {"qwen": "delta rule", "bailing": "kimi delta rule", "granite": "mamba2", "nemotron": "mamba2"}
    rule = [name for prefix, name in rules.items() if model_type.startswith(prefix)]
    assert run_training(2, train) == [{"convolution", *rule}] * 2
    assert logged(options, "loss") == pytest.approx([stock_loss(stock, ROWS).item()], rel=5e-3)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "nope", "mamba_conv_bias": False}),
        ("granitemoehybrid", {"hidden_act": "gelu", "mamba_proj_bias": True, "mamba_n_groups": 2, "mamba_d_conv": 2}),
        ("nemotron_h", {"moe_latent_size": 8, "use_bias": True, "sliding_window": 8}),
        ("lfm2", {"conv_bias": False}),
        ("olmo_hybrid", {"linear_allow_neg_eigval": False}),
        ("bailing_hybrid", {"kda_safe_gate": False, "short_conv_kernel_size": 2}),
        ("falcon_h1", {"mamba_norm_before_gate": True}),
        ("falcon_h1", {"mamba_rms_norm": False}),
    ],
)
def test_the_variants_of_a_family(model_type, config):
    torch.manual_seed(0)
    stock = AutoModelForCausalLM.from_config(tiny_config(model_type, **config), attn_implementation="eager")
    for name, weight in with_lasting_states(stock).named_parameters():
        if weight.ndim == 1 and "A_log" not in name:
            weight.data += 0.3 * torch.randn_like(weight)  # they start at 0 or 1, which would hide a mix-up
    connect(ours := copy.deepcopy(stock))
    loss, expected = shard_loss(ours, ROWS), stock_loss(stock, ROWS)
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    assert_gradients_equal(gradients_of(ours, loss), gradients_of(stock, expected), 1e-5, None)


def test_attention_beside_a_recurrence_must_call_ours():
    model = AutoModelForCausalLM.from_config(tiny_config("falcon_h1"))
    connect(model)
    model.model.layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
    with pytest.raises(llamafactory_sp.UserError, match="attention of its own in layer 1"):
        shard_loss(model, ROWS)


def test_a_layer_with_both_costs_as_attention_and_as_a_recurrence():
    def costs(config):
        return rings_for(config, ParallelOptions(), Cluster(card=CARDS["h100"], ranks=2), torch.bfloat16).costs

    both = costs(tiny_config("falcon_h1"))
    assert both.hop_in_machine == costs(tiny_config("llama")).hop_in_machine
    assert both.recurrence == 2 * costs(tiny_config("olmo_hybrid")).recurrence > 0


def test_an_adapter_on_all_of_nemotron_leaves_out_what_peft_refuses(tiny_model):
    def adapted(**lora):
        model = load_stock(tiny_model("nemotron_h"))
        return add_adapter(model, LoraOptions(**lora), VisionOptions(), has_new_tokens=False)

    targets = set(adapted().peft_config["default"].target_modules)
    assert targets == {f"{name}_proj" for name in ("in", "q", "k", "v", "o", "up", "down")}
    with pytest.raises(llamafactory_sp.UserError, match="no adapter on out_proj in nemotron_h"):
        adapted(lora_target=("in_proj", "out_proj"))


def test_granite_by_its_layers():
    def support(layer_types, **options):
        config = AutoConfig.for_model(
            "granitemoehybrid", layer_types=layer_types, num_hidden_layers=2, num_local_experts=0
        )
        return check_model(config, parse_options({"sequence_parallel_size": 2} | options), 100)

    # The published configs use these older names, and the dense Granite 4 has attention only.
    assert support(["mamba", "attention"]).shares_prefixes
    assert support(["attention", "attention"]).shares_prefixes
    with pytest.raises(llamafactory_sp.UserError, match="needs a balancing loss"):
        support(["mamba", "attention"], moe_aux_loss_coef=0.1)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"] * 16, "mamba_d_state": 128}),
        ("nemotron_h", {"hybrid_override_pattern": "M-ME*" * 8}),
        ("lfm2_moe", {"layer_types": ["conv", "full_attention"] * 16}),
        ("kimi_linear", {}),
        ("bailing_hybrid", {}),
    ],
)
def test_a_full_size_config_shrinks_and_keeps_each_kind_of_layer(model_type, config):
    full = AutoConfig.for_model(model_type, **config)
    small = shrunk(full, 128)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(type(small).from_dict(small.to_dict()))
    assert model.num_parameters() < 20_000_000
    assert set(decoder_of(small).layer_types) == set(decoder_of(full).layer_types)
    assert any("experts" in name for name, _ in model.named_parameters())
