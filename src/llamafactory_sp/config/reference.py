"""Generate `--help` and the option reference from the declarations."""

import textwrap
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from pydantic import TypeAdapter

from llamafactory_sp.config.options import SECTIONS, Section

PASS_THROUGH = "The fields of transformers' `TrainingArguments` (`learning_rate`, `bf16`, `do_train`, ...) pass through"


class Entry(NamedTuple):
    """An option or a flag, as the reference shows it."""

    name: str
    default: str
    meaning: str


def entries(section: type[Section]) -> Iterator[Entry]:
    for name, schema in TypeAdapter(section).json_schema()["properties"].items():
        meaning = schema["description"]
        first_type = schema.get("anyOf", [schema])[0]
        if "enum" in first_type:
            choices = ", ".join(f"`{choice}`" for choice in first_type["enum"])
            meaning += f" One of {choices}."
        yield Entry(name, format_default(schema["default"]), meaning)


def format_default(default: object) -> str:
    """Write a default as it would be typed on the command line."""
    if default is None:
        return ""
    if isinstance(default, list | tuple):
        default = ",".join(map(str, default))
    return str(default).lower()


def help_text(names: Container[str]) -> str:
    """Return the help for `names`, which holds options, whole sections, and `trainer` for `TrainingArguments`."""
    blocks = []
    for section_name, section in SECTIONS.items():
        shown = [entry for entry in entries(section) if section_name in names or entry.name in names]
        if shown:
            blocks.append(help_block(str(section.__doc__), shown))
    if "trainer" in names:
        blocks.append(f"{PASS_THROUGH}.")
    return "\n\n".join(blocks)


def help_block(title: str, shown: Iterable[Entry]) -> str:
    lines = [f"{title}:"]
    for name, default, meaning in shown:
        lines.append(f"  --{name} (default: {default})" if default else f"  --{name}")
        lines += textwrap.wrap(meaning, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)
