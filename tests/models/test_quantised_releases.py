"""FP8 and MXFP4 checkpoints, which are written here as their publishers lay them out."""

import json
import shutil
from itertools import pairwise, product

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, GenerationConfig, Mxfp4Config

import llamafactory_sp
from llamafactory_sp.cli.main import main
from llamafactory_sp.config.options import LoraOptions, ModelOptions
from llamafactory_sp.models.loading import weight_files
from llamafactory_sp.models.loading.pretrained import load_config, load_weights, quantisation
from llamafactory_sp.models.packed_stacks import PackedStack
from tests.support.boxes import assert_boxes_match
from tests.support.engines import ENGINES
from tests.support.steps import ROWS, check
from tests.support.sweep import in_turns, swept, swept_except
from tests.support.training import load_stock, load_with_adapter, train_on_ranks

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp8(block, suffix="_scale_inv"):
    def quantise(name, weight):
        rows, columns = (side or length for side, length in zip(block, weight.shape, strict=True))
        scales = torch.empty(-(-weight.shape[0] // rows), -(-weight.shape[1] // columns))
        small, plain = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
        for row, column in product(*map(range, scales.shape)):
            part = slice(row * rows, (row + 1) * rows), slice(column * columns, (column + 1) * columns)
            scales[row, column] = weight[part].abs().max() / 448
            small[part] = (weight[part] / scales[row, column]).to(small.dtype)
            plain[part] = small[part].float() * scales[row, column]
        inputs = {name.replace(".weight", ".activation_scale"): torch.ones(())} if block == (None, None) else {}
        return {name: small, name + suffix: scales.squeeze() if inputs else scales} | inputs, plain

    return lambda name, weight: quantise(name, weight) if "proj" in name and weight.dim() == 2 else None


def mxfp4(name, weight):
    if weight.dim() != 3:
        return None
    experts, inputs, outputs = weight.shape
    random = torch.Generator().manual_seed(len(name))
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=random)
    exponents = torch.randint(121, 125, codes.shape[:-1], generator=random)
    plain = (E2M1[codes] * 2.0 ** (exponents[..., None] - 127)).flatten(2).mT.contiguous()
    return {
        f"{name}_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).byte(),
        f"{name}_scales": exponents.byte(),
    }, plain


def modelopt(block):
    """Its MLPs alone are quantised, and the scales of blocks have four dimensions."""

    def quantise(name, weight):
        if ".mlp." not in name:
            return None
        tensors, plain = fp8(block, "_scale")(name, weight)
        scale = tensors[f"{name}_scale"]
        scale = scale[:, None, :, None] if all(block) else scale.squeeze()
        return {
            name: tensors[name],
            f"{name}_scale": scale,
            name.replace("weight", "input_scale"): torch.ones(()),
        }, plain

    return quantise


BY_ROW = {"format": "float-quantized", "config_groups": {"group_0": {"weights": {"strategy": "channel"}}}}
RELEASES = {
    "qwen": ("qwen3_moe", {"num_experts": 4}, {"quant_method": "fp8", "weight_block_size": [8, 8]}, fp8((8, 8))),
    # Its 24 rows of kv_a_proj_with_mqa have two scales, for 16 rows and 8.
    "deepseek": ("deepseek_v3", {}, {"quant_method": "fp8", "weight_block_size": [16, 16]}, fp8((16, 16))),
    "ministral": ("ministral3", {}, {"quant_method": "fp8", "weight_block_size": None}, fp8((None, None))),
    "glm": ("glm4_moe", {}, {"quant_method": "compressed-tensors"} | BY_ROW, fp8((1, None), "_scale")),
    "gpt-oss": ("gpt_oss", {"intermediate_size": 64}, {"quant_method": "mxfp4"}, mxfp4),
    "modelopt": ("llama", {}, None, modelopt((None, None))),
    "modelopt by row": ("llama", {}, {"quant_method": "modelopt", "quant_algo": "FP8"}, modelopt((1, None))),
    "modelopt by block": ("llama", {}, None, modelopt((16, 16))),
}


@pytest.fixture
def release(tiny_model, tmp_path):
    """The folders of a quantised checkpoint, and of the bfloat16 one that it stands for."""

    def folders(name, change=lambda tensors: tensors, more=()):
        model_type, shape, settings, quantise = RELEASES[name]
        small, plain = (shutil.copytree(tiny_model(model_type, **shape), tmp_path / to) for to in ("small", "plain"))
        stored, expected = {}, {}
        for key, weight in (load_file(plain / "model.safetensors") | dict(more)).items():
            tensors, value = quantise(key, weight) or ({key: weight.bfloat16()}, weight)
            stored, expected[key] = stored | tensors, value.bfloat16()
        save_file(expected, plain / "model.safetensors", {"format": "pt"})
        # A weight and its scale need not lie in one file.
        stored = change(stored)
        files = {key: f"model-{number % 2}.safetensors" for number, key in enumerate(stored)}
        for file in set(files.values()):
            save_file({key: stored[key] for key in stored if files[key] == file}, small / file, {"format": "pt"})
        (small / "model.safetensors").unlink()
        (small / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
        config = json.loads((small / "config.json").read_text())
        if settings:
            config["quantization_config"] = settings
        else:
            (small / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
        (small / "config.json").write_text(json.dumps(config))
        GenerationConfig(do_sample=True, top_k=7).save_pretrained(small)
        return small, plain

    return folders


def assert_is_plain(folder, plain):
    assert "quantization_config" not in (folder / "config.json").read_text()
    assert load_file(folder / "model.safetensors").keys() == load_file(plain / "model.safetensors").keys()
    assert not (folder / "hf_quant_config.json").exists()
    assert GenerationConfig.from_pretrained(folder).top_k == 7


@pytest.mark.parametrize(
    ("name", "engine"),
    swept_except(
        [*in_turns(RELEASES, ("zero3", "fsdp2")), ("gpt-oss", "fsdp2")], ("deepseek", "ddp"), ("gpt-oss", "zero3")
    ),
)
def test_it_trains_and_is_saved_like_its_bfloat16_copy(release, step_of, tmp_path, name, engine):
    small, plain = release(name)
    check(step_of(small) | ENGINES[engine], before=load_stock(plain))
    assert_is_plain(tmp_path / "out", plain)


@pytest.mark.parametrize(("name", "settings"), [("qwen", FineGrainedFP8Config), ("gpt-oss", Mxfp4Config)])
def test_transformers_reads_these_files_alike(release, name, settings):
    small, plain = release(name)
    stock = AutoModelForCausalLM.from_pretrained(
        small, dtype=torch.bfloat16, quantization_config=settings(dequantize=True)
    )
    torch.testing.assert_close(stock.float().state_dict(), load_stock(plain).state_dict(), rtol=0, atol=0)


def test_qlora_packs_each_stack_before_it_reads_the_next(release, monkeypatch):
    def load(folder):
        options = ModelOptions(model_name_or_path=str(folder))
        config = load_config(options, (), 8)
        placement = quantisation(config, LoraOptions(quantization_bit=4), torch.bfloat16, torch.device("cpu"))
        return load_weights(config, options, torch.bfloat16, **placement).state_dict()

    def noting(event, function):
        return lambda *arguments: events.append(event) or function(*arguments)

    small, plain = release("gpt-oss")
    expected = load(plain)
    events = []
    monkeypatch.setattr(weight_files, "_read_values", noting("read", weight_files._read_values))
    monkeypatch.setattr(PackedStack, "of", noting("pack", PackedStack.of))
    torch.testing.assert_close(load(small), expected, rtol=0, atol=0)
    assert [before for before, event in pairwise(events) if event == "pack"] == ["read"] * 4


def test_an_adapter_names_its_base_and_exports_with_a_notice(release, step_of, tmp_path, caplog):
    unloaded = {"model.mtp.0.eh_proj.weight": torch.randn(32, 64)}
    small, plain = release("ministral", more=unloaded)
    train_on_ranks(1, step_of(small, 1) | {"finetuning_type": "lora", "learning_rate": 1.0}, train_dataset=ROWS)
    adapter, merged = tmp_path / "out", tmp_path / "merged"
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == str(small)
    main(["export", f"model_name_or_path={small}", f"adapter_name_or_path={adapter}", f"export_dir={merged}"])
    assert "holds FP8 weights" in caplog.text
    assert_is_plain(merged, plain)
    expected = (
        load_file(plain / "model.safetensors") | load_with_adapter(plain, adapter).merge_and_unload().state_dict()
    )
    expected = {name: weight.bfloat16() for name, weight in expected.items()}
    torch.testing.assert_close(load_file(merged / "model.safetensors"), expected, rtol=2**-7, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: {key: one for key, one in stored.items() if "o_proj.weight_" not in key}, "but no .*scale_inv"),
        (
            lambda stored: {key: one[:3] if "o_proj.weight_" in key else one for key, one in stored.items()},
            "do not fit",
        ),
        (lambda stored: {key: one for key, one in stored.items() if "o_proj" not in key}, "holds no .*o_proj.weight"),
    ],
)
def test_a_layout_that_we_cannot_read_is_refused(release, step_of, change, message):
    with pytest.raises(llamafactory_sp.UserError, match=message):
        llamafactory_sp.train(step_of(release("qwen", change)[0], 1), train_dataset=ROWS)


def loaded(folder, **settings):
    options = ModelOptions(model_name_or_path=str(folder))
    return load_weights(load_config(options, (), 8), options, torch.float32, **settings)


@pytest.mark.parametrize(
    "name", ["deepseek", "gpt-oss", *map(swept, sorted(RELEASES.keys() - {"deepseek", "gpt-oss"}))]
)
def test_any_slice_is_dequantised_alone(release, name):
    small, plain = release(name)
    assert_boxes_match(loaded(small, lazily=True).state_dict(), load_stock(plain).state_dict())


@pytest.mark.parametrize("name", ["modelopt", "modelopt by row", "modelopt by block"])
def test_the_tensors_types_tell_that_weights_are_quantised(release, name):
    small, plain = release(name)
    torch.testing.assert_close(loaded(small).state_dict(), load_stock(plain).state_dict(), rtol=0, atol=0)


UP = "model.layers.0.mlp.up_proj"
FOREIGN = {
    "int8": ({f"{UP}.weight": torch.ones(48, 32, dtype=torch.int8)}, "other than FP8"),
    "NVFP4": ({f"{UP}.weight": torch.ones(48, 16, dtype=torch.uint8)}, "other than FP8"),
    "GPTQ": ({f"{UP}.weight": None, f"{UP}.qweight": torch.ones(4, 48, dtype=torch.int32)}, "other than FP8"),
    "AWQ": ({f"{UP}.pre_quant_scale": torch.ones(32)}, "other than FP8"),
    "no scale": ({f"{UP}.weight": torch.ones(48, 32).to(torch.float8_e4m3fn)}, "but no"),
    "unknown blocks": (
        {f"{UP}.weight": torch.ones(48, 32).to(torch.float8_e4m3fn), f"{UP}.weight_scale": torch.ones(2, 1)},
        "do not fit",
    ),
    "other names": (
        {f"{UP}.weight": None, f"{UP}.codebook": torch.ones(4, 8)},
        "1 weight of the model would be random",
    ),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_weights_in_a_format_that_no_config_states_never_train(tiny_model, tmp_path, name):
    changes, message = FOREIGN[name]
    path = shutil.copytree(tiny_model(), tmp_path / "base") / "model.safetensors"
    stored = {key: tensor for key, tensor in (load_file(path) | changes).items() if tensor is not None}
    save_file(stored, path, {"format": "pt"})
    with pytest.raises(llamafactory_sp.UserError, match=message):
        loaded(path.parent)
