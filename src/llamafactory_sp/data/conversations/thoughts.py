"""The thoughts that reasoning models write before an answer."""

from typing import NamedTuple

THINK = ("<think>\n", "\n</think>\n\n")
KNOWN_MARKERS = (
    ("<think>", "</think>"),
    ("<seed:think>", "</seed:think>"),
    ("◁think▷", "◁/think▷"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
)
"""The tags around a thought in every named template. Rows are read without knowing which template they are for."""
_OPENINGS = tuple(opening for opening, _ in KNOWN_MARKERS)

REMOVED = "hold thoughts that enable_thinking: false removes"
LEFT_OUT = (
    "hold thoughts in answers that are not trained, which the template leaves out unless preserve_thinking is set"
)


class InlineThought(NamedTuple):
    """The four parts of a text that starts with a thought. Together they are that text."""

    opening: str
    thought: str
    closing: str
    answer: str


def inline_thought(text: str, markers: tuple[str, str]) -> InlineThought | None:
    """Split a text that starts with a thought in those markers, whatever space stands round them."""
    opening, closing = (marker.strip() for marker in markers)
    if not text.lstrip().startswith(opening):
        return None
    space, _, rest = text.partition(opening)
    thought, found, answer = rest.partition(closing)
    return InlineThought(space + opening, thought, closing, answer) if found else None


def with_opening(text: str, markers: tuple[str, str] = THINK) -> str:
    """Give a thought the opening tag that some data lacks, because it ended the prompt that was sampled from."""
    for opening, closing in (markers, THINK):
        if closing.strip() not in text:
            continue
        thought, _, answer = text.partition(closing.strip())
        if not thought.strip():
            return answer.lstrip("\n")
        is_quoted = thought.endswith((" ", "`", "'", '"', "(")) and not answer.startswith("\n")
        if opening.strip() in thought or is_quoted:
            return text
        return opening + text.lstrip("\n")
    return text


def has_thought(text: str) -> bool:
    return "</think>" in text and bool(split_thought(with_opening(text))[0])


def split_thought(text: str, markers: tuple[str, str] = THINK) -> tuple[str, str]:
    """Return the thought that a text starts with, if any, and the answer."""
    inline = inline_thought(text, markers)
    if inline is None:
        return "", text
    return inline.thought.strip("\n"), inline.answer.lstrip("\n")


def split_leading_thought(text: str) -> tuple[str, str]:
    """Return a thought in any model's markers, with them and the space after it, and then the rest."""
    text = text.lstrip()
    if not text.startswith((*_OPENINGS, "{", "[")):  # a call's JSON may quote the closing tag
        text = with_opening(text)
    if text.startswith(_OPENINGS):
        for markers in KNOWN_MARKERS:
            if inline := inline_thought(text, markers):
                rest = inline.answer.lstrip()
                return text[: len(text) - len(rest)], rest
    return "", text


def without_thoughts(text: str, markers: tuple[str, str] = THINK) -> str:
    """Return the text without any of the thoughts in those markers."""
    inline = inline_thought(text, markers)
    if inline and not (text.startswith(markers[0]) and markers[1] in text):  # it has other space round its tags
        text = inline.answer
    # No regular expression: on many unclosed thoughts it would take quadratic time.
    opening, closing = markers
    kept = []
    position = 0
    while (start := text.find(opening, position)) >= 0:
        end = text.find(closing, start + len(opening))
        if end < 0:
            break
        kept.append(text[position:start])
        position = end + len(closing)
    return "".join([*kept, text[position:]]).lstrip("\n")
