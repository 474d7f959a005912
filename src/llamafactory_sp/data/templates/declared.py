"""Encoding conversations with a template from the table."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from functools import cache
from itertools import groupby

from transformers import PreTrainedTokenizerFast

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.conversation import MARKS, Conversation, Message, UnusableRow, exchanges
from llamafactory_sp.data.templates import thoughts
from llamafactory_sp.data.templates.interface import Dialogue, Turn
from llamafactory_sp.data.templates.table import Template
from llamafactory_sp.data.templates.text_encoder import TextEncoder, joined
from llamafactory_sp.data.templates.tools import ToolWriter, macros_of, tool_writer
from llamafactory_sp.errors import UserError

_ANY_MARK = re.compile("|".join(MARKS.values()))

Pieces = list[str]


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
        self.template, self.options, self._encoder, self._takes_pairs = template, options, encoder, takes_pairs
        self.hides_history = options.mask_history or options.split_turns or takes_pairs
        self.empty_thought = template.empty_thought or "".join(template.thought)
        self.forgets_thoughts_at = ("user", "tool") if template.thinks and not options.preserve_thinking else ()
        self._dates_tools = "strftime_now" in macros_of(template.tool_format)
        self._tokens = {"{bos}": tokenizer.bos_token or "", "{eos}": tokenizer.eos_token, "{|}": ""}
        self._deferred_eos = tokenizer.eos_token_id if template.defers_eos else None
        self._split = cache(self._split_frame)
        ends = [self.spelled(frame).partition("{text}")[2] for frame in (template.assistant, template.call or "")]
        stops = [token for end in ends for token in encoder.special.findall(end)]
        stops += [tokenizer.eos_token, *template.special_tokens] if template.defers_eos else []
        self.stop_tokens = list(dict.fromkeys(stops or [tokenizer.eos_token]))

    def prints_date(self, conversation: Conversation) -> bool:
        return self._dates_tools and bool(conversation.tools)

    def spelled(self, frame: str) -> str:
        return "".join(self._split(frame))

    def encode(self, conversations: Sequence[Conversation], day: date) -> list[Dialogue | UnusableRow]:
        unique: dict[tuple[str, ...], tuple[str, ...]] = {}  # conversations with one history hold one copy of it
        rendered: list[tuple[list[tuple[str, ...]], set[str]] | UnusableRow] = []
        for conversation in conversations:
            try:
                sides, notes = self._render(conversation, tool_writer(self.template.tool_format, day))
                rendered.append(([unique.setdefault(side, side) for side in map(tuple, sides)], notes))
            except UnusableRow as problem:
                rendered.append(problem)
        ids = self._encoder.encode(piece for side in unique for piece in side)
        ids_of_side = {side: joined([ids[piece] for piece in side]) for side in unique}

        def dialogue(conversation: Conversation, sides: list[tuple[str, ...]], notes: set[str]) -> Dialogue:
            parts = map(ids_of_side.__getitem__, sides)
            turns = [
                Turn(next(parts), next(parts), answer.is_trained, all(prompt.is_trained for prompt in prompts))
                for prompts, answer in exchanges(conversation.messages)
            ]
            return Dialogue(turns, deferred_eos=self._deferred_eos, notes=notes)

        both = zip(conversations, rendered, strict=True)
        return [dialogue(conversation, *one) if isinstance(one, tuple) else one for conversation, one in both]

    def _render(self, conversation: Conversation, writer: ToolWriter) -> tuple[list[Pieces], set[str]]:
        """Source, target, source, target and so on, and notes for the report."""
        sides, notes = list[Pieces](), set[str]()
        system, opening = conversation.system or self.template.default_system, []
        if system or conversation.tools is not None:
            opening = [Message("system", system + writer.tools(conversation))]
        for prompts, answer in exchanges([*opening, *conversation.messages]):
            source = self._source(prompts)
            sides += [source, self._target(answer, source, writer, notes)]
        sides[0][:0] = self._split(self.template.prefix)
        if conversation.markups:
            markups = iter(conversation.markups)
            sides = [[_ANY_MARK.sub(lambda _: next(markups).framed, piece) for piece in side] for side in sides]
            if next(markups, None):
                raise UnusableRow("one of its images or videos stands in a thought that is left out")
        return sides, notes

    def _source(self, prompts: list[Message]) -> Pieces:
        template, framed = self.template, list[tuple[str, str]]()
        system = ""  # on its way into the next user turn
        for role, run in groupby(prompts, key=lambda message: message.role):
            text = self._encoder.protect(
                (template.between_replies if role == "tool" else "\n").join(one.text for one in run)
            )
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

    def _target(self, answer: Message, source: Pieces, writer: ToolWriter, notes: set[str]) -> Pieces:
        """An empty thought that is not labelled is added to `source`."""
        template, enabled, (opening, closing) = self.template, self.options.enable_thinking, self.template.thought
        is_history, preserves = self.hides_history and not answer.is_trained, self.options.preserve_thinking
        keeps = (
            preserves if is_history and self._takes_pairs else enabled is not False and (preserves or not is_history)
        )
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
        target = self._framed(frame, self._encoder.protect(text))
        has_block = template.thinks and (not is_history or (preserves and not self._takes_pairs))
        if has_block and opening.strip() not in text and closing.strip() not in text:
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
