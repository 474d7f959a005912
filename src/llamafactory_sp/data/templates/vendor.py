"""A model's own chat template, and what probing it shows about how it takes messages and how it frames them."""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cache
from inspect import signature
from itertools import count, product, takewhile
from typing import Any

from transformers import PreTrainedTokenizerFast

from llamafactory_sp.data.conversations.conversation import MARKS, Message, ToolCall, UnusableRow
from llamafactory_sp.data.conversations.thoughts import THINK
from llamafactory_sp.data.templates.broken_calls import with_stand_in, without_stand_ins
from llamafactory_sp.data.templates.interface import Syntax, tags_round_reply
from llamafactory_sp.data.templates.spelling import DISARM
from llamafactory_sp.data.templates.table import TEMPLATES
from llamafactory_sp.data.templates.text_encoder import ESCAPED_DISARM
from llamafactory_sp.data.templates.tools import to_json
from llamafactory_sp.errors import first_line

ANCHOR = "\udbfe"  # a lone surrogate cannot occur in users' text
_OTHER = "\udbfa"
THINKING_SWITCHES = ("enable_thinking", "thinking")
CHANNELS = TEMPLATES["gpt_oss"].thought
# A row must not replace its own messages or the tokenizer's tokens, or change how transformers runs the template.
_NOT_VARIABLES = {"messages", "conversations", *PreTrainedTokenizerFast.SPECIAL_TOKENS_ATTRIBUTES}
_NOT_VARIABLES |= signature(PreTrainedTokenizerFast.apply_chat_template).parameters.keys() - {"documents"}
USER, ANSWER = Message("user", "Hello."), Message("assistant", "Hello.")
_CALL = ToolCall("probe", {"key": ANCHOR})
_TOOL = {"name": ANCHOR, "description": "", "parameters": {"type": "object", "properties": {}, "required": []}}


class VendorTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, *, takes_media: bool, may_think: bool) -> None:
        self._tokenizer = tokenizer
        self._may_think = may_think
        self.source = str(tokenizer.chat_template)
        # The tokenizer's own is going to get the run's defaults, for saving.
        self._sources = {
            has_tools: tokenizer.get_chat_template(tools=[_TOOL] if has_tools else None) for has_tools in (False, True)
        }
        self.day = date.min
        self.thought_key: str | None = None
        self.takes_parts = takes_media
        self._takes_json_text = False
        self._no_text: str | None = ""
        self.takes_parts |= ANCHOR not in self.probe(USER._replace(text=ANCHOR), ANSWER)
        self.drops_system = ANCHOR not in self.probe(Message("system", ANCHOR), USER, ANSWER)
        self.writes_tools = ANCHOR in self.probe(USER, ANSWER, tools=[{"type": "function", "function": _TOOL}])

        calling, reply = Message("assistant", "", calls=(_CALL,)), Message("tool", "Done.", replies_to=0)
        ways = {}
        for way in product(("", None), (False, True)):
            self._no_text, self._takes_json_text = way
            if ANCHOR in (written := self.probe(USER, calling, reply, ANSWER)):
                ways[way] = self._takes_json_text, len(written)
        # The shortest has neither "None" nor an empty message.
        self._no_text, self._takes_json_text = min(ways, key=ways.__getitem__, default=("", False))
        self.takes_calls = bool(ways)
        twice = self.probe(USER, calling._replace(calls=(_CALL, _CALL)))
        self.takes_several_calls = twice.count(ANCHOR) == 2
        for self.thought_key in ("reasoning_content", "thinking", "reasoning", None):
            if any(_OTHER in self.probe(USER, one._replace(thought=_OTHER)) for one in (ANSWER, calling)):
                break
        beside = calling._replace(text=_OTHER, thought="Hm." if self.thought_key else "")
        before_reply = self.probe(USER, beside, reply, ANSWER).partition(reply.text)[0]
        self.takes_text_beside_calls = _OTHER in before_reply and ANCHOR in before_reply

        header = self.probe(USER._replace(text=ANCHOR), prompts=True).rpartition(ANCHOR)[2]
        answered = self.probe(USER._replace(text=ANCHOR), ANSWER._replace(text=_OTHER)).rpartition(ANCHOR)[2]
        answered = answered.partition(_OTHER)[0]
        self.frames_text = bool(EMPTY_THOUGHT.sub("", answered[shared_length(header, answered) :]).strip())
        """Whether an answer's text needs markup of its own after the header, such as a channel."""
        thinking = self.probe(USER, ANSWER._replace(thought=_OTHER)) if self.thought_key else ""
        self.markers = THINK
        if "<channel|>" in self.source:
            self.markers = "<|channel>thought\n", "\n<channel|>"
        elif header.endswith("<think>") or f"<think>{_OTHER}" in thinking:
            self.markers = "<think>", "</think>"
        elif CHANNELS[0] in self.source:
            self.markers = CHANNELS

    def syntax(self) -> Syntax:
        """Some templates compose their tokens, such as `<|ROLE|>`, so the source alone does not show them all."""
        plain = self.probe(Message("system", "Hello."), USER, ANSWER, USER, ANSWER) + self.probe(USER, ANSWER)
        calling = Message("assistant", "", calls=(_CALL,))
        tools = [{"type": "function", "function": _TOOL}]
        replied = self.probe(USER, calling, Message("tool", _OTHER, replies_to=0), ANSWER, tools=tools)
        before, _, after = replied.partition(_OTHER)
        reply_tags = tags_round_reply(before.rpartition(ANCHOR)[2], after, plain)
        return Syntax([self.source, plain, replied, self.probe(USER, prompts=True)], self.markers, reply_tags)

    def variables(self, *, thinks: bool, of_row: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return the template's variables for a conversation. Vendors have two names for the switch of thoughts."""
        of_row = {name: value for name, value in (of_row or {}).items() if name not in _NOT_VARIABLES}
        switch = of_row.get("enable_thinking", of_row.get("thinking"))
        if not isinstance(switch, bool):
            switch = self._may_think if thinks or not self._may_think else None
        return ({} if switch is None else dict.fromkeys(THINKING_SWITCHES, switch)) | dict(of_row)

    def forgets_thoughts_at(self) -> list[str]:
        """The roles after whose message a prompt lacks the thought of the answer before."""
        thinking = (
            ANSWER._replace(thought=_OTHER) if self.thought_key else ANSWER._replace(text=_OTHER.join(self.markers))
        )
        histories = {"user": [thinking, USER], "tool": [thinking._replace(calls=(_CALL,)), Message("tool", "Done.")]}
        prompts = {role: self.probe(USER, *history, prompts=True) for role, history in histories.items()}
        return [role for role, prompt in prompts.items() if prompt and _OTHER not in prompt]

    def probe(self, *messages: Message, tools: list[Any] | None = None, prompts: bool = False) -> str:
        """Empty if the template rejects them."""
        try:
            return self.render(messages, tools, prompts=prompts, variables=self.variables(thinks=True))
        except UnusableRow:
            return ""

    def render(
        self,
        messages: Sequence[Message],
        tools: list[Any] | None = None,
        *,
        prompts: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        variables = self.variables(thinks=False) if variables is None else variables
        settings = {**variables, "add_generation_prompt": prompts}
        source = self._sources[tools is not None]
        dicts = self._as_dicts(messages)
        if "strftime_now" in source:
            source = _clock(self.day) + source
        if self._no_text is None:  # transformers drops a null content, by which some templates know a call
            source, settings["with_nulls"] = "{% set messages = with_nulls %}" + source, dicts
        try:
            text = self._tokenizer.apply_chat_template(dicts, tools, chat_template=source, tokenize=False, **settings)
        except Exception as error:  # a template is a program, and may raise anything
            raise UnusableRow(f"the model's chat template rejects it: {first_line(error)}") from None
        return without_stand_ins(str(text).replace(ESCAPED_DISARM, DISARM))

    def _as_dicts(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        dicts, calls, unanswered = [], list[ToolCall](), count()
        for message in messages:
            content = _typed_parts(message.text) if self.takes_parts else message.text
            fields: dict[str, Any] = {"role": message.role, "content": content}
            if message.thought and self.thought_key:
                fields[self.thought_key] = message.thought
            if message.calls:
                unanswered = count(len(calls))
                fields["tool_calls"] = [
                    self._call(with_stand_in(call), number) for number, call in enumerate(message.calls, len(calls))
                ]
                fields["content"] = content if message.text else self._no_text  # an empty part would count as text
                calls += message.calls
            if message.role == "tool":
                number = next(unanswered) if message.replies_to is None else message.replies_to
                fields |= {"tool_call_id": _call_id(number)} | ({"name": calls[number].name} if calls[number:] else {})
            dicts.append(fields)
        return dicts

    def _call(self, call: ToolCall, number: int) -> dict[str, object]:
        arguments = to_json(call.arguments) if self._takes_json_text else call.arguments
        return {"id": _call_id(number), "type": "function", "function": {"name": call.name, "arguments": arguments}}


class Framing:
    """The markup round a template's turns."""

    def __init__(self, template: VendorTemplate, tokens: re.Pattern[str]) -> None:
        """`tokens` matches those that may end an answer."""
        asking, answer = USER._replace(text=ANCHOR), ANSWER._replace(text=ANCHOR)
        _, between, _, last = (
            template.render([USER, answer, asking, answer]).split(ANCHOR)
            if ANCHOR in template.render([USER, answer])
            else [""] * 4
        )
        header, unprompted = (template.render([asking], prompts=flag).rpartition(ANCHOR)[2] for flag in (True, False))
        self.user_closing = header[: shared_length(header, unprompted)]
        if header == unprompted and (end := tokens.match(header)) and last.startswith(end[0]):  # it always prompts
            self.user_closing, last = end[0], last.removesuffix(header[end.end() :])

        closing = last[: shared_length(last, between)]
        middle = final = "".join(tokens.findall(closing)[-1:])
        if not middle:  # the last answer ends in another way, or each is ended by the next role's token
            middle, final = (_first(tokens, text) for text in (between, last))
            closing = between[: between.find(middle) + len(middle)] if final else ""
            closing += "\n" * between[len(closing) :].startswith("\n") if final else ""
        if not middle:
            raise UnusableRow("the model's chat template ends answers with no special token")
        self.user_opening, self.end = between[len(closing) :], final or middle

        calling = Message("assistant", "", calls=(_CALL,))
        after_call, to_reply = (
            template.probe(USER, calling, *reply).partition(ANCHOR)[2].partition(_OTHER)[0]
            for reply in ([], [Message("tool", _OTHER, replies_to=0)])
        )
        self.call_end = self.end
        if after_call and not final:
            self.call_end = _first(tokens, to_reply[len(after_call) :]) or middle
        elif after_call and not {middle, final} & {*tokens.findall(after_call + to_reply)}:
            self.call_end = "".join(tokens.findall(after_call)[-1:]) or final
        elif after_call and after_call.endswith(own := "".join(tokens.findall(after_call)[-1:])) and own not in last:
            self.call_end = own or final
        self.ends = [middle, self.end, self.call_end]
        # A token that also closes a thought would stop the model before its answer.
        thinking = template.probe(USER, ANSWER._replace(thought=_OTHER, text=ANCHOR)).partition(_OTHER)[2]
        self.stops = [end for end in dict.fromkeys(self.ends) if end not in thinking.partition(ANCHOR)[0]]


EMPTY_THOUGHT = re.compile(r"(<think>\s*)?</think>\s*")


def shared_length(first: str, second: str) -> int:
    """Of their common start. A tag or word is shared whole or not at all."""
    if second.startswith(first):
        return len(first)
    parts = (
        map(re.Match.group, re.finditer(r"<[^<>\s]*>|\[[/A-Z_]+\]|\w+|.", text, re.DOTALL)) for text in (first, second)
    )
    return sum(len(part) for part, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*parts, strict=False)))


@cache
def _clock(day: date) -> str:
    """A macro in place of the templates' `strftime_now`, since transformers lets no function of ours in."""
    codes = [f"%{padding}{letter}" for padding in ("", "-") for letter in "aAbBdeFHIjmMpSTyYzZ"]
    spelled = "".join(f".replace({code!r}, {day.strftime(code)!r})" for code in codes)
    return f"{{% macro strftime_now(format) %}}{{{{ format{spelled} }}}}{{% endmacro %}}"


def _first(tokens: re.Pattern[str], text: str) -> str:
    return match[0] if (match := tokens.match(text.lstrip())) else ""


def _call_id(number: int) -> str:
    return f"{number:09d}"  # Mistral's templates want nine letters or digits


def _typed_parts(text: str) -> list[dict[str, str]]:
    kinds = {mark: kind for kind, mark in MARKS.items()}
    parts = filter(None, re.split(f"({'|'.join(kinds)})", text)) if text else [""]
    return [{"type": kinds[part]} if part in kinds else {"type": "text", "text": part} for part in parts]
