"""What a run or an export saves: names, shapes and types, and the files around the weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

import llamafactory_sp
from llamafactory_sp.cli.main import main
from llamafactory_sp.families import TEXT_FAMILIES, VISION_FAMILIES
from tests.support.engines import ENGINES
from tests.support.models import token_rows
from tests.support.sweep import in_turns, swept, swept_except, without_akin
from tests.support.training import load_stock, logged, save_adapter, stock_loss, train_on_ranks

ROWS = token_rows((21, 10), (9, 9))
SOME_ENGINES = ("ddp", "zero2", "zero3", "fsdp2")


def tensors_in(folder):
    return {name: one for path in Path(folder).glob("*.safetensors") for name, one in load_file(path).items()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    save_file(change(tensors_in(folder)), folder / "model.safetensors", {"format": "pt"})


def assert_same_tensors(folder, base):
    torch.testing.assert_close(tensors_in(folder), tensors_in(base), rtol=0, atol=0)


@pytest.fixture
def copy_of(tiny_model, tmp_path):
    return lambda *model, **settings: shutil.copytree(tiny_model(*model, **settings), tmp_path / "base")


@pytest.fixture
def idle_step(run_options):
    """The options of a step that changes no weight."""
    settings = {"max_steps": 1, "learning_rate": 0.0, "overwrite_output_dir": True}
    return lambda base, engine="ddp": run_options | settings | ENGINES[engine] | {"model_name_or_path": str(base)}


# These are stored under other names or in other shapes than they have in the model.
CONVERTED = ("mixtral", "qwen3_moe", "deepseek_v3", "nemotron_h", "qwen3_vl_moe", "gemma3", "gemma4")
FAMILIES = without_akin(TEXT_FAMILIES + VISION_FAMILIES)
SAVED = in_turns(dict.fromkeys([*CONVERTED, *FAMILIES]), ("fsdp2", "zero3")) + in_turns(CONVERTED, ("zero2", "ddp"))


@pytest.mark.parametrize(("family", "engine"), swept_except(SAVED, ("qwen2_vl", "zero3")))
def test_every_family_saves_what_it_loaded(tiny_model, idle_step, family, engine):
    options = idle_step(base := tiny_model(family), engine) | {"save_strategy": "steps"}
    train_on_ranks(2, options, train_dataset=ROWS)
    output, expected = Path(options["output_dir"]), stock_loss(load_stock(base), ROWS).item()
    assert logged(options, "loss") == pytest.approx([expected], rel=1e-4)
    for folder in (output, output / "checkpoint-1"):
        assert_same_tensors(folder, base)
        assert stock_loss(load_stock(folder), ROWS).item() == expected


@pytest.mark.sweep
@pytest.mark.parametrize("family", dict.fromkeys([*FAMILIES, *CONVERTED]))
def test_every_family_loads_in_our_next_run(tiny_model, idle_step, tmp_path, family):
    first = idle_step(tiny_model(family)) | {"learning_rate": 0.01}
    train_on_ranks(1, first, train_dataset=ROWS)
    second = idle_step(first["output_dir"]) | {"output_dir": str(tmp_path / "next"), "per_device_train_batch_size": 2}
    train_on_ranks(1, second, train_dataset=ROWS)
    assert logged(second, "loss") == pytest.approx([stock_loss(load_stock(first["output_dir"]), ROWS).item()], rel=1e-4)
    assert_same_tensors(second["output_dir"], first["output_dir"])


@pytest.mark.parametrize("engine", [swept("ddp"), swept("zero3"), swept("fsdp2")])
@pytest.mark.parametrize("family", ["llama", "qwen2_vl"])
def test_a_tied_head_is_stored_once(copy_of, idle_step, family, engine):
    config = AutoConfig.from_pretrained(base := copy_of(family))
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = True
    config.save_pretrained(base)
    edit_tensors(base, lambda tensors: {name: one for name, one in tensors.items() if name != "lm_head.weight"})
    train_on_ranks(2, options := idle_step(base, engine), train_dataset=ROWS)
    assert_same_tensors(options["output_dir"], base)


@pytest.mark.parametrize(
    ("width", "is_transposed", "engine"),
    [
        (12, True, "zero3"),
        swept(16, False, "zero3"),
        swept(12, False, "fsdp2"),
        swept(16, True, "fsdp2"),
        swept(12, False, "ddp"),
        swept(16, True, "ddp"),
    ],
)
def test_experts_keep_the_way_round_that_the_base_has(copy_of, idle_step, width, is_transposed, engine):
    """Qwen publishes them transposed. At a width of 16, gate_up_proj is square."""
    config = AutoConfig.from_pretrained(base := copy_of("qwen3_vl_moe"))
    config.text_config.moe_intermediate_size = width
    type(load_stock(base))(config).save_pretrained(base)
    if is_transposed:
        edit_tensors(base, lambda held: held | {key: held[key].mT.contiguous() for key in held if ".experts." in key})
    train_on_ranks(2, options := idle_step(base, engine), train_dataset=ROWS)
    assert logged(options, "loss") == pytest.approx([stock_loss(load_stock(base), ROWS).item()], rel=1e-5)
    assert_same_tensors(options["output_dir"], base)


@pytest.mark.parametrize(
    ("family", "name", "engine"),
    [
        ("qwen3_5_text", "mtp.fc.weight", "ddp"),
        *(swept("qwen3_5", "mtp.layers.0.mlp.up_proj.weight", engine) for engine in ("zero2", "fsdp2")),
        # This one has a name that saving would otherwise split into experts.
        *(swept("glm4_moe", "model.layers.2.mlp.experts.0.up_proj.weight", engine) for engine in ("ddp", "zero3")),
        swept("llama", "model.layers.0.mlp.unknown_gain", "ddp"),
    ],
)
def test_tensors_that_are_never_loaded_are_carried_over(copy_of, idle_step, tmp_path, family, name, engine):
    edit_tensors(base := copy_of(family), lambda tensors: tensors | {name: torch.randn(4, 6).bfloat16()})
    options = idle_step(base, engine) | {"save_strategy": "steps"}
    train_on_ranks(1 if engine == "ddp" else 2, options, train_dataset=ROWS)
    adapter = save_adapter(base, tmp_path / "adapter", target_modules=["q_proj"], init_lora_weights=True)
    export = [f"model_name_or_path={base}", f"adapter_name_or_path={adapter}", f"export_dir={tmp_path / 'merged'}"]
    assert main(["export", *export]) == 0
    for folder in ("out", "out/checkpoint-1", "merged"):
        assert_same_tensors(tmp_path / folder, base)


def test_stored_rotary_frequencies_are_not_carried_over(copy_of, tiny_model, tmp_path):
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    edit_tensors(base := copy_of(), lambda tensors: tensors | stale)
    assert main(["export", f"model_name_or_path={base}", f"export_dir={tmp_path / 'merged'}"]) == 0
    assert_same_tensors(tmp_path / "merged", tiny_model())


@pytest.mark.parametrize(
    ("engine", "settings"),
    [
        ("ddp", {"bf16": True}),
        swept("fsdp2", {"bf16": True}),
        swept("ddp", {"bf16": True, "finetuning_type": "freeze"}),
        *(swept(engine, {"save_dtype": "bfloat16"}) for engine in SOME_ENGINES),
    ],
    ids=str,
)
def test_the_final_model_is_saved_in_bfloat16_and_no_checkpoint_is(tiny_model, idle_step, engine, settings):
    options = idle_step(base := tiny_model(), engine) | settings | {"save_strategy": "steps"}
    train_on_ranks(1 if engine == "ddp" else 2, options, train_dataset=ROWS)
    output, narrow = Path(options["output_dir"]), {name: one.bfloat16() for name, one in tensors_in(base).items()}
    torch.testing.assert_close(tensors_in(output), narrow, rtol=0, atol=0)
    assert AutoConfig.from_pretrained(output).dtype == torch.bfloat16
    assert_same_tensors(output / "checkpoint-1", base)
    assert AutoConfig.from_pretrained(output / "checkpoint-1").dtype == torch.float32


@pytest.mark.sweep
@pytest.mark.parametrize("engine", ENGINES)
def test_a_bfloat16_base_comes_out_as_it_went_in_under_every_engine(copy_of, idle_step, engine):
    load_stock(base := copy_of()).bfloat16().save_pretrained(base)
    train_on_ranks(2, options := idle_step(base, engine) | {"bf16": True}, train_dataset=ROWS)
    assert_same_tensors(options["output_dir"], base)
    config = AutoConfig.from_pretrained(options["output_dir"])
    assert (config.dtype, config.use_cache) == (torch.bfloat16, True)


@pytest.mark.parametrize("settings", [{"save_dtype": "float32"}, {"finetuning_type": "lora"}], ids=str)
def test_under_bf16_an_adapter_stays_in_float32_and_so_does_a_model_on_request(tiny_model, idle_step, settings):
    options = idle_step(tiny_model()) | settings | {"bf16": True}
    llamafactory_sp.train(options, train_dataset=ROWS)
    assert {tensor.dtype for tensor in tensors_in(options["output_dir"]).values()} == {torch.float32}


def test_what_a_bfloat16_base_stores_in_float32_is_not_rounded(copy_of, idle_step):
    base = copy_of("qwen3_5_text")
    edit_tensors(base, lambda held: held | {name: held[name].bfloat16() for name in held if "A_log" not in name})
    assert {tensor.dtype for tensor in tensors_in(base).values()} == {torch.bfloat16, torch.float32}
    options = idle_step(base) | {"bf16": True}
    llamafactory_sp.train(options, train_dataset=ROWS)
    assert_same_tensors(options["output_dir"], base)


def test_save_dtype_serves_adapters_and_exports_and_spares_what_transformers_keeps_wide(
    tiny_model, idle_step, tmp_path
):
    options = idle_step(base := tiny_model("deepseek_v3")) | {"finetuning_type": "lora", "save_dtype": "bfloat16"}
    llamafactory_sp.train(options, train_dataset=ROWS)
    assert {one.dtype for one in tensors_in(options["output_dir"]).values()} == {torch.bfloat16}
    export = [f"model_name_or_path={base}", f"adapter_name_or_path={options['output_dir']}", "save_dtype=bfloat16"]
    assert main(["export", *export, f"export_dir={tmp_path / 'merged'}"]) == 0
    type(load_stock(base)).from_pretrained(base, dtype=torch.bfloat16).save_pretrained(tmp_path / "stock")
    assert {one.dtype for one in tensors_in(tmp_path / "stock").values()} == {torch.bfloat16, torch.float32}
    assert_same_tensors(tmp_path / "merged", tmp_path / "stock")


def test_generation_settings_that_transformers_frowns_on_are_saved(copy_of, idle_step):
    edit_json((base := copy_of()) / "generation_config.json", temperature=0.7, _from_model_config=False)
    llamafactory_sp.train(options := idle_step(base), train_dataset=ROWS)
    saved = GenerationConfig.from_pretrained(options["output_dir"])
    assert (saved.temperature, saved.do_sample) == (0.7, None)
    assert AutoTokenizer.from_pretrained(base).convert_tokens_to_ids("<|im_end|>") in saved.eos_token_id


def test_a_config_that_transformers_would_not_save_is_found_before_the_first_step(copy_of, idle_step):
    edit_json((base := copy_of()) / "config.json", output_attentions=True)
    with pytest.raises(llamafactory_sp.UserError, match=r"could not be saved and loaded again: .*output_attentions"):
        llamafactory_sp.train(options := idle_step(base), train_dataset=ROWS)
    assert not Path(options["output_dir"], "trainer_log.jsonl").exists()


@pytest.mark.parametrize("obstacle", ["folder", "disk"])
def test_what_would_stop_the_final_save_is_found_before_the_first_step(tiny_model, idle_step, monkeypatch, obstacle):
    output = Path((options := idle_step(tiny_model()))["output_dir"])
    if obstacle == "folder":
        (output / "tokenizer.json").mkdir(parents=True)
    else:
        usage = shutil.disk_usage(output.parent)._replace(free=2**15)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    message = {"folder": "tokenizer.json could not be overwritten", "disk": r"needs 0\.1 MiB"}[obstacle]
    with pytest.raises(llamafactory_sp.UserError, match=message):
        llamafactory_sp.train(options, train_dataset=ROWS)
    assert not (output / "trainer_log.jsonl").exists()


@pytest.mark.sweep
@pytest.mark.parametrize("engine", SOME_ENGINES)
def test_bfloat16_does_not_round_the_bias_that_chooses_experts(copy_of, idle_step, engine):
    name, bias = "model.layers.1.mlp.gate.e_score_correction_bias", 7 + torch.arange(4) / 1000
    edit_tensors(base := copy_of("deepseek_v3"), lambda tensors: tensors | {name: bias})
    train_on_ranks(2, options := idle_step(base, engine) | {"bf16": True}, train_dataset=ROWS)
    torch.testing.assert_close(tensors_in(options["output_dir"])[name], bias, rtol=0, atol=0)
