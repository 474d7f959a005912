"""Token for token against what LLaMA-Factory recorded."""

import datetime
import json

import pytest

from llamafactory_sp.data.templates import tools
from tests.support.data import ORACLE, Prepared
from tests.support.models import SMOLLM2


class RecordingDay(datetime.date):
    @classmethod
    def today(cls):
        return cls(2026, 12, 25)


@pytest.mark.parametrize("path", sorted((ORACLE / "expected").glob("*.json")), ids=lambda path: path.stem)
def test_ids_and_labels_match(path, monkeypatch):
    monkeypatch.setattr(tools, "date", RecordingDay)
    recorded = json.loads(path.read_text())
    prepared = Prepared(recorded["settings"] | {"model_name_or_path": SMOLLM2, "dataset_dir": ORACLE / "data"})
    expected = [
        (example[f"{side}input_ids"], example.get(f"{side}labels", example[f"{side}input_ids"]))
        for example in recorded["examples"]
        for side in (("chosen_", "rejected_") if "chosen_labels" in example else ("",))
    ]
    assert prepared.samples() == expected
    assert prepared.tokenizer.eos_token_id == recorded["meta"]["eos_token_id"]
    assert prepared.tokenizer.pad_token_id == recorded["meta"]["pad_token_id"]
