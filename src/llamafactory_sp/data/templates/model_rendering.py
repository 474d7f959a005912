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
from itertools import count, islice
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
from llamafactory_sp.data.templates.framing import Framing
from llamafactory_sp.data.templates.interface import unused_variables
from llamafactory_sp.data.templates.role_order import FILLER, in_plain_order
from llamafactory_sp.data.templates.text_encoder import token_pattern
from llamafactory_sp.data.templates.vendor import (
    ANCHOR,
    ANSWER,
    CHANNELS,
    EMPTY_THOUGHT,
    USER,
    VendorTemplate,
    shared_length,
)

_ANCHORS = re.compile(f"{ANCHOR}(\\d+){ANCHOR}")
_NO_CALLS = "the model's chat template does not write tool calls; set `template` to one that does"
_LOST_PROMPT = "the model's chat template leaves out, moves or repeats one of its prompts"
_MAX_ENDING_LENGTH = 64
_THOUGHT_TAGS = re.compile(r"</think>|<\|channel>|<channel\|>")
_SHIELD = "\udbfb"  # inside such a tag, it keeps a template from dropping the thought


class Rendered(NamedTuple):
    sides: list[str]
    """The prompt, the header and the answer of each exchange, and then the trailer."""
    exchanges: list[Exchange]
    notes: set[str]


class _Anchored(NamedTuple):
    """A conversation as the template gets it."""

    opening: list[Message]
    """The system message, if there is one."""
    exchanges: list[Exchange]
    """They are as the row has them, without anchors."""
    prompts: list[list[Message]]
    """The anchored prompts of each exchange. An answer that follows no prompt gets an empty one."""
    render: Callable[..., str]
    """It runs the template with the conversation's tools and variables."""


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
        rendered = self._in_any_order(messages, system, conversation, notes)
        sides = [side.replace(_SHIELD, "") for side in rendered.sides]
        if conversation.markups:
            sides = _with_media(sides, conversation.markups)
        return rendered._replace(sides=sides)

    def _in_any_order(self, messages: list[Message], system: str, whole: Conversation, notes: set[str]) -> Rendered:
        """Render the messages as they are if the template takes that, or else with as few changes as it needs."""
        try:
            return self._cut(messages, system, whole, {*notes})
        except UnusableRow:
            plain = in_plain_order(messages, notes, takes_several_calls=self._template.takes_several_calls)
            if plain == messages:
                raise
        with suppress(UnusableRow):
            return self._cut([message for message in plain if message is not FILLER], system, whole, {*notes})
        return self._cut(plain, system, whole, notes)

    def _prepared(self, message: Message, variables: Mapping[str, Any], notes: set[str]) -> Message:
        """Return the message with its thought where the template looks for one."""
        if message.role != "assistant":
            return message
        template = self._template
        inline, answer = thoughts.split_thought(message.text)
        if answer == message.text and template.markers == CHANNELS:  # such a template rejects its markup in a text
            inline, answer = thoughts.split_thought(message.text, CHANNELS)
        whole_thought = "\n".join(filter(None, (message.thought, inline)))

        thought = ""
        text = message.text
        if variables.get("enable_thinking") is False and (message.thought or "think" in template.source):
            if whole_thought:
                notes.add(thoughts.REMOVED)
            text = answer
        elif template.thought_key:
            thought = whole_thought
            text = answer
        elif message.thought or (inline and template.markers != THINK):
            opening, closing = template.markers
            text = opening + whole_thought + closing + answer

        if message.calls and template.frames_text and not template.takes_text_beside_calls and template.thought_key:
            # The text joins the thought, which is what such templates do themselves.
            thought = "\n\n".join(filter(None, (thought, text)))
            text = ""
        if message.is_trained or self._options.preserve_thinking or template.thought_key:
            text = _THOUGHT_TAGS.sub(lambda tag: f"<{_SHIELD}{tag[0][1:]}", text)
        return message._replace(thought=thought, text=text)

    def _cut(self, messages: list[Message], system: str, conversation: Conversation, notes: set[str]) -> Rendered:
        """Render the messages, and cut the text into the prompt, the header and the answer of each exchange."""
        turns = list(exchanges(messages))
        tools = conversation.tools or None
        anchored = _Anchored(
            opening=[Message("system", system)] if system else [],
            exchanges=turns,
            prompts=_anchored_prompts(turns),
            render=partial(self._template.render, tools=tools, variables=conversation.template_kwargs),
        )
        # Some templates write a history otherwise once its answer follows. A lone answer gets the prompt of inference.
        is_lone = len(turns) > 1 and not any(answer.is_trained for _, answer in turns[:-1])
        source, stretches = self._stretches(anchored, stops_at_last_prompt=is_lone)
        if any(message.role == "system" for message in messages) and system.strip() not in source:
            raise UnusableRow(_LOST_PROMPT)  # a later system message has taken the place of the first

        variables = json.dumps(conversation.template_kwargs, default=str)  # as text, it can be a key of the cache
        sides: list[str] = []
        kept: list[Exchange] = []
        for number, (prompts, answer) in enumerate(turns):
            *between_prompts, stretch = stretches[number]
            last_prompt = anchored.prompts[number][-1]
            header = self._header(last_prompt.role, last_prompt.text.rpartition(ANCHOR)[2], variables)
            as_last = partial(self._stretch_as_last, anchored, number)
            if is_lone and number + 1 == len(turns):
                header = stretch
                stretch = as_last()
            if answer.is_trained or (self._options.preserve_thinking and answer is not FILLER):
                stretch = self._completed(stretch, header, answer, as_last)
            header, target, after = self._split(stretch, header, answer, notes)
            source += "".join(between_prompts)
            if not prompts:
                source, header = self._without_empty_prompt(source, header)
            if answer is FILLER or not target:
                source += header + after
            else:
                sides += [source, header, target]
                kept.append(turns[number])
                source = after
        if tools and not self._template.writes_tools:
            notes.add("have a list of tools, which the model's chat template does not write")
        return Rendered([*sides, source], kept, notes)

    def _stretches(self, anchored: _Anchored, *, stops_at_last_prompt: bool) -> tuple[str, list[list[str]]]:
        """Return the text before the first anchor, and for each exchange the stretches that follow its anchors."""
        messages = list(anchored.opening)
        for prompts, exchange in zip(anchored.prompts, anchored.exchanges, strict=True):
            messages += [*prompts, self._shown(exchange.answer)]
        if stops_at_last_prompt:
            messages.pop()
        text = anchored.render(messages, prompts=stops_at_last_prompt)

        start, *numbers_and_stretches = _ANCHORS.split(text)
        num_anchors = sum(map(len, anchored.prompts))
        if numbers_and_stretches[::2] != [str(number) for number in range(num_anchors)]:
            raise UnusableRow(_LOST_PROMPT)
        stretches = iter(numbers_and_stretches[1::2])
        return start, [list(islice(stretches, len(prompts))) for prompts in anchored.prompts]

    def _stretch_as_last(self, anchored: _Anchored, number: int) -> str:
        """Return the stretch of an answer as it would end a conversation, which has just enough before it."""
        prompts = [prompt._replace(replies_to=None) for prompt in anchored.prompts[number]]
        messages = list(anchored.opening)
        if number > 0 and prompts[0].role != "user":
            earlier = anchored.exchanges[number - 1].answer
            min_calls = 0
            if earlier.calls and self._template.takes_several_calls:  # replies may answer earlier calls too
                min_calls = [prompt.role for prompt in prompts].count("tool")
            messages += [USER, _called(earlier, min_calls)]
        messages += [*prompts, self._shown(anchored.exchanges[number].answer)]
        return _ANCHORS.split(anchored.render(messages))[-1]

    def _completed(self, stretch: str, header: str, answer: Message, as_last: Callable[[], str]) -> str:
        """Return the stretch with its answer in full. Templates write a last answer so, but may shorten others."""
        start = shared_length(header, stretch)
        end = self._end_of(stretch, start)
        lacks_header = bool(header.strip()) and start == 0
        if not end or lacks_header or answer.thought.strip() not in stretch:
            body = as_last()
            end_as_last = self._end_of(body, shared_length(header, body))
            if end_as_last:
                body = body[: end_as_last.start()]
            if end:
                stretch = body + stretch[end.start() :]
            else:
                end_token = self._framing.call_end if answer.calls else self._framing.end
                stretch = body + end_token + _after(body, stretch)
        return self._restored(stretch, header, answer)

    def _split(self, stretch: str, header: str, answer: Message, notes: set[str]) -> tuple[str, str, str]:
        """Split a stretch into the header, the answer, and what follows.

        An answer without an end token counts as what follows.
        """
        start = shared_length(header, stretch)
        end = self._end_of(stretch, start)
        stop = end.end() if end else start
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
        """Put back the thought and the text that the template cannot write, in place of an empty thought."""
        opening, closing = self._template.markers
        if header.rstrip().endswith("<think>"):
            header = header.rstrip().removesuffix("<think>")
        position = shared_length(header, stretch)

        lost_thought = ""
        if answer.thought.strip() not in stretch:
            lost_thought = opening + answer.thought + closing
        empty_thought = EMPTY_THOUGHT.match(stretch, position)
        if empty_thought and (lost_thought or answer.text.lstrip().startswith("<think>")):
            stretch = stretch[:position] + stretch[empty_thought.end() :]
        stretch = stretch[:position] + lost_thought + stretch[position:]

        if self._shown(answer).text == answer.text:
            return stretch
        closing_start = stretch.find(closing.strip(), position)
        if closing_start >= 0 and (answer.thought or empty_thought):
            position = closing_start + len(closing.strip())
        return stretch[:position] + answer.text + (answer.separator or "") + stretch[position:]

    def _shown(self, answer: Message) -> Message:
        """Return the answer as the template gets it: without its text, if that cannot stand beside its calls."""
        if answer.calls and not self._template.takes_text_beside_calls:
            return answer._replace(text="")
        return answer

    def _end_of(self, stretch: str, start: int) -> re.Match[str] | None:
        """Find the last end token from `start` on."""
        return max(self._ends.finditer(stretch, start), key=re.Match.start, default=None)

    def _render_header(self, role: Any, trailing: str, variables: str) -> str:
        """Return the generation prompt that follows a message in that role, whose text ends with `trailing`."""
        messages = []
        if role == "tool":
            messages = [USER, _called(ANSWER, 1)]
        elif role != "user":
            messages = [USER, ANSWER]
        messages.append(Message(role, f"Hello.{ANCHOR}{trailing}"))
        prompt = self._template.render(messages, prompts=True, variables=json.loads(variables))
        return prompt.rpartition(ANCHOR)[2]

    def _without_empty_prompt(self, source: str, header: str) -> tuple[str, str]:
        """Remove the frame of the empty user turn, unless the template has put the system text inside it."""
        framing = self._framing
        # The opening may start with an end token, which then has ended the answer before.
        for opening in (framing.user_opening, framing.user_opening.removeprefix(framing.end)):
            if source.endswith(opening):
                return source.removesuffix(opening), header.removeprefix(framing.user_closing)
        return source, header


def _after(answer: str, stretch: str) -> str:
    """Return what follows the answer in a stretch that may open it in another way."""
    for length in range(_MAX_ENDING_LENGTH, 0, -1):
        ending = answer[-length:]
        if ending in stretch:
            return stretch.rpartition(ending)[2]
    return ""


def _anchored_prompts(turns: list[Exchange]) -> list[list[Message]]:
    numbers = count()
    anchored = []
    for exchange in turns:
        prompts = exchange.prompts or [Message("user", "")]
        anchored.append([_anchored(prompt, next(numbers)) for prompt in prompts])
    return anchored


def _anchored(prompt: Message, number: int) -> Message:
    # The anchor precedes trailing space, which templates may trim, and the tag by which Qwen's know a tool's reply.
    text = prompt.text.rstrip().removesuffix("</tool_response>")
    return prompt._replace(text=f"{text}{ANCHOR}{number}{ANCHOR}{prompt.text[len(text) :]}")


def _called(answer: Message, min_calls: int = 0) -> Message:
    """Return a short answer with the same calls, and more if they are too few."""
    calls = answer.calls + (ToolCall("probe", {}),) * (min_calls - len(answer.calls))
    return Message("assistant", "", calls=calls) if calls else ANSWER


def _with_media(sides: list[str], markups: Sequence[Markup]) -> list[str]:
    """Expand each media token that the template has written into the markup of its image or video."""
    tokens = token_pattern({markup.token for markup in markups})
    pending = iter(markups)
    if [token for side in sides for token in tokens.findall(side)] != [markup.token for markup in markups]:
        raise UnusableRow("the model's chat template does not write each image and video once, in its place")
    return [tokens.sub(lambda _: next(pending).expanded, side) for side in sides]
