"""Encoding conversations with the model's own chat template, which need not mark its assistant turns.

An anchor is put at the end of every prompt. In the rendered text, an answer starts after the anchor and whatever
the template would write there as a generation prompt, and it runs through the next end token.
"""

import re
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise, takewhile
from typing import Any

from tokenizers import Encoding
from transformers import PreTrainedTokenizerFast

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.conversation import MARKS, Answer, Conversation, Exchange, Markup, ToolCall, UnusableRow
from llamafactory_sp.data.templates.interface import Dialogue, Turn
from llamafactory_sp.data.templates.text_encoder import DISARM, TextEncoder, disarm, token_pattern
from llamafactory_sp.data.templates.thoughts import first_thought, without_thoughts
from llamafactory_sp.errors import UserError, first_line

_ANCHOR = "\udbfe"  # like DISARM, it cannot occur in users' text
_REMEDY = "Set `template` to one of ours, such as chatml or default."

Message = dict[str, Any]


class ModelFormat:
    def __init__(
        self, options: DataOptions, tokenizer: PreTrainedTokenizerFast, encoder: TextEncoder, takes_parts: bool
    ) -> None:
        self._takes_parts = takes_parts
        self._options, self._tokenizer, self._encoder = options, tokenizer, encoder
        self.stop_tokens = self._find_end_tokens()
        self._end_tokens = token_pattern(self.stop_tokens)
        self._hidden_in_content = encoder.special if encoder.splits_special_tokens else self._end_tokens

    def encode(self, conversations: Sequence[Conversation]) -> list[Dialogue | UnusableRow]:
        if not self._options.enable_thinking and "think" in str(self._tokenizer.chat_template):
            conversations = list(map(_thoughtless, conversations))
        rendered: list[list[str] | UnusableRow] = []
        for conversation in conversations:
            try:
                rendered.append(self._render_sides(conversation))
            except UnusableRow as problem:
                rendered.append(problem)
        texts = ["".join(sides) if isinstance(sides, list) else "" for sides in rendered]
        encodings = self._encoder.encode_with_offsets(["" if DISARM in text else text for text in texts])
        return [
            self._dialogue(conversation, sides, encoding) if isinstance(sides, list) else sides
            for conversation, sides, encoding in zip(conversations, rendered, encodings, strict=True)
        ]

    def _dialogue(self, conversation: Conversation, sides: list[str], encoding: Encoding) -> Dialogue:
        if any(DISARM in side for side in sides):
            ids = self._encoder.encode(sides)
            parts = [ids[side] for side in sides]
        else:
            # The text is tokenised whole, as it will be when the model chats. A token on an edge joins the later side.
            tokens, ends = encoding.ids, [end for _, end in encoding.offsets]
            cuts = [bisect_right(ends, edge) for edge in accumulate(map(len, sides))]
            parts = [tokens[start:stop] for start, stop in pairwise([0, *cuts])]
        has_lost_thoughts = any(
            first_thought(exchange.answer.text) not in target.replace(DISARM, "")
            for exchange, target in zip(conversation.exchanges, sides[1::2], strict=True)
        )
        turns = [Turn(*pair) for pair in zip(parts[:-1:2], parts[1::2], strict=True)]
        return Dialogue(turns, parts[-1], has_lost_thoughts)

    def _render_sides(self, conversation: Conversation) -> list[str]:
        """Source, target, source, target and so on, and then the trailer."""
        system = conversation.system or self._options.default_system
        opening = [{"role": "system", "content": system}] if system else []
        opening, tools = self._hide(opening), self._hide(conversation.tools or None)
        exchanges = [self._hide(_messages(exchange, number)) for number, exchange in enumerate(conversation.exchanges)]
        for *_, prompt, _ in exchanges:
            # Before trailing space, which templates may trim, and the tag by which Qwen's know a tool's reply.
            text = prompt["content"].rstrip().removesuffix("</tool_response>")
            prompt["content"] = text + _ANCHOR + prompt["content"][len(text) :]

        rendered = self._render(opening + [message for messages in exchanges for message in messages], tools)
        first_source, *stretches = rendered.split(_ANCHOR)
        if len(stretches) != len(exchanges):
            raise UnusableRow("the model's chat template leaves out or repeats one of its prompts")
        _check_tools_were_written(conversation, rendered)

        sides, last_user = [first_source], 0
        for number, (exchange, stretch) in enumerate(zip(conversation.exchanges, stretches, strict=True)):
            last_user = last_user if exchange.is_observation else number
            # Just enough context for the template to accept the prompt, which keeps long conversations linear.
            context = sorted({last_user, max(number - 1, last_user), number})
            messages = [message for index in context for message in exchanges[index]][:-1]
            header = self._render(messages, tools, add_generation_prompt=True).rpartition(_ANCHOR)[2]
            start = self._shared_length(header, stretch)
            end_token = self._end_tokens.search(stretch, start)
            if end_token is None:
                raise UnusableRow(f"the model's chat template puts no end token after answer {number + 1}")
            sides[-1] += stretch[:start]
            sides += [stretch[start : end_token.end()], stretch[end_token.end() :]]
        sides = _with_media(sides, conversation.markups) if conversation.markups else sides
        return sides if self._encoder.splits_special_tokens else [side.replace(DISARM, "") for side in sides]

    def _shared_length(self, header: str, stretch: str) -> int:
        """How much of the generation prompt stands before the answer. A tag or word is shared whole or not at all."""
        if stretch.startswith(header):
            return len(header)
        parts = (re.findall(r"<[^<>\s]*>|\w+|.", text[: len(header) + 64], re.DOTALL) for text in (header, stretch))
        return sum(len(part) for part, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*parts, strict=False)))

    def _render(
        self, messages: list[Message], tools: list[Any] | None = None, add_generation_prompt: bool = False
    ) -> str:
        settings: dict[str, Any] = {"add_generation_prompt": add_generation_prompt}
        settings |= {} if self._options.enable_thinking else {"enable_thinking": False}
        if self._takes_parts:
            messages = [
                message
                if "tool_calls" in message and not message["content"]  # an empty part would count as text
                else message | {"content": _typed_parts(message["content"])}
                for message in messages
            ]
        try:
            return str(self._tokenizer.apply_chat_template(messages, tools, tokenize=False, **settings))
        except Exception as error:  # a template is a program, and may raise anything
            raise UnusableRow(f"the model's chat template rejects it: {first_line(error)}") from None

    def _hide(self, value: object) -> Any:
        if isinstance(value, str):
            return disarm(value, self._hidden_in_content)
        if isinstance(value, dict):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        return [self._hide(item) for item in value] if isinstance(value, list) else value

    def _find_end_tokens(self) -> list[str]:
        """The special tokens that close an answer: in mid-conversation, at the end, and after a call."""
        chat = _messages(Exchange(("Hello.",), Answer(_ANCHOR)), 0)
        try:
            after_answers = self._render(chat + chat).split(_ANCHOR)[1:]
        except UnusableRow as problem:
            raise UserError(f"A plain conversation cannot be encoded: {problem}. {_REMEDY}") from None
        with suppress(UnusableRow):
            call = _messages(Exchange(("Hello.",), Answer("", (ToolCall(_ANCHOR, {}),))), 0)
            after_call = self._render(call).split(_ANCHOR)[1:]
            after_answers += [token for text in after_call for token in self._encoder.special.findall(text)[-1:]]
        matches = [self._encoder.special.match(text.lstrip()) for text in after_answers]
        if len(matches) < 2 or not all(matches[:2]):
            raise UserError(f"The model's chat template ends answers with no special token. {_REMEDY}")
        return list(dict.fromkeys(match[0] for match in matches if match))


def _thoughtless(conversation: Conversation) -> Conversation:
    exchanges = [
        exchange._replace(answer=exchange.answer._replace(text=without_thoughts(exchange.answer.text)))
        for exchange in conversation.exchanges
    ]
    return conversation._replace(exchanges=exchanges)


def _messages(exchange: Exchange, number: int) -> list[Message]:
    def call_id(exchange_number: int, place: int) -> str:
        return f"{exchange_number:06d}{place:03d}"  # Mistral's templates want nine letters or digits

    messages: list[Message] = [
        {"role": "tool", "content": text, "tool_call_id": call_id(max(number - 1, 0), place)}
        if exchange.is_observation
        else {"role": "user", "content": text}
        for place, text in enumerate(exchange.prompts)
    ]
    messages.append({"role": "assistant", "content": exchange.answer.text})
    if exchange.answer.calls:
        messages[-1]["tool_calls"] = [
            {"id": call_id(number, place), "type": "function", "function": call.to_json()}
            for place, call in enumerate(exchange.answer.calls)
        ]
    return messages


def _typed_parts(text: str) -> list[dict[str, str]]:
    kinds = {mark: kind for kind, mark in MARKS.items()}
    parts = filter(None, re.split(f"({'|'.join(kinds)})", text)) if text else [""]
    return [{"type": kinds[part]} if part in kinds else {"type": "text", "text": part} for part in parts]


def _with_media(sides: list[str], markups: Sequence[Markup]) -> list[str]:
    tokens, pending = token_pattern({markup.token for markup in markups}), iter(markups)
    if [token for side in sides for token in tokens.findall(side)] != [markup.token for markup in markups]:
        raise UnusableRow("the model's chat template does not write each image and video once, in its place")
    return [tokens.sub(lambda _: next(pending).expanded, side) for side in sides]


def _check_tools_were_written(conversation: Conversation, rendered: str) -> None:
    """Many templates pass over tools and calls in silence."""
    tool_names = [tool["function"]["name"] for tool in conversation.tools or ()]
    call_names = [call.name for exchange in conversation.exchanges for call in exchange.answer.calls]
    names = tool_names + call_names
    if any(rendered.count(name) < names.count(name) for name in set(names)):
        raise UnusableRow("the model's chat template does not write tools or calls; set `template` to one that does")
