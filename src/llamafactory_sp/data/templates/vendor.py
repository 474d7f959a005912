"""A model's own chat template, and what probing it shows about how it takes messages."""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cache
from inspect import signature
from itertools import count, product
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

# Two marks that show where a template writes a text. A lone surrogate cannot occur in users' text.
ANCHOR = "\udbfe"
OTHER_ANCHOR = "\udbfa"
EMPTY_THOUGHT = re.compile(r"(<think>\s*)?</think>\s*")
THINKING_SWITCHES = ("enable_thinking", "thinking")
CHANNELS = TEMPLATES["gpt_oss"].thought
# A row must not replace its own messages or the tokenizer's tokens, or change how transformers runs the template.
_NOT_VARIABLES = {"messages", "conversations", *PreTrainedTokenizerFast.SPECIAL_TOKENS_ATTRIBUTES}
_NOT_VARIABLES |= signature(PreTrainedTokenizerFast.apply_chat_template).parameters.keys() - {"documents"}
USER = Message("user", "Hello.")
ANSWER = Message("assistant", "Hello.")
_CALL = ToolCall("probe", {"key": ANCHOR})
_TOOL = {"name": ANCHOR, "description": "", "parameters": {"type": "object", "properties": {}, "required": []}}
CALLING = Message("assistant", "", calls=(_CALL,))
_REPLY = Message("tool", "Done.", replies_to=0)
_TAG_OR_WORD = re.compile(r"<[^<>\s]*>|\[[/A-Z_]+\]|\w+|.", re.DOTALL)


class VendorTemplate:
    """Runs a model's own chat template on our messages. It learns what the template takes by probing it."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, *, takes_media: bool, may_think: bool) -> None:
        self._tokenizer = tokenizer
        self._may_think = may_think
        self.source = str(tokenizer.chat_template)
        # The sources are taken now, as the tokenizer's own is going to get the run's defaults, for saving.
        self._sources = {
            has_tools: tokenizer.get_chat_template(tools=[_TOOL] if has_tools else None) for has_tools in (False, True)
        }
        self.day = date.min

        # These four say how `render` hands messages over. Each probe below relies on what the earlier ones have set.
        self.takes_parts = takes_media
        self.thought_key: str | None = None
        self._takes_json_text = False
        self._no_text: str | None = ""

        if ANCHOR not in self.probe(USER._replace(text=ANCHOR), ANSWER):
            self.takes_parts = True
        self.drops_system = ANCHOR not in self.probe(Message("system", ANCHOR), USER, ANSWER)
        self.writes_tools = ANCHOR in self.probe(USER, ANSWER, tools=[{"type": "function", "function": _TOOL}])
        self.takes_calls = self._choose_form_of_calls()
        self.takes_several_calls = self.probe(USER, CALLING._replace(calls=(_CALL, _CALL))).count(ANCHOR) == 2
        self._choose_thought_key()
        self.takes_text_beside_calls = self._writes_text_beside_calls()

        header = self.probe(USER._replace(text=ANCHOR), prompts=True).rpartition(ANCHOR)[2]
        self.frames_text = self._frames_text(header)
        self.markers = self._thought_markers(header)

    def _choose_form_of_calls(self) -> bool:
        """Find how the template wants a call's arguments and its missing text. Return whether any form works."""
        costs = {}
        for form in product(("", None), (False, True)):
            self._no_text, self._takes_json_text = form
            written = self.probe(USER, CALLING, _REPLY, ANSWER)
            if ANCHOR in written:
                # Mappings are preferred to JSON text. Then the shortest has neither "None" nor an empty message.
                costs[form] = (self._takes_json_text, len(written))
        self._no_text, self._takes_json_text = min(costs, key=costs.__getitem__, default=("", False))
        return bool(costs)

    def _choose_thought_key(self) -> None:
        """Find the field of a message from which the template takes a thought, if it has one."""
        for key in ("reasoning_content", "thinking", "reasoning"):
            self.thought_key = key
            for answer in (ANSWER, CALLING):
                if OTHER_ANCHOR in self.probe(USER, answer._replace(thought=OTHER_ANCHOR)):
                    return
        self.thought_key = None

    def _writes_text_beside_calls(self) -> bool:
        answer = CALLING._replace(text=OTHER_ANCHOR, thought="Hm." if self.thought_key else "")
        before_reply = self.probe(USER, answer, _REPLY, ANSWER).partition(_REPLY.text)[0]
        return OTHER_ANCHOR in before_reply and ANCHOR in before_reply

    def _frames_text(self, header: str) -> bool:
        """Return whether an answer's text needs markup of its own after the header, such as a channel."""
        written = self.probe(USER._replace(text=ANCHOR), ANSWER._replace(text=OTHER_ANCHOR))
        before_text = written.rpartition(ANCHOR)[2].partition(OTHER_ANCHOR)[0]
        after_header = before_text[shared_length(header, before_text) :]
        return bool(EMPTY_THOUGHT.sub("", after_header).strip())

    def _thought_markers(self, header: str) -> tuple[str, str]:
        """Return what the template writes before and after a thought."""
        if "<channel|>" in self.source:
            return "<|channel>thought\n", "\n<channel|>"
        thinking = self.probe(USER, ANSWER._replace(thought=OTHER_ANCHOR)) if self.thought_key else ""
        if header.endswith("<think>") or f"<think>{OTHER_ANCHOR}" in thinking:
            return "<think>", "</think>"
        if CHANNELS[0] in self.source:
            return CHANNELS
        return THINK

    def syntax(self) -> Syntax:
        """Return samples of the markup. The source alone would miss tokens that are composed, such as `<|ROLE|>`."""
        plain = self.probe(Message("system", "Hello."), USER, ANSWER, USER, ANSWER) + self.probe(USER, ANSWER)
        tools = [{"type": "function", "function": _TOOL}]
        replied = self.probe(USER, CALLING, Message("tool", OTHER_ANCHOR, replies_to=0), ANSWER, tools=tools)
        before, _, after = replied.partition(OTHER_ANCHOR)
        reply_tags = tags_round_reply(before.rpartition(ANCHOR)[2], after, plain)
        return Syntax([self.source, plain, replied, self.probe(USER, prompts=True)], self.markers, reply_tags)

    def variables(self, *, thinks: bool, of_row: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return the template's variables for a conversation. Vendors have two names for the switch of thoughts."""
        of_row = {name: value for name, value in (of_row or {}).items() if name not in _NOT_VARIABLES}
        switch = of_row.get("enable_thinking", of_row.get("thinking"))
        if not isinstance(switch, bool):
            if self._may_think and not thinks:  # the template's own default then holds
                return dict(of_row)
            switch = self._may_think
        return dict.fromkeys(THINKING_SWITCHES, switch) | dict(of_row)

    def forgets_thoughts_at(self) -> list[str]:
        """Return the roles after whose message a prompt lacks the thought of the answer before."""
        if self.thought_key:
            thinking = ANSWER._replace(thought=OTHER_ANCHOR)
        else:
            thinking = ANSWER._replace(text=OTHER_ANCHOR.join(self.markers))
        histories = {"user": [thinking, USER], "tool": [thinking._replace(calls=(_CALL,)), Message("tool", "Done.")]}
        prompts = {role: self.probe(USER, *history, prompts=True) for role, history in histories.items()}
        return [role for role, prompt in prompts.items() if prompt and OTHER_ANCHOR not in prompt]

    def probe(self, *messages: Message, tools: list[Any] | None = None, prompts: bool = False) -> str:
        """Render the messages, or return "" if the template rejects them."""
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
        """Run the template. With `prompts`, the text ends with the generation prompt."""
        variables = self.variables(thinks=False) if variables is None else variables
        settings = {**variables, "add_generation_prompt": prompts}
        source = self._sources[tools is not None]
        dicts = self._as_dicts(messages)
        if "strftime_now" in source:
            source = _clock(self.day) + source
        if self._no_text is None:  # transformers drops a null content, by which some templates know a call
            source = "{% set messages = with_nulls %}" + source
            settings["with_nulls"] = dicts
        try:
            text = self._tokenizer.apply_chat_template(dicts, tools, chat_template=source, tokenize=False, **settings)
        except Exception as error:  # a template is a program, and may raise anything
            raise UnusableRow(f"the model's chat template rejects it: {first_line(error)}") from None
        return without_stand_ins(str(text).replace(ESCAPED_DISARM, DISARM))

    def _as_dicts(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """Return the messages in OpenAI's words, as this template wants them."""
        dicts = []
        calls: list[ToolCall] = []
        unanswered = count()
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
                fields["tool_call_id"] = _call_id(number)
                if number < len(calls):
                    fields["name"] = calls[number].name
            dicts.append(fields)
        return dicts

    def _call(self, call: ToolCall, number: int) -> dict[str, object]:
        arguments = to_json(call.arguments) if self._takes_json_text else call.arguments
        return {"id": _call_id(number), "type": "function", "function": {"name": call.name, "arguments": arguments}}


def shared_length(first: str, second: str) -> int:
    """Return the length of the two texts' common start. A tag or a word is shared whole or not at all."""
    if second.startswith(first):
        return len(first)
    length = 0
    for of_first, of_second in zip(_TAG_OR_WORD.finditer(first), _TAG_OR_WORD.finditer(second), strict=False):
        if of_first[0] != of_second[0]:
            break
        length += len(of_first[0])
    return length


@cache
def _clock(day: date) -> str:
    """Return a macro that replaces the templates' `strftime_now`, since transformers lets no function of ours in."""
    codes = [f"%{padding}{letter}" for padding in ("", "-") for letter in "aAbBdeFHIjmMpSTyYzZ"]
    spelled = "".join(f".replace({code!r}, {day.strftime(code)!r})" for code in codes)
    return f"{{% macro strftime_now(format) %}}{{{{ format{spelled} }}}}{{% endmacro %}}"


def _call_id(number: int) -> str:
    return f"{number:09d}"  # Mistral's templates want nine letters or digits


def _typed_parts(text: str) -> list[dict[str, str]]:
    """Split a text into typed parts at the marks of its images and videos."""
    kinds = {mark: kind for kind, mark in MARKS.items()}
    parts = filter(None, re.split(f"({'|'.join(kinds)})", text)) if text else [""]
    return [{"type": kinds[part]} if part in kinds else {"type": "text", "text": part} for part in parts]
