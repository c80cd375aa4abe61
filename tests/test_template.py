"""What a fork relies on: it can rename the project and delete parts of it."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.harness import ROOT, summary
from tests.toys import toy

NEW_NAME = "renamed_fork"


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
        shutil.rmtree(fork / "src/isotrain/commands" / name)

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
