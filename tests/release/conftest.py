import shutil
from pathlib import Path

import pytest

from tests.support.sweep import swept

LATEST = "a945005"
RELEASES = sorted(path.parent.name for path in Path(__file__).parent.glob("*/interface.json"))


@pytest.fixture(autouse=True, params=[name if name == LATEST else swept(name) for name in RELEASES])
def release(request, tmp_path, monkeypatch):
    """Return a release's folder, and work in a copy of it, as its configs name their files by relative paths.

    The copy has no checkpoints, since a test needs only one of them.
    """
    folder = Path(__file__).with_name(request.param)
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "release", ignore=shutil.ignore_patterns("checkpoint-*")))
    return folder
