"""Mending turns that data writes in another way than the model does."""

import re

from llamafactory_sp.data.conversations import thoughts
from llamafactory_sp.data.conversations.conversation import Conversation, Message
from llamafactory_sp.data.templates.interface import HERMES_REPLY_TAGS, Syntax
from llamafactory_sp.data.templates.quoting import written_calls


def mended(conversation: Conversation, syntax: Syntax) -> Conversation:
    """Return the conversation with whole thoughts, one message for each answer, and bare replies."""
    messages: list[Message] = []
    thinks = conversation.thinks
    for place, message in enumerate(conversation.messages):
        if message.role == "assistant":
            text = message.text if message.thought else thoughts.with_opening(message.text, syntax.thought_markers)
            if text != message.text:
                message = message._replace(text=text)
                thinks = thinks or bool(thoughts.split_leading_thought(text)[0])
            if messages and _continues(messages[-1], message):
                message = _joined(messages.pop(), message)
            messages.append(message)
        elif syntax.reply_tags and place and message.text.lstrip().startswith(("<", "[")):
            messages += _unwrapped(message, syntax.reply_tags, _count_calls(conversation, place))
        else:
            messages.append(message)
    if messages == conversation.messages:
        return conversation
    return conversation._replace(messages=messages, thinks=thinks)


def _continues(earlier: Message, later: Message) -> bool:
    """Return whether two messages are one answer. As two turns, they would teach the model to stop between them."""
    if earlier.role != "assistant" or later.thought:
        return False
    has_broken_call = any(call.is_broken for call in earlier.calls + later.calls)
    if earlier.is_trained != later.is_trained and not has_broken_call:
        return False
    if later.calls and not later.text.strip():
        return True
    inline, words = thoughts.split_leading_thought(earlier.text)
    only_thinks = bool(earlier.thought or inline) and not words and not earlier.calls
    return only_thinks and not thoughts.has_thought(later.text)


def _joined(earlier: Message, later: Message) -> Message:
    is_trained = earlier.is_trained and later.is_trained
    if earlier.calls:
        return earlier._replace(calls=earlier.calls + later.calls, is_trained=is_trained)
    text = earlier.text
    if text.endswith("\n</think>"):
        text += "\n\n"
    if later.text.strip():
        text += later.text
    separator = "" if text.endswith("\n") else "\n"
    return earlier._replace(text=text, calls=later.calls, separator=separator, is_trained=is_trained)


def _count_calls(conversation: Conversation, place: int) -> int:
    """Count the calls of the answers that the message at that place follows."""
    while place and conversation.messages[place - 1].role != "assistant":
        place -= 1
    count = 0
    while place and conversation.messages[place - 1].role == "assistant":
        place -= 1
        count += len(conversation.messages[place].calls or written_calls(conversation, place))
    return count


def _unwrapped(message: Message, own_tags: tuple[str, str], call_count: int) -> list[Message]:
    """Return the replies that a message holds in tags, which the template is going to put round them again."""
    text = message.text.strip()
    is_reply = message.role == "tool" or (message.role == "user" and call_count and own_tags == HERMES_REPLY_TAGS)
    for opening, closing in (own_tags, HERMES_REPLY_TAGS):
        if is_reply and text.startswith(opening) and text.endswith(closing):
            inside = text[len(opening) : -len(closing)]
            replies = re.split(rf"{re.escape(closing)}\s*{re.escape(opening)}", inside)
            if len(replies) > max(call_count, 1):  # a tool's output must not pose as the reply to another call
                replies = [inside]
            bare = [reply.removeprefix("\n").removesuffix("\n") for reply in replies]
            replies_to = message.replies_to if len(bare) == 1 else None
            return [message._replace(role="tool", text=reply, replies_to=replies_to) for reply in bare]
    return [message]
