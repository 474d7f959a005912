"""The templates that we know by name, as data."""

from dataclasses import dataclass, replace
from typing import NamedTuple

EOS = "<EOS>"
"""Stands for the tokenizer's end token."""


class Frame(NamedTuple):
    """The markup round a message. `before`, the message and `after` are tokenised as one piece."""

    before: str = ""
    after: str = ""
    then: tuple[str, ...] = ()
    """Further pieces, each tokenised on its own."""


_BARE = Frame()


@dataclass(frozen=True, kw_only=True)
class Template:
    system: Frame = _BARE
    user: Frame = _BARE
    assistant: Frame = _BARE
    observation: Frame | None = None
    """Without it, a tool's reply is a user turn."""
    between_replies: str = "\n"
    starts_with_bos: bool = False
    default_system: str = ""
    tool_style: str = "default"
    thinks: bool = False
    special_tokens: tuple[str, ...] = ()
    """Added to the tokenizer if it lacks them. The first ends an answer."""
    replaces_eos: bool = False
    text_end: str | None = None
    """Ends a pre-training text, instead of the tokenizer's end token."""


def _chatml_prompt(role: str, opening: str = "", closing: str = "") -> Frame:
    return Frame(f"<|im_start|>{role}\n{opening}", f"{closing}<|im_end|>\n<|im_start|>assistant\n")


def _llama3_header(role: str) -> str:
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n"


_CHATML = Template(
    system=Frame("<|im_start|>system\n", "<|im_end|>\n"),
    user=_chatml_prompt("user"),
    assistant=Frame("", "<|im_end|>\n"),
    special_tokens=("<|im_end|>",),
)
_QWEN = replace(
    _CHATML,
    observation=_chatml_prompt("user", "<tool_response>\n", "\n</tool_response>"),
    between_replies="\n</tool_response>\n<tool_response>\n",
    tool_style="qwen",
    replaces_eos=True,
)

TEMPLATES = {
    "chatml": replace(
        _CHATML, observation=_chatml_prompt("tool"), special_tokens=("<|im_end|>", "<|im_start|>"), replaces_eos=True
    ),
    "default": Template(
        system=Frame("System: ", then=(EOS, "\n")),
        user=Frame("Human: ", then=(EOS, "\nAssistant:")),
        assistant=Frame(then=(EOS, "\n")),
    ),
    "empty": Template(),
    "llama3": Template(
        system=Frame(_llama3_header("system"), "<|eot_id|>"),
        user=Frame(_llama3_header("user"), "<|eot_id|>" + _llama3_header("assistant")),
        assistant=Frame("", "<|eot_id|>"),
        observation=Frame(_llama3_header("ipython"), "<|eot_id|>" + _llama3_header("assistant")),
        starts_with_bos=True,
        tool_style="llama3",
        special_tokens=("<|eot_id|>", "<|eom_id|>"),
        text_end="<|end_of_text|>",
        replaces_eos=True,
    ),
    "qwen": replace(_QWEN, default_system="You are Qwen, created by Alibaba Cloud. You are a helpful assistant."),
    "qwen2_vl": replace(_QWEN, default_system="You are a helpful assistant."),
    "qwen3": replace(_QWEN, thinks=True),
    "qwen3_nothink": _QWEN,
    "qwen3_vl": replace(_QWEN, thinks=True),
    "qwen3_vl_nothink": _QWEN,
    "smollm": _CHATML,
    "smollm2": replace(_CHATML, default_system="You are a helpful AI assistant named SmolLM, trained by Hugging Face."),
}
TEMPLATES["qwen2_vl_orig"] = TEMPLATES["qwen2_vl"]

# fmt: off
MODEL_TEMPLATE_NAMES = (
    "aeva", "alpaca", "bailing", "bailing_v2", "breeze", "chatglm3", "chatml_de", "cohere", "cpm4", "dbrx",
    "deepseek", "deepseek3", "deepseekcoder", "deepseekr1", "dots_ocr", "ernie", "ernie_nothink", "ernie_vl",
    "exaone", "falcon", "falcon_h1", "fewshot", "gemma", "gemma2", "gemma3", "gemma3n", "gemma4", "gemma4n", "glm4",
    "glm4_5v", "glm4_7", "glm4_moe", "glm4v", "glm_ocr", "glmz1", "gpt_oss", "granite3", "granite3_vision",
    "granite4", "hunyuan", "hunyuan_small", "hy3", "index", "intern2", "intern_s1", "intern_vl", "keye_vl", "kimi_vl",
    "lfm2", "lfm2_vl", "llama2", "llama2_zh", "llama4", "llava", "llava_next", "llava_next_llama3",
    "llava_next_mistral", "llava_next_qwen", "llava_next_video", "llava_next_video_mistral", "llava_next_video_yi",
    "llava_next_yi", "mimo", "mimo_v2", "mimo_vl", "minicpm_o", "minicpm_v", "minicpm_v_4_6", "minimax1", "minimax2",
    "ministral", "ministral3", "mistral", "mistral_small", "mllama", "moonlight", "olmo", "openchat", "openchat-3.6",
    "opencoder", "paligemma", "paligemma_chat", "phi", "phi4", "phi4_mini", "phi_small", "pixtral", "qwen2_audio",
    "qwen2_omni", "qwen3_5", "qwen3_5_nothink", "qwen3_6", "qwen3_omni", "qwen3_omni_nothink", "sailor", "seed_coder",
    "seed_oss", "solar", "starchat", "telechat2", "vicuna", "video_llava", "xuanyuan", "yi", "yi_vl", "youtu",
    "youtu_vl", "yuan", "zephyr",
)
"""LLaMA-Factory's other template names. Each means the model's own chat template here."""
# fmt: on
