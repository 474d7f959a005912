"""Encoding conversations with a template from the table."""

import re
from collections.abc import Sequence

from transformers import PreTrainedTokenizerFast

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.conversation import MARKS, Conversation, Exchange, UnusableRow
from llamafactory_sp.data.templates.interface import Dialogue, Turn
from llamafactory_sp.data.templates.table import EOS, Frame, Template
from llamafactory_sp.data.templates.text_encoder import TextEncoder
from llamafactory_sp.data.templates.thoughts import EMPTY_THOUGHT, without_thoughts
from llamafactory_sp.data.templates.tools import write_calls, write_tools

_ANY_MARK = re.compile("|".join(MARKS.values()))

Pieces = list[str]


class DeclaredFormat:
    def __init__(
        self, template: Template, options: DataOptions, tokenizer: PreTrainedTokenizerFast, encoder: TextEncoder
    ) -> None:
        self._encoder, self._eos = encoder, tokenizer.eos_token
        self.template = template
        self.stop_tokens = template.special_tokens[:1] or (self._eos,)
        self.prefix = tokenizer.bos_token if template.starts_with_bos and tokenizer.bos_token else ""
        self.default_system = template.default_system if options.default_system is None else options.default_system
        self.tool_style = options.tool_format or template.tool_style
        # With an explicit tool_format, LLaMA-Factory ends a call with EOS alone, whatever ends other answers.
        self.call_frame = Frame(then=(EOS,)) if options.tool_format else template.assistant
        self.enable_thinking = options.enable_thinking
        self.thinks_in_history = not options.mask_history or options.preserve_thinking

    def encode(self, conversations: Sequence[Conversation]) -> list[Dialogue | UnusableRow]:
        rendered: list[list[Pieces] | UnusableRow] = []
        for conversation in conversations:
            try:
                rendered.append(self.render(conversation))
            except UnusableRow as problem:
                rendered.append(problem)
        ids = self._encoder.encode(
            piece for sides in rendered if isinstance(sides, list) for side in sides for piece in side
        )

        def join(pieces: Pieces) -> list[int]:
            return ids[pieces[0]] if len(pieces) == 1 else [token for piece in pieces for token in ids[piece]]

        return [
            Dialogue([Turn(join(source), join(target)) for source, target in zip(sides[::2], sides[1::2], strict=True)])
            if isinstance(sides, list)
            else sides
            for sides in rendered
        ]

    def render(self, conversation: Conversation) -> list[Pieces]:
        """Source, target, source, target and so on."""
        sides = []
        for number, exchange in enumerate(conversation.exchanges, 1):
            sides += self._exchange(exchange, is_last=number == len(conversation.exchanges))
        system = conversation.system or self.default_system
        if system or conversation.tools is not None:
            tools = write_tools(self.tool_style, conversation.tools or ())
            sides[0] = self._framed(self.template.system, system + tools) + sides[0]
        if self.prefix:
            sides[0].insert(0, self.prefix)
        if conversation.markups:
            markups = iter(conversation.markups)
            sides = [[_ANY_MARK.sub(lambda _: next(markups).framed, piece) for piece in side] for side in sides]
        return sides

    def _exchange(self, exchange: Exchange, is_last: bool) -> list[Pieces]:
        template, answer = self.template, exchange.answer
        frame = (template.observation if exchange.is_observation else None) or template.user
        source = self._framed(frame, template.between_replies.join(exchange.prompts))
        text = answer.text + (answer.separator + write_calls(self.tool_style, answer.calls) if answer.calls else "")
        has_thought_block = template.thinks and (is_last or self.thinks_in_history)
        if template.thinks and not (has_thought_block and self.enable_thinking):
            text = without_thoughts(text)
        target = self._framed(self.call_frame if answer.calls else template.assistant, text)
        if has_thought_block and "<think>" not in text and "</think>" not in text:
            if self.enable_thinking:
                target.insert(0, EMPTY_THOUGHT)
            else:
                source.append(EMPTY_THOUGHT)
        return [source, target]

    def _framed(self, frame: Frame, text: str) -> Pieces:
        return [frame.before + self._encoder.protect(text) + frame.after, *self.resolve(frame.then)]

    def resolve(self, pieces: Sequence[str]) -> Pieces:
        return [self._eos if piece == EOS else piece for piece in pieces]
