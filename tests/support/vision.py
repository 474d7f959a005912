"""Tiny vision models, pictures and films for them, and rows encoded by the stock processor."""

import copy

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import VideoMetadata

from tests.support.models import tiny_config, with_lasting_states
from tests.support.processors import QWEN_TOKENS as QWEN_TOKENS
from tests.support.processors import tiny_processor

_LAYERS = {"hidden_size": 16, "intermediate_size": 24, "initializer_range": 0.1}
_VIT = _LAYERS | {"num_hidden_layers": 2, "num_attention_heads": 2}
_MERGING_VIT = _LAYERS | {"depth": 2, "num_heads": 2, "out_hidden_size": 32}
_QWEN3_VIT = _MERGING_VIT | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
_GEMMA4_VIT = _VIT | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "pooling_kernel_size": 2}
_GEMMA4_AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 8}
_M_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWEN_TEXT = {"rope_parameters": _M_ROPE}
_QWEN_MOE_TEXT = _QWEN_TEXT | _EXPERTS | {"num_experts": 4}
_QWEN4_TEXT = _QWEN_TEXT | {"head_dim": 16}
_GLM_TEXT = {"rope_parameters": _M_ROPE | {"partial_rotary_factor": 0.5}, "num_attention_heads": 2, "head_dim": 16}
_IDEFICS = "llama", {}, _VIT | {"image_size": 32, "patch_size": 8}, {"pad_token_id": 0}
# The decoder, and the settings of the decoder, the tower and the whole. Gemma's images are longer than its window.
_FAMILIES = {
    "qwen2_vl": (
        "qwen2_vl_text",
        _QWEN_TEXT,
        {"depth": 2, "num_heads": 2, "embed_dim": 16, "hidden_size": 32, "initializer_range": 0.1},
        {},
    ),
    "qwen2_5_vl": ("qwen2_5_vl_text", _QWEN_TEXT, _MERGING_VIT | {"fullatt_block_indexes": [1], "window_size": 56}, {}),
    "qwen3_vl": ("qwen3_vl_text", _QWEN_TEXT, _QWEN3_VIT, {}),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", _QWEN_MOE_TEXT, _QWEN3_VIT, {}),
    "qwen3_5": ("qwen3_5_text", _QWEN_TEXT | {"head_dim": 16}, _QWEN3_VIT, {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_MOE_TEXT | {"head_dim": 16}, _QWEN3_VIT, {}),
    **{name: (f"{name}_text", _QWEN4_TEXT, _QWEN3_VIT, {}) for name in ("qwen4", "qwen4_moe", "qwen4_exp")},
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "gemma3": (
        "gemma3_text",
        {"final_logit_softcapping": 3.0},
        _VIT | {"image_size": 32, "patch_size": 4},
        {"mm_tokens_per_image": 16},
    ),
    "gemma4": (
        "gemma4_text",
        {"use_bidirectional_attention": "vision"},
        _GEMMA4_VIT | {"position_embedding_size": 160, "use_clipped_linears": True, "standardize": True},
        {"audio_config": _GEMMA4_AUDIO | {"subsampling_conv_channels": [4, 4]}},
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        {},
        {"patch_size": 4, "pooling_kernel_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 70},
        {"audio_config": {"audio_embed_dim": 8}},
    ),
    "mistral3": ("ministral3", {}, _VIT | {"image_size": 224, "patch_size": 14}, {}),
    "glm4v": ("glm4v_text", _GLM_TEXT, _MERGING_VIT | {"image_size": 56}, {}),
    "glm4v_moe": (
        "glm4v_moe_text",
        _GLM_TEXT | _EXPERTS | {"n_routed_experts": 4},
        _MERGING_VIT | {"image_size": 56},
        {},
    ),
    "internvl": ("qwen3", {}, _VIT | {"image_size": 32, "patch_size": 8}, {"image_seq_length": 4}),
}


def save_tiny_vision_model(folder, model_type, *, weights=True, decoder=None, text=()):
    """`text` changes the decoder's config."""
    processor, ids = tiny_processor(model_type)
    usual, settings, tower, whole = _FAMILIES[model_type]
    settings = settings | {"vocab_size": len(processor.tokenizer)} | dict(text)
    text_config = tiny_config(decoder or usual, **copy.deepcopy(settings)).to_dict()
    config = AutoConfig.for_model(model_type, text_config=text_config, vision_config=dict(tower), **whole, **ids)
    torch.manual_seed(0)
    (_as_if_trained(AutoModelForImageTextToText.from_config(config)) if weights else config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _as_if_trained(model):
    """A new Gemma has a projector of zeros, equal positions for all patches, and buffers that change nothing."""
    for name, tensor in model.state_dict().items():
        if name.endswith(("mm_input_projection_weight", "position_embedding_table", "std_bias")):
            tensor.normal_(std=0.2)
        elif name.endswith("input_max"):
            tensor.fill_(2.0)
        elif name.endswith("q_norm.weight") and model.config.model_type == "gemma4":
            tensor /= len(tensor) ** 0.5  # its scores have no other scale, and sharp ones magnify rounding
    return with_lasting_states(model)


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng([seed, width]).integers(0, 256, (height, width, 3), np.uint8))


def save_images(folder, *sizes):
    paths = [str(folder / f"{width}x{height}-{number}.png") for number, (width, height) in enumerate(sizes)]
    for number, (path, size) in enumerate(zip(paths, sizes, strict=True)):
        noise(*size, number).save(path)
    return paths


def save_video(path, frames, rate, rotation=0):
    """Losslessly, so that tests know the decoded frames."""
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", rate=rate, width=frames[0].width, height=frames[0].height, pix_fmt="bgr0")
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return str(path)


def stock_row(folder, question, answer, images=(), video=None, **settings):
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
    inputs = dict(processor(text=[f"{prompt}{answer}<|im_end|>\n"], **media, **settings, return_tensors="pt"))
    ids, labelled = inputs.pop("input_ids")[0].tolist(), len(answer) + 1
    inputs.pop("video_metadata", None)
    labels = [-100] * (len(ids) - labelled - 1) + ids[-labelled - 1 : -1] + [-100]
    return {"input_ids": ids, "labels": labels, "media": inputs}
