"""Rewrite the generated part of docs/models.md, from the families' specs and the results of `make models`."""

import json
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from llamafactory_sp.families.family import FAMILIES, Family

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "models.md"
RESULTS = ROOT / "tests" / "models" / "every_type" / "results.json"
MARK = "<!-- `make docs` generates the rest of this page. -->"
_VERDICTS = {
    "exact": "exact",
    "one rank": "refused above `sequence_parallel_size: 1`",
    "refused": "refused",
    "not built": "not built",
}


def markdown_page() -> str:
    recorded = json.loads(RESULTS.read_text())
    written = PAGE.read_text().partition(MARK)[0]
    return "\n".join(
        [written + MARK, "", *_tested_families(), "", *_every_type(recorded["types"], recorded["transformers"]), ""]
    )


def _tested_families() -> Iterator[str]:
    yield from ("## Tested families", "", "| `model_type` | Data | What is particular |", "|---|---|---|")
    specs: list[type[Family]] = [spec for spec in dict.fromkeys(FAMILIES.values()) if spec.is_tested]
    for spec in sorted(specs, key=lambda spec: (bool(spec.media), spec.model_types)):
        media_kinds = spec.media.kinds if spec.media else ()
        data = ", ".join(["text", *media_kinds])
        docstring = spec.__doc__ or sys.modules[spec.__module__].__doc__ or ""
        summary = docstring.partition("\n")[0]
        yield f"| {_names(spec.model_types)} | {data} | {summary} |"


def _every_type(results: dict[str, dict[str, str]], version: str) -> Iterator[str]:
    types: dict[str, list[str]] = {verdict: [] for verdict in _VERDICTS}
    for name, result in results.items():
        types[result["verdict"]].append(name)
    counts = ", ".join(f"{len(types[verdict])} are {meaning}" for verdict, meaning in _VERDICTS.items())
    yield from (f"## Every type in transformers {version}", "")
    yield from _paragraph(
        f"`make models` builds a tiny random model of each of the {len(results)} types that generate text, and runs "
        f"one packed step of text on two ranks against stock transformers. Of them, {counts}. None is wrong."
    )
    yield from _paragraph(
        "Each model has every kind of layer that its type offers, whether or not its default config does: each kind "
        "of attention and of MLP, shared keys, n-gram embeddings and so on. A type is exact only if all of them are. "
        "A checkpoint that lacks the kind named below may still pass the structural check."
    )
    yield from ("### Exact, besides the tested ones", "")
    yield from _paragraph(_names(name for name in types["exact"] if not FAMILIES.get(name, Family).is_tested) + ".")
    yield from ("### On one rank only", "")
    yield from _by_cause({name: results[name]["reason"] for name in types["one rank"]})
    unbuilt = _names(name for name in types["one rank"] if "not_run" in results[name])
    yield from _paragraph(
        f"Their step on one rank is exact too. For want of a small model, it was not run for {unbuilt}."
    )
    yield from ("### Refused", "")
    yield from _by_cause({name: results[name]["reason"] for name in types["refused"]})
    yield from ("### Not built", "")
    yield from _paragraph(
        "The default config of these gives no small model that stock transformers runs on text alone, or they need "
        "another package, such as timm. "
        f"A real checkpoint gets the structural check like any other: {_names(types['not built'])}."
    )[:-1]


def _by_cause(messages: dict[str, str]) -> Iterator[str]:
    """Yield a table of model types, grouped by what their refusal says that the model has."""
    names = defaultdict(list)
    for name, message in messages.items():
        _, _, after_has = message.partition(" has ")
        cause = re.split(r"[.(]|, and only", after_has)[0].strip()
        names[cause].append(name)
    yield from ("| It has | `model_type` |", "|---|---|")
    yield from (f"| {cause} | {_names(names[cause])} |" for cause in sorted(names))
    yield ""


def _names(model_types: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in model_types)


def _paragraph(text: str) -> list[str]:
    """Return the text's wrapped lines, and a blank line after them."""
    return [*textwrap.wrap(text, 120, break_on_hyphens=False), ""]


if __name__ == "__main__":
    PAGE.write_text(markdown_page())
