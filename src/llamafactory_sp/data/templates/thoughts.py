"""The thoughts that reasoning models write before an answer."""

from llamafactory_sp.data.templates.table import TEMPLATES, THINK

_ALL_MARKERS = {tuple(marker.strip() for marker in template.thought) for template in TEMPLATES.values()}
_OPENINGS = tuple(opening for opening, _ in _ALL_MARKERS)

REMOVED = "hold thoughts that enable_thinking: false removes"
LEFT_OUT = (
    "hold thoughts in answers that are not trained, which the template leaves out unless preserve_thinking is set"
)


def has_thought(text: str) -> bool:
    return bool(split_thought(text)[0])


def split_thought(text: str) -> tuple[str, str]:
    """The thought and the answer. Some data lacks the opening tag, which ended the prompt that it was sampled from."""
    before, closing, answer = text.partition("</think>")
    preamble, opening, thought = before.partition("<think>")
    if not closing or (opening and preamble.strip()):
        return "", text
    return (thought if opening else before).strip("\n"), answer.lstrip("\n")


def split_leading_thought(text: str) -> tuple[str, str]:
    """A thought in any model's markers, with them and the space after it, and then the rest."""
    if (text := text.lstrip()).startswith(_OPENINGS):
        for opening, closing in _ALL_MARKERS:
            if text.startswith(opening) and closing in text:
                rest = text.partition(closing)[2].lstrip()
                return text[: len(text) - len(rest)], rest
    return "", text


def without_thoughts(text: str, markers: tuple[str, str] = THINK) -> str:
    # No regular expression: on many unclosed thoughts it would take quadratic time.
    (opening, closing), kept, position = markers, [], 0
    while (start := text.find(opening, position)) >= 0:
        end = text.find(closing, start + len(opening))
        if end < 0:
            break
        kept.append(text[position:start])
        position = end + len(closing)
    return "".join([*kept, text[position:]]).lstrip("\n")
