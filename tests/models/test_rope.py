"""Context extension, against stock transformers with settings that are written out by hand."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.dots3_note.modeling_dots3_note import Dots3NoteTextRotaryEmbedding

from llamafactory_sp import UserError
from llamafactory_sp.cli.main import main
from llamafactory_sp.config.command_line import read_command_line
from llamafactory_sp.models.loading.rope_settings import extend_context
from llamafactory_sp.training.options import parse_options
from tests.support.models import tiny_config
from tests.support.steps import ROWS, check
from tests.support.sweep import swept
from tests.support.training import train_on_ranks

ORIGINAL = "original_max_position_embeddings"
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 3.0, 4.0], "rope_theta": 1e4}
YARN = {"rope_type": "yarn", "factor": 17.0, ORIGINAL: 24, "rope_theta": 1e4}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def of_full_layers(rope):
    return rope.get("full_attention", rope)


@pytest.mark.parametrize(
    ("model_type", "asked", "rope", "length"),
    [
        swept("llama", {"rope_scaling": "linear"}, {"rope_type": "linear", "factor": 17.0, "rope_theta": 1e4}, 408),
        ("llama", {"rope_scaling": "dynamic"}, {"rope_type": "dynamic", "factor": 17.0, "rope_theta": 1e4}, 24),
        swept("llama", {"rope_scaling": "yarn"}, YARN, 408),
        swept("llama", {"rope_scaling": "llama3"}, LLAMA3, 408),
        swept("llama", {"rope_theta": 500}, {"rope_type": "default", "rope_theta": 500.0}, 400),
        swept("llama", {"rope_scaling": LONGROPE}, LONGROPE | {"factor": 17.0, ORIGINAL: 24}, 408),
        (
            "gemma3_text",
            {"rope_scaling": {"type": "yarn", "factor": 25, ORIGINAL: 20, "beta_fast": 2}, "rope_theta": 500},
            {"rope_type": "yarn", "factor": 25.0, ORIGINAL: 20, "beta_fast": 2.0, "rope_theta": 500.0},
            500,
        ),
    ],
)
def test_an_extended_model_is_exact_and_is_saved(step_of, model_type, asked, rope, length):
    options = step_of(model_type, max_position_embeddings=24) | asked
    config = AutoConfig.from_pretrained(options["model_name_or_path"], max_position_embeddings=length)
    of_full_layers(config.rope_parameters).update(rope)
    stock = AutoModelForCausalLM.from_pretrained(
        options["model_name_or_path"], config=config, attn_implementation="eager"
    )
    check(options, before=stock)
    saved = AutoConfig.from_pretrained(options["output_dir"])
    of_full_layers(saved.rope_parameters).pop("type", None)
    assert (saved.rope_parameters, saved.max_position_embeddings) == (config.rope_parameters, length)


def test_longrope_goes_by_each_samples_length(step_of):
    check(step_of("phi3", 3, rope_parameters=LONGROPE, original_max_position_embeddings=25))


def test_an_adapter_carries_the_settings_to_its_export(step_of, tmp_path):
    options = step_of("llama", 1) | {"finetuning_type": "lora", "rope_theta": "5e5", "cutoff_len": 600}
    train_on_ranks(1, options, train_dataset=ROWS)
    names = {"model_name_or_path": options["model_name_or_path"], "adapter_name_or_path": options["output_dir"]}
    main(["export", *(f"{name}={value}" for name, value in names.items()), f"export_dir={tmp_path / 'merged'}"])
    saved = AutoConfig.from_pretrained(tmp_path / "merged")
    assert (saved.rope_parameters["rope_theta"], saved.max_position_embeddings) == (5e5, 600)


def extended(config, cutoff_len=2048, **asked):
    extend_context(config, parse_options(asked).model, cutoff_len)
    return config


def test_indexed_layers_with_settings_of_their_own_are_extended():
    def frequencies(config):
        rotary = Dots3NoteTextRotaryEmbedding(config)
        return rotary.indexed_attention_inv_freq, rotary.sliding_attention_inv_freq

    config = tiny_config("dots3_note_text", max_position_embeddings=512)
    indexed, sliding = frequencies(config)
    torch.testing.assert_close(frequencies(extended(config, rope_scaling="linear")), (indexed / 4, sliding))
    assert config.max_position_embeddings == 2048


def test_linear_scaling_of_a_scaled_model_counts_from_its_original_length():
    config = AutoConfig.for_model("llama", max_position_embeddings=100)
    for cutoff_len in (400, 800):
        extended(config, cutoff_len, rope_scaling="linear")
    assert (config.rope_parameters["factor"], config.max_position_embeddings) == (8, 800)


@pytest.mark.parametrize(
    "text", ["{rope_type: yarn, factor: 4}", '{"type": "YaRN", "factor": "4.0", "beta_fast": null}', "{Type: yarn}"]
)
def test_a_mapping_as_people_type_it(text):
    config = extended(tiny_config("llama"), **read_command_line(["--rope_scaling", text]))
    assert config.rope_parameters == {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 512, "rope_theta": 1e4}


def test_a_mapping_acts_within_the_models_length_and_keeps_its_other_settings():
    config = tiny_config("deepseek_v3", rope_parameters=YARN | {"mscale_all_dim": 1.0}, max_position_embeddings=408)
    extended(config, 100, rope_scaling={"rope_type": "yarn", "factor": 8})
    assert config.rope_parameters == YARN | {"mscale_all_dim": 1.0, "factor": 8.0}


def test_default_takes_the_scaling_off():
    config = tiny_config("llama", rope_parameters=LLAMA3, max_position_embeddings=408)
    extended(config, rope_scaling={"rope_type": "default", "rope_theta": 8e6})
    assert (config.rope_parameters, config.max_position_embeddings) == (
        {"rope_type": "default", "rope_theta": 8e6},
        2048,
    )


def test_what_is_not_scaling_stays():
    rope = extended(tiny_config("ministral3"), rope_scaling="linear").rope_parameters
    assert (rope["llama_4_scaling_beta"], rope[ORIGINAL], rope["factor"]) == (0.5, 16, 128)


@pytest.mark.parametrize(
    ("model_type", "asked", "message"),
    [
        ("gpt2", {"rope_theta": 1e6}, "rope_theta needs rotary positions"),
        ("llama", {"rope_theta": 0}, "rope_theta=0 must be above 1"),
        ("llama", {"rope_scaling": {"factor": 4}}, "needs one rope_type"),
        ("llama", {"rope_scaling": {"type": "yarm"}}, "Did you mean yarn"),
        ("llama", {"rope_scaling": {"type": "yarn", "factr": 4}}, "yarn has no factr.*Did you mean factor"),
        ("llama", {"rope_scaling": {"type": "linear", "beta_fast": 4}}, "linear has no beta_fast"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 0.5}}, "factor=0.5 must be at least 1"),
        ("llama", {"rope_scaling": {"type": "yarn", ORIGINAL: 4096}}, "needs a factor"),
        ("llama", {"rope_scaling": {"type": "yarn", "rope_theta": 5}, "rope_theta": 6}, "Remove one"),
        ("llama", {"rope_scaling": {"type": "llama3", "high_freq_factor": 1}}, "must be above low_freq_factor"),
        ("llama", {"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor, with 4 numbers"),
        ("phi3", {"rope_scaling": LONGROPE | {ORIGINAL: 64}}, "always scales from 4096"),
        ("gemma4_text", {"rope_scaling": "yarn"}, "cannot replace the proportional positions"),
    ],
)
def test_refusals(model_type, asked, message):
    with pytest.raises(UserError, match=message):
        extended(tiny_config(model_type), **asked)
