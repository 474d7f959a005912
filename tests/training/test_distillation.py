"""Whole runs with a teacher, against two plain forward passes in stock transformers."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import llamafactory_sp
from llamafactory_sp.config.options import ParallelOptions
from llamafactory_sp.models.cost import planner_for
from llamafactory_sp.models.support import Teacher
from llamafactory_sp.training.stages.distillation import Distillation
from tests.support.data import chat
from tests.support.distillation import plain_figures
from tests.support.engines import AT_SCALE, ENGINES
from tests.support.models import byte_tokenizer, save_tiny_model, tiny_config, token_rows
from tests.support.sweep import swept
from tests.support.training import (
    ONE_REVEALING_STEP,
    assert_adapter_step_matches_stock,
    assert_step_matches_stock,
    load_stock,
    load_with_adapter,
    logged,
    save_adapter,
    train_on_ranks,
)
from tests.support.vision import save_images, stock_row

ROWS = token_rows((90, 60), (33, 33), (9, 1), (41, 20))
LARGER = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3, "vocab_size": 320}
JSD = {"distill_beta": 0.3, "distill_temperature": 2.0, "distill_cross_entropy": 0.25}


@pytest.fixture
def step(run_options, tiny_model):
    """The teacher is of another family and width, with windows, a softcap, tied and padded embeddings."""
    layout = {"sequence_parallel_size": 2, "per_device_train_batch_size": 4}
    return run_options | ONE_REVEALING_STEP | layout | {"teacher_model": str(tiny_model("gemma2", **LARGER))}


def check(options, rows=ROWS, *, ranks=2, dataset=None, teacher=None):
    train_on_ranks(ranks, options, train_dataset=dataset or rows)
    figures = plain_figures(options, rows, teacher)
    matches = assert_adapter_step_matches_stock if "adapter_name_or_path" in options else assert_step_matches_stock
    matches(options, None, loss_of=lambda student: figures(student)[0])
    return figures


def with_shared_start(rows):
    start = token_rows((50, 10))[0]
    return [{name: start[name] + row[name] for name in start} for row in rows]


@pytest.mark.parametrize("engine", ["ddp", "zero3", "fsdp2"])
@pytest.mark.on_gpus_too
def test_weighted_trees_with_a_teacher_that_is_sharded_like_the_student(step, monkeypatch, engine):
    def check_share(objective, model):
        assert objective._teacher.local_gib * 2**30 / 4 == pytest.approx(share * whole, rel=0.01)

    whole = load_stock(step["teacher_model"]).num_parameters()
    share = 1 if engine == "ddp" else 0.5
    monkeypatch.setattr(Distillation, "connect", check_share)
    rows = [row | {"weight": weight} for row, weight in zip(with_shared_start(ROWS), (1, 2, 0, -0.5), strict=True)]
    options = step | AT_SCALE[engine] | {"cutoff_len": 256} | (JSD if engine == "fsdp2" else {})
    figures = check(options | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}, rows)
    _, divergence, cross_entropy = figures(load_stock(step["model_name_or_path"])).tolist()
    assert logged(step, "divergence") + logged(step, "cross_entropy") == pytest.approx(
        [divergence, cross_entropy], 1e-5
    )


def test_a_recurrent_teacher_with_other_kv_heads_under_ulysses(step, tiny_model):
    options = step | {"teacher_model": tiny_model("granitemoehybrid", num_key_value_heads=1), "distill_beta": 1}
    options |= {"model_name_or_path": tiny_model("gemma2", **LARGER), "sequence_parallel_mode": "ulysses"}
    check(options | {"cutoff_len": 256, "sequence_parallel_split": "all"}, with_shared_start(ROWS))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "settings",
    [
        {"stage": "pt", "neat_packing": True, "streaming": True, "per_device_train_batch_size": 2} | ENGINES["zero2"],
        {"sequence_parallel_size": 1, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
        | {"tiled_mlp": True}
        | AT_SCALE["zero3"],
    ],
    ids=["a packed stream of texts", "a balanced step"],
)
def test_other_ways_to_feed_a_step(step, settings):
    check(step | settings, token_rows((120, 120), (20, 20), (9, 9), (14, 14)))


@pytest.mark.parametrize("engine", ["ddp", swept("zero3"), swept("fsdp2")])
def test_adapters_on_both_models_and_on_their_heads(step, tiny_model, tmp_path, engine):
    base = tiny_model("granite", **LARGER)
    on_heads = {"target_modules": ["q_proj", "down_proj", "lm_head"]}
    options = step | AT_SCALE[engine] | JSD | {"teacher_model": base, "finetuning_type": "lora"}
    options["adapter_name_or_path"] = str(save_adapter(step["model_name_or_path"], tmp_path / "student", **on_heads))
    options["teacher_adapter"] = str(save_adapter(base, tmp_path / "teacher", **on_heads))
    check(options, teacher=load_with_adapter(base, options["teacher_adapter"]))


@pytest.mark.sweep
@pytest.mark.parametrize(("student", "teacher"), [("llama", "qwen3_moe"), ("mixtral", "llama")])
def test_expert_parallelism_when_only_one_model_has_experts(step, tiny_model, student, teacher):
    models = {"model_name_or_path": tiny_model(student), "teacher_model": tiny_model(teacher, **LARGER)}
    check(step | models | {"fsdp": True, "expert_parallel_size": 2})


@pytest.mark.sweep
def test_a_quantised_teacher_stays_whole_beside_a_sharded_student(step, tiny_model):
    folder = tiny_model(hidden_size=64, intermediate_size=64, head_dim=16)
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    teacher = AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, device_map="cpu").train()
    check(step | ENGINES["zero3"] | {"teacher_model": folder, "teacher_quantization_bit": 4}, teacher=teacher)


def picture_rows(folder, tmp_path):
    images = save_images(tmp_path, (200, 170), (60, 90))
    return [chat("<image><image>Same?", "No.") | {"images": images}], [stock_row(folder, "Same?", "No.", images)]


@pytest.mark.sweep
@pytest.mark.parametrize(("model_type", "engine"), [("qwen3_vl", "fsdp2"), ("gemma3", "ddp")])
def test_a_teacher_of_the_same_family_sees_the_images_through_its_own_tower(
    step, tiny_model, tmp_path, model_type, engine
):
    folder = tiny_model(model_type)
    teacher = load_stock(folder)
    for weight in teacher.parameters():
        weight.data *= 1.2
    teacher.save_pretrained(shutil.copytree(folder, tmp_path / "teacher"))
    dataset, rows = picture_rows(folder, tmp_path)
    options = step | ENGINES[engine] | {"model_name_or_path": folder, "teacher_model": tmp_path / "teacher"}
    options |= {"template": None, "freeze_vision_tower": False, "freeze_multi_modal_projector": False}
    check(options | {"cutoff_len": 256}, rows, dataset=dataset)


@pytest.mark.sweep
def test_a_teacher_without_a_tower_teaches_text_and_refuses_images(step, tiny_model, tmp_path):
    folder = tiny_model("qwen2_5_vl")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    teacher = save_tiny_model(tmp_path / "teacher", "llama", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(teacher)
    options = step | {"model_name_or_path": folder, "teacher_model": teacher, "template": None, "cutoff_len": 256}
    options |= {"sequence_parallel_size": 1}
    dataset, _ = picture_rows(folder, tmp_path)
    refusal = "but teacher_model=.* cannot read the student's images"
    with pytest.raises(llamafactory_sp.UserError, match=f"has images, {refusal}"):
        llamafactory_sp.train(options, train_dataset=dataset)
    stored = options | {"tokenized_path": tmp_path / "tokens", "output_dir": tmp_path / "stored"}
    llamafactory_sp.train(stored | {"teacher_model": None}, train_dataset=dataset)
    with pytest.raises(llamafactory_sp.UserError, match=f"has media, {refusal}"):
        llamafactory_sp.train(stored | {"output_dir": tmp_path / "again"})

    llamafactory_sp.train(options, train_dataset=ROWS)
    expected = plain_figures(options, ROWS)(load_stock(folder))[0].item()
    assert logged(options, "loss") == pytest.approx([expected], rel=1e-5)


def test_evaluating_and_resuming(step, tiny_model, tmp_path):
    options = step | JSD | {"sequence_parallel_size": 1, "per_device_train_batch_size": 1, "max_steps": 3}
    options |= {"optim": "adamw_torch", "learning_rate": 0.01, "save_strategy": "steps", "save_steps": 1}
    options |= {"eval_strategy": "steps", "metric_for_best_model": "divergence"}
    folder = Path(options["output_dir"])

    def train(**changes):
        return llamafactory_sp.train(options | changes, train_dataset=ROWS, eval_dataset=ROWS[:2])

    metrics = train()
    reported = [metrics[f"eval_{name}"] for name in ("loss", "divergence", "cross_entropy")]
    assert reported == pytest.approx(plain_figures(options, ROWS[:2])(load_stock(folder)).tolist(), rel=1e-5)
    state = json.loads((folder / "trainer_state.json").read_text())
    assert state["best_metric"] == min(logged(options, "eval_divergence"))
    unbroken = load_file(folder / "checkpoint-3" / "model.safetensors")

    shutil.rmtree(folder / "checkpoint-3")
    without_teacher = dict.fromkeys([*JSD, "teacher_model", "metric_for_best_model"])
    for changes, message in (
        ({"teacher_model": tiny_model()}, "teacher_model=.* holds other weights"),
        ({"distill_temperature": 1.0}, "Its distill_temperature is 2.0, and this run's is 1.0"),
        (without_teacher, "Its teacher_model is set, and this run's is unset"),
    ):
        with pytest.raises(llamafactory_sp.UserError, match=message):
            train(**changes)
    train(teacher_model=shutil.copytree(options["teacher_model"], tmp_path / "moved"))
    resumed = load_file(folder / "checkpoint-3" / "model.safetensors")
    assert all(weight.equal(resumed[name]) for name, weight in unbroken.items())


def test_mistakes_are_refused_before_any_weights_load(run_options, tmp_path):
    student = save_tiny_model(tmp_path / "student", "llama", weights=False)
    teacher = save_tiny_model(tmp_path / "teacher", "llama", weights=False, vocab_size=320)
    swapped = shutil.copytree(teacher, tmp_path / "swapped")
    content = json.loads((swapped / "tokenizer.json").read_text())
    ids = byte_tokenizer().get_vocab()
    content["model"]["vocab"] |= {"a": ids["b"], "b": ids["a"]}
    (swapped / "tokenizer.json").write_text(json.dumps(content))
    with_alibi = save_tiny_model(tmp_path / "alibi", "falcon", weights=False, alibi=True)
    short = save_tiny_model(tmp_path / "short", "gpt2", weights=False, max_position_embeddings=64)
    for settings, message in (
        ({"teacher_model": swapped}, r"another tokenizer: its id \d+ is 'b', and the student's is 'a'"),
        ({"add_tokens": "<new>"}, "lacks 1 token of the student, such as '<new>'"),
        ({"stage": "dpo"}, "teacher_model has no meaning under stage: dpo"),
        ({"teacher_model": None, "distill_beta": 1}, "teacher_model is missing beside distill_beta"),
        ({"use_dft_loss": True}, "teacher_model and use_dft_loss are two losses"),
        ({"output_dir": teacher, "overwrite_output_dir": True}, "lies where this run saves"),
        ({"teacher_adapter": f"{run_options['output_dir']}/checkpoint-9"}, "teacher_adapter=.* lies where this run"),
        ({"distill_beta": 1.5}, "distill_beta"),
        ({"teacher_model": tmp_path}, "(?s)In the teacher: The config.*Check teacher_model, teacher_model_revision"),
        ({"teacher_adapter": tmp_path}, "teacher_adapter=.* is not an adapter"),
        ({"teacher_model": with_alibi}, "needs our attention in both models"),
        ({"teacher_model": short}, "In the teacher: cutoff_len=128 is past the 64 learned positions"),
    ):
        options = run_options | {"model_name_or_path": student, "teacher_model": teacher} | settings
        with pytest.raises(llamafactory_sp.UserError, match=message):
            llamafactory_sp.train(options, train_dataset=ROWS)


def test_the_planner_weighs_the_teachers_forward_pass_too():
    student = tiny_config("llama")
    teacher = tiny_config("llama", intermediate_size=480, num_hidden_layers=6)
    planner = planner_for(student, ParallelOptions(), teacher=Teacher(teacher, None))
    products = 8 * 2 * 32 * (96 + 3 * 48) + 2 * 6 * 32 * (96 + 3 * 480)
    attention = 7 * 2 * 32 + 2 * 6 * 32
    assert planner.crossover == pytest.approx(products / attention, rel=0.01)
