"""The fields in which OpenRouter, LiteLLM and agent frameworks keep an answer's thought."""

from llamafactory_sp.data.reading.formats.turn import Fields

_KEYS = ("reasoning_details", "thinking_blocks", "thought")
_USUAL_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_KEYS = ("text", "thinking", "summary")


def with_usual_thought(message: Fields) -> Fields:
    """Move such a thought to `reasoning_content`, unless it only repeats another field."""
    if message.keys().isdisjoint(_KEYS) or message.get("role") != "assistant":
        return message
    rest = {key: value for key, value in message.items() if key not in _KEYS}
    if any(map(message.get, _USUAL_KEYS)):
        return rest
    thought = next(filter(None, (_text_of(message.get(key)) for key in _KEYS)), "")
    if thought.strip() in _text_of(message.get("content")):  # SWE-agent's is the answer's text before its action
        return rest
    return rest | {"reasoning_content": thought}


def _text_of(value: object) -> str:
    """Return the text of a field, which may be a list of blocks. Encrypted blocks have none."""
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(_text_of, value)))
    if isinstance(value, dict):
        return _text_of(next(filter(None, map(value.get, _TEXT_KEYS)), ""))
    return value if isinstance(value, str) else ""
