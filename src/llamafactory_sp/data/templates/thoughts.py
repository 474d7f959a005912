"""The thoughts that reasoning models write before an answer."""

_OPEN, _CLOSE = "<think>\n", "\n</think>\n\n"
EMPTY_THOUGHT = _OPEN + _CLOSE


def first_thought(text: str) -> str:
    before, closing, _ = text.partition("</think>")
    return before.rpartition("<think>")[2].strip() if closing else ""


def without_thoughts(text: str) -> str:
    # No regular expression: on many unclosed thoughts it would take quadratic time.
    kept, position = [], 0
    while (start := text.find(_OPEN, position)) >= 0:
        end = text.find(_CLOSE, start + len(_OPEN))
        if end < 0:
            break
        kept.append(text[position:start])
        position = end + len(_CLOSE)
    return "".join([*kept, text[position:]]).lstrip("\n")
