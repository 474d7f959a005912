"""What a row says about how much it is to be learned: its weight, its verdict, and its scores."""

from collections.abc import Mapping
from numbers import Real

from llamafactory_sp.data.conversations.conversation import InvalidRow, UnusableRow
from llamafactory_sp.data.reading.cells import is_empty, is_missing
from llamafactory_sp.data.reading.columns import SCORES, Keys
from llamafactory_sp.data.reading.flags import as_flag

MAX_WEIGHT = 1e6


def refuse_if_unwanted(cells: Mapping[str, object], keys: Mapping[str, object], *, is_judged: bool) -> None:
    """Leave out a row that is marked as a bad example.

    `label` counts only on a row that `is_judged`, and only as true or false. On a plain text, on a pair, or as a
    number, it usually is a class.
    """
    tag = cells.get("kto_tag")
    if not is_empty(tag):
        is_wanted = as_flag(tag)
        if is_wanted is None:
            raise InvalidRow(f"`{keys['kto_tag']}` is {tag!r:.40}, but must be true or false")
        if not is_wanted:
            raise UnusableRow(f"its `{keys['kto_tag']}` is false, so it is not to be learned")
    for purpose in ("label", "train") if is_judged else ("train",):
        if purpose in cells and _is_false(cells[purpose], takes_zero=purpose == "train"):
            name = keys[purpose]
            raise UnusableRow(f"its `{name}` is false, so it is not to be learned, unless ignored_columns names that")


def row_weight(row: Mapping[object, object], keys: Keys, declared: str | None) -> float | None:
    """Return the row's weight, if it has one.

    `declared` is the column that the user has named, which every row needs. An empty cell is refused like NaN, since
    pandas writes NaN that way, and normalising equal rewards gives NaN.
    """
    if "weight" not in keys.used:
        if declared:
            raise InvalidRow(
                f"the row has no `{declared}` to weigh it by; check weight_column, or set `weight` under `columns` in "
                "dataset_info.json, to null if this dataset has no weights"
            )
        return None
    name = keys.used["weight"]
    weight = _as_number(row[name])
    for other in keys.other_weights:
        if not is_empty(row[other]) and _as_number(row[other]) != weight:
            raise InvalidRow(f"`{name}` and `{other}` are two different weights; name the one to use in weight_column")
    if weight is None or not abs(weight) <= MAX_WEIGHT:  # which also holds for NaN
        remedy = "" if declared else f"; if it means something else, set ignored_columns: {name}"
        raise InvalidRow(f"`{name}` is {_describe_bad_weight(row[name])}{remedy}")
    return weight


def _describe_bad_weight(value: object) -> str:
    if value is None or value == "":
        return "empty, but needs a number, which is 1 for a row that counts as usual"
    return f"{value!r:.40}, but a weight is a number such as 1 or -0.5, within ±{MAX_WEIGHT:,.0f}"


def score_signs(cells: Mapping[str, object], keys: Mapping[str, object]) -> dict[str, bool]:
    """Return whether each score of a row is positive, by its column. A list of scores counts as its highest."""
    # With a `completion`, a label of 0 may be the false of TRL's unpaired preferences, or a class.
    is_unpaired = "label" in cells and str(keys.get("response")).strip().casefold() == "completion"
    signs = {}
    for purpose in (*SCORES, "label") if is_unpaired else SCORES:
        if purpose in cells:
            value = cells[purpose]
            scores = value if isinstance(value, list) else [value]
            known = [number for number in map(_as_number, scores) if not is_missing(number)]
            if known:
                signs[str(keys[purpose])] = any(number and number > 0 for number in known)
    return signs


def _is_false(value: object, *, takes_zero: bool) -> bool:
    if takes_zero:
        return as_flag(value) is False
    return str(value).strip().lower() == "false"


def _as_number(value: object) -> float | None:
    """Read a number, or return None. CSV holds numbers as text, and Parquet may hold them as decimals."""
    flag = as_flag(value)
    if flag is not None:
        return float(flag)
    try:
        return float(value if isinstance(value, Real) else str(value))
    except (ValueError, OverflowError):
        return None
