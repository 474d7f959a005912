"""The options, commands and functions that a release offered. Later ones may add to them."""

import inspect
import json
from pathlib import Path

import pytest

import llamafactory_sp
from llamafactory_sp.cli.main import main
from llamafactory_sp.training.options import parse_options

SECTIONS = ("run", "parallel", "model", "data", "lora", "freeze", "vision", "preference", "export")


@pytest.fixture
def interface(monkeypatch):
    monkeypatch.delenv("ALLOW_EXTRA_ARGS", raising=False)  # it lets any name pass
    return json.loads(Path("interface.json").read_text())


def values_of(names, given):
    """As JSON holds them, and from whichever section has them."""
    options = parse_options(given)
    sections = [getattr(options, section) for section in SECTIONS]
    found = {name: getattr(section, name) for section in sections for name in names if hasattr(section, name)}
    return json.loads(json.dumps(found))


def refusals(values):
    messages = []
    for name, value in values.items():
        try:
            parse_options({name: value})
        except llamafactory_sp.UserError as error:
            messages.append(str(error))
    return messages


def test_our_options_keep_their_names_and_defaults(interface):
    defaults = interface["defaults"]
    assert values_of(defaults, {}) == defaults
    assert values_of(defaults, defaults) == defaults


def test_our_options_keep_their_choices(interface):
    for name, choices in interface["choices"].items():
        assert [values_of([name], {name: choice})[name] for choice in choices] == choices


def test_old_names_set_the_same_options(interface):
    defaults = interface["defaults"]
    for name, old in interface["old_names"].items():
        assert values_of(defaults, {name: old["value"]}) == defaults | old["sets"]


@pytest.mark.parametrize("origin", ["trainer", "llama_factory"])
def test_the_names_of_other_tools_are_still_accepted(interface, origin):
    assert refusals(interface["accepted"][origin]) == []


def test_the_commands_still_run_with_their_flags(interface):
    arguments = {
        "train": ["configs/full.json", "--max_steps", "1", "output_dir=trained"],
        "plan": ["configs/full.json", "--gpus", "1"],
        "needle": ["configs/full.json", "--lengths", "300", "--depths", "50", "output_dir=scored"],
        "inspect": ["configs/full.json", "--dump", "samples.json"],
        "verify": ["configs/full.json", "--tiny", "--max_tokens", "64"],
        "export": ["configs/export.json"],
    }
    statuses = {command: main([command, *arguments.get(command, [])]) for command in interface["commands"]}
    assert statuses == dict.fromkeys(interface["commands"], 0)
    assert all(Path(path).is_file() for path in ("trained/model.safetensors", "samples.json", "out/model.safetensors"))


def test_the_public_names_keep_their_signatures(interface):
    offered = {name for name in llamafactory_sp.__all__ if hasattr(llamafactory_sp, name)}
    assert set(interface["public_names"]) <= offered
    for name, released in interface["signatures"].items():
        parameters = list(inspect.signature(getattr(llamafactory_sp, name)).parameters.values())
        kept, added = parameters[: len(released)], parameters[len(released) :]
        assert [f"{each.kind.name} {each.replace(annotation=each.empty)}" for each in kept] == released
        assert all(each.default is not each.empty for each in added)
