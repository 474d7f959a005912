"""Encoding conversations with a template from the table."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import cache
from itertools import groupby
from typing import NamedTuple

from transformers import PreTrainedTokenizerFast

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.conversations import thoughts
from llamafactory_sp.data.conversations.conversation import (
    MARKS,
    Conversation,
    Exchange,
    Markup,
    Message,
    UnusableRow,
    exchanges,
)
from llamafactory_sp.data.templates.interface import Dialogue, Syntax, Turn, tags_round_reply, unused_variables
from llamafactory_sp.data.templates.role_order import one_call_each
from llamafactory_sp.data.templates.table import Template
from llamafactory_sp.data.templates.text_encoder import Ids, TextEncoder, joined
from llamafactory_sp.data.templates.tools import ToolWriter, macros_of, tool_writer
from llamafactory_sp.errors import UserError

_ANY_MARK = re.compile("|".join(MARKS.values()))

Pieces = list[str]


class _Thinking(NamedTuple):
    """The options that a row's `chat_template_kwargs` may change."""

    enable_thinking: bool | None
    preserve_thinking: bool


class _Rendered(NamedTuple):
    sides: list[tuple[str, ...]]
    """The pieces of each exchange's source, and then those of its target."""
    exchanges: list[Exchange]
    notes: set[str]


class DeclaredFormat:
    """A chat format that is built from the frames of a named template, and tokenised in pieces as in LLaMA-Factory."""

    def __init__(
        self,
        template: Template,
        options: DataOptions,
        tokenizer: PreTrainedTokenizerFast,
        encoder: TextEncoder,
        *,
        takes_pairs: bool,
    ) -> None:
        if options.train_on_prompt and template.defers_eos:
            raise UserError(
                f"template={options.template} ends answers in place of a prompt's token. Remove train_on_prompt."
            )
        if options.tool_format:  # LLaMA-Factory then ends a call with EOS alone, whatever ends other answers
            call = "{text}" if template.defers_eos else "{text}{eos}"
            template = replace(template, tool_format=options.tool_format, call=call)
        if options.default_system is not None:
            template = replace(template, default_system=options.default_system)
        self.template = template
        self.options = options
        self._encoder = encoder
        self._takes_pairs = takes_pairs
        self.hides_history = options.mask_history or options.split_turns or takes_pairs
        self.empty_thought = template.empty_thought or "".join(template.thought)
        self.forgets_thoughts_at: tuple[str, ...] = ()
        if template.thinks and not options.preserve_thinking:
            self.forgets_thoughts_at = template.forgets_thoughts_at
        self._thinking = _Thinking(options.enable_thinking, options.preserve_thinking)
        self._dates_tools = "strftime_now" in macros_of(template.tool_format)
        self._tokens = {"{bos}": tokenizer.bos_token or "", "{eos}": tokenizer.eos_token, "{|}": ""}
        self._deferred_eos = tokenizer.eos_token_id if template.defers_eos else None
        self._split = cache(self._split_frame)
        self._prefix_length = sum(map(len, encoder.encode(self._split(template.prefix)).values()))
        self.syntax = Syntax() if template.takes_rendered_text else self._find_syntax()

        ends = [self.spelled(frame).partition("{text}")[2] for frame in (template.assistant, template.call or "")]
        stops = [token for end in ends for token in encoder.special.findall(end)]
        if template.defers_eos:
            stops += [tokenizer.eos_token, *template.special_tokens]
        self.stop_tokens = list(dict.fromkeys(stops or [tokenizer.eos_token]))

    def _find_syntax(self) -> Syntax:
        template = self.template
        plain = self.spelled(template.prefix + template.system + template.user + template.header + template.assistant)
        frames = [self.spelled(frame or "") for frame in (template.call, template.observation, template.reply_header)]
        markup = [plain, *frames, template.between_replies, macros_of(template.tool_format), *template.special_tokens]
        before, _, after = (template.observation or "").partition("{text}")
        return Syntax([*markup, *template.thought], template.thought, tags_round_reply(before, after, plain))

    def prints_date(self, conversation: Conversation) -> bool:
        return self._dates_tools and bool(conversation.tools)

    def spelled(self, frame: str) -> str:
        """Return the frame with the tokenizer's own BOS and EOS written out."""
        return "".join(self._split(frame))

    def encode(self, conversations: Sequence[Conversation], day: date) -> list[Dialogue | UnusableRow]:
        writer = tool_writer(self.template.tool_format, day)
        unique: dict[tuple[str, ...], tuple[str, ...]] = {}  # conversations with one history hold one copy of it
        outcomes: list[_Rendered | UnusableRow] = []
        for conversation in conversations:
            try:
                sides, turns, notes = self._render(conversation, writer)
            except UnusableRow as problem:
                outcomes.append(problem)
            else:
                shared_sides = [unique.setdefault(side, side) for side in map(tuple, sides)]
                outcomes.append(_Rendered(shared_sides, turns, notes))

        ids_of_piece = self._encoder.encode(piece for side in unique for piece in side)
        ids_of_side = {side: joined([ids_of_piece[piece] for piece in side]) for side in unique}
        return [
            self._dialogue(outcome, ids_of_side) if isinstance(outcome, _Rendered) else outcome for outcome in outcomes
        ]

    def _dialogue(self, rendered: _Rendered, ids_of_side: Mapping[tuple[str, ...], Ids]) -> Dialogue:
        turns = []
        for number, (prompts, answer) in enumerate(rendered.exchanges):
            turn = Turn(
                source=ids_of_side[rendered.sides[2 * number]],
                target=ids_of_side[rendered.sides[2 * number + 1]],
                is_trained=answer.is_trained,
                may_train_source=all(prompt.is_trained for prompt in prompts),
                is_masked_history=answer.is_masked_history,
            )
            turns.append(turn)
        return Dialogue(turns, deferred_eos=self._deferred_eos, notes=rendered.notes, prefix_length=self._prefix_length)

    def _render(self, conversation: Conversation, writer: ToolWriter) -> tuple[list[Pieces], list[Exchange], set[str]]:
        """Return a source and a target for each exchange, those exchanges, and notes for the report."""
        notes: set[str] = set()
        messages = []
        system = conversation.system or self.template.default_system
        if system or conversation.tools is not None:
            messages.append(Message("system", system + writer.tools(conversation)))
        if writer.takes_several_calls:
            messages += conversation.messages
        else:
            messages += one_call_each(conversation.messages, notes)

        thinking = self._thinking
        variables = conversation.template_kwargs
        if variables:
            thinking = thinking._replace(**{name: variables[name] for name in thinking._fields if name in variables})
            notes |= unused_variables(variables.keys() - thinking._fields)

        turns = list(exchanges(messages))
        first_recent = self._first_recent(turns) if self.options.split_turns else len(turns)
        sides: list[Pieces] = []
        for number, (prompts, answer) in enumerate(turns):
            source = self._source(prompts)
            target = self._target(answer, source, writer, thinking, number >= first_recent, notes)
            sides += [source, target]
        sides[0] = self._split(self.template.prefix) + sides[0]
        if conversation.markups:
            sides = _with_media(sides, conversation.markups)
        return sides, turns, notes

    def _first_recent(self, turns: list[Exchange]) -> int:
        """Return the first exchange whose thought is still in the prompt of the last one, at inference."""
        for number in reversed(range(len(turns))):
            if any(prompt.role in self.template.forgets_thoughts_at for prompt in turns[number].prompts):
                return number
        return 0

    def _source(self, prompts: list[Message]) -> Pieces:
        """Return the pieces of the messages before an answer, and of that answer's header."""
        template = self.template
        framed: list[tuple[str, str]] = []  # each frame with its text
        system = ""  # on its way into the next user turn
        for role, run in groupby(prompts, key=lambda message: message.role):
            separator = template.between_replies if role == "tool" else "\n"
            text = separator.join(message.text for message in run)
            if role == "system" and template.system_in_user:
                system = template.system.replace("{text}", text)
                continue
            if role == "tool":
                if system:
                    framed.append((template.user, system))
                framed.append((template.observation or template.user, text))
            elif role == "user":
                framed.append((template.user, system + text))
            else:
                framed.append((template.system, text))
            system = ""
        if system:
            framed.append((template.user, system))

        header = template.header
        if template.reply_header and prompts and prompts[-1].role == "tool":
            header = template.reply_header
        # The header is tokenised together with the end of the last frame.
        last_frame, last_text = framed.pop() if framed else ("", "")
        framed.append((last_frame + header, last_text))
        return [piece for frame, text in framed for piece in self._framed(frame, text)]

    def _target(
        self, answer: Message, source: Pieces, writer: ToolWriter, thinking: _Thinking, is_recent: bool, notes: set[str]
    ) -> Pieces:
        """Return the pieces of an answer. An empty thought that is not labelled is added to `source`.

        An answer `is_recent` if its thought is still in the prompt of the last answer, at inference.
        """
        template = self.template
        if not self.hides_history or answer.is_trained:
            keeps_thought = thinking.enable_thinking is not False
            needs_thought = True
        elif self._takes_pairs:
            keeps_thought = thinking.preserve_thinking
            needs_thought = is_recent and template.keeps_empty_thoughts
        else:
            keeps_thought = thinking.enable_thinking is not False and (thinking.preserve_thinking or is_recent)
            needs_thought = thinking.preserve_thinking or (is_recent and template.keeps_empty_thoughts)

        text = self._answer_text(answer, writer, thinking, notes, keeps_thought=keeps_thought)
        frame = template.call if answer.calls and template.call else template.assistant
        target = self._framed(frame, text)

        opening, closing = template.thought
        if template.thinks and needs_thought and opening.strip() not in text and closing.strip() not in text:
            if thinking.enable_thinking:
                target.insert(0, self.empty_thought)
            else:
                source.append(self.empty_thought)
        return target

    def _answer_text(
        self, answer: Message, writer: ToolWriter, thinking: _Thinking, notes: set[str], *, keeps_thought: bool
    ) -> str:
        """Return what stands inside an answer's frame: its thought, its text and its calls."""
        template = self.template
        opening, closing = template.thought
        is_thinking_off = thinking.enable_thinking is False
        text = answer.text
        separator = answer.separator or ""
        if answer.separator is None and closing in text:  # bare JSON follows the thought at once
            text = text[: text.index(closing) + len(closing)]

        if answer.thought and (keeps_thought or not (template.thinks or is_thinking_off)):
            if not text:
                separator = ""
            text = opening + answer.thought + closing + text
        elif not keeps_thought and (template.thinks or answer.thought):
            bare = thoughts.without_thoughts(text, template.thought) if template.thinks else text
            if answer.thought or bare != text.lstrip("\n"):
                notes.add(thoughts.REMOVED if is_thinking_off else thoughts.LEFT_OUT)
            text = bare

        if not answer.calls:
            return text
        if text:
            text += separator
        return text + writer.calls(answer.calls)

    def _framed(self, frame: str, text: str) -> Pieces:
        return [piece.replace("{text}", text) for piece in self._split(frame)]

    def _split_frame(self, frame: str) -> Pieces:
        """Split a frame into the pieces that are tokenised apart."""
        parts = re.split(r"(\{(?:bos|eos|\|)\})", frame)
        pieces = [self._tokens.get(part, part) for part in parts]
        return [piece for piece in pieces if piece]


def _with_media(sides: list[Pieces], markups: Sequence[Markup]) -> list[Pieces]:
    """Replace the marks of images and videos with their markups, in order."""
    pending = iter(markups)
    sides = [[_ANY_MARK.sub(lambda _: next(pending).framed, piece) for piece in side] for side in sides]
    if next(pending, None):
        raise UnusableRow("one of its images or videos stands in a thought that is left out")
    return sides
