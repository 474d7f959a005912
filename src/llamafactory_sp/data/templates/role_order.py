"""Putting a conversation into the plain order of roles that strict chat templates insist on."""

from collections.abc import Iterator, Sequence

from llamafactory_sp.data.conversations.conversation import Message, exchanges, with_users_joined

FILLER = Message("assistant", "Hello.", is_trained=False)
"""Stands between a tool's reply and a user's turn while the template runs, and is then taken out."""


def in_plain_order(messages: Sequence[Message], notes: set[str], *, takes_several_calls: bool) -> list[Message]:
    plain: list[Message] = []
    for message in messages if takes_several_calls else one_call_each(messages, notes):
        previous = plain[-1] if plain else FILLER
        if message.role == "system" or (message.role == "tool" and not previous.calls and previous.role != "tool"):
            notes.add(f"have a {message.role} message where the model's chat template takes none, so it is a user turn")
            message = Message("user", message.text, is_trained=message.is_trained)
        plain += [FILLER, message] if (previous.role, message.role) == ("tool", "user") else [message]
    return with_users_joined(plain, "\n\n")


def one_call_each(messages: Sequence[Message], notes: set[str]) -> Iterator[Message]:
    """Each call is followed by its reply, if the answer got one for each."""
    later_calls: list[Message] = []
    for prompts, answer in (*exchanges(messages), ([], None)):
        replies = sum(prompt.role == "tool" for prompt in prompts)
        if later_calls and replies > len(later_calls):
            for reply, call in zip(prompts, later_calls, strict=False):
                yield from (reply, call)
            yield from prompts[len(later_calls) :]
        else:
            yield from (*later_calls, *prompts)
        if answer:
            yield answer._replace(calls=answer.calls[:1])
            bare = answer._replace(text="", thought="", separator="")
            later_calls = [bare._replace(calls=(call,)) for call in answer.calls[1:]]
            if later_calls:
                notes.add("make several calls at once, which the template writes one after another")
