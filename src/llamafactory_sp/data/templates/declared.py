"""Encoding conversations with a template from the table."""

import re
from collections.abc import Sequence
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
    Message,
    UnusableRow,
    exchanges,
)
from llamafactory_sp.data.templates.interface import Dialogue, Syntax, Turn, tags_round_reply, unused_variables
from llamafactory_sp.data.templates.role_order import one_call_each
from llamafactory_sp.data.templates.table import Template
from llamafactory_sp.data.templates.text_encoder import TextEncoder, joined
from llamafactory_sp.data.templates.tools import ToolWriter, macros_of, tool_writer
from llamafactory_sp.errors import UserError

_ANY_MARK = re.compile("|".join(MARKS.values()))

Pieces = list[str]


class _Thinking(NamedTuple):
    """The options that a row's `chat_template_kwargs` may change."""

    enable_thinking: bool | None
    preserve_thinking: bool


class DeclaredFormat:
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
        self.forgets_thoughts_at = (
            template.forgets_thoughts_at if template.thinks and not options.preserve_thinking else ()
        )
        self._thinking = _Thinking(options.enable_thinking, options.preserve_thinking)
        self._dates_tools = "strftime_now" in macros_of(template.tool_format)
        self._tokens = {"{bos}": tokenizer.bos_token or "", "{eos}": tokenizer.eos_token, "{|}": ""}
        self._deferred_eos = tokenizer.eos_token_id if template.defers_eos else None
        self._split = cache(self._split_frame)
        self._prefix_length = sum(map(len, encoder.encode(self._split(template.prefix)).values()))
        self.syntax = Syntax() if template.takes_rendered_text else self._find_syntax()

        ends = [self.spelled(frame).partition("{text}")[2] for frame in (template.assistant, template.call or "")]
        stops = [token for end in ends for token in encoder.special.findall(end)]
        stops += [tokenizer.eos_token, *template.special_tokens] if template.defers_eos else []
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
        return "".join(self._split(frame))

    def encode(self, conversations: Sequence[Conversation], day: date) -> list[Dialogue | UnusableRow]:
        writer = tool_writer(self.template.tool_format, day)
        unique: dict[tuple[str, ...], tuple[str, ...]] = {}  # conversations with one history hold one copy of it
        rendered: list[tuple[list[tuple[str, ...]], list[Exchange], set[str]] | UnusableRow] = []
        for conversation in conversations:
            try:
                sides, turns, notes = self._render(conversation, writer)
                rendered.append(([unique.setdefault(side, side) for side in map(tuple, sides)], turns, notes))
            except UnusableRow as problem:
                rendered.append(problem)
        ids = self._encoder.encode(piece for side in unique for piece in side)
        ids_of_side = {side: joined([ids[piece] for piece in side]) for side in unique}

        def dialogue(sides: list[tuple[str, ...]], written: list[Exchange], notes: set[str]) -> Dialogue:
            parts = map(ids_of_side.__getitem__, sides)
            turns = [
                Turn(
                    next(parts),
                    next(parts),
                    answer.is_trained,
                    all(prompt.is_trained for prompt in prompts),
                    is_masked_history=answer.is_masked_history,
                )
                for prompts, answer in written
            ]
            return Dialogue(turns, deferred_eos=self._deferred_eos, notes=notes, prefix_length=self._prefix_length)

        return [dialogue(*one) if isinstance(one, tuple) else one for one in rendered]

    def _render(self, conversation: Conversation, writer: ToolWriter) -> tuple[list[Pieces], list[Exchange], set[str]]:
        """Return a source and a target for each exchange, those exchanges, and notes for the report."""
        sides, notes = list[Pieces](), set[str]()
        system, opening = conversation.system or self.template.default_system, []
        if system or conversation.tools is not None:
            opening = [Message("system", system + writer.tools(conversation))]
        thinking = self._thinking
        if variables := conversation.template_kwargs:
            thinking = thinking._replace(**{name: variables[name] for name in thinking._fields if name in variables})
            notes |= unused_variables(variables.keys() - thinking._fields)
        messages = conversation.messages if writer.takes_several_calls else one_call_each(conversation.messages, notes)
        turns = list(exchanges([*opening, *messages]))
        first_recent = self._first_recent(turns) if self.options.split_turns else len(turns)
        for number, (prompts, answer) in enumerate(turns):
            source = self._source(prompts)
            sides += [source, self._target(answer, source, writer, thinking, number >= first_recent, notes)]
        sides[0][:0] = self._split(self.template.prefix)
        if conversation.markups:
            markups = iter(conversation.markups)
            sides = [[_ANY_MARK.sub(lambda _: next(markups).framed, piece) for piece in side] for side in sides]
            if next(markups, None):
                raise UnusableRow("one of its images or videos stands in a thought that is left out")
        return sides, turns, notes

    def _first_recent(self, turns: list[Exchange]) -> int:
        """Return the first exchange whose thought is still in the prompt of the last one, at inference."""
        for number in reversed(range(len(turns))):
            if any(prompt.role in self.template.forgets_thoughts_at for prompt in turns[number].prompts):
                return number
        return 0

    def _source(self, prompts: list[Message]) -> Pieces:
        template, framed = self.template, list[tuple[str, str]]()
        system = ""  # on its way into the next user turn
        for role, run in groupby(prompts, key=lambda message: message.role):
            text = (template.between_replies if role == "tool" else "\n").join(one.text for one in run)
            if role == "system" and template.system_in_user:
                system = template.system.replace("{text}", text)
            elif role == "tool":
                framed += [*[(template.user, system)] * bool(system), (template.observation or template.user, text)]
                system = ""
            else:
                framed.append((template.user if role == "user" else template.system, system + text))
                system = ""
        *earlier, (frame, text) = [*framed, *[(template.user, system)] * bool(system)] or [("", "")]
        follows_reply = bool(prompts) and prompts[-1].role == "tool"
        header = (template.reply_header if follows_reply else None) or template.header
        return [piece for one in (*earlier, (frame + header, text)) for piece in self._framed(*one)]

    def _target(
        self, answer: Message, source: Pieces, writer: ToolWriter, thinking: _Thinking, is_recent: bool, notes: set[str]
    ) -> Pieces:
        """Return the pieces of an answer. An empty thought that is not labelled is added to `source`."""
        template = self.template
        enabled, preserves = thinking
        opening, closing = template.thought
        is_history = self.hides_history and not answer.is_trained
        if is_history and self._takes_pairs:
            keeps = preserves
        else:
            keeps = enabled is not False and (preserves or is_recent or not is_history)

        text, separator = answer.text, answer.separator or ""
        if answer.separator is None and closing in text:
            text = text[: text.index(closing) + len(closing)]
        if answer.thought and (keeps or not (template.thinks or enabled is False)):
            text, separator = opening + answer.thought + closing + text, separator if text else ""
        elif not keeps and (template.thinks or answer.thought):
            bare = thoughts.without_thoughts(text, template.thought) if template.thinks else text
            if answer.thought or bare != text.lstrip("\n"):
                notes.add(thoughts.REMOVED if enabled is False else thoughts.LEFT_OUT)
            text = bare
        text += (separator if text else "") + writer.calls(answer.calls) if answer.calls else ""
        frame = (template.call if answer.calls else None) or template.assistant
        target = self._framed(frame, text)

        has_block = (
            not is_history or (preserves and not self._takes_pairs) or (is_recent and template.keeps_empty_thoughts)
        )
        if template.thinks and has_block and opening.strip() not in text and closing.strip() not in text:
            if enabled:
                target.insert(0, self.empty_thought)
            else:
                source.append(self.empty_thought)
        return target

    def _framed(self, frame: str, text: str) -> Pieces:
        return [piece.replace("{text}", text) for piece in self._split(frame)]

    def _split_frame(self, frame: str) -> Pieces:
        pieces = (self._tokens.get(part, part) for part in re.split(r"(\{(?:bos|eos|\|)\})", frame))
        return list(filter(None, pieces))
