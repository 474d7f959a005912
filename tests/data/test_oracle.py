"""Token for token against what LLaMA-Factory recorded."""

import json

import pytest

from llamafactory_sp import UserError
from llamafactory_sp.data.samples import chats, labelling
from llamafactory_sp.data.templates.table import MODEL_TEMPLATE_NAMES
from tests.data.oracle.every_template import CASES, digest, marking_tokenizer, rows_for
from tests.support.data import ORACLE, Prepared
from tests.support.models import SMOLLM2
from tests.support.templates import DAY, Encoded

RECORDED = json.loads((ORACLE / "templates.json").read_text(encoding="utf-8"))


@pytest.fixture(autouse=True)
def cut_through_markup(monkeypatch):
    """LLaMA-Factory cuts as we would if we knew of no markup. Its choice of turns and lengths is compared."""

    def label_dialogue(dialogue, options, outline):
        return labelling.label_dialogue(dialogue._replace(prefix_length=0), options)

    monkeypatch.setattr(chats.ChatEncoder, "_outline", lambda *_: None)
    monkeypatch.setattr(chats, "label_dialogue", label_dialogue)


@pytest.mark.parametrize("path", sorted((ORACLE / "expected").glob("*.json")), ids=lambda path: path.stem)
def test_ids_and_labels_match(path):
    recorded = json.loads(path.read_text())
    settings = recorded["settings"] | {"model_name_or_path": SMOLLM2, "dataset_dir": ORACLE / "data"}
    prepared = Prepared(settings, day=DAY)
    expected = [
        (example[f"{side}input_ids"], example.get(f"{side}labels", example[f"{side}input_ids"]))
        for example in recorded["examples"]
        for side in (("chosen_", "rejected_") if "chosen_labels" in example else ("",))
    ]
    assert prepared.samples() == expected
    assert prepared.tokenizer.eos_token_id == recorded["meta"]["eos_token_id"]
    assert prepared.tokenizer.pad_token_id == recorded["meta"]["pad_token_id"]


@pytest.mark.parametrize("name", sorted(RECORDED.keys() - MODEL_TEMPLATE_NAMES))
def test_every_named_template_matches_on_a_base_model(name):
    tokenizer = marking_tokenizer()
    for case, options in CASES.items():
        tokenizer.chat_template = None
        if RECORDED[name][case] is None:
            with pytest.raises(UserError, match="train_on_prompt"):
                Encoded(tokenizer, [], template=name, **options)
            continue
        expected, *failed = RECORDED[name][case]
        rows = [row for place, row in enumerate(rows_for(case, RECORDED[name]["markers"])) if place not in failed]
        assert digest(Encoded(tokenizer, rows, template=name, **options).samples) == expected, case
