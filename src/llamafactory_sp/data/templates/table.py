"""The templates that we know by name. Their strings are in table.yaml."""

from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

from llamafactory_sp.data.conversations.thoughts import THINK


@dataclass(frozen=True, kw_only=True)
class Template:
    """A named template, which has a frame for each role.

    In a frame, `{text}` is the message. It is tokenised in pieces, which end at `{bos}`, `{eos}` and `{|}`.
    """

    prefix: str = ""
    system: str = "{text}"
    user: str = "{text}"
    header: str = ""
    """Opens an answer, and is tokenised with the end of its prompt."""
    assistant: str = "{text}{eos}"
    call: str | None = None
    """The frame of an answer that calls tools, if it has its own."""
    observation: str | None = None
    """Without it, a tool's reply is a user turn."""
    reply_header: str | None = None
    """It takes the place of `header` after a tool's reply."""
    between_replies: str = "\n"
    system_in_user: bool = False
    """Whether the system frame stands inside the user's, before its text."""
    default_system: str = ""
    tool_format: str = "default"
    thinks: bool = False
    """Whether every answer has a thought, if only an empty one."""
    thought: tuple[str, str] = THINK
    empty_thought: str | None = None
    """The empty thought, if that is not the two markers alone."""
    forgets_thoughts_at: tuple[str, ...] = ("user",)
    """At inference, a thought leaves the prompt once a message in one of these roles follows it."""
    keeps_empty_thoughts: bool = False
    """Whether an answer has its empty thought for as long as it would keep another."""
    takes_rendered_text: bool = False
    """Whether the rows bring their own markup, which is left as it is."""
    special_tokens: tuple[str, ...] = ()
    """They are added to the tokenizer if it lacks them."""
    replaces_eos: bool = False
    """Whether the first of `special_tokens` becomes the tokenizer's EOS."""
    defers_eos: bool = False
    """Answers are written without EOS. It is their last label all the same, and ends the sample."""
    text_end: str | None = None
    """The base model's end token, for pre-training a chat model whose tokenizer names another."""


_ENTRIES = yaml.safe_load(files(__package__).joinpath("table.yaml").read_bytes())


@cache
def _template(name: str) -> Template:
    entry: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in _ENTRIES[name].items()
    }
    base = _template(entry.pop("like")) if "like" in entry else Template()
    return replace(base, **entry)


TEMPLATES = {name: _template(name) for name in _ENTRIES}
MODEL_TEMPLATE_NAMES = ("chatglm3", "yuan")
"""LLaMA-Factory's other names, which look tokens up in slow tokenizers. Each means the model's own chat template."""
