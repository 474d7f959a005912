"""The option reference, generated from the declarations."""

import textwrap
from collections.abc import Iterator

from pydantic import TypeAdapter

from llamafactory_sp.config.options import SECTIONS, Section

PASS_THROUGH = "The fields of transformers' `TrainingArguments` (`learning_rate`, `bf16`, `do_train`, ...) pass through"


def entries(section: type[Section]) -> Iterator[tuple[str, str, str]]:
    """Each option's name, default and meaning."""
    for name, option in TypeAdapter(section).json_schema()["properties"].items():
        choices = ", ".join(f"`{choice}`" for choice in option.get("anyOf", [option])[0].get("enum", ()))
        default = ",".join(option["default"]) if isinstance(option["default"], list) else option["default"]
        yield (
            name,
            "" if default is None else str(default).lower(),
            option["description"] + (choices and f" One of {choices}."),
        )


def help_text() -> str:
    lines = []
    for section in SECTIONS.values():
        lines.append(f"{section.__doc__}:")
        for name, default, meaning in entries(section):
            lines.append(f"  --{name}" + (f" (default: {default})" if default else ""))
            lines += textwrap.wrap(meaning, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
        lines.append("")
    return "\n".join([*lines, f"{PASS_THROUGH}."])
