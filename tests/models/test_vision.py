"""Images and video, against the stock processor and the stock model run one sample at a time."""

import copy
import json
import re
from itertools import takewhile
from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoProcessor
from transformers.models.pixtral import modeling_pixtral

import llamafactory_sp
from llamafactory_sp.attention.kernels import selection
from llamafactory_sp.attention.kernels.cpu import CpuFlashKernel
from llamafactory_sp.cli.main import main
from llamafactory_sp.families import VISION_FAMILIES
from llamafactory_sp.families.mistral3 import PixtralMedia
from llamafactory_sp.families.qwen_vl import QwenMedia
from llamafactory_sp.models.bridge import connect
from tests.support.commands import ROOT, TRAIN_SCRIPT, run_command
from tests.support.data import chat, json_lines
from tests.support.engines import AT_SCALE
from tests.support.models import token_rows
from tests.support.ranks import free_port, run_ranks
from tests.support.sweep import in_turns, swept, swept_if_akin
from tests.support.training import (
    ONE_REVEALING_STEP,
    assert_step_matches_stock,
    load_stock,
    logged,
    shard_loss,
    stock_loss,
    train_on_ranks,
)
from tests.support.vision import noise, save_images, save_video, stock_row

SIZES = [(200, 170), (60, 90), (64, 40), (100, 33), (56, 56)]
LATER = ("gemma3", "gemma4", "gemma4_unified", "mistral3", "glm4v", "glm4v_moe", "internvl")
LATER_TOWERS = [name for name in LATER if name != "glm4v_moe"]  # which has that of glm4v
ULYSSES = {"sequence_parallel_mode": "ulysses"}
HYBRID = {"sequence_parallel_mode": "hybrid", "ulysses_size": 2}
UNFROZEN = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}


@pytest.fixture
def step_of(run_options, tiny_model):
    def options(model_type, size=2):
        settings = {"template": None, "packing": True, "cutoff_len": 1024, "sequence_parallel_size": size}
        return run_options | ONE_REVEALING_STEP | UNFROZEN | settings | {"model_name_or_path": tiny_model(model_type)}

    return options


def image_rows(options, tmp_path, counts):
    """As a user writes them, and as stock transformers takes them."""
    paths = save_images(tmp_path, *SIZES)
    turns = [(f"What is in these {count}?", "Noise" + "!" * count, paths[:count]) for count in counts]
    rows = [chat("<image>" * len(images) + question, answer) | {"images": images} for question, answer, images in turns]
    return rows, [stock_row(options["model_name_or_path"], *turn) for turn in turns]


@pytest.mark.parametrize("model_type", swept_if_akin(VISION_FAMILIES))
def test_every_family_gives_the_stock_step(step_of, tmp_path, model_type):
    check_step_with_images(step_of(model_type, 3) | {"sequence_parallel_split": "all"}, tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["qwen3_vl", "gemma3", "idefics3"])
def test_whole_samples_beside_split_ones_give_it_too(step_of, tmp_path, model_type):
    check_step_with_images(step_of(model_type, 2) | {"sequence_parallel_split": "auto"}, tmp_path)


def check_step_with_images(options, folder):
    rows, stock = image_rows(options, folder, [0, 1, 2, 5])
    train_on_ranks(options["sequence_parallel_size"], options, train_dataset=rows)
    assert_step_matches_stock(options, stock)


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", swept("qwen4_moe")])
def test_videos_give_the_stock_step(step_of, tmp_path, model_type):
    options, frames = step_of(model_type, 3), [noise(150, 100, seed) for seed in range(14)]
    listed, (image,) = save_images(tmp_path, *[(64, 64)] * 3), save_images(tmp_path, (70, 50))
    rows = [
        chat("<image><video>What moves?", "All of it.")
        | {"images": image, "videos": [save_video(tmp_path / "a.mkv", frames, 4)]},
        chat("<video>And here?", "Less.") | {"videos": [listed]},
    ]
    taken, folder = [0, 2, 4, 6, 8, 10, 13], options["model_name_or_path"]
    stock = [
        stock_row(folder, "What moves?", "All of it.", [image], ([frames[at] for at in taken], taken, 14, 4)),
        stock_row(folder, "And here?", "Less.", [], (list(map(Image.open, listed)), [0, 1, 2], 3, 2)),
    ]
    train_on_ranks(3, options, train_dataset=rows)
    assert_step_matches_stock(options, stock)


@pytest.mark.parametrize(
    ("model_type", "engine", "frozen"),
    [
        ("qwen3_vl", "ddp", False),
        ("qwen3_vl", "zero3", False),
        ("qwen2_vl", "ddp", True),
        swept("qwen2_5_vl", "zero3", True),
        swept("idefics3", "zero3", False),
        swept("qwen3_5", "fsdp2", False),
        *(swept(name, engine, False) for name, engine in in_turns(LATER_TOWERS, ("zero3", "fsdp2"))),
        swept("mistral3", "zero3", False),
    ],
)
def test_ranks_and_groups_without_an_image(step_of, tmp_path, monkeypatch, model_type, engine, frozen):
    monkeypatch.setattr(PixtralMedia, "pieces_at_once", 1)  # so that ranks need unequal counts of tower calls
    options = step_of(model_type) | AT_SCALE[engine] | {"packing": False, "gradient_accumulation_steps": 2}
    options |= dict.fromkeys(UNFROZEN, frozen)
    rows, stock = image_rows(options, tmp_path, [3 if model_type == "mistral3" else 1, 0, 0])
    train_on_ranks(4, options, train_dataset=rows, eval_dataset=rows)
    before = load_stock(options["model_name_or_path"])
    if frozen:
        before.model.visual.requires_grad_(False)
    assert_step_matches_stock(options, stock, before=before)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model_type", "size", "settings"), [("gemma4", 1, {}), ("gemma4", 2, ULYSSES), ("gemma3", 4, HYBRID)]
)
def test_images_attend_both_ways_in_every_mode(step_of, tmp_path, model_type, size, settings):
    options = step_of(model_type, size) | {"sequence_parallel_split": "all"} | settings
    rows, stock = image_rows(options, tmp_path, [0, 2, 3])
    train_on_ranks(size, options, train_dataset=rows)
    assert_step_matches_stock(options, stock)


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", LATER)
def test_fused_layers_give_the_stock_step(step_of, tmp_path, model_type):
    options = step_of(model_type, 1) | {"fused_kernels": "true"}
    rows, stock = image_rows(options, tmp_path, [0, 2])
    with torch.compiler.set_stance("force_eager"):  # which layers are replaced is in doubt, and not the compiler
        train_on_ranks(1, options, train_dataset=rows)
    assert_step_matches_stock(options, stock)


@pytest.mark.parametrize("model_type", ["gemma3", *map(swept, ("gemma4", "gemma4_unified", "glm4v"))])
def test_pairs_share_the_images_of_their_prompts(step_of, tmp_path, model_type):
    options = step_of(model_type) | {"stage": "dpo", "packing": False, "per_device_train_batch_size": 2}
    options |= {"sequence_parallel_split": "all", "pref_loss": "simpo", "pref_beta": 1.0}
    (first, *others), answers, question = save_images(tmp_path, *SIZES[:3]), ("No.", "Yes, it is."), "Same? " * 9
    rows = [
        {
            "instruction": "<image><image>" + question,
            "chosen": answers[0],
            "rejected": answers[1],
            "images": [first, one],
        }
        for one in others
    ]
    pairs = [
        [stock_row(options["model_name_or_path"], question, one, row["images"]) for one in answers] for row in rows
    ]

    def simpo(model):
        margins = [stock_loss(model, [rejected]) - stock_loss(model, [chosen]) for chosen, rejected in pairs]
        return -torch.sigmoid(torch.stack(margins) - 0.5).log().mean()

    train_on_ranks(2, options, train_dataset=rows)
    assert_step_matches_stock(options, [], loss_of=simpo)
    assert logged(options, "computed_tokens")[0] < 0.6 * logged(options, "trained_tokens")[0]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma4", {"text": {"use_bidirectional_attention": None}}),
        ("mistral3", {"decoder": "mistral"}),
        ("internvl", {"decoder": "qwen3_moe"}),
        ("internvl", {"decoder": "granite"}),
    ],
)
def test_other_decoders_give_the_stock_step(step_of, tiny_model, tmp_path, model_type, settings):
    options = step_of(model_type) | {"model_name_or_path": tiny_model(model_type, **settings)}
    rows, stock = image_rows(options, tmp_path, [0, 2])
    train_on_ranks(2, options, train_dataset=rows)
    assert_step_matches_stock(options, stock)


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", LATER_TOWERS)
def test_two_steps_leave_no_trained_weight_unused_and_no_other_changed(step_of, tmp_path, model_type):
    options = step_of(model_type) | {"max_steps": 2, "learning_rate": 0.1, "weight_decay": 0.1, "optim": "adamw_torch"}
    train_on_ranks(2, options, train_dataset=image_rows(options, tmp_path, [2])[0])
    before, after = (load_stock(options[name]).state_dict() for name in ("model_name_or_path", "output_dir"))
    changed = " ".join(name for name in before if not torch.equal(before[name], after[name]))
    assert re.search("vis(ion|ual)", changed)
    assert not re.search(r"audio|\.head\.", changed)


def test_delta_nets_are_connected_whatever_the_config_calls_its_decoder(tiny_model):
    stock = load_stock(tiny_model("qwen3_5"))
    ours, rows = copy.deepcopy(stock), token_rows((30, 30), (20, 20))
    ours.config.text_config.model_type = "qwen3_5"
    connect(ours)
    torch.testing.assert_close(shard_loss(ours, rows), stock_loss(stock, rows), rtol=1e-5, atol=0)


def test_each_rank_decodes_and_encodes_its_share_only(step_of, tmp_path, monkeypatch):
    encoded, pixels = [], QwenMedia.pixels
    monkeypatch.setattr(QwenMedia, "pixels", lambda self, pieces: encoded.append(pieces) or pixels(self, pieces))
    paths = save_images(tmp_path, *[(56, 56)] * 8)
    rows = [chat("<image>" * count, "Noise.") | {"images": paths[:count]} for count in (1, 3, 8)]
    options = step_of("qwen2_vl", 4) | {
        "packing": False,
        "disable_shuffling": True,
        "max_steps": 3,
        "learning_rate": 0.0,
    }
    by_rank = run_ranks(4, lambda: llamafactory_sp.train(options, train_dataset=rows) and encoded)
    assert [[len(pieces) for pieces in of_rank] for of_rank in by_rank] == [[1, 1, 2], [1, 2], [1, 2], [2]]
    assert sorted(piece.item.sources[0] for of_rank in by_rank for piece in of_rank[-1]) == sorted(paths)


@pytest.mark.parametrize(
    "model_type", ["qwen2_5_vl", "mistral3", "gemma4", *map(swept, ("qwen2_vl", "qwen3_vl", "qwen3_5", "glm4v"))]
)
def test_a_towers_layer_attends_in_one_call_for_all_images_and_windows(step_of, tmp_path, monkeypatch, model_type):
    calls = []
    forward = CpuFlashKernel.forward

    def counted(kernel, inputs, blocks, softmax):
        calls.append((len(blocks), blocks.causal))
        return forward(kernel, inputs, blocks, softmax)

    monkeypatch.setattr(CpuFlashKernel, "forward", counted)
    monkeypatch.setattr(selection, "_check", lambda *_: None)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)
    monkeypatch.setattr(modeling_pixtral, "generate_block_attention_mask", None)
    options = step_of(model_type, 1) | dict.fromkeys(UNFROZEN, True)
    rows = [chat("<image>" * 3, "Noise.") | {"images": save_images(tmp_path, *SIZES[:3])}]
    (made,) = run_ranks(1, lambda: llamafactory_sp.train(options, train_dataset=rows) and calls)
    layers = AutoConfig.from_pretrained(options["model_name_or_path"]).vision_config.num_hidden_layers
    tower_calls = list(takewhile(lambda call: not call[1], made))  # the decoder starts with a causal one
    assert len(tower_calls) == layers
    assert all(blocks >= 3 for blocks, _ in tower_calls)


def test_a_file_that_fails_to_decode_stops_every_rank(step_of, tmp_path):
    options = step_of("qwen2_vl") | {"dataloader_num_workers": 1}
    rows, _ = image_rows(options, tmp_path, [0, 2])
    (path := Path(rows[1]["images"][1])).write_bytes(path.read_bytes()[:300])

    def one_rank():
        with pytest.raises(llamafactory_sp.UserError, match=r"train_dataset:2: .*60x90-1.png cannot be read"):
            llamafactory_sp.train(options, train_dataset=rows)

    run_ranks(2, one_rank)


@pytest.mark.parametrize(
    ("model_type", "template"),
    [
        ("qwen2_5_vl", "qwen2_vl"),
        ("idefics3", None),
        swept("gemma3", "gemma3"),
        swept("mistral3", "mistral_small"),
        swept("internvl", "intern_vl"),
    ],
)
def test_an_exported_adapter_answers_about_an_image_in_stock_transformers(step_of, tmp_path, model_type, template):
    options = step_of(model_type, 1) | {"finetuning_type": "lora", "template": template, "learning_rate": 0.1}
    options |= dict.fromkeys(UNFROZEN, True)
    rows, _ = image_rows(options, tmp_path, [1])
    train_on_ranks(1, options, train_dataset=rows)
    base, adapter = options["model_name_or_path"], options["output_dir"]
    assert (
        main(["export", f"model_name_or_path={base}", f"adapter_name_or_path={adapter}", f"export_dir={tmp_path}/m"])
        == 0
    )

    model, processor, before = (
        load_stock(tmp_path / "m"),
        AutoProcessor.from_pretrained(tmp_path / "m"),
        load_stock(base),
    )
    changed = [name for name, weight in model.named_parameters() if not torch.equal(weight, before.get_parameter(name))]
    assert len(changed) == 2 * 7
    assert all("language_model" in name or "text_model" in name for name in changed)
    question = [
        {
            "role": "user",
            "content": [{"type": "image", "image": rows[0]["images"][0]}, {"type": "text", "text": "What?"}],
        }
    ]
    inputs = processor.apply_chat_template(
        question, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    assert (inputs["input_ids"] == model.config.image_token_id).sum() > 4
    assert model.generate(**inputs, max_new_tokens=1).shape[1] == inputs["input_ids"].shape[1] + 1


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        *(swept(name, ["--tiny", "finetuning_type=full"]) for name in LATER),
        *(swept(name, ["finetuning_type=lora", "bf16=true"]) for name in ("gemma3", "mistral3")),
    ],
)
def test_inspect_and_verify(tiny_model, tmp_path, capfd, model_type, settings):
    rows = [
        chat("<image>" * count + "What?", "Noise.") | {"images": save_images(tmp_path, *SIZES[:count])}
        for count in (0, 2)
    ]
    (tmp_path / "rows.jsonl").write_text(json_lines(rows))
    shared = [f"model_name_or_path={tiny_model(model_type)}", f"dataset={tmp_path}/rows.jsonl", "cutoff_len=512"]
    shared += ["sequence_parallel_size=2", "freeze_vision_tower=false"]
    assert main(["inspect", *shared]) == 0
    assert "2 samples" in capfd.readouterr().out
    assert run_ranks(2, lambda: main(["verify", *settings, *shared])) == [0, 0]
    assert re.search(r"Samples of \d+, \d+ tokens(?s:.*)Verdict: MATCH", capfd.readouterr().out)


def test_the_command_of_a_360_llama_factory_user_with_fewer_packs_than_groups(tiny_model, tmp_path):
    paths = save_images(tmp_path, *SIZES)
    rows = [chat("<image>" * count + "xxx", "xxx") | {"images": paths[:count]} for count in (1, 5)]
    (tmp_path / "rows.jsonl").write_text(json_lines(rows))
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    entry = {
        "file_name": "rows.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "messages", "images": "images"},
    }
    (tmp_path / "dataset_info.json").write_text(json.dumps({"pictures": entry | {"tags": tags}}))
    command = f"""
        torchrun --nproc_per_node=4 --nnodes=1 --node_rank=0 --master_addr=localhost --master_port={free_port()}
        {TRAIN_SCRIPT} --deepspeed {ROOT}/configs/deepspeed/zero3.json --flash_attn fa2 --sequence_parallel_size 2
        --sequence_parallel_mode zigzag-ring --stage sft --do_train --model_name_or_path {tiny_model("qwen2_vl")}
        --dataset pictures --dataset_dir {tmp_path} --template qwen2_vl_orig --finetuning_type full
        --output_dir {tmp_path}/out --learning_rate 1e-5 --weight_decay 0. --warmup_ratio 0.03
        --per_device_train_batch_size 1 --gradient_accumulation_steps 1 --ddp_timeout 500000 --lr_scheduler_type cosine
        --logging_steps 1 --cutoff_len 131072 --save_steps 4000 --save_total_limit 10 --plot_loss --overwrite_cache
        --num_train_epochs 2 --bf16 --preprocessing_num_workers 8 --preprocessing_batch_size 8 --packing True
        --tf32 True --cache_dir {tmp_path}/cache"""
    assert "2 samples in 1 pack" in run_command(*command.split())
    assert len(logged({"output_dir": tmp_path / "out"}, "loss")) == 2
    assert (tmp_path / "out" / "training_loss.png").exists()
    assert AutoProcessor.from_pretrained(tmp_path / "out").image_processor.patch_size == 14
