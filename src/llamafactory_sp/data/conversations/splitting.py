"""`split_turns`: each answer of a conversation with the history that precedes it at inference."""

from collections.abc import Collection

from llamafactory_sp.data.conversations.conversation import MARKS, Conversation
from llamafactory_sp.data.conversations.thoughts import has_thought

ADVICE = (
    "train an answer after thoughts that the model will not see at inference; "
    "split_turns: true gives each answer its true context"
)


def one_for_each_answer(conversation: Conversation) -> list[Conversation]:
    """Each ends with an answer that is trained, and trains only that."""
    history, paths = conversation.trained_from(len(conversation.messages)).messages, []
    media = _count_marks(conversation.system)
    for place, message in enumerate(conversation.messages):
        media += _count_marks(message.thought + message.text) if conversation.markups else 0
        if message.role == "assistant" and message.is_trained:
            paths.append(
                conversation._replace(messages=[*history[:place], message], markups=conversation.markups[:media])
            )
    return paths


def sees_forgotten_thoughts(conversation: Conversation, forgets_at: Collection[str]) -> bool:
    """Whether a trained answer follows a trained thought that a prompt in one of those roles makes the model forget."""
    has_thought_before = is_forgotten = False
    for message in conversation.messages:
        if message.role != "assistant":
            is_forgotten |= has_thought_before and message.role in forgets_at
        elif message.is_trained:
            if is_forgotten:
                return True
            has_thought_before = has_thought_before or bool(message.thought) or has_thought(message.text)
    return False


def _count_marks(text: str) -> int:
    return sum(map(text.count, MARKS.values()))
