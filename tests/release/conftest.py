import shutil
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda folder: folder.name)
def _in_a_copy_of_each_release(request, tmp_path, monkeypatch):
    """The stored configs and records name their files by relative paths."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))
