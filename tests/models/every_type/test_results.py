import json
from pathlib import Path

from llamafactory_sp.families.family import FAMILIES
from scripts.models_page import PAGE, markdown_page

RESULTS = json.loads(Path(__file__).with_name("results.json").read_text())["types"]


def test_no_type_was_wrong_and_no_tested_family_was_refused():
    assert {result["verdict"] for result in RESULTS.values()} == {"exact", "one rank", "refused", "not built"}
    tested = [name for name, family in FAMILIES.items() if family.is_tested]
    assert {name: RESULTS[name]["verdict"] for name in tested} == dict.fromkeys(tested, "exact")


def test_the_page_is_current():
    assert PAGE.read_text() == markdown_page(), "run `make docs`"
