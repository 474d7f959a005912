"""Adapters with new tokens, tied embeddings or routed experts, and adapters that other releases wrote."""

import json
import math
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import ParamWrapper
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import llamafactory_sp
from llamafactory_sp.cli.main import main
from llamafactory_sp.config.options import LoraOptions, VisionOptions
from llamafactory_sp.families import TEXT_FAMILIES, VISION_FAMILIES
from llamafactory_sp.models.saving.merging import why_vllm_refuses
from llamafactory_sp.models.tuning import methods as tuning
from llamafactory_sp.models.tuning.adapters import load_adapter, merge_adapters
from llamafactory_sp.models.tuning.lora_targets import choose_targets
from llamafactory_sp.models.tuning.methods import add_adapter
from llamafactory_sp.training.setup import assembly
from tests.support.engines import ENGINES
from tests.support.models import FAMILY_SETTINGS, VOCABULARY_SIZE, tiny_config, token_rows
from tests.support.sweep import in_turns, swept, with_own_code, without_akin
from tests.support.training import (
    ONE_REVEALING_STEP,
    PLAIN_SGD,
    assert_gradients_equal,
    assert_step_matches_stock,
    load_stock,
    load_with_adapter,
    logged,
    save_adapter,
    stock_loss,
    train_on_ranks,
)

WEIGHTS, NEW = "adapter_model.safetensors", VOCABULARY_SIZE
ROWS = token_rows((21, 10), (9, 9))
WITH_NEW_TOKEN = [*ROWS[:1], {"input_ids": [5, NEW, 6, NEW, 7], "labels": [-100, NEW, 6, NEW, 7]}]
IDS = torch.tensor([ROWS[0]["input_ids"]])
SHARDING = ("zero3", "fsdp2")
WITH_EXPERTS = [family for family, settings in FAMILY_SETTINGS.items() if any("experts" in name for name in settings)]
WITH_EXPERTS = [family for family in with_own_code(WITH_EXPERTS) if family in TEXT_FAMILIES]


@pytest.fixture
def step_of(run_options):
    options = run_options | ONE_REVEALING_STEP | {"finetuning_type": "lora", "per_device_train_batch_size": 2}
    return lambda base, engine="ddp": options | ENGINES[engine] | {"model_name_or_path": str(base)}


def train(options, rows):
    size = 2 if "fsdp" in options or "deepspeed" in options else 1
    train_on_ranks(size, options | {"sequence_parallel_size": size}, train_dataset=rows)


def start_of(options, rows):
    """The folder of the adapter as that run begins with it."""
    folder = options["output_dir"] + "-start"
    train(options | {"learning_rate": 0.0, "output_dir": folder}, rows)
    return folder


def load_grown(folder, size=320):
    model = load_stock(folder)
    model.resize_token_embeddings(size, mean_resizing=False)
    return model


def export(base, adapter, folder):
    return main(["export", f"model_name_or_path={base}", f"adapter_name_or_path={adapter}", f"export_dir={folder}"])


def assert_export_is_like(expected, base, adapter, folder):
    assert export(base, adapter, folder) == 0
    torch.testing.assert_close(load_stock(folder)(IDS).logits, expected(IDS).logits, atol=1e-4, rtol=1e-4)


def edit_adapter(folder, change, **settings):
    save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def assert_token_layers_get_the_stock_step(options, rows, load):
    """Against a model without PEFT, tied if the base is. A new or idle adapter adds nothing to it."""
    start, after = (load_file(Path(one, WEIGHTS)) for one in (start_of(options, rows), options["output_dir"]))
    assert not any(one.any() for name, one in start.items() if "lora_B" in name)
    whole = {name.removeprefix("base_model.model."): name for name in after if "lora_" not in name}
    assert whole.keys() == {"model.embed_tokens.weight", "lm_head.weight"}  # each once
    model = load(options["model_name_or_path"])
    model.load_state_dict({name: start[key] for name, key in whole.items()}, strict=False)
    loss = stock_loss(model, rows)
    loss.backward()
    assert logged(options, "loss") == pytest.approx([loss.item()], rel=1e-5)
    ours = {name: (start[key] - after[key]) / options["learning_rate"] for name, key in whole.items()}
    assert_gradients_equal(ours, {name: model.get_parameter(name).grad for name in whole}, 1e-5, None)
    for name, key in whole.items():
        known = load_stock(options["model_name_or_path"]).get_parameter(name)
        assert start[key][: len(known)].equal(known)


@pytest.mark.parametrize(
    ("engine", "is_tied", "origin"),
    [  # every two values meet
        ("fsdp2", True, "embed_tokens"),
        ("ddp", False, "continued"),
        *(swept(engine, True, "new") for engine in SHARDING),
        swept("ddp", False, "new"),
        *(swept(engine, True, "continued") for engine in SHARDING),
        swept("ddp", True, "embed_tokens"),
        swept("zero3", False, "embed_tokens"),
        swept("ddp", True, "lm_head"),
        swept("zero3", True, "lm_head"),
        swept("fsdp2", False, "lm_head"),
    ],
)
def test_new_tokens_train_and_a_tie_holds(tiny_model, step_of, tmp_path, engine, is_tied, origin):
    options = step_of(base := tiny_model(tie_word_embeddings=is_tied), engine) | {"add_special_tokens": "<a>"}
    if origin == "continued":
        options["adapter_name_or_path"] = str(save_adapter(base, tmp_path / "adapter", init_lora_weights=True))
    elif origin != "new":
        options["additional_target"] = origin
    train(options, WITH_NEW_TOKEN)
    assert_token_layers_get_the_stock_step(options, WITH_NEW_TOKEN, load_grown)
    expected = load_with_adapter(base, options["output_dir"], load_grown)
    assert export(base, options["output_dir"], tmp_path / "merged") == 0
    merged = load_stock(tmp_path / "merged")
    torch.testing.assert_close(merged.lm_head.weight, expected.get_output_embeddings().weight, rtol=0, atol=0)
    assert (merged.lm_head.weight is merged.model.embed_tokens.weight) == is_tied


@pytest.mark.parametrize("engine", [swept(engine) for engine in ("ddp", *SHARDING)])
def test_an_adapter_with_new_tokens_goes_on_with_more(tiny_model, step_of, tmp_path, engine):
    first = step_of(tiny_model(tie_word_embeddings=True), engine) | {"add_special_tokens": "<a>"}
    adapter = start_of(first | {"output_dir": str(tmp_path / "first")}, WITH_NEW_TOKEN)
    options = first | {"adapter_name_or_path": adapter, "add_special_tokens": [f"<{n}>" for n in range(100)]}
    train(options, WITH_NEW_TOKEN)
    assert_token_layers_get_the_stock_step(options, WITH_NEW_TOKEN, partial(load_grown, size=384))


@pytest.mark.parametrize("engine", ["fsdp2", swept("ddp"), swept("zero3")])
def test_a_tied_head_can_train_alone(tiny_model, step_of, tmp_path, engine):
    options = step_of(base := tiny_model(tie_word_embeddings=True), engine) | {"additional_target": "lm_head"}
    train(options, ROWS)
    before, after = (load_with_adapter(base, one) for one in (start_of(options, ROWS), options["output_dir"]))
    assert_step_matches_stock(options, ROWS, before=before, after=after)
    assert not after.get_input_embeddings().weight.equal(after.get_output_embeddings().weight)


def test_new_tokens_train_under_freeze_tuning(tiny_model, step_of):
    options = step_of(base := tiny_model(vocab_size=320)) | {"finetuning_type": "freeze", "add_tokens": "<a>"}
    train(options | {"freeze_trainable_layers": 1}, WITH_NEW_TOKEN)
    before = load_stock(base)
    before.model.layers[0].requires_grad_(False)
    before.model.norm.requires_grad_(False)
    assert_step_matches_stock(options, WITH_NEW_TOKEN, before=before)


@pytest.mark.parametrize("engine", ["ddp", *map(swept, SHARDING)])
def test_embeddings_that_an_adapter_brings_frozen_stay_in_it(tiny_model, step_of, tmp_path, engine):
    """PEFT stores them if the vocabulary has grown."""
    model = get_peft_model(load_stock(base := tiny_model()), LoraConfig(target_modules=["q_proj"]))
    model.get_input_embeddings().weight.data.neg_()
    model.save_pretrained(adapter := tmp_path / "adapter", save_embedding_layers=True)
    train(options := step_of(base, engine) | {"adapter_name_or_path": str(adapter)}, ROWS)
    before, after = (load_with_adapter(base, one) for one in (adapter, options["output_dir"]))
    assert_step_matches_stock(options, ROWS, before=before, after=after)


@pytest.mark.parametrize(
    ("family", "targets", "engine"),
    [
        ("qwen3_moe", "all", "ddp"),
        *(swept(family, "all", "ddp") for family in WITH_EXPERTS if family != "qwen3_moe"),
        *(swept(family, "all", engine) for family, engine in in_turns(("llama4_text", "gpt_oss"), SHARDING)),
        swept("qwen3_moe", "gate_proj,up_proj,down_proj", "ddp"),
        *(swept("qwen3_moe", "q_proj,gate_proj,up_proj,down_proj", engine) for engine in ("zero2", "fsdp2")),
        swept("mixtral", "w1,w2,w3", "ddp"),
        swept("gpt_oss", "gate_up_proj,down_proj", "ddp"),
        swept("qwen3_vl_moe", "gate_proj,up_proj,down_proj", "ddp"),
        swept("qwen3_5_moe_text", "q_proj,experts.gate_up_proj,experts.down_proj", "ddp"),
        swept("qwen2_moe", "experts.gate_up_proj,experts.down_proj", "ddp"),
        swept("deepseek_v3", "all", "zero3"),
    ],
)
def test_routed_experts_are_adapted(tiny_model, step_of, tmp_path, family, targets, engine):
    first = step_of(base := tiny_model(family), engine) | {"lora_target": targets, "learning_rate": 0.1}
    train(first | {"output_dir": str(adapter := tmp_path / "first")}, ROWS)  # so that no matrix is zero
    train(options := step_of(base, engine) | {"adapter_name_or_path": str(adapter)}, ROWS)
    # PEFT would load an adapter that is stored expert by expert at twice its rank, and so with other gradients.
    before, after = (
        load_adapter(load_stock(base), str(one), is_trainable=True) for one in (adapter, options["output_dir"])
    )
    assert_step_matches_stock(options, ROWS, before=before, after=after)
    assert_export_is_like(load_with_adapter(base, adapter), base, adapter, tmp_path / "merged")
    merged, plain = (dict(load_stock(one).named_parameters()) for one in (tmp_path / "merged", base))
    assert not any(merged[name].equal(one) for name, one in plain.items() if ".experts." in name and one.dim() == 3)
    if family == "qwen3_moe" and targets != "all":
        stock = get_peft_model(load_stock(base), LoraConfig(target_modules=targets.split(","), lora_alpha=16))
        assert shapes_and_scales(before) == shapes_and_scales(stock)


def shapes_and_scales(model):
    scales = {name: module.scaling for name, module in model.named_modules() if hasattr(module, "lora_A")}
    return {name: weight.shape for name, weight in model.named_parameters()}, scales


def test_half_of_a_joined_expert_tensor_is_refused(tiny_model, step_of):
    with pytest.raises(llamafactory_sp.UserError, match="hold gate_proj and up_proj as one tensor"):
        llamafactory_sp.train(step_of(tiny_model("qwen3_moe")) | {"lora_target": "up_proj"}, train_dataset=ROWS)


def with_new_adapter(model, vision=VisionOptions(), **lora):  # noqa: B008
    return add_adapter(model, LoraOptions(**lora), vision, has_new_tokens=False)


def without_weights(family):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(tiny_config(family))


def ranks_of_stacks(model):
    wrappers = (module for module in model.modules() if isinstance(module, ParamWrapper))
    return {(one.parameter_name, one.r["default"], one.scaling["default"]) for one in wrappers}


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_all_reaches_the_routed_experts_of_every_family(family):
    first = ("up_proj", 8, 2.0) if family == "nemotron_h" else ("gate_up_proj", 16, 2.0)
    assert ranks_of_stacks(with_new_adapter(without_weights(family))) == {first, ("down_proj", 8, 2.0)}


def test_experts_that_train_in_full_get_no_adapter():
    model = with_new_adapter(without_weights("qwen3_moe"), additional_target=("layers.0.mlp",))
    adapted = {name for name, module in model.named_modules() if isinstance(module, ParamWrapper)}
    assert {name.split(".layers.")[1] for name in adapted} == {"1.mlp.experts", "1.mlp.experts.base_layer"}


@pytest.mark.parametrize("settings", [{}, swept({"quantization_bit": 4})], ids=str)
def test_dora_on_experts_is_refused_before_the_data_and_the_weights_are_read(tiny_model, run_options, settings):
    options = run_options | settings | {"model_name_or_path": str(tiny_model("mixtral", weights=False))}
    options |= {"finetuning_type": "lora", "use_dora": True, "dataset": "absent.jsonl"}
    with pytest.raises(llamafactory_sp.UserError, match=r"routed experts.*Remove use_dora"):
        llamafactory_sp.train(options)


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_what_peft_cannot_do_on_experts_is_refused_with_targets_that_work(tiny_model, family):
    model = load_stock(tiny_model(family))
    with pytest.raises(llamafactory_sp.UserError, match=r"routed experts.*Remove use_dora, or") as refusal:
        with_new_adapter(model, use_dora=True)
    targets = str(refusal.value).rpartition("lora_target: ")[2].removesuffix(".").split(",")
    assert "o_proj" in targets
    assert not ranks_of_stacks(with_new_adapter(model, lora_target=tuple(targets), use_dora=True))


def test_all_reaches_a_projector_that_is_not_frozen(tiny_model):
    vision = VisionOptions(freeze_multi_modal_projector=False)
    model = with_new_adapter(load_stock(tiny_model("qwen2_vl")), vision)
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad and "visual" in name}
    assert {name.split("visual.")[1].split(".lora_")[0] for name in trained} == {"merger.mlp.0", "merger.mlp.2"}
    assert "projector" in why_vllm_refuses(model)
    with pytest.raises(llamafactory_sp.UserError, match="Set additional_target: multi_modal_projector"):
        with_new_adapter(load_stock(tiny_model("gemma3")), vision)


@pytest.mark.parametrize(
    ("family", "engine", "settings"),
    [
        ("mixtral", "ddp", {"lora_dropout": 0.1}),
        swept("qwen3_moe", "zero3", {}),
        swept("qwen3_5_moe_text", "fsdp2", {}),
        swept("qwen2_vl", "ddp", {"freeze_multi_modal_projector": False}),
    ],
    ids=str,
)
def test_a_checkpoint_from_when_all_meant_less_resumes(
    tiny_model, step_of, tmp_path, monkeypatch, family, engine, settings
):
    def as_it_once_was(model, lora, vision, with_indexers):
        return choose_targets(model, lora, VisionOptions())._replace(stacks=[])

    options = step_of(tiny_model(family), engine) | settings | {"optim": "adamw_torch", "learning_rate": 0.01}
    options |= {"max_steps": 3, "save_strategy": "steps", "save_steps": 1}
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "choose_targets", as_it_once_was)
        patch.setattr(assembly, "choose_targets", as_it_once_was)
        train(options, ROWS)
    checkpoint = Path(options["output_dir"], "checkpoint-1")
    resumed = options | {"output_dir": str(tmp_path / "next"), "resume_from_checkpoint": str(checkpoint)}
    train(resumed, ROWS)
    assert logged(resumed, "loss") == pytest.approx(logged(options, "loss"), rel=1e-5)
    assert load_file(tmp_path / "next" / WEIGHTS).keys() == load_file(checkpoint / WEIGHTS).keys()


@pytest.mark.parametrize(
    ("family", "width", "stacks", "version", "first_meets_rows"),
    [
        ("qwen3_moe", 16, ["gate_up_proj"], "0.18.1", True),  # square
        ("qwen3_moe", 16, ["gate_up_proj"], None, True),
        ("qwen3_moe", 16, ["gate_up_proj"], "0.19.0", True),
        ("qwen3_moe", 16, ["gate_up_proj"], "0.19.1", False),
        ("qwen3_moe", 16, ["gate_up_proj", "down_proj"], "0.18.1", True),
        ("qwen3_moe", 16, ["gate_up_proj", "down_proj"], "0.18.1", False),  # saved again by a later release
        ("nemotron_h", 16, ["up_proj", "down_proj"], "0.18.2.dev0@abc", True),
        ("gpt_oss", 32, ["down_proj"], "0.18.1", True),  # square, and [E, in, out]
        ("gpt_oss", 32, ["down_proj"], "0.19.0", False),
    ],
    ids=str,
)
def test_an_adapter_on_experts_merges_as_in_the_peft_that_wrote_it(
    tmp_path, family, width, stacks, version, first_meets_rows
):
    size = "intermediate_size" if family == "gpt_oss" else "moe_intermediate_size"
    model = AutoModelForCausalLM.from_config(tiny_config(family, **{size: width}))
    targets = [f"experts.{stack}" for stack in stacks]
    settings = {"peft_type": "LORA", "r": 3, "lora_alpha": 6, "target_modules": [], "target_parameters": targets}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings | ({"peft_version": version} if version else {})))
    stored, expected = {}, {name: weight.detach().clone() for name, weight in model.named_parameters()}
    for name, weight in expected.items():
        module, _, stack = name.rpartition(".")
        if name.endswith(tuple(f".{target}" for target in targets)):
            count, inputs, outputs = weight.shape if first_meets_rows else weight.mT.shape
            first, second = torch.randn(count * 3, inputs), torch.randn(outputs, 3 * count)
            key = f"base_model.model.{module}" + ".base_layer" * (stack != stacks[-1])
            stored |= {f"{key}.lora_A.weight": first, f"{key}.lora_B.weight": second}
            for expert in range(count):
                update = 2 * second[:, expert::count] @ first[3 * expert : 3 * expert + 3]
                weight[expert] += update.T if first_meets_rows else update
    save_file(stored, tmp_path / WEIGHTS)
    torch.testing.assert_close(dict(merge_adapters(model, [str(tmp_path)]).named_parameters()), expected)


@pytest.mark.parametrize(("target", "stays_tied"), [("q_proj", True), ("lm_head", False)])
def test_merging_says_that_a_tie_is_lost_only_if_it_is(tiny_model, tmp_path, recwarn, caplog, target, stays_tied):
    base = tiny_model(tie_word_embeddings=True)
    adapter = save_adapter(base, tmp_path, target_modules=[target])
    merged = merge_adapters(load_stock(base), [str(adapter)])
    assert (merged.lm_head.weight is merged.model.embed_tokens.weight) == stays_tied
    assert merged.config.tie_word_embeddings == stays_tied
    said = caplog.text + " ".join(str(warning.message) for warning in recwarn)
    assert ("no longer tied" in said) != stays_tied
    torch.testing.assert_close(merged(IDS).logits, load_with_adapter(base, adapter)(IDS).logits)


def in_old_names(tensors):
    return {
        name.replace("model.language_model.", "model.").replace("model.model.visual.", "model.visual."): one
        for name, one in tensors.items()
    }


@pytest.mark.parametrize(
    ("targets", "old_targets"),
    [
        (["q_proj", "qkv"], None),
        (r".*language_model.*\.down_proj", r"^(?!.*visual).*(?:down_proj).*"),
        (["model.language_model.layers.1.mlp.up_proj"], ["model.layers.1.mlp.up_proj"]),
    ],
    ids=str,
)
def test_an_adapter_in_the_names_of_older_releases_is_merged(tiny_model, tmp_path, targets, old_targets):
    adapter = save_adapter(base := tiny_model("qwen2_vl"), tmp_path / "adapter", target_modules=targets)
    expected = load_with_adapter(base, adapter)
    edit_adapter(adapter, in_old_names, target_modules=old_targets or targets)
    assert not any("language_model" in name for name in load_file(adapter / WEIGHTS))
    assert_export_is_like(expected, base, adapter, tmp_path / "merged")
    merged = load_stock(tmp_path / "merged").state_dict()
    torch.testing.assert_close(merged, expected.merge_and_unload().state_dict())


def without(part):
    return lambda tensors: {name: one for name, one in tensors.items() if part not in name}


MISFITS = {
    "nowhere": lambda tensors: {name.replace(".layers.", ".blocks."): one for name, one in tensors.items()},
    "a layer more": lambda held: held | {name.replace(".1.", ".2."): one.clone() for name, one in held.items()},
    "a layer less": without(".1."),
    "no whole module": without("model.norm"),
    "a stray module": lambda tensors: tensors | {"base_model.model.score.weight": torch.ones(2)},
    "another width": lambda tensors: {name: one[..., :-1].contiguous() for name, one in tensors.items()},
}


@pytest.mark.parametrize("misfit", MISFITS)
def test_an_adapter_whose_weights_do_not_all_find_their_place_is_refused(tiny_model, step_of, tmp_path, misfit):
    adapter = save_adapter(base := tiny_model(), tmp_path / "adapter", modules_to_save=["model.norm"])
    edit_adapter(adapter, MISFITS[misfit])
    assert export(base, adapter, tmp_path / "merged") == 2
    assert not (tmp_path / "merged").exists()
    with pytest.raises(llamafactory_sp.UserError, match="does not fit the model"):
        llamafactory_sp.train(step_of(base) | {"adapter_name_or_path": str(adapter)}, train_dataset=ROWS)


PAIRS = [{"prompt": f"Say {word}.", "chosen": word, "rejected": "no"} for word in ("yes", "ferry", "tide", "noon")]


@pytest.fixture
def dpo(run_options):
    return run_options | {"stage": "dpo", "finetuning_type": "lora", "overwrite_output_dir": True}


@pytest.mark.sweep
@pytest.mark.parametrize("is_new", [False, True])
def test_dpos_reference_has_the_adapter_whether_it_is_continued_or_merged(dpo, tmp_path, is_new):
    adapter = str(save_adapter(dpo["model_name_or_path"], tmp_path / "adapter"))
    options = dpo | {"adapter_name_or_path": adapter, "create_new_adapter": is_new, "max_steps": 1}
    llamafactory_sp.train(options, train_dataset=PAIRS)
    assert logged(options, "loss") == pytest.approx([math.log(2)], abs=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("engine", ["ddp", *SHARDING])
def test_dpo_trains_an_adapter_on_experts_against_the_base(dpo, tiny_model, engine):
    options = dpo | ENGINES[engine] | PLAIN_SGD | {"model_name_or_path": str(tiny_model("mixtral"))}
    train(options | {"learning_rate": 0.01}, PAIRS[:1] * 2)
    first, second = logged(options, "loss")
    assert first == pytest.approx(math.log(2), abs=1e-4)
    assert second < first


def test_dpo_in_bfloat16_has_the_same_losses_under_fsdp(dpo):
    curves = []
    for engine in ("ddp", "fsdp2"):
        options = dpo | ENGINES[engine] | PLAIN_SGD | {"bf16": True, "learning_rate": 0.1, "sequence_parallel_size": 2}
        train_on_ranks(2, options, train_dataset=PAIRS[:1] * 3)
        curves.append(logged(options, "loss"))
    assert curves[0][-1] < 0.9 * curves[0][0]
    assert curves[1] == pytest.approx(curves[0], abs=0.005)


@pytest.mark.sweep
@pytest.mark.parametrize("family", without_akin(TEXT_FAMILIES + VISION_FAMILIES))
def test_the_adapter_of_every_family_loads_in_peft_and_exports(tiny_model, step_of, tmp_path, family):
    base = tiny_model(family, **{} if family in VISION_FAMILIES else {"tie_word_embeddings": True})
    options = step_of(base) | {"add_special_tokens": "<a>", "learning_rate": 0.1, "do_eval": True}
    loss = llamafactory_sp.train(options, train_dataset=ROWS, eval_dataset=ROWS)["eval_loss"]
    size = json.loads((tmp_path / "out" / "base_model_changes.json").read_text())["vocab_size"]
    model = load_with_adapter(base, tmp_path / "out", partial(load_grown, size=size))
    assert loss < logged(options, "loss")[0]
    assert stock_loss(model, ROWS).item() == pytest.approx(loss, rel=1e-4)
    assert_export_is_like(model, base, tmp_path / "out", tmp_path / "merged")


def test_an_adapter_on_each_expert_as_transformers_4_held_them_is_merged(tiny_model, tmp_path):
    plain = load_file((base := tiny_model("qwen3_moe")) / "model.safetensors")
    LoraConfig(r=2, lora_alpha=4, target_modules=["gate_proj", "up_proj", "down_proj"]).save_pretrained(tmp_path)
    stored, expected = {}, dict(plain)
    for name in (name for name in plain if ".experts." in name):
        down, up = torch.randn(2, plain[name].shape[1]), torch.randn(len(plain[name]), 2)
        key = f"base_model.model.{name.removesuffix('.weight')}"
        stored |= {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up}
        expected[name] = plain[name] + 2 * up @ down
    save_file(stored, tmp_path / WEIGHTS)
    assert export(base, tmp_path, tmp_path / "merged") == 0
    torch.testing.assert_close(load_file(tmp_path / "merged" / "model.safetensors"), expected)
