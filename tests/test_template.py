"""What a fork relies on: it can rename the project, delete parts of it, and lift `zero/` out."""

import ast
import os
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest

from tests.harness import ROOT, summary
from tests.toys import toy

PACKAGE = ROOT / "src/isotrain"
NEW_NAME = "renamed_fork"


def imports(file, top_level_only=False):
    tree = ast.parse(file.read_text())
    for node in tree.body if top_level_only else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = "." * node.level + (node.module or "")
            yield from (f"{prefix}.{alias.name}" if node.module else prefix for alias in node.names)


def test_zero_imports_nothing_else_of_the_project():
    found = {name for file in (PACKAGE / "zero").glob("*.py") for name in imports(file)}
    assert not any(name.startswith("..") for name in found)
    outside = {name.partition(".")[0] for name in found} - {""} - sys.stdlib_module_names
    assert outside == {"torch", "safetensors"}


def test_imports_point_one_way():
    def part(file):
        return file.relative_to(PACKAGE).with_suffix("").as_posix().removesuffix("/__init__")

    files = {f"isotrain.{part(file).replace('/', '.')}": file for file in PACKAGE.rglob("*.py")}
    graph = {
        module: {
            name if name in files else name.rpartition(".")[0]
            for name in imports(file, top_level_only=True)
        }
        for module, file in files.items()
    }
    assert "isotrain.training.passes" in graph["isotrain.trainer"]
    TopologicalSorter(graph).prepare()  # raises on a cycle, and names it


@pytest.fixture
def fork(tmp_path):
    for name in ("src", "conf", "scripts", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("train.py", "pyproject.toml", "Makefile", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path)
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    return tmp_path


def python(*arguments, cwd):
    env = {**os.environ, "PYTHONPATH": str(cwd / "src")}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=200)


def test_a_renamed_fork_trains_without_the_examples_planning_and_sweeping(fork):
    examples = "models/gpt models/hf* models/resnet data/text data/stories data/nanogpt data/pairs"
    for pattern in [*examples.split(), "data/labelled", "data/images", "data/sequences"]:
        for file in (fork / "src/isotrain").glob(f"{pattern}.py"):
            file.unlink()
    for name in ("planning", "sweeping"):
        shutil.rmtree(fork / "src/isotrain" / name, ignore_errors=True)

    assert python("scripts/rename.py", NEW_NAME, cwd=fork).returncode == 0
    texts = [file for file in fork.rglob("*.*") if file.suffix in (".py", ".yaml", ".toml", ".md")]
    assert [file for file in texts if "isotrain" in file.read_text().lower()] == []

    done = python("train.py", *toy(), "sharding=zero", "device=cpu", "run_dir=run", cwd=fork)
    assert done.returncode == 0, done.stderr
    assert summary(fork / "run")["status"] == "finished"
    listed = python("-m", NEW_NAME, "--help", cwd=fork).stdout
    assert "verify" in listed
    assert "sweep" not in listed


@pytest.mark.parametrize("name", ["", "My-Project", "json", "train", "x; echo"])
def test_a_name_that_cannot_be_the_package_is_refused(fork, name):
    assert "NAME" in python("scripts/rename.py", name, cwd=fork).stderr
    assert (fork / "src/isotrain").is_dir()
