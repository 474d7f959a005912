"""Putting a conversation into the plain order of roles that strict chat templates insist on."""

from collections.abc import Iterator, Sequence

from llamafactory_sp.data.conversations.conversation import Message, exchanges, with_users_joined

FILLER = Message("assistant", "Hello.", is_trained=False)
"""Stands between a tool's reply and a user's turn while the template runs, and is then taken out."""


def in_plain_order(messages: Sequence[Message], notes: set[str], *, takes_several_calls: bool) -> list[Message]:
    """Return the messages with roles that alternate. Those that cannot stand where they are become user turns."""
    plain: list[Message] = []
    if not takes_several_calls:
        messages = list(one_call_each(messages, notes))
    for message in messages:
        previous = plain[-1] if plain else FILLER
        if message.role == "system" or (message.role == "tool" and not previous.calls and previous.role != "tool"):
            notes.add(f"have a {message.role} message where the model's chat template takes none, so it is a user turn")
            message = Message("user", message.text, is_trained=message.is_trained)
        if previous.role == "tool" and message.role == "user":
            plain.append(FILLER)
        plain.append(message)
    return with_users_joined(plain, "\n\n")


def one_call_each(messages: Sequence[Message], notes: set[str]) -> Iterator[Message]:
    """Give each call an answer of its own. It is followed by its reply, if there is one for every call."""
    later_calls: list[Message] = []  # all but the first of the previous answer
    for prompts, answer in exchanges(messages):
        num_replies = [prompt.role for prompt in prompts].count("tool")
        if num_replies > len(later_calls):
            for reply, next_call in zip(prompts, later_calls, strict=False):
                yield reply
                yield next_call
            yield from prompts[len(later_calls) :]
        else:
            yield from later_calls
            yield from prompts
        yield answer._replace(calls=answer.calls[:1])
        bare = answer._replace(text="", thought="", separator="")
        later_calls = [bare._replace(calls=(call,)) for call in answer.calls[1:]]
        if later_calls:
            notes.add("make several calls at once, which the template writes one after another")
    yield from later_calls
