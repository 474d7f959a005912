"""Finding the tokens that end an answer, and the markup round a user's turn, in a model's own chat template."""

import re
from typing import NamedTuple

from llamafactory_sp.data.conversations.conversation import Message, UnusableRow
from llamafactory_sp.data.templates.vendor import (
    ANCHOR,
    ANSWER,
    CALLING,
    OTHER_ANCHOR,
    USER,
    VendorTemplate,
    shared_length,
)

_ASKING = USER._replace(text=ANCHOR)
_ANSWERING = ANSWER._replace(text=ANCHOR)


class Framing(NamedTuple):
    """The markup round a template's turns."""

    user_opening: str
    user_closing: str
    end: str
    """The token that ends the last answer."""
    call_end: str
    """The token that ends an answer with calls."""
    ends: list[str]
    """Those two, and the token that ends an earlier answer."""
    stops: list[str]
    """The end tokens at which generation must stop."""


def find_framing(template: VendorTemplate, tokens: re.Pattern[str]) -> Framing:
    """Probe the template with short conversations. `tokens` matches those that may end an answer."""
    before_next_prompt = ""  # the markup from an earlier answer's text to the next user's
    after_last = ""  # the markup after the last answer's text
    if ANCHOR in template.render([USER, _ANSWERING]):
        _, before_next_prompt, _, after_last = template.render([USER, _ANSWERING, _ASKING, _ANSWERING]).split(ANCHOR)

    prompted = template.render([_ASKING], prompts=True).rpartition(ANCHOR)[2]
    unprompted = template.render([_ASKING], prompts=False).rpartition(ANCHOR)[2]
    user_closing = prompted[: shared_length(prompted, unprompted)]
    first_token = tokens.match(prompted)
    if prompted == unprompted and first_token and after_last.startswith(first_token[0]):
        # This template always writes a generation prompt, even after an answer.
        user_closing = first_token[0]
        after_last = after_last.removesuffix(prompted[first_token.end() :])

    earlier_end, last_end, user_opening = _answer_ends(tokens, before_next_prompt, after_last)
    end = last_end or earlier_end
    call_end = _call_end(template, tokens, earlier_end, last_end, after_last)
    ends = [earlier_end, end, call_end]

    # A token that also closes a thought would stop the model before its answer.
    thinking = template.probe(USER, _ANSWERING._replace(thought=OTHER_ANCHOR))
    after_thought = thinking.partition(OTHER_ANCHOR)[2].partition(ANCHOR)[0]
    stops = [token for token in dict.fromkeys(ends) if token not in after_thought]
    return Framing(user_opening, user_closing, end, call_end, ends, stops)


def _answer_ends(tokens: re.Pattern[str], before_next_prompt: str, after_last: str) -> tuple[str, str, str]:
    """Return the token that ends an earlier answer, the one that ends the last if any, and a user's opening."""
    closing = after_last[: shared_length(after_last, before_next_prompt)]
    common_end = _last_token(tokens, closing)
    if common_end:
        return common_end, common_end, before_next_prompt.removeprefix(closing)

    earlier_end = _first_token(tokens, before_next_prompt)
    last_end = _first_token(tokens, after_last)
    if not earlier_end:
        raise UnusableRow("the model's chat template ends answers with no special token")
    if not last_end:  # each answer is ended by the next role's token
        return earlier_end, "", before_next_prompt
    user_opening = before_next_prompt.partition(earlier_end)[2].removeprefix("\n")
    return earlier_end, last_end, user_opening


def _call_end(
    template: VendorTemplate, tokens: re.Pattern[str], earlier_end: str, last_end: str, after_last: str
) -> str:
    """Return the token that ends an answer with calls."""
    reply = Message("tool", OTHER_ANCHOR, replies_to=0)
    after_call = template.probe(USER, CALLING).partition(ANCHOR)[2]
    before_reply = template.probe(USER, CALLING, reply).partition(ANCHOR)[2].partition(OTHER_ANCHOR)[0]
    if not after_call:
        return last_end or earlier_end
    if not last_end:  # the token that opens the reply ends the call
        return _first_token(tokens, before_reply[len(after_call) :]) or earlier_end

    own_end = _last_token(tokens, after_call)
    lacks_usual_end = {earlier_end, last_end}.isdisjoint(tokens.findall(after_call + before_reply))
    ends_with_own = after_call.endswith(own_end) and own_end not in after_last
    if own_end and (lacks_usual_end or ends_with_own):
        return own_end
    return last_end


def _first_token(tokens: re.Pattern[str], text: str) -> str:
    """Return the token that the text starts with, after any space."""
    match = tokens.match(text.lstrip())
    return match[0] if match else ""


def _last_token(tokens: re.Pattern[str], text: str) -> str:
    found = tokens.findall(text)
    return found[-1] if found else ""
