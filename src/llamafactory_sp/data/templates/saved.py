"""The chat template that is saved with the model, so that it is prompted the way it was trained."""

import re
from collections.abc import Iterator, Mapping
from importlib.resources import files
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerFast

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.templates.declared import DeclaredFormat
from llamafactory_sp.data.templates.tools import macros_of, to_json
from llamafactory_sp.data.templates.vendor import THINKING_SWITCHES, VendorTemplate, shared_length

_SYSTEM, _USER, _ANSWER = ({"role": role, "content": "Hello."} for role in ("system", "user", "assistant"))
_TOOL = {"type": "function", "function": {"name": "now", "description": "The time.", "parameters": {"properties": {}}}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "now", "arguments": {}}}],
}
_DIFFERS, _SHOWN = "differs from the model's own chat template", 40

Probe = tuple[list[Any], list[Any] | None]


def install_chat_template(
    tokenizer: PreTrainedTokenizerFast, chat_format: DeclaredFormat, media: dict[str, str]
) -> list[str]:
    """Keep the tokenizer's own template if it prompts as ours does, since it may know more. Says how they differ."""
    ours, name, template = (
        jinja_source(chat_format, tokenizer.eos_token, media),
        chat_format.options.template,
        chat_format.template,
    )
    prompts: list[Probe] = [([_USER], None), ([_SYSTEM, _USER], None), ([_SYSTEM, _USER], [_TOOL])]
    prompts += [
        ([{"role": "user", "content": [{"type": kind}, {"type": "text", "text": "Hi."}]}], None) for kind in media
    ]
    thinking = _ANSWER | {"content": "Hm.".join(template.thought) + "Hello."}
    histories: list[Probe] = [([_USER, thinking if template.thinks else _ANSWER, _USER], None)]
    calling = _CALL | {"content": "Hm.".join(template.thought)} if template.thinks else _CALL
    histories.append(([_USER, calling, {"role": "tool", "content": "Noon."}], [_TOOL]))
    # Thinking models drop earlier thoughts from a prompt by design, and split_turns promises the very prompt.
    prompts += histories if chat_format.options.split_turns else histories[: not template.thinks]

    notices = []
    if tokenizer.chat_template:
        if not (difference := next(_differences(tokenizer, ours, prompts), None)):
            kept = (
                "The saved model keeps the model's own, which prompts alike but writes earlier answers in its own way."
            )
            return [f"template={name} {one} {kept}" for one in _differences(tokenizer, ours, histories)][:1]
        notices.append(f"template={name} {difference} The saved model will carry {name}, which it is trained on.")
    tokenizer.chat_template = ours
    return notices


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


def _differences(tokenizer: PreTrainedTokenizerFast, ours: str, probes: list[Probe]) -> Iterator[str]:
    def prompt(source: str | None, messages: list[Any], tools: list[Any] | None) -> str:
        return str(
            tokenizer.apply_chat_template(messages, tools, None, source, add_generation_prompt=True, tokenize=False)
        )

    for probe in probes:
        try:
            named, own = prompt(ours, *probe), prompt(None, *probe)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            yield f"{_DIFFERS}, which rejects a conversation that it takes ({error})."
            continue
        if named != own:
            at = shared_length(named, own)
            before, rest = named[max(at - _SHOWN, 0) : at], slice(at, at + _SHOWN)
            yield f"{_DIFFERS}: after {before!r} it writes {named[rest]!r}, not {own[rest]!r}."


def jinja_source(chat_format: DeclaredFormat, eos: str, media: dict[str, str]) -> str:
    template, options, spelled = chat_format.template, chat_format.options, chat_format.spelled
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
    """Each value is a JSON literal, which Jinja reads as data, so a default_system cannot become template code."""
    return "".join(f"{{%- set {name} = {to_json(value)} -%}}\n" for name, value in settings.items())


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
