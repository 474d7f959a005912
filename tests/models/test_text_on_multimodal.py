"""Text alone on checkpoints that hold towers, whether or not we could give them media."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

import llamafactory_sp
from llamafactory_sp.families import VISION_FAMILIES
from llamafactory_sp.models.checks.shrinking import shrunk
from tests.support.engines import ENGINES
from tests.support.models import byte_tokenizer, tiny_config
from tests.support.steps import ROWS, check
from tests.support.sweep import in_turns, swept
from tests.support.training import load_stock, logged, stock_loss, train_on_ranks

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
SIGLIP = TOWER | {"model_type": "siglip_vision_model", "patch_size": 14}
LLAMA4 = TOWER | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16)
# The first ignores its decoder's scaling of logits, and the second keeps it.
WRAPPERS = {"llava": ("granite", SIGLIP), "llava_next": ("granite", SIGLIP), "llama4": ("llama4_text", LLAMA4)}
WRAPPERS["muse_glimmer"] = "muse_glimmer_text", TOWER | {"pos_emb_height": 2, "pos_emb_width": 2}
PROJECTORS = {"muse_glimmer": {"out_hidden_size": 64, "projector_hidden_size": 16}}
TOWER_NAMES = ("vision", "visual", "projector", "connector", "audio", "image_newline")


@pytest.fixture
def checkpoint(tiny_model, tmp_path):
    def folder_of(model_type):
        if model_type in VISION_FAMILIES:
            return tiny_model(model_type)
        decoder, tower = WRAPPERS[model_type]
        parts = {"text_config": tiny_config(decoder).to_dict(), "vision_config": dict(tower)}
        config = AutoConfig.for_model(model_type, **parts, **PROJECTORS.get(model_type, {}))
        torch.manual_seed(0)
        AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
        byte_tokenizer().save_pretrained(tmp_path / "base")
        return tmp_path / "base"

    return folder_of


def is_tower(name):
    return any(word in name for word in TOWER_NAMES)


@pytest.mark.parametrize(
    ("model_type", "size", "engine"),
    [
        ("llava", 2, "ddp"),
        ("gemma3", 3, "ddp"),
        swept("muse_glimmer", 2, "fsdp2"),
        *(swept(name, size, "ddp") for name, size in in_turns(("llava_next", "llama4", "mistral3", "gemma4"), (2, 3))),
        *(swept(name, 2, engine) for name, engine in in_turns(("llava", "gemma3", "llama4"), ("zero3", "fsdp2"))),
    ],
)
def test_the_step_is_exact_and_the_towers_are_saved_unchanged(checkpoint, step_of, tmp_path, model_type, size, engine):
    base = checkpoint(model_type)
    check(step_of(base, size) | ENGINES[engine])
    before, after = (load_file(folder / "model.safetensors") for folder in (base, tmp_path / "out"))
    assert before.keys() == after.keys()
    towers = list(filter(is_tower, before))
    assert towers
    assert all(torch.equal(before[name], after[name]) for name in towers)


@pytest.mark.parametrize("model_type", ["llava", swept("mistral3")])
def test_weight_decay_and_lora_leave_a_module_called_vision_tower_alone(checkpoint, step_of, tmp_path, model_type):
    base = checkpoint(model_type)
    options = step_of(base, 1) | {"optim": "adamw_torch", "weight_decay": 0.1, "learning_rate": 0.1}
    train_on_ranks(1, options, train_dataset=ROWS)
    before, after = (load_file(folder / "model.safetensors") for folder in (base, tmp_path / "out"))
    assert all(torch.equal(before[name], after[name]) == is_tower(name) for name in before)
    train_on_ranks(1, options | {"finetuning_type": "lora", "output_dir": tmp_path / "lora"}, train_dataset=ROWS)
    adapted = load_file(tmp_path / "lora" / "adapter_model.safetensors")
    assert len(adapted) == 2 * 7 * 2
    assert not any(map(is_tower, adapted))


def test_a_tower_that_names_its_kinds_of_layers_can_be_saved_once_shrunk(tmp_path):
    shrunk(AutoConfig.for_model("muse_glimmer"), 128).save_pretrained(tmp_path)
    assert len(AutoConfig.from_pretrained(tmp_path).vision_config.layer_types) == 2


def test_an_image_is_refused_where_we_train_only_text(checkpoint, step_of):
    messages = [{"role": "user", "content": "<image>What is it?"}, {"role": "assistant", "content": "A ferry."}]
    with pytest.raises(llamafactory_sp.UserError, match="image"):
        llamafactory_sp.train(
            step_of(checkpoint("llava"), 1), train_dataset=[{"messages": messages, "images": ["ferry.png"]}]
        )


def test_a_decoder_that_cannot_be_sharded_trains_on_one_rank(checkpoint, step_of, monkeypatch):
    monkeypatch.setitem(WRAPPERS, "llava", ("doge", SIGLIP))
    options = step_of(checkpoint("llava"), 1)
    train_on_ranks(1, options, train_dataset=ROWS)
    expected = stock_loss(load_stock(options["model_name_or_path"]), ROWS).item()
    assert logged(options, "loss") == pytest.approx([expected], rel=1e-5)
