"""What a fork relies on: it can rename the project and delete parts of it."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.harness import ROOT, summary
from tests.parts import MISSING, PARTS, documented_files
from tests.toys import toy

NEW_NAME = "renamed_fork"


@pytest.fixture
def fork(tmp_path):
    junk = shutil.ignore_patterns("__pycache__", "outputs")
    for name in ("src", "conf", "scripts", "tests", "docs", "examples", "benchmarks"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=junk)
    for file in filter(os.path.isfile, ROOT.iterdir()):
        if file.name != ".git":
            shutil.copy(file, tmp_path)
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    return tmp_path


def python(*arguments, cwd, fork=None, timeout=200):
    env = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    env["PYTHONPATH"] = str((fork or cwd) / "src")
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout
    )


def output_of(*arguments, **options):
    done = python(*arguments, **options)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr
    return done.stdout


def rename_and_delete(fork, parts):
    output_of("scripts/rename.py", NEW_NAME, cwd=fork)
    patterns = documented_files()
    for path in {path for part in parts for one in patterns[part] for path in fork.glob(one)}:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def assert_it_trains_the_tutorial(fork):
    assert "sharding: " in output_of("train.py", "--help", cwd=fork)
    options = ["--config-dir=conf", "experiment=regression", "sharding=zero", "device=cpu"]
    options += ["trainer.epochs=10", "logger=none", f"run_dir={fork}/run"]
    output_of("-m", NEW_NAME, "train", *options, cwd=fork / "examples/regression", fork=fork)
    assert summary(fork / "run")["val/r2"] > 0.9


def test_the_docs_list_each_part_with_files_that_exist():
    patterns = documented_files()
    assert patterns.keys() == PARTS.keys()
    shared = {one for part in MISSING for one in patterns[part]}
    for part in PARTS.keys() - MISSING:
        assert [one for one in set(patterns[part]) - shared if not any(ROOT.glob(one))] == []


@pytest.mark.slow
def test_a_renamed_fork_trains_without_any_of_the_parts(fork):
    rename_and_delete(fork, PARTS)
    texts = [file for file in fork.rglob("*.*") if file.suffix in (".py", ".yaml", ".toml", ".md")]
    assert [file for file in texts if "isotrain" in file.read_text().lower()] == []
    assert_it_trains_the_tutorial(fork)
    listed = output_of("-m", NEW_NAME, "--help", cwd=fork)
    assert "verify" in listed and "sweep" not in listed
    assert "conf/model/" in python("train.py", cwd=fork).stderr


@pytest.mark.slow
@pytest.mark.parametrize("part", sorted(PARTS.keys() - MISSING))
def test_each_part_can_be_deleted_by_itself(fork, part):
    rename_and_delete(fork, [part])
    assert_it_trains_the_tutorial(fork)
    output_of("-m", "pytest", "-q", "-k", "test_configs or test_architecture.py", cwd=fork)


@pytest.mark.parametrize("name", ["", "My-Project", "json", "train", "x; echo"])
def test_a_name_that_cannot_be_the_package_is_refused(fork, name):
    assert "NAME" in python("scripts/rename.py", name, cwd=fork).stderr
    assert (fork / "src/isotrain").is_dir()


@pytest.mark.slow
def test_a_strategy_of_ones_own_with_a_new_key(fork):
    def replace(file, old, new):
        text = (fork / "src/isotrain" / file).read_text()
        assert old in text
        (fork / "src/isotrain" / file).write_text(text.replace(old, new))

    replace(
        "config/schema.py",
        '"fsdp", "auto"]\n',
        '"fsdp", "auto", "my_own"]\n    loud: bool = True\n',
    )
    (fork / "conf/sharding/my_own.yaml").write_text("strategy: my_own\nloud: true")
    (fork / "src/isotrain/sharding/my_own.py").write_text(
        "from isotrain.sharding.ddp import Ddp\n"
        "class MyOwn(Ddp):\n"
        "    OPTIONS = ('loud',)\n"
        "    def __init__(self, *arguments, loud, **options):\n"
        "        print('loud is', loud)\n"
        "        super().__init__(*arguments, **options)\n"
    )
    train = ["train.py", *toy(), "device=cpu", "run_dir=run", "trainer.pause_at=3"]
    limit = ["memory_limit=1GiB"] * ("planning" not in MISSING)
    done = python(*train, "sharding=my_own", "sharding.loud=false", *limit, cwd=fork)
    assert "loud is False" in done.stdout
    assert not limit or "is planned as ddp" in done.stdout + done.stderr
    done = python(*train, "trainer.pause_at=null", cwd=fork)
    assert summary(fork / "run")["status"] == "finished"
    assert "unused" not in done.stdout + done.stderr
