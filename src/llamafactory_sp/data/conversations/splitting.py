"""`split_turns`: each answer of a conversation with the history that precedes it at inference."""

from collections.abc import Collection

from llamafactory_sp.data.conversations.conversation import MARKS, Conversation
from llamafactory_sp.data.conversations.thoughts import has_thought

ADVICE = (
    "train an answer after thoughts that the model will not see at inference; "
    "split_turns: true gives each answer its true context"
)


def one_for_each_answer(conversation: Conversation) -> list[Conversation]:
    """Return a conversation for each trained answer, which ends with that answer and trains only it."""
    history = conversation.trained_from(len(conversation.messages)).messages
    num_media = _count_marks(conversation.system)
    paths = []
    for place, message in enumerate(conversation.messages):
        if conversation.markups:
            num_media += _count_marks(message.thought + message.text)
        if message.role == "assistant" and message.is_trained:
            messages = [*history[:place], message]
            paths.append(conversation._replace(messages=messages, markups=conversation.markups[:num_media]))
    return paths


def sees_forgotten_thoughts(conversation: Conversation, forgets_at: Collection[str]) -> bool:
    """Return whether a trained answer follows a trained thought that the model will not see at inference.

    `forgets_at` names the roles whose messages take earlier thoughts out of the prompt.
    """
    has_thought_before = False
    is_forgotten = False
    for message in conversation.messages:
        if message.role != "assistant":
            if has_thought_before and message.role in forgets_at:
                is_forgotten = True
        elif message.is_trained:
            if is_forgotten:
                return True
            has_thought_before = has_thought_before or bool(message.thought) or has_thought(message.text)
    return False


def _count_marks(text: str) -> int:
    return sum(map(text.count, MARKS.values()))
