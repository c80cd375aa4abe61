"""Programs written against the release keep working. stored/ lists what it had."""

import importlib
import inspect
import json
import pkgutil
from pathlib import Path

import pytest

from isotrain.aliases import ALIASES

STORED = Path(__file__).parent / "stored"
# Each name's parameters, as in `a b= * c= **rest`, where `=` marks a default. null: no function.
ARGUMENTS = json.loads((STORED / "arguments.json").read_text())


@pytest.mark.parametrize("module", (STORED / "modules.txt").read_text().split())
def test_a_released_module_imports(module):
    assert importlib.import_module(module).__doc__ or module.endswith("__main__")


def accepts_every_call(function, released):
    """Whether the released parameters keep their names, places and defaults."""
    now = list(inspect.signature(function).parameters.values())
    by_name, by_position = {p.name: p for p in now}, True
    for place, word in enumerate(released.split()):
        by_position &= not word.startswith("*")
        if word == "*":
            continue
        found = by_name.pop(word.strip("*="), None)
        if found is None or (word.endswith("=") and found.default is found.empty):
            return False
        if by_position and (now.index(found) != place or found.kind is found.KEYWORD_ONLY):
            return False
    return all(p.default is not p.empty or "*" in str(p) for p in by_name.values())


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_released_name_keeps_its_arguments(name):
    found = pkgutil.resolve_name(name)
    assert ARGUMENTS[name] is None or accepts_every_call(found, ARGUMENTS[name])


def test_the_comparison_of_arguments_can_fail():
    assert accepts_every_call(lambda a, b=1, new=2, *, c=3: None, "a b= * c=")
    for changed in (lambda b, a: 0, lambda a, b: 0, lambda a, *, b=1: 0, lambda a, b=1, *, c: 0):
        assert not accepts_every_call(changed, "a b=")


@pytest.mark.parametrize("old", ALIASES)
def test_each_alias_leads_somewhere(old):
    module = importlib.import_module(f"isotrain.{old}")
    for entry in ALIASES[old].split():
        name, _, home = entry.rpartition("=")
        found = pkgutil.resolve_name(f"isotrain.{home}")
        assert getattr(module, name) is found if name else inspect.ismodule(found)
    assert not hasattr(module, "never_there")
