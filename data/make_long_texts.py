"""Writes long texts for docs/extending.md: the language reference that comes with Python, under the PSF licence."""

import json
from pathlib import Path
from pydoc_data.topics import topics

FOLDER = Path("saves/long_texts")
HELD_OUT_CHARACTERS = 70_000

if __name__ == "__main__":
    # Topics quote each other, and no paragraph may be both trained on and held out.
    paragraphs = dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    text = "\n\n".join(paragraphs)
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, part in (("train", text[:-HELD_OUT_CHARACTERS]), ("held_out", text[-HELD_OUT_CHARACTERS:])):
        (FOLDER / f"{name}.jsonl").write_text(json.dumps({"text": part}) + "\n")
