"""An image's tokens are LLaMA-Factory's under a named template, and the model's processor's under its own."""

import json

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from llamafactory_sp import UserError
from llamafactory_sp.data.media.processor import Piece
from tests.data.oracle.every_family import CASES, rows_in, summary
from tests.support.data import ORACLE, Prepared, chat
from tests.support.sweep import swept
from tests.support.templates import VENDOR_TEMPLATES
from tests.support.vision import save_images, save_tiny_vision_model, stock_row

IMAGES_ONLY = ["gemma3", "gemma4", "mistral3", "glm4v", "internvl"]


@pytest.fixture
def prepare(tiny_model):
    def run(model, rows, **settings):
        folder = tiny_model(model, weights=False) if isinstance(model, str) else model
        return Prepared(
            {"model_name_or_path": folder, "cutoff_len": 4096} | settings, {"train": rows} if rows else None
        )

    return run


def stock_inputs(prepared, index=0):
    sample = prepared.data.train.samples[index]
    return prepared.vision.stock_inputs(sample.input_ids, sample.media)


def asking(*images):
    return chat("<image>" * len(images) + "What?", "That.") | {"images": list(images)}


@pytest.mark.parametrize("case", CASES)
def test_named_templates_give_llama_factorys_tokens_and_pixels(prepare, tmp_path, case):
    (model_type, template, settings), recorded = CASES[case], json.loads((ORACLE / "media.json").read_text())[case]
    prepared = prepare(model_type, rows_in(tmp_path), template=template, **settings)
    for index, (sample, expected) in enumerate(zip(prepared.samples(), recorded, strict=True)):
        ours = summary(*sample, stock_inputs(prepared, index)["pixel_values"])
        assert ours == expected | {"pixels": pytest.approx(expected["pixels"], abs=0.01)}


@pytest.mark.parametrize(
    ("model_type", "ours", "theirs"),
    [
        *((name, {}, {}) for name in IMAGES_ONLY),
        ("gemma3", {"image_do_pan_and_scan": True}, {"do_pan_and_scan": True}),
        ("internvl", {"crop_to_patches": False}, {"crop_to_patches": False}),
    ],
)
def test_without_one_the_stock_model_gets_what_its_processor_gives(prepare, tmp_path, model_type, ours, theirs):
    images = save_images(tmp_path, (200, 170), (780, 260), (45, 90))
    prepared = prepare(model_type, [asking(*images)], **ours)
    stock = stock_row(prepared.tokenizer.name_or_path, "What?", "That.", images, **theirs)
    assert prepared.samples() == [(stock["input_ids"], stock["labels"])]
    del stock["media"]["attention_mask"]
    torch.testing.assert_close(stock_inputs(prepared), stock["media"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model_type", "vendor", "template"),
    [
        ("gemma3", "gemma3", None),
        ("gemma4", "gemma4", None),
        ("mistral3", "mistral_medium_3_5", None),
        ("gemma3", None, "gemma3"),
        ("gemma4", None, "gemma4"),
        ("mistral3", None, "mistral_small"),
        ("glm4v", None, "glm4v"),
        ("internvl", None, "intern_vl"),
    ],
)
def test_the_saved_processor_prompts_as_the_model_was_trained(prepare, tmp_path, model_type, vendor, template):
    folder = save_tiny_vision_model(tmp_path / "model", model_type, weights=False)
    if vendor:
        (folder / "chat_template.jinja").write_text(VENDOR_TEMPLATES[vendor].read_text())
    (image,) = save_images(tmp_path, (56, 56))
    prepared = prepare(folder, [asking(image)], template=template, crop_to_patches=True)
    processor = AutoProcessor.from_pretrained(folder)
    processor.tokenizer, processor.chat_template = prepared.tokenizer, prepared.tokenizer.chat_template
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
    text = processor.apply_chat_template(question, add_generation_prompt=True)
    (prompt,) = processor(text=[text], images=[[Image.open(image)]])["input_ids"]
    ((ids, labels),) = prepared.samples()
    assert ids[: len(prompt)] == list(prompt)
    assert set(labels[: len(prompt)]) == {-100}


@pytest.mark.parametrize(
    ("model_type", "template"), [*(swept(name, None) for name in IMAGES_ONLY), ("mistral3", "mistral_small")]
)
def test_the_tower_gives_a_feature_for_each_token_of_any_shape(prepare, tmp_path, model_type, template):
    images = save_images(tmp_path, (1, 1), (20, 20), (40, 30000), (9000, 3), (71, 43), (1500, 1000))
    prepared = prepare(model_type, [asking(image) for image in images], template=template, image_min_pixels=1)
    vision, samples = prepared.vision, prepared.data.train.samples
    model = AutoModelForImageTextToText.from_config(vision.config)
    for sample in map(samples.__getitem__, range(len(images))):
        features = model.get_image_features(**vision.pixels([Piece(*sample.media)]), return_dict=True).pooler_output
        assert sum(map(len, features)) == (sample.input_ids == vision.config.image_token_id).sum() > 0


@pytest.mark.parametrize("model_type", IMAGES_ONLY)
def test_video_and_audio_are_refused_by_name(prepare, tmp_path, model_type):
    frames, sound = save_images(tmp_path, (56, 56)), {"type": "audio", "audio": "a.wav"}
    rows = [
        chat("<video>What?", "That.") | {"videos": [frames]},
        chat([{"type": "video", "video": frames}], "That."),
        chat("<audio>What?", "That.") | {"audios": ["a.wav"]},
        chat([sound, {"type": "text", "text": "What?"}], "That."),
    ]
    video = f"a video, which {model_type} cannot be trained on"
    with pytest.raises(UserError, match=rf":1: .*{video}\n.*:2: .*{video}\n.*:3: .*audios, .*\n.*:4: .*type audio, "):
        prepare(model_type, rows)


def test_a_token_that_the_model_would_blank_is_spelled_out(prepare):
    prepared = prepare("gemma4", [chat(text, "a") for text in ("q", "<|audio|>", "<|video|>")])
    assert not prepared.report.skipped
    assert not {token for ids, _ in prepared.samples() for token in ids} & set(prepared.vision.placeholder_ids)


def test_stored_samples_keep_their_tiles(prepare, tmp_path):
    settings = {"template": "intern_vl", "tokenized_path": tmp_path / "stored"}
    prepare("internvl", [asking(*save_images(tmp_path, (64, 32)))], crop_to_patches=True, **settings)
    assert len(stock_inputs(prepare("internvl", [], **settings))["pixel_values"]) == 3
    with pytest.raises(UserError, match="written with crop_to_patches=True"):
        prepare("internvl", [], crop_to_patches=False, **settings)
