"""Anthropic's Messages API, where calls and their replies are blocks of a message's content."""

from llamafactory_sp.data.reading.flags import refuse_flagged_parts
from llamafactory_sp.data.reading.formats.turn import Fields, Turn, call, data_url, text_part

# The API runs some tools itself, as in `server_tool_use`. Their results then stand in the assistant's message.
_CALL_SUFFIX = "tool_use"
_REPLY_SUFFIX = "tool_result"
_ENCRYPTED_THOUGHT = "redacted_thinking"


def is_message(message: Fields) -> bool:
    """Return whether a message has blocks in Anthropic's own form. Those of text and thoughts need no translation."""
    content = message.get("content")
    return isinstance(content, list) and any(map(_is_own_block, content))


def read_message(message: Fields) -> list[Fields]:
    refuse_flagged_parts(message["content"], "a message")
    has_calls = any(_kind(block).endswith(_CALL_SUFFIX) for block in message["content"])
    # LangChain repeats the blocks' calls under OpenAI's key.
    turn = Turn(message.get("role"), message, ("content", "tool_calls") if has_calls else ("content",))
    for block in message["content"]:
        kind = _kind(block)
        if kind.endswith(_CALL_SUFFIX):
            turn.add_call(call(block.get("id"), block.get("name"), block.get("input")))
        elif kind.endswith(_REPLY_SUFFIX):
            turn.add_reply(_reply_content(block.get("content")), block.get("tool_use_id"))
        elif kind != _ENCRYPTED_THOUGHT:
            turn.add_part(_part(block))
    return turn.messages


def _kind(block: object) -> str:
    return str(block.get("type")) if isinstance(block, dict) else ""


def _is_own_block(block: object) -> bool:
    return _kind(block).endswith((_CALL_SUFFIX, _REPLY_SUFFIX, _ENCRYPTED_THOUGHT)) or _source(block) is not None


def _source(block: object) -> Fields | None:
    if isinstance(block, dict) and _kind(block) in ("image", "document") and isinstance(block.get("source"), dict):
        return block["source"]
    return None


def _reply_content(content: object) -> object:
    if isinstance(content, list):
        return [_part(block) for block in content] or ""
    return content


def _part(block: object) -> object:
    """Translate a block that is neither a call nor a reply. One that has no translation is reported later."""
    if isinstance(block, dict) and _kind(block) == "text" and "citations" in block:
        return text_part(block.get("text"))
    source = _source(block)
    if source is None:
        return block
    if _kind(block) == "document":
        return text_part(source.get("data")) if source.get("type") == "text" else block
    if source.get("type") == "base64":
        return {"type": "image", "url": data_url(source.get("media_type"), source.get("data"))}
    return {"type": "image", "url": source.get("url") or source.get("file_id")}
