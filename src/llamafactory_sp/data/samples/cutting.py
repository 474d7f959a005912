"""Shortening a prompt or an answer without breaking the markup round its texts.

The markup is found through an outline: the same conversation, encoded with a hole in place of each text. So it takes
nothing from a template but its output, and only overlong rows pay for it.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from llamafactory_sp.data.conversations import thoughts
from llamafactory_sp.data.conversations.conversation import Conversation, Message
from llamafactory_sp.data.samples.radix_tree import common_length
from llamafactory_sp.data.templates.spelling import HOLE, HOLE_ID
from llamafactory_sp.data.templates.text_encoder import Ids, listed

_MIN_KEPT = 128
"""Texts keep this many tokens at the cost of long markup, and a run of markup is long if it has more."""


def outline_of(conversation: Conversation, thought_markers: tuple[str, str]) -> Conversation:
    """Return the conversation with a hole in place of each text and thought."""

    def emptied(message: Message) -> Message:
        text = message.text and HOLE
        if message.role == "assistant":
            for markers in (thought_markers, thoughts.THINK):
                inline = thoughts.inline_thought(message.text, markers)
                if inline:
                    text = inline.opening + _hole_in(inline.thought) + inline.closing + _hole_in(inline.answer)
        return message._replace(text=text, thought=message.thought and HOLE)

    messages = list(map(emptied, conversation.messages))
    return conversation._replace(system=conversation.system and HOLE, messages=messages, markups=())


def _hole_in(text: str) -> str:
    """Replace the text with a hole, but keep the space round it, which belongs to a thought's markers."""
    words = text.strip()
    return text.replace(words, HOLE, 1) if words else text


def markup_runs(ids: Ids, outline: Ids) -> list[range]:
    """Return where the outline's runs of markup stand in the ids. The first and last may be empty.

    A token at the edge of a run may have merged with the text beside it. The merged token then counts as markup.
    """
    tokens = np.asarray(ids, np.int32)
    outlined = np.asarray(outline, np.int32)
    holes = np.flatnonzero(outlined == HOLE_ID).tolist()
    start = common_length(tokens, outlined)
    header = common_length(tokens[start:][::-1], outlined[::-1])
    if not holes and start == len(tokens):  # it is all markup
        return [range(0), range(start)]
    if holes and header < len(outlined) - holes[-1] - 1:
        header += 1
    stop = max(len(tokens) - header, start)

    runs = [range(start)]
    for before, after in pairwise(holes):
        markup = outlined[before + 1 : after]
        for left, right in ((0, 0), (1, 0), (0, 1), (1, 1)):
            found = _find(markup[left : len(markup) - right], tokens[:stop], runs[-1].stop + left)
            if found:
                runs.append(range(found.start - left, min(found.stop + right, stop)))
                break
    return [*runs, range(stop, len(tokens))]


def shortened(ids: Ids, runs: Sequence[range], length: int, *, needs_text: bool = False) -> list[int]:
    """Cut the ids to that length. The longest texts lose their ends first, so a question outlasts a long document.

    If the markup alone is too long, its longest runs lose their middle, which is a list of tools or a standard system
    text. The last run, which ends the turn and opens the next, goes last. The prompt of a sample's only answer
    `needs_text`, and its long runs give way before its texts are gone.
    """
    is_text = np.ones(len(ids), bool)
    for run in runs:
        is_text[run.start : run.stop] = False
    text_places = np.flatnonzero(is_text)
    room = length - (len(ids) - len(text_places))
    if needs_text and room < _MIN_KEPT:
        spare_markup = sum(max(len(run) - _MIN_KEPT, 0) for run in runs[:-1])
        room = min(room + spare_markup, _MIN_KEPT)
    room = max(room, 0)

    # The tokens that are kept are those nearest to the start of their own text.
    last_markup_place = np.maximum.accumulate(np.where(is_text, -1, np.arange(len(ids))))
    depths = text_places - last_markup_place[text_places]
    is_kept = np.ones(len(ids), bool)
    is_kept[text_places[np.argsort(depths, kind="stable")[room:]]] = False

    excess = max(int(is_kept.sum()) - length, 0)
    for run in [*sorted(runs[:-1], key=len, reverse=True), runs[-1]]:
        count = min(excess, len(run))
        first = run.start + (len(run) - count) // 2
        is_kept[first : first + count] = False
        excess -= count
    return listed(np.asarray(ids)[is_kept])


def _find(run: np.ndarray, tokens: np.ndarray, start: int) -> range:
    """Return the first place of the run from `start` on, or an empty range."""
    width = tokens.itemsize
    haystack = tokens[start:].tobytes()
    place = haystack.find(run.tobytes())
    while place > 0 and place % width:
        place = haystack.find(run.tobytes(), place + 1)
    if place < 0:
        return range(0)
    return range(start + place // width, start + place // width + len(run))
