"""The chat template that is saved with the model, so that it is prompted the way it was trained."""

import re
from collections.abc import Iterable, Mapping
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
from transformers import PreTrainedTokenizerFast

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.templates.declared import DeclaredFormat
from llamafactory_sp.data.templates.table import Template
from llamafactory_sp.data.templates.tools import macros_of, to_json
from llamafactory_sp.data.templates.vendor import THINKING_SWITCHES, VendorTemplate, shared_length

_SYSTEM = {"role": "system", "content": "Hello."}
_USER = {"role": "user", "content": "Hello."}
_ANSWER = {"role": "assistant", "content": "Hello."}
_TOOL = {"type": "function", "function": {"name": "now", "description": "The time.", "parameters": {"properties": {}}}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "now", "arguments": {}}}],
}
_DIFFERS = "differs from the model's own chat template"
_SHOWN_CHARACTERS = 40


class Probe(NamedTuple):
    """A short conversation on which two templates are compared."""

    messages: list[Any]
    tools: list[Any] | None = None


def install_chat_template(
    tokenizer: PreTrainedTokenizerFast, chat_format: DeclaredFormat, media: dict[str, str]
) -> list[str]:
    """Give the tokenizer the named template, and return notices of how that differs from its own.

    If its own prompts as ours does, it stays, since it may know more.
    """
    ours = jinja_source(chat_format, tokenizer.eos_token, media)
    if not tokenizer.chat_template:
        tokenizer.chat_template = ours
        return []

    name = chat_format.options.template
    histories = _history_probes(chat_format.template)
    must_agree = _prompt_probes(media)
    # Thinking models drop earlier thoughts from a prompt by design, and split_turns promises the very prompt.
    if chat_format.options.split_turns:
        must_agree += histories
    elif not chat_format.template.thinks:
        must_agree.append(histories[0])

    difference = _first_difference(tokenizer, ours, must_agree)
    if difference:
        tokenizer.chat_template = ours
        return [f"template={name} {difference} The saved model will carry {name}, which it is trained on."]
    difference = _first_difference(tokenizer, ours, histories)
    if difference:
        kept = "The saved model keeps the model's own, which prompts alike but writes earlier answers in its own way."
        return [f"template={name} {difference} {kept}"]
    return []


def _prompt_probes(media_kinds: Iterable[str]) -> list[Probe]:
    """Return conversations that have no answer yet."""
    probes = [Probe([_USER]), Probe([_SYSTEM, _USER]), Probe([_SYSTEM, _USER], [_TOOL])]
    for kind in media_kinds:
        content = [{"type": kind}, {"type": "text", "text": "Hi."}]
        probes.append(Probe([{"role": "user", "content": content}]))
    return probes


def _history_probes(template: Template) -> list[Probe]:
    """Return a conversation with an earlier answer, and one with an earlier call."""
    opening, closing = template.thought
    thought = f"{opening}Hm.{closing}" if template.thinks else ""
    answer = _ANSWER | {"content": thought + "Hello."}
    call = _CALL | {"content": thought}
    reply = {"role": "tool", "content": "Noon."}
    return [Probe([_USER, answer, _USER]), Probe([_USER, call, reply], [_TOOL])]


def install_defaults(tokenizer: PreTrainedTokenizerFast, template: VendorTemplate, options: DataOptions) -> None:
    """Make `default_system` and `enable_thinking: false` the defaults of the model's own chat template."""
    preamble = ""
    if options.default_system:
        settings = {
            "trained_system": options.default_system,
            "system_as_parts": template.takes_parts,
            "system_joins_user": template.drops_system,
        }
        preamble += _assignments(settings) + _read("default_system.jinja")
    if options.enable_thinking is False and re.search(r"\b(enable_)?thinking\b", template.source):
        is_unset = " and ".join(f"{name} is not defined" for name in THINKING_SWITCHES)
        preamble += f"{{%- if {is_unset} -%}}\n{_assignments(dict.fromkeys(THINKING_SWITCHES, False))}{{%- endif %}}\n"

    def with_preamble(source: str) -> str:
        return source if source.startswith(preamble) else preamble + source

    own = tokenizer.chat_template
    if isinstance(own, dict):
        tokenizer.chat_template = {name: with_preamble(source) for name, source in own.items()}
    else:
        tokenizer.chat_template = with_preamble(own)


def _first_difference(tokenizer: PreTrainedTokenizerFast, ours: str, probes: list[Probe]) -> str | None:
    """Describe the first probe for which our template writes another prompt than the tokenizer's own."""

    def prompt(probe: Probe, source: str | None) -> str:
        text = tokenizer.apply_chat_template(
            probe.messages, probe.tools, chat_template=source, add_generation_prompt=True, tokenize=False
        )
        return str(text)

    for probe in probes:
        try:
            named = prompt(probe, ours)
            own = prompt(probe, None)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            return f"{_DIFFERS}, which rejects a conversation that it takes ({error})."
        if named != own:
            shared = shared_length(named, own)
            before = named[max(shared - _SHOWN_CHARACTERS, 0) : shared]
            after = slice(shared, shared + _SHOWN_CHARACTERS)
            return f"{_DIFFERS}: after {before!r} it writes {named[after]!r}, not {own[after]!r}."
    return None


def jinja_source(chat_format: DeclaredFormat, eos: str, media: dict[str, str]) -> str:
    """Return a named template as Jinja: its settings, the macros of its tool format, and chat.jinja."""
    template = chat_format.template
    options = chat_format.options
    spelled = chat_format.spelled
    frames = {"system": template.system, "user": template.user, "assistant": template.assistant}
    frames |= {"call": template.call or template.assistant, "observation": template.observation or template.user}
    settings = {
        **{f"{role}_frame": spelled(frame).split("{text}") for role, frame in frames.items()},
        "prefix": spelled(template.prefix),
        "header": spelled(template.header),
        "reply_header": spelled(template.reply_header or template.header),
        "between_replies": template.between_replies,
        "system_in_user": template.system_in_user,
        "default_system": template.default_system,
        "deferred_eos": eos if template.defers_eos else "",
        "thinks": template.thinks,
        "trained_thinking": options.enable_thinking is not False,
        "thinks_in_history": not chat_format.hides_history or options.preserve_thinking,
        "keeps_recent_thoughts": options.split_turns,
        "keeps_empty_thoughts": template.keeps_empty_thoughts,
        "forgets_thoughts_at": template.forgets_thoughts_at,
        "markers": template.thought,
        "empty_thought": chat_format.empty_thought,
        "media": media,
        "takes_json_text": True,
    }
    return _assignments(settings) + macros_of(template.tool_format) + _read("chat.jinja")


def _assignments(settings: Mapping[str, object]) -> str:
    """Write the settings as Jinja. Each is a JSON literal, so a default_system cannot become template code."""
    return "".join(f"{{%- set {name} = {to_json(value)} -%}}\n" for name, value in settings.items())


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
