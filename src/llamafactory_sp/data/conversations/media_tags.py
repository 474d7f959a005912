"""The tags that stand for images and videos in a row's text."""

import os
import re

VARIABLES = {"image": "IMAGE_PLACEHOLDER", "video": "VIDEO_PLACEHOLDER"}


def media_tags() -> dict[str, str]:
    """Return the tag of each kind of media. As in LLaMA-Factory, the environment may rename them."""
    return {kind: os.environ.get(variable) or f"<{kind}>" for kind, variable in VARIABLES.items()}


def tag_pattern() -> re.Pattern[str]:
    """Return a pattern that matches any tag. A match's `lastgroup` is its kind."""
    return re.compile("|".join(f"(?P<{kind}>{re.escape(tag)})" for kind, tag in media_tags().items()))
