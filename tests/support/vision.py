"""Tiny vision models, pictures and films for them, and rows encoded by the stock processor."""

import av
import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import VideoMetadata

from tests.support.models import byte_tokenizer, tiny_config, with_lasting_states

QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
IDEFICS_TOKENS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ {'image': 'IMAGE', 'video': '<|vision_start|><|video_pad|><|vision_end|>'}.get(part.type, part.text) }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TOWER = {
    "depth": 2,
    "num_heads": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "out_hidden_size": 32,
    "initializer_range": 0.1,
}
_QWEN3_TOWER = _TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
_TOWERS = {
    "qwen2_vl": {"depth": 2, "num_heads": 2, "embed_dim": 16, "hidden_size": 32, "initializer_range": 0.1},
    "qwen2_5_vl": _TOWER | {"fullatt_block_indexes": [1], "window_size": 56},
}


def save_tiny_vision_model(folder, model_type, *, weights=True):
    config, processor = (_qwen if model_type.startswith("qwen") else _idefics)(model_type, byte_tokenizer())
    torch.manual_seed(0)
    (with_lasting_states(AutoModelForImageTextToText.from_config(config)) if weights else config).save_pretrained(
        folder
    )
    processor.save_pretrained(folder)
    return folder


def _qwen(model_type, tokenizer):
    tokenizer.add_tokens(QWEN_TOKENS, special_tokens=True)
    is_third = model_type.startswith("qwen3")
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text = {"vocab_size": len(tokenizer), "rope_parameters": rope}
    text |= {"head_dim": 16} if "qwen3_5" in model_type else {}
    text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16} if "moe" in model_type else {}
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    config = AutoConfig.for_model(
        model_type,
        text_config=tiny_config(f"{model_type}_text", **text).to_dict(),
        vision_config=_TOWERS.get(model_type, _QWEN3_TOWER),
        **dict(zip(names, tokenizer.convert_tokens_to_ids(QWEN_TOKENS), strict=True)),
    )
    prefix = "Qwen3VL" if is_third else "Qwen2_5_VL" if model_type == "qwen2_5_vl" else "Qwen2VL"
    videos = transformers.Qwen3VLVideoProcessor if is_third else transformers.Qwen2VLVideoProcessor
    patches = {"patch_size": 16 if is_third else 14, "size": {"shortest_edge": 1024, "longest_edge": 60_000}}
    return config, getattr(transformers, f"{prefix}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(**patches),
        video_processor=videos(**patches),
        tokenizer=tokenizer,
        chat_template=_TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>"),
    )


def _idefics(model_type, tokenizer):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer.add_tokens(IDEFICS_TOKENS + tiles, special_tokens=True)
    tower = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        model_type,
        text_config=tiny_config("llama", vocab_size=len(tokenizer)).to_dict(),
        vision_config=tower | {"image_size": 32, "patch_size": 8},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    settings = {"tokenizer": tokenizer, "image_seq_len": 4, "chat_template": _TEMPLATE.replace("IMAGE", "<image>")}
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    if model_type == "idefics3":
        return config, transformers.Idefics3Processor(transformers.Idefics3ImageProcessor(**sizes), **settings)
    videos = transformers.SmolVLMVideoProcessor()
    return config, transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(**sizes), video_processor=videos, **settings
    )


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng([seed, width]).integers(0, 256, (height, width, 3), np.uint8))


def save_images(folder, *sizes):
    paths = [str(folder / f"{width}x{height}-{number}.png") for number, (width, height) in enumerate(sizes)]
    for number, (path, size) in enumerate(zip(paths, sizes, strict=True)):
        noise(*size, number).save(path)
    return paths


def save_video(path, frames, rate):
    """Losslessly, so that tests know the decoded frames."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", rate=rate, width=frames[0].width, height=frames[0].height, pix_fmt="bgr0")
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return str(path)


def stock_row(folder, question, answer, images=(), video=None):
    """`video` is the sampled frames, their numbers, the number of all frames, and the frame rate."""
    processor = AutoProcessor.from_pretrained(folder)
    parts = [{"type": "image"}] * len(images) + [{"type": "video"}] * bool(video) + [{"type": "text", "text": question}]
    prompt = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    media = {"images": [[Image.open(path) for path in images]]} if images else {}
    if video:
        frames, numbers, count, rate = video
        metadata = VideoMetadata(total_num_frames=count, fps=rate, frames_indices=numbers)
        media |= {
            "videos": [frames],
            "video_metadata": [metadata],
            "do_sample_frames": False,
            "cap_pixels_per_frame": False,
        }
    inputs = dict(processor(text=[f"{prompt}{answer}<|im_end|>\n"], **media, return_tensors="pt"))
    ids, labelled = inputs.pop("input_ids")[0].tolist(), len(answer) + 1
    inputs.pop("video_metadata", None)
    labels = [-100] * (len(ids) - labelled - 1) + ids[-labelled - 1 : -1] + [-100]
    return {"input_ids": ids, "labels": labels, "media": inputs}
