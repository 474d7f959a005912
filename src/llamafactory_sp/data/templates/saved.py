"""The chat template that is saved with the model, so that it is prompted the way it was trained."""

from functools import partial
from importlib.resources import files
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerFast

from llamafactory_sp.data.templates.declared import DeclaredFormat
from llamafactory_sp.data.templates.table import Frame
from llamafactory_sp.data.templates.thoughts import EMPTY_THOUGHT
from llamafactory_sp.data.templates.tools import WORDING, to_json

_SYSTEM, _USER, _ANSWER = ({"role": role, "content": "Hello."} for role in ("system", "user", "assistant"))
_TOOL = {"type": "function", "function": {"name": "now", "description": "The time.", "parameters": {"properties": {}}}}


def install_chat_template(
    tokenizer: PreTrainedTokenizerFast, chat_format: DeclaredFormat, media: dict[str, str]
) -> bool:
    """Keep the tokenizer's own template if it prompts as ours does, since it may know more. True if it was replaced."""
    ours = jinja_source(chat_format, media)
    probes: list[tuple[Any, Any]] = [([_USER], None), ([_SYSTEM, _USER], None), ([_SYSTEM, _USER], [_TOOL])]
    probes += [
        ([{"role": "user", "content": [{"type": kind}, {"type": "text", "text": "Hi."}]}], None) for kind in media
    ]
    if not chat_format.template.thinks:  # thinking models drop earlier thoughts from a prompt, by design
        probes.append(([_USER, _ANSWER, _USER], None))

    def prompts(source: str | None) -> list[object]:
        render = partial(tokenizer.apply_chat_template, chat_template=source, add_generation_prompt=True)
        return [render(messages, tools, tokenize=False) for messages, tools in probes]

    try:
        if tokenizer.chat_template and prompts(None) == prompts(ours):
            return False
    except (jinja2.TemplateError, TypeError, ValueError):
        pass
    tokenizer.chat_template = ours
    return True


def jinja_source(chat_format: DeclaredFormat, media: dict[str, str]) -> str:
    def ends(frame: Frame) -> list[str]:
        return [frame.before, frame.after + "".join(chat_format.resolve(frame.then))]

    template = chat_format.template
    settings = {
        "prefix": chat_format.prefix,
        "default_system": chat_format.default_system,
        "system_frame": ends(template.system),
        "user_frame": ends(template.user),
        "assistant_frame": ends(template.assistant),
        "call_frame": ends(chat_format.call_frame),
        "observation_frame": ends(template.observation or template.user),
        "between_users": "\n",
        "between_replies": template.between_replies,
        "tool_style": chat_format.tool_style,
        "wording": WORDING[chat_format.tool_style],
        "thinks": template.thinks,
        "thinking_enabled": chat_format.enable_thinking,
        "thinks_in_history": chat_format.thinks_in_history,
        "media": media,
        "empty_thought": EMPTY_THOUGHT,
    }
    # Each value is a JSON literal, which Jinja reads as data: a default_system cannot become template code.
    header = "".join(f"{{%- set {name} = {to_json(value)} -%}}\n" for name, value in settings.items())
    return header + files(__package__).joinpath("chat.jinja").read_text(encoding="utf-8")
