"""Processors for the tiny vision models. LLaMA-Factory's environment builds them too, to record its tokens."""

import transformers

from tests.support.models import byte_tokenizer

QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ {'image': 'IMAGE', 'video': '<|vision_start|><|video_pad|><|vision_end|>'}.get(part.type, part.text) }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TILE = {"height": 32, "width": 32}
_AREAS = {"shortest_edge": 1024, "longest_edge": 60_000}


def tiny_processor(model_type):
    """With the ids of its tokens, as the config names them."""
    builders = {"qwen": _qwen, "idefics3": _idefics, "smolvlm": _idefics, "gemma3": _gemma3, "gemma4": _gemma4}
    builders |= {"mistral3": _mistral3, "glm4v": _glm4v, "internvl": _internvl}
    build = next(build for start, build in builders.items() if model_type.startswith(start))
    processor, tokens = build(model_type)
    return processor, {name: processor.tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}


def _text(image, *tokens, **named):
    """`image` is what the chat template writes for one."""
    backend = byte_tokenizer().backend_tokenizer
    backend.add_special_tokens(list(tokens))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|endoftext|>", model_input_names=["input_ids", "attention_mask"], **named
    )
    return {"tokenizer": tokenizer, "chat_template": _TEMPLATE.replace("IMAGE", image)}


def _qwen(model_type):
    is_third = model_type.startswith(("qwen3", "qwen4"))
    prefix = "Qwen3VL" if is_third else "Qwen2_5_VL" if model_type == "qwen2_5_vl" else "Qwen2VL"
    videos = transformers.Qwen3VLVideoProcessor if is_third else transformers.Qwen2VLVideoProcessor
    patches = {"patch_size": 16 if is_third else 14, "size": dict(_AREAS)}
    processor = getattr(transformers, f"{prefix}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(**patches),
        video_processor=videos(**patches),
        **_text("<|vision_start|><|image_pad|><|vision_end|>", *QWEN_TOKENS),
    )
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    return processor, dict(zip(names, QWEN_TOKENS, strict=True))


def _idefics(model_type):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokens = "<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *tiles
    settings = _text("<image>", *tokens) | {"image_seq_len": 4}
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    if model_type == "idefics3":
        processor = transformers.Idefics3Processor(transformers.Idefics3ImageProcessor(**sizes), **settings)
    else:
        images, videos = transformers.SmolVLMImageProcessor(**sizes), transformers.SmolVLMVideoProcessor()
        processor = transformers.SmolVLMProcessor(images, video_processor=videos, **settings)
    return processor, {"image_token_id": "<image>"}


def _gemma3(model_type):
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    text = _text("<start_of_image>", "<start_of_turn>", "<end_of_turn>", bos_token="<bos>", extra_special_tokens=named)
    processor = transformers.Gemma3Processor(transformers.Gemma3ImageProcessor(size=_TILE), image_seq_length=16, **text)
    return processor, {f"{name}_index": token for name, token in named.items()}


def _gemma4(model_type):
    named = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    named |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    markup = "<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>", "<|video|>"
    prefix = "Gemma4Unified" if "unified" in model_type else "Gemma4"
    patches = {"patch_size": 4, "pooling_kernel_size": 2}
    processor = getattr(transformers, f"{prefix}Processor")(
        feature_extractor=getattr(transformers, f"{prefix}AudioFeatureExtractor")(),
        image_processor=getattr(transformers, f"{prefix}ImageProcessor")(**patches, max_soft_tokens=70),
        video_processor=getattr(transformers, f"{prefix}VideoProcessor")(),
        **_text("<|image|>", *markup, bos_token="<bos>", pad_token="<|endoftext|>", extra_special_tokens=named),
    )
    return processor, {f"{kind}_token_id": f"<|{kind}|>" for kind in ("image", "video", "audio")}


def _mistral3(model_type):
    markup = "[IMG]", "[IMG_BREAK]", "[IMG_END]", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"
    images = transformers.PixtralImageProcessor(patch_size=14, size={"longest_edge": 196})
    text = _text("[IMG]", *markup, bos_token="<s>")
    return transformers.PixtralProcessor(images, patch_size=14, spatial_merge_size=2, **text), {
        "image_token_index": "[IMG]"
    }


def _glm4v(model_type):
    prefix = "Glm46V" if "moe" in model_type else "Glm4v"
    frames = [f"<|{edge}_of_{kind}|>" for kind in ("image", "video") for edge in ("begin", "end")]
    frames += ["<|user|>", "<|observation|>", "</answer>"]
    processor = getattr(transformers, f"{prefix}Processor")(
        image_processor=getattr(transformers, f"{prefix}ImageProcessor")(size=dict(_AREAS)),
        video_processor=getattr(transformers, f"{prefix}VideoProcessor")(),
        **_text("<|begin_of_image|><|image|><|end_of_image|>", "<|image|>", "<|video|>", *frames),
    )
    return processor, {"image_token_id": "<|image|>", "video_token_id": "<|video|>"}


def _internvl(model_type):
    named = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    processor = transformers.InternVLProcessor(
        image_processor=transformers.GotOcr2ImageProcessor(size=_TILE),
        video_processor=transformers.InternVLVideoProcessor(size=_TILE),
        image_seq_length=4,
        **_text("<IMG_CONTEXT>", extra_special_tokens=named | {"video_token": "<video>"}),
    )
    return processor, {"image_token_id": "<IMG_CONTEXT>"}
