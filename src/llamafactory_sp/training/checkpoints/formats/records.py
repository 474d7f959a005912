"""Bringing an older record up to today's keys, and what such a record cannot tell."""

import logging
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

_SETTINGS_ADDED_LATER = ("rope_theta", "loraplus_lr_ratio", "teacher_model")
"""A release that did not record these did not offer them either."""
_ENCODED_ANEW = (
    "thoughts and loss flags are read, more orders of roles train, named templates give LLaMA-Factory's tokens, "
    "cut prompts keep their header, media placeholders are unlabelled, pre-training texts start with BOS, "
    "templates print the run's first day, test files are left out of folders, and no held-out row also trains"
)


def with_todays_keys(content: dict[str, Any]) -> dict[str, Any]:
    """Return a record's JSON with every key of today's format. What was not recorded is None or empty."""
    run = content["run"]
    # Version 1 names the base only under LoRA, where it is frozen.
    run = {"base": run["frozen_base"], "first_day": "", "weights": None} | run
    run["settings"] = dict.fromkeys(_SETTINGS_ADDED_LATER, "unset") | run["settings"]
    # Version 2 has a flag for a run that version 1 began.
    first_version = 1 if content.get("is_early") else content["format_version"]
    return {"files": None, "checksums": None, "first_version": first_version} | content | {"run": run}


def explain_other_encoding(first_day: str) -> str:
    """Return why the data may only seem to have changed, if the record is from before runs had a first day."""
    return "" if first_day else f"perhaps only because this release encodes it differently: {_ENCODED_ANEW}"


def compare_base_by_name(checkpoint: Path, saved_base: str, base: str) -> None:
    """Before version 3 there is no checksum of the starting weights, so another name earns only a warning."""
    if saved_base not in ("", base):
        logger.warning(
            "%s was trained on %s, and is too old to know those weights. Make sure that %s is the same.",
            checkpoint,
            saved_base,
            base,
        )
