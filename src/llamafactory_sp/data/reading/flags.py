"""The flags by which a message says whether it is to be learned."""

from collections.abc import Mapping

from llamafactory_sp.data.conversations.conversation import InvalidRow
from llamafactory_sp.data.reading.cells import is_empty

_SPELLINGS = dict.fromkeys(("1", "1.0", "true"), True) | dict.fromkeys(("0", "0.0", "false"), False)
_TRAINS_IF_TRUE = (
    *("loss", "weight", "train", "training", "trainable"),
    *("loss_mask", "step_loss_mask", "loss_weight", "loss_scale"),
)
_TRAINS_IF_FALSE = ("masked",)
_SPANS = "marks spans inside the message, and only a whole message can be left unlabelled; use `train: false`"
_REFUSED = {
    "mask": "some tools use for what they train, and others for what they do not; rename it to `train` or `masked`",
    "train_detail": _SPANS,
    "training_detail": _SPANS,
}
FLAG_KEYS = frozenset({*_TRAINS_IF_TRUE, *_TRAINS_IF_FALSE, *_REFUSED})


def as_flag(value: object) -> bool | None:
    """Read true, false, 1 or 0, also from the text of a CSV cell. Anything else gives None."""
    return _SPELLINGS.get(str(value).strip().lower())


def is_trained(fields: Mapping[str, object], what: str) -> bool:
    """Return whether all flags of a message allow training on it."""
    verdict = True
    for key in sorted(FLAG_KEYS.intersection(fields)):
        value = fields[key]
        if is_empty(value):
            continue
        if key in _REFUSED:
            raise InvalidRow(f"{what} has a `{key}`, which {_REFUSED[key]}")
        flag = as_flag(value)
        if flag is None:
            raise InvalidRow(f"{what} has {key}: {value!s:.40}, and only 0 and 1, or false and true, can be honoured")
        allows_training = not flag if key in _TRAINS_IF_FALSE else flag
        if not allows_training:
            verdict = False
    return verdict


def with_flag(message: dict[str, object], value: object, column: str) -> dict[str, object]:
    """Return the message with its value of a row's mask."""
    flag = as_flag(value)
    if flag is None:
        raise InvalidRow(f"`{column}` holds {value!s:.40}, and only 0 and 1, or false and true, can be honoured")
    return message if flag else message | {"train": False}


def refuse_flagged_parts(content: object, what: str) -> None:
    """Refuse an answer of which only some typed parts are to be learned."""
    if not isinstance(content, list):
        return
    for part in content:
        if isinstance(part, dict) and not is_trained(part, f"a part of {what}"):
            raise InvalidRow(f"{what} has a part that is not to be trained; put the flag on the whole message")
