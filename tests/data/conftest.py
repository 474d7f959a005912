import json

import pytest

from tests.support.data import Prepared, json_lines


@pytest.fixture
def data_options(tiny_model, tmp_path):
    return {
        "model_name_or_path": tiny_model(),
        "template": "chatml",
        "dataset_dir": tmp_path,
        "cache_dir": tmp_path / "cache",
    }


@pytest.fixture
def prepare(data_options, tmp_path):
    """Writes rows, text or bytes to a file, perhaps with an entry in dataset_info.json, and prepares it."""

    def write_and_prepare(content, name="rows.jsonl", entry=None, **options):
        content = json_lines(content) if isinstance(content, list) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        if entry is not None:
            (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": {"file_name": name, **entry}}))
        return Prepared(data_options | {"dataset": name if entry is None else "mine"} | options)

    return write_and_prepare
