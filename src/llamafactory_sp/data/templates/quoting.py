"""Keeping users' text from acting as markup.

A log, a web page or a question about tokenizers may quote a turn delimiter. As a real token it would end the turn, and
let a tool's output forge an answer. So the tokens that delimit turns, calls and media are disarmed in a conversation
before a template puts its own markup round it.
"""

import json
import re
from collections.abc import Iterable

from transformers import PreTrainedTokenizerFast

from llamafactory_sp.data.conversations import thoughts
from llamafactory_sp.data.conversations.conversation import Conversation, Message, ToolCall
from llamafactory_sp.data.templates.spelling import DISARM
from llamafactory_sp.data.templates.text_encoder import ESCAPED_DISARM, TextEncoder, check_unicode, token_pattern
from llamafactory_sp.data.templates.tools import to_json

# Vendors do not mark all their markup as special. Other added tokens may be words that a template happens to hold.
_TAG = re.compile(r"[<\[\]｜].{3,}")
# The tags of thoughts and boxes are part of what a model writes, and data holds them on purpose.
_CONTENT_TAG = re.compile(r"think|box|answer>|<\|channel>|<channel\|>", re.IGNORECASE)

_CALL_OPENING = "<tool_call>"
_CALL_CLOSING = "</tool_call>"
_CALL_TAGS = (_CALL_OPENING, _CALL_CLOSING, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_CALL_BODY = re.compile(r"\s*(\{|<function=)|[\w.-]+\s*(<arg_key>|</tool_call>)")


def delimiters_in(markup: Iterable[str], tokenizer: PreTrainedTokenizerFast) -> set[str]:
    """Return the added tokens that delimit turns, calls or media in some samples of a template's markup."""
    text = "\n".join(markup)
    return {
        token.content
        for token in tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
        if (token.special or _TAG.match(token.content))
        and token.content in text
        and not _CONTENT_TAG.search(token.content)
    }


def written_calls(conversation: Conversation, place: int) -> list[str]:
    """Return the calls that end an answer's text in `<tool_call>` tags, as Hermes data writes them.

    After other words, and with no sign of a tool in the conversation, they are taken for an example and not returned.
    """
    answer = conversation.messages[place]
    if answer.role != "assistant" or answer.calls:
        return []
    words = answer.text
    calls: list[str] = []
    while words.rstrip().endswith(_CALL_CLOSING):
        before, opening, body = words.rpartition(_CALL_OPENING)
        if not (opening and _CALL_BODY.match(body)):
            break
        words = before
        calls.insert(0, opening + body)
    if not calls:
        return []

    following = conversation.messages[place + 1 : place + 2]
    is_answered = any(
        message.role == "tool" or message.text.lstrip().startswith("<tool_response>") for message in following
    )
    has_tools = bool(conversation.tools) or _CALL_OPENING in conversation.system
    has_words = bool(thoughts.split_leading_thought(words)[1])
    return calls if is_answered or has_tools or not has_words else []


class Quoter:
    """Disarms the encoder's guarded tokens in every part of a conversation."""

    def __init__(self, encoder: TextEncoder, thought_markers: tuple[str, str]) -> None:
        self._encoder = encoder
        self._markers = [thought_markers, thoughts.THINK]
        in_json = {to_json(token)[1:-1] for token in encoder.guarded}
        self._quotes = token_pattern(encoder.guarded | in_json | {ESCAPED_DISARM} if encoder.guarded else ())

    def holds_quotes(self, conversation: Conversation) -> bool:
        """Return whether the conversation needs `protected`. It refuses text that no tokenizer can take."""
        texts = list(conversation.texts())
        calls = [call for message in conversation.messages for call in message.calls]
        if calls or conversation.tools or conversation.template_kwargs:
            structures = [calls, conversation.tools, conversation.template_kwargs]
            texts.append(json.dumps(structures, ensure_ascii=False, default=str))
        text = "\n".join(texts)
        check_unicode(text)
        return bool(self._quotes.search(text)) or any("<" in name for call in calls for name in _names_in(call))

    def protected(self, conversation: Conversation) -> Conversation:
        encoder = self._encoder
        messages = [
            self._message(message, "".join(written_calls(conversation, place)))
            for place, message in enumerate(conversation.messages)
        ]
        tools = encoder.protect_value(conversation.tools)
        written_tools = conversation.written_tools
        if tools != conversation.tools:
            written_tools = to_json(encoder.protect_value(json.loads(written_tools, strict=False)))
        return conversation._replace(
            system=encoder.protect(conversation.system),
            messages=messages,
            tools=tools,
            written_tools=written_tools,
            template_kwargs=encoder.protect_value(conversation.template_kwargs),
        )

    def _message(self, message: Message, calls_in_text: str) -> Message:
        protect = self._encoder.protect
        if message.role != "assistant":
            return message._replace(text=protect(message.text))
        words = message.text.removesuffix(calls_in_text)
        calls_in_text = protect(calls_in_text)
        for tag in _CALL_TAGS:
            calls_in_text = calls_in_text.replace(protect(tag), tag)
        return message._replace(
            thought=protect(message.thought),
            text=self._answer(words) + calls_in_text,
            calls=tuple(map(self._call, message.calls)),
        )

    def _answer(self, text: str) -> str:
        """Protect an answer.

        The markers of its inline thought stay markup, even those that delimit turns in gpt-oss.
        """
        protect = self._encoder.protect
        for markers in self._markers:
            if inline := thoughts.inline_thought(text, markers):
                return inline.opening + protect(inline.thought) + inline.closing + protect(inline.answer)
        return protect(text)

    def _call(self, call: ToolCall) -> ToolCall:
        arguments = self._encoder.protect_value(call.arguments)
        if isinstance(arguments, dict):
            arguments = {_sealed(name): value for name, value in arguments.items()}
        return call._replace(name=_sealed(self._encoder.protect(call.name)), arguments=arguments)


def _names_in(call: ToolCall) -> list[str]:
    return [call.name, *map(str, call.arguments)] if isinstance(call.arguments, dict) else [call.name]


def _sealed(name: str) -> str:
    """Guard the end of a name, as the bracket of `<function=NAME>` could complete a token that the name begins."""
    return name + DISARM if "<" in str(name) else name
