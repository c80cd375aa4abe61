"""Imports point one way, those inside functions and by name too."""

import ast
import re
import sys
from graphlib import CycleError, TopologicalSorter

import pytest

from isotrain.commands import COMMANDS
from tests.harness import ROOT

PACKAGE = ROOT / "src/isotrain"
# A part may import those before it.
LAYERS = (
    "errors files paths zero config launch checkpoint sharding optim training data models build"
)
LAYERS += " runs tracking lifecycle trainer commands cli __main__"
FILES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}


def imported_names(source, package):
    """Each dotted name that the source imports, anywhere, by a statement or by a call."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = [package.rsplit(".", node.level - 1)[0]] if node.level else []
            base = ".".join([*above, *filter(None, [node.module])])
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and "import_" in ast.unparse(node.func):
            yield from (one.value for one in node.args[:1] if isinstance(one, ast.Constant))


def names_in(module):
    is_package = FILES[module].name == "__init__.py"
    package = module if is_package else module.rpartition(".")[0]
    return set(imported_names(FILES[module].read_text(), package))


def dependencies(module):
    names = names_in(module)
    # These two put the names together.
    if module == "isotrain.cli":
        names |= {f"isotrain.commands.{entry[0]}" for entry in COMMANDS.values()}
    if module == "isotrain.sharding":
        names |= {name for name in FILES if name.startswith("isotrain.sharding.")}
    modules = (name if name in FILES else name.rpartition(".")[0] for name in names)
    return {name for name in modules if name in FILES and name != module}


def test_imports_inside_functions_and_by_name_are_seen():
    source = "def f():\n  from .. import b\n  import c\n  import_module('isotrain.d')"
    assert set(imported_names(source, "isotrain.a")) == {"isotrain.b", "c", "isotrain.d"}
    graph = {module: dependencies(module) for module in FILES}
    graph["isotrain.runs.job"].add("isotrain.trainer")
    with pytest.raises(CycleError):
        TopologicalSorter(graph).prepare()


def test_no_modules_import_each_other():
    graph = {module: dependencies(module) for module in FILES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)


def test_a_part_imports_only_the_parts_below_it():
    def layer(module):
        return LAYERS.split().index(module.split(".")[1])

    modules = FILES.keys() - {"isotrain"}
    upward = [(a, b) for a in modules for b in dependencies(a) if layer(b) > layer(a)]
    assert upward == []


def test_the_engine_never_imports_the_project():
    names = {name.partition(".")[0] for module in FILES for name in names_in(module)}
    own = {path.name for path in PACKAGE.parent.iterdir()} - {"isotrain"}
    assert names.isdisjoint({"project", "tests", *own})


def test_zero_imports_nothing_else_of_the_project():
    inside = [module for module in FILES if module.startswith("isotrain.zero")]
    assert not any("isotrain" in FILES[module].read_text() for module in inside)
    names = {name for module in inside for name in names_in(module)}
    outside = {name.partition(".")[0] for name in names if not name.startswith("isotrain.zero.")}
    assert outside - sys.stdlib_module_names == {"torch", "safetensors"}


def test_private_names_of_torch_are_in_one_module():
    def private(node):
        if isinstance(node, ast.ImportFrom) and re.match(r"torch.*\._", node.module or ""):
            return node.module
        own = isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "super()")
        if isinstance(node, ast.Attribute) and not own and re.match(r"_[^_]", node.attr):
            return node.attr

    found = {
        private(node)
        for module, file in FILES.items()
        if module != "isotrain.zero.torch_internals"
        for node in ast.walk(ast.parse(file.read_text()))
    }
    # Of Python, Hydra, Accelerate, transformers and peft.
    others = {
        "_exit",
        "_getframe",
        "_replace",
        "_shared_state",
        "_disable_adapters",
        "_init_weights",
        "_keep_in_fp32_modules_strict",
        "_instances",
        "_resolvers",
        "_model_mapping",
        "_is_hf_initialized",
    }
    assert found - others == {None}
