"""The option reference, generated from the declarations."""

import textwrap
from collections.abc import Container, Iterable, Iterator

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


def help_text(names: Container[str]) -> str:
    """`names` holds options, whole sections, and `trainer` for the Trainer's fields."""
    blocks = []
    for key, section in SECTIONS.items():
        if shown := [entry for entry in entries(section) if key in names or entry[0] in names]:
            blocks.append(help_block(str(section.__doc__), shown))
    return "\n\n".join([*blocks, *([f"{PASS_THROUGH}."] if "trainer" in names else [])])


def help_block(title: str, shown: Iterable[tuple[str, str, str]]) -> str:
    lines = [f"{title}:"]
    for name, default, meaning in shown:
        lines.append(f"  --{name}" + (f" (default: {default})" if default else ""))
        lines += textwrap.wrap(meaning, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)
