"""Writing a call whose arguments are no valid JSON. Most templates can only write a mapping."""

import re
import secrets

from llamafactory_sp.data.conversations.conversation import ToolCall

_MARK = "broken" + secrets.token_hex(8)
_STAND_IN = re.compile(rf'\{{"arguments": ?"{_MARK}([0-9a-f]*)z"\}}|{_MARK}([0-9a-f]*)z')


def with_stand_in(call: ToolCall) -> ToolCall:
    """Give a broken call one argument that holds its text, in letters that no template escapes."""
    if not call.is_broken:
        return call
    letters = str(call.arguments).encode(errors="surrogatepass").hex()
    return call._replace(arguments={"arguments": f"{_MARK}{letters}z"})


def without_stand_ins(text: str) -> str:
    """Put the text back: in place of the whole object where a template writes JSON, and otherwise as that argument."""
    return _STAND_IN.sub(lambda match: bytes.fromhex(match[1] or match[2] or "").decode(errors="surrogatepass"), text)
