"""Finding the answers in what the model's own chat template writes, which need not mark its assistant turns.

An anchor is put at the end of every prompt, so the rendered text falls into stretches. In the one after an exchange's
last prompt, the answer starts after what the template would write there as a generation prompt, and it runs through
the last end token. A thought or a text that the template has dropped from a trained answer is put back.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.conversations import thoughts
from llamafactory_sp.data.conversations.conversation import (
    Conversation,
    Exchange,
    Markup,
    Message,
    ToolCall,
    UnusableRow,
    exchanges,
    with_users_joined,
)
from llamafactory_sp.data.conversations.thoughts import THINK
from llamafactory_sp.data.templates.interface import unused_variables
from llamafactory_sp.data.templates.role_order import FILLER, in_plain_order
from llamafactory_sp.data.templates.text_encoder import token_pattern
from llamafactory_sp.data.templates.vendor import (
    ANCHOR,
    ANSWER,
    CHANNELS,
    EMPTY_THOUGHT,
    USER,
    Framing,
    VendorTemplate,
    shared_length,
)

_ANCHORS = re.compile(f"{ANCHOR}(\\d+){ANCHOR}")
_TELLING_LENGTH = 64
_THOUGHT_TAGS = re.compile(r"</think>|<\|channel>|<channel\|>")
_SHIELD = "\udbfb"  # inside such a tag, it keeps a template from dropping the thought


class Rendered(NamedTuple):
    sides: list[str]
    """Prompt, header and answer for each exchange, and then the trailer."""
    exchanges: list[Exchange]
    notes: set[str]


class ModelRenderer:
    def __init__(self, template: VendorTemplate, framing: Framing, options: DataOptions) -> None:
        self._template = template
        self._framing = framing
        self._options = options
        self._ends = token_pattern(framing.ends)
        self._header = lru_cache(maxsize=64)(self._render_header)

    def render(self, conversation: Conversation) -> Rendered:
        template = self._template
        of_row = conversation.template_kwargs or {}
        variables = template.variables(thinks=conversation.thinks, of_row=of_row)
        notes = unused_variables(name for name in of_row if name not in variables or name not in template.source)
        conversation = conversation._replace(template_kwargs=variables)
        messages = [self._prepared(message, variables, notes) for message in conversation.messages]
        system = conversation.system or self._options.default_system or ""
        if not template.takes_calls and any(message.calls for message in messages):
            raise UnusableRow(_NO_CALLS)
        if system and template.drops_system:
            messages = with_users_joined([Message("user", system), *messages], "\n\n")
            system = ""
        text = self._in_any_order(messages, system, conversation, notes)
        sides = [side.replace(_SHIELD, "") for side in text.sides]
        return text._replace(sides=_with_media(sides, conversation.markups) if conversation.markups else sides)

    def _in_any_order(self, messages: list[Message], system: str, whole: Conversation, notes: set[str]) -> Rendered:
        """As they are if the template takes that, or else with as few changes as it needs."""
        try:
            return self._cut(messages, system, whole, {*notes})
        except UnusableRow:
            plain = in_plain_order(messages, notes, takes_several_calls=self._template.takes_several_calls)
            if plain == messages:
                raise
        with suppress(UnusableRow):
            return self._cut([one for one in plain if one is not FILLER], system, whole, {*notes})
        return self._cut(plain, system, whole, notes)

    def _prepared(self, message: Message, variables: Mapping[str, Any], notes: set[str]) -> Message:
        """Return the message with its thought where the template looks for one."""
        template, thought, text = self._template, message.thought, message.text
        if message.role == "assistant":
            inline, answer = thoughts.split_thought(text)
            if answer == text and template.markers == CHANNELS:  # such a template rejects its markup in a text
                inline, answer = thoughts.split_thought(text, CHANNELS)
            if variables.get("enable_thinking") is False and (thought or "think" in template.source):
                notes |= {thoughts.REMOVED} if thought or inline else set()
                thought, text = "", answer
            elif template.thought_key:
                thought, text = "\n".join(filter(None, (thought, inline))), answer
            elif thought or (inline and template.markers != THINK):
                thought, text = "", "\n".join(filter(None, (thought, inline))).join(template.markers) + answer
            if message.calls and template.frames_text and not template.takes_text_beside_calls and template.thought_key:
                thought, text = "\n\n".join(filter(None, (thought, text))), ""  # as such templates do themselves
            if message.is_trained or self._options.preserve_thinking or template.thought_key:
                text = _THOUGHT_TAGS.sub(lambda tag: f"<{_SHIELD}{tag[0][1:]}", text)
        return message._replace(thought=thought, text=text)

    def _cut(self, messages: list[Message], system: str, conversation: Conversation, notes: set[str]) -> Rendered:
        """An answer that follows no prompt gets an empty one while the template runs."""
        real, numbers = list(exchanges(messages)), iter(range(2 * len(messages)))
        anchored = [[_anchored(one, next(numbers)) for one in prompts or [Message("user", "")]] for prompts, _ in real]
        shown = [
            one for prompts, (_, answer) in zip(anchored, real, strict=True) for one in (*prompts, self._shown(answer))
        ]
        opening = [Message("system", system)] * bool(system)
        tools = conversation.tools or None
        render = partial(self._template.render, tools=tools, variables=conversation.template_kwargs)
        variables = json.dumps(conversation.template_kwargs, default=str)  # as text, it can be a key of the cache
        # Some templates write a history otherwise once its answer follows. A lone answer gets the prompt of inference.
        is_lone = len(real) > 1 and not any(answer.is_trained for _, answer in real[:-1])
        source, *rest = _ANCHORS.split(render(opening + shown[: len(shown) - is_lone], prompts=is_lone))
        is_system_replaced = any(one.role == "system" for one in messages) and system.strip() not in source
        if is_system_replaced or rest[::2] != [str(number) for number in range(sum(map(len, anchored)))]:
            raise UnusableRow("the model's chat template leaves out, moves or repeats one of its prompts")

        def as_last(number: int) -> str:
            """The stretch of an answer that ends a conversation, with just enough before it for the template."""
            prompts = [one._replace(replies_to=None) for one in anchored[number]]
            earlier = real[number - 1].answer
            is_padded = earlier.calls and self._template.takes_several_calls  # replies may answer earlier calls too
            replies = sum(one.role == "tool" for one in prompts) if is_padded else 0
            before = [USER, _called(earlier, replies)] if number and prompts[0].role != "user" else []
            return _ANCHORS.split(render([*opening, *before, *prompts, self._shown(real[number].answer)]))[-1]

        sides, kept, stretches = list[str](), list[Exchange](), iter(rest[1::2])
        for number, (prompts, answer) in enumerate(real):
            *earlier, stretch = (next(stretches) for _ in anchored[number])
            last = anchored[number][-1]
            header = self._header(last.role, last.text.rpartition(ANCHOR)[2], variables)
            if is_lone and number + 1 == len(real):
                header, stretch = stretch, as_last(number)
            if answer.is_trained or (self._options.preserve_thinking and answer is not FILLER):
                stretch = self._completed(stretch, header, answer, partial(as_last, number))
            header, target, after = self._split(stretch, header, answer, notes)
            source += "".join(earlier)
            if not prompts:
                source, header = self._without_empty_prompt(source, header)
            if answer is FILLER or not target:
                source += header + after
            else:
                sides += [source, header, target]
                kept.append(real[number])
                source = after
        if tools and not self._template.writes_tools:
            notes.add("have a list of tools, which the model's chat template does not write")
        return Rendered([*sides, source], kept, notes)

    def _completed(self, stretch: str, header: str, answer: Message, as_last: Callable[[], str]) -> str:
        """With the answer in full. Templates write a last answer so, and some only their first call."""
        start = shared_length(header, stretch)
        stop = self._end_of(stretch, start)
        if not stop or (header.strip() and not start) or answer.thought.strip() not in stretch:
            final = as_last()
            end = self._end_of(final, shared_length(header, final))
            body = final[: end.start()] if end else final
            ending = self._framing.call_end if answer.calls else self._framing.end
            stretch = body + (stretch[stop.start() :] if stop else ending + _after(body, stretch))
        return self._restored(stretch, header, answer)

    def _split(self, stretch: str, header: str, answer: Message, notes: set[str]) -> tuple[str, str, str]:
        """Into the header, the answer, and what follows. An answer without an end token counts as what follows."""
        start = shared_length(header, stretch)
        stop = end.end() if (end := self._end_of(stretch, start)) else start
        if answer.is_trained and not end:
            raise UnusableRow("the model's chat template puts no end token after an answer")
        names = [call.name for call in answer.calls]
        if any(stretch.count(name, start) < names.count(name) for name in names):
            raise UnusableRow(_NO_CALLS)
        inline, text = thoughts.split_thought(answer.text)
        if any(thought.strip() not in stretch for thought in (answer.thought, inline)):
            notes.add(thoughts.LEFT_OUT)
        if text.strip() not in stretch:
            notes.add("have text in an answer that the model's chat template changes or leaves out")
        return stretch[:start], stretch[start:stop], stretch[stop:]

    def _restored(self, stretch: str, header: str, answer: Message) -> str:
        """With the thought and the text that the template cannot write, and without an empty thought before them."""
        opening, closing = self._template.markers
        at = shared_length(
            header.rstrip().removesuffix("<think>") if header.rstrip().endswith("<think>") else header, stretch
        )
        lost = opening + answer.thought + closing if answer.thought.strip() not in stretch else ""
        empty = EMPTY_THOUGHT.match(stretch, at)
        text = answer.text if self._shown(answer).text != answer.text else ""
        if empty and (lost or answer.text.lstrip().startswith("<think>")):
            stretch = stretch[:at] + stretch[empty.end() :]
        stretch = stretch[:at] + lost + stretch[at:]
        if text and (found := stretch.find(closing.strip(), at)) >= 0 and (answer.thought or empty):
            at = found + len(closing.strip())
        return stretch[:at] + (text and text + (answer.separator or "")) + stretch[at:]

    def _shown(self, answer: Message) -> Message:
        return answer._replace(text="") if answer.calls and not self._template.takes_text_beside_calls else answer

    def _end_of(self, stretch: str, start: int) -> re.Match[str] | None:
        return max(self._ends.finditer(stretch, start), key=re.Match.start, default=None)

    def _render_header(self, role: Any, trailing: str, variables: str) -> str:
        before = [USER, _called(ANSWER, 1) if role == "tool" else ANSWER] if role != "user" else []
        prompt = self._template.render(
            [*before, Message(role, f"Hello.{ANCHOR}{trailing}")], prompts=True, variables=json.loads(variables)
        )
        return prompt.rpartition(ANCHOR)[2]

    def _without_empty_prompt(self, source: str, header: str) -> tuple[str, str]:
        """It stays where the template has put the system text inside it."""
        opening = self._framing.user_opening
        for one in (opening, opening.removeprefix(self._framing.end)):  # that token may have ended the answer before
            if source.endswith(one):
                return source.removesuffix(one), header.removeprefix(self._framing.user_closing)
        return source, header


_NO_CALLS = "the model's chat template does not write tool calls; set `template` to one that does"


def _after(answer: str, stretch: str) -> str:
    """What follows the answer in a stretch that may open it in another way."""
    endings = (answer[-length:] for length in range(_TELLING_LENGTH, 0, -1))
    return next((stretch.rpartition(ending)[2] for ending in endings if ending in stretch), "")


def _anchored(prompt: Message, number: int) -> Message:
    # Before trailing space, which templates may trim, and the tag by which Qwen's know a tool's reply.
    text = prompt.text.rstrip().removesuffix("</tool_response>")
    return prompt._replace(text=f"{text}{ANCHOR}{number}{ANCHOR}{prompt.text[len(text) :]}")


def _called(answer: Message, least: int = 0) -> Message:
    """A short answer with the same calls, and more if they are too few."""
    calls = answer.calls + (ToolCall("probe", {}),) * (least - len(answer.calls))
    return Message("assistant", "", calls=calls) if calls else ANSWER


def _with_media(sides: list[str], markups: Sequence[Markup]) -> list[str]:
    tokens, pending = token_pattern({markup.token for markup in markups}), iter(markups)
    if [token for side in sides for token in tokens.findall(side)] != [markup.token for markup in markups]:
        raise UnusableRow("the model's chat template does not write each image and video once, in its place")
    return [tokens.sub(lambda _: next(pending).expanded, side) for side in sides]
