"""Telling a file that was cut short from a whole one, by its format alone."""

import json
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open


def opens(path: Path) -> bool:
    """Return whether the file ends as its format demands. A file of any other format passes."""
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "pt")
    except (ValueError, SafetensorError):
        return False
    if path.suffix in (".pt", ".pth", ".bin"):
        return zipfile.is_zipfile(path)
    return True
