"""Media as people really store them, and what is refused before weights load."""

import base64
import io
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageOps
from torch.utils._pytree import tree_leaves

from llamafactory_sp import UserError
from llamafactory_sp.config.options import VisionOptions
from llamafactory_sp.data.batching.shards import ShardBuilder
from llamafactory_sp.data.conversations.conversation import InvalidRow
from llamafactory_sp.data.media import files
from llamafactory_sp.data.media.files import decode_image
from llamafactory_sp.data.media.item import from_columns, to_columns
from llamafactory_sp.data.media.processor import Piece
from llamafactory_sp.sharding.planner import Planner
from tests.support.data import Prepared, chat, json_lines
from tests.support.vision import noise, save_images, save_video


@pytest.fixture
def prepare(tiny_model, tmp_path):
    def run(rows, model_type="qwen2_vl", in_memory=False, **settings):
        options = {
            "model_name_or_path": tiny_model(model_type, weights=False),
            "dataset_dir": tmp_path,
            "dataset": "rows.jsonl",
        }
        if not in_memory:
            (tmp_path / "rows.jsonl").write_text(json_lines(rows))
        return Prepared(options | {"template": "qwen2_vl"} | settings, {"train": rows} if in_memory else None)

    return run


def asking(*images):
    return chat("<image>" * len(images) + "What?", "That.") | {"images": list(images)}


def media_of(prepared, index=0):
    return prepared.data.train.samples[index].media


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen3_vl", "idefics3"])
def test_real_files_give_as_many_features_as_their_headers_promised(prepare, tmp_path, monkeypatch, model_type):
    picture, turned = noise(90, 40), Image.Exif()
    turned[0x0112] = 6
    for mode, name in (
        ("L", "grey.jpg"),
        ("P", "palette.gif"),
        ("RGBA", "alpha.png"),
        ("CMYK", "print.jpg"),
        ("RGB", "港口.webp"),
        ("1", "fax.tiff"),
    ):
        picture.convert(mode).save(tmp_path / name)
    for name in ("turned.jpg", "turned.png", "turned.tiff"):
        picture.save(tmp_path / name, exif=turned)
    Image.fromarray(np.full((40, 90), 30000, np.uint16)).save(tmp_path / "deep.png")
    save_images(tmp_path, (1, 1), (40, 30000), (9000, 3), (1500, 1000))
    names = sorted(path.name for path in tmp_path.iterdir())
    decoded, load = set(), ImageFile.ImageFile.load
    with monkeypatch.context() as patch:
        patch.setattr(ImageFile.ImageFile, "load", lambda image: decoded.add(image.format) or load(image))
        prepared = prepare([asking(name) for name in names], model_type, template=None)
    assert decoded <= {"TIFF"}  # whose end does not show whether it is whole

    vision, samples = prepared.vision, prepared.data.train.samples
    for index, name in enumerate(names):
        (item,) = samples[index].media
        pixels = vision.pixels([Piece(item)])["pixel_values"]
        features = pixels.shape[1] * 4 if model_type == "idefics3" else len(pixels) // 4
        assert (samples[index].input_ids == vision.config.image_token_id).sum() == features, name
        if name.startswith("turned"):
            assert item.size == [40, 90]
    upright = np.asarray(picture.transpose(Image.Transpose.ROTATE_270))
    for name in ("turned.png", "turned.tiff"):
        assert np.array_equal(decode_image(str(tmp_path / name), (40, 90)), upright)
    assert decode_image(str(tmp_path / "deep.png"), (90, 40)).getpixel((0, 0)) == (117, 117, 117)


def test_sizes_follow_llama_factory(prepare, tmp_path):
    rows = [asking(path) for path in save_images(tmp_path, (1500, 1000), (10, 20), (40, 12000))]
    prepared = prepare(rows)
    assert [media_of(prepared, index)[0].size for index in range(3)] == [[940, 627], [28, 45], [40, 7200]]
    assert prepared.texts()[1].count("<|vision_start|>" + "<|image_pad|>" * 2 + "<|vision_end|>What?") == 1


@pytest.mark.parametrize(
    ("settings", "frames"), [({}, [0, 4, 9, 14, 19]), ({"video_maxlen": 2}, [0, 19]), ({"video_fps": 0.1}, [0])]
)
def test_frames_are_evenly_spaced(prepare, tmp_path, settings, frames):
    path = save_video(tmp_path / "a.mkv", [noise(640, 360)] * 20, 8)
    (video,) = media_of(prepare([chat("<video>", "a") | {"videos": path}], **settings))
    assert (video.frames, video.size) == (frames, [341, 192])


def test_every_way_of_giving_an_image_gives_the_same_sample(prepare, tmp_path):
    (path,) = save_images(tmp_path, (60, 90))
    content = Path(path).read_bytes()
    url = "data:image/png;base64," + base64.b64encode(content).decode()
    question = {"type": "text", "text": "What?"}
    rows = [
        *(
            asking(written)
            for written in (
                path,
                Path(path).name,
                content,
                {"bytes": content, "path": None},
                Image.open(io.BytesIO(content)),
            )
        ),
        asking(path) | {"images": path},
        chat([{"type": "image_url", "image_url": {"url": url}}, question], "That."),
        chat([{"type": "image", "image": path}, question], "That."),
        chat([{"type": "image"}, question], "That.") | {"images": [path]},
        {"instruction": "<image>What?", "output": "That.", "images": [path]},
    ]
    for stored in (None, tmp_path / "stored"):
        prepared = prepare(rows, in_memory=True, tokenized_path=stored, split_special_tokens=True)
    prepared = prepare([], tokenized_path=stored)
    assert prepared.samples() == prepared.samples()[:1] * len(rows)
    for index in range(len(rows)):
        (item,) = media_of(prepared, index)
        assert np.array_equal(decode_image(item.sources[0], item.size), Image.open(path))
    Path(path).unlink()
    with pytest.raises(UserError, match=r"train_dataset:1: .* no longer exists"):
        prepare([], tokenized_path=stored)


@pytest.mark.parametrize(
    ("row", "model_type", "message"),
    [
        (asking("gone.png"), "qwen2_vl", "gone.png does not exist"),
        (asking("rows.jsonl"), "qwen2_vl", "is not an image"),
        (asking("large.png"), "qwen2_vl", "more than the limit of 10,000 pixels"),
        (asking("https://pictures.invalid/a.png"), "qwen2_vl", "never fetched"),
        (asking("a.png", "a.png") | {"images": ["a.png"]}, "qwen2_vl", "2 <image> tags but 1 image"),
        (chat("<image>", "a"), "qwen2_vl", "1 <image> tag but 0 images"),
        (chat("<video>", "a") | {"videos": ["rows.jsonl"]}, "qwen2_vl", "cannot be read as a video"),
        (chat("<video>", "a") | {"videos": [["a.png"]]}, "idefics3", "idefics3 cannot be trained on"),
        (asking("a.png"), "llama", "the model takes text only"),
    ],
)
def test_problems_name_the_file_and_the_row(prepare, tmp_path, monkeypatch, row, model_type, message):
    monkeypatch.setattr(files, "MAX_PIXELS", 10_000)
    noise(40, 40).save(tmp_path / "a.png")
    noise(101, 100).save(tmp_path / "large.png")
    with pytest.raises(UserError, match=f"rows.jsonl:2: .*{message}"):
        prepare([chat("a", "b"), row], model_type)


@pytest.mark.parametrize("suffix", ["jpg", "png", "gif", "webp", "bmp", "tiff"])
def test_an_image_that_is_cut_short_is_found_before_training(prepare, tmp_path, suffix):
    noise(64, 64).save(whole := tmp_path / f"whole.{suffix}")
    (tmp_path / "cut").write_bytes(whole.read_bytes()[:-200])
    (tmp_path / "padded").write_bytes(whole.read_bytes() + b"from the camera")
    with pytest.raises(UserError, match=r"used:\n\S*rows.jsonl:3: \S*cut .*\nMend them"):
        prepare([asking(whole.name), asking("padded"), asking("cut")])


def test_media_that_would_fail_to_decode_are_skipped_on_request(prepare, tmp_path):
    (path,) = save_images(tmp_path, (56, 56))
    (tmp_path / "bad.png").write_bytes(Path(path).read_bytes().replace(b"IDATx", b"IDAT?"))
    video = Path(save_video(tmp_path / "a.mkv", [noise(32, 32)] * 2, 2))
    rows = [asking(path), asking("bad.png")]
    rows += [chat("<video>", "a") | {"videos": [one]} for one in (str(video), [path, "bad.png"], [path])]
    assert [skip.row for skip in prepare(rows, skip_invalid_samples=True).report.skipped] == [2, 4]


@pytest.mark.parametrize(("mode", "name"), [("RGBA", "a.png"), ("LA", "a.png"), ("P", "a.png"), ("RGBA", "a.gif")])
def test_what_is_transparent_becomes_white(prepare, tmp_path, mode, name):
    picture = Image.new("RGBA", (32, 32), (0, 0, 0, 0))
    picture.paste((0, 0, 0, 255), (0, 0, 16, 32))
    picture.convert(mode).save(path := tmp_path / name)
    rows = [asking(str(path)), asking(Image.open(path)), chat("<video>", "a") | {"videos": [str(path)]}]
    prepared = prepare(rows[: 2 + name.endswith("gif")], in_memory=True)
    images = [decode_image(media_of(prepared, index)[0].sources[0], (32, 32)) for index in range(2)]
    images += files.decode_frames(media_of(prepared, 2)[0], [0]) if name.endswith("gif") else []
    assert {(image.getpixel((0, 0)), image.getpixel((31, 0))) for image in images} == {((0, 0, 0), (255, 255, 255))}


def test_a_cut_never_touches_an_image(prepare, tmp_path):
    (path,) = save_images(tmp_path, (56, 56))
    rows = [
        chat(question, "a") | {"images": [path]}
        for question in ("<image>" + "x" * 99, "x" * 99 + "<image>", "x" * 26 + "<image>x")
    ]
    prepared = prepare([*rows, chat("<|image_pad|>", "a")], template="empty", cutoff_len=32)
    assert prepared.texts() == ["<|vision_start|>" + "<|image_pad|>" * 4 + "<|vision_end|>" + "x" * 25 + "a"]
    reasons = [skip.reason for skip in prepared.report.skipped]
    assert ["would touch an image" in reason for reason in reasons] == [True, True, False]


def test_the_cache_notices_a_changed_image(prepare, tmp_path):
    for size in ([56, 56], [112, 56]):
        noise(*size).save(tmp_path / "a.png")
        assert media_of(prepare([asking("a.png")]))[0].size == size


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_turned_as_pillow_turns_it(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    noise(9, 4).save(tmp_path / "a.png", exif=exif)
    expected = ImageOps.exif_transpose(Image.open(tmp_path / "a.png"))
    assert np.array_equal(decode_image(str(tmp_path / "a.png"), expected.size), expected)


@pytest.mark.parametrize("quarter_turns", [0, 1, 2, 3])
def test_a_video_is_turned_upright(tmp_path, quarter_turns):
    frame = Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 48, 3), dtype=np.uint8))
    path = save_video(tmp_path / "phone.mkv", [frame] * 2, 2, rotation=90 * quarter_turns)
    (item,) = from_columns(*to_columns([files.read_header("video", path, tmp_path, VisionOptions(), "")]))
    np.testing.assert_array_equal(files.decode_frames(item, [1])[0], np.rot90(np.asarray(frame), quarter_turns))


def test_a_video_may_decode_to_a_few_frames_fewer_than_it_promised(prepare, tmp_path):
    frames = [Image.new("RGB", (32, 32), (shade, 0, 0)) for shade in range(4)]
    (video,) = media_of(prepare([chat("<video>", "a") | {"videos": save_video(tmp_path / "a.mkv", frames, 2)}]))
    decoded = files.decode_frames(video._replace(frame_count=6), [1, 5])
    assert [frame.getpixel((0, 0))[0] for frame in decoded] == [1, 3]
    with pytest.raises(InvalidRow, match="ends before the 40 frames"):
        files.decode_frames(video._replace(frame_count=40), [1, 39])


def test_the_media_columns_of_a_dataset_stay_encoded(prepare, tmp_path):
    (image,), video = save_images(tmp_path, (60, 90)), save_video(tmp_path / "a.mkv", [noise(32, 32)] * 2, 2)
    dataset = datasets.Dataset.from_list([chat("<image><video>", "a") | {"images": [image], "videos": video}])
    dataset = dataset.cast_column("images", datasets.List(datasets.Image())).cast_column("videos", datasets.Video())
    assert [item.sources for item in media_of(prepare(dataset, in_memory=True))] == [[image], [video]]
    assert dataset.features["images"].feature.decode


def test_a_shard_takes_every_tensor_along_to_pinned_memory_and_the_device(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))
    prepared = prepare([asking(*save_images(tmp_path, (56, 56)))])
    builder = ShardBuilder(planner=Planner(size=2, crossover=1), vision=prepared.vision)
    shard = builder.build([prepared.data.train.samples[0]], 0)
    for moved in (shard.to(torch.device("meta")), shard.pin_memory()):
        assert {leaf.device.type for leaf in tree_leaves(vars(moved)) if torch.is_tensor(leaf)} == {"meta"}
        assert (moved.media.batches[0]["pixel_values"].shape[0], moved.largest) == (16, shard.largest)


def test_a_placeholder_in_a_rejected_answer_that_is_already_rendered_skips_the_pair(prepare):
    rows = [{"instruction": "q", "chosen": "a", "rejected": rejected} for rejected in ("b", "<|image_pad|>")]
    assert [skip.row for skip in prepare(rows, stage="dpo", template="empty").report.skipped] == [2]
