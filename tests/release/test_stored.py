"""What release 0.1.0 wrote goes on, on that release's curve. Never write stored/ again.

Each run in it was interrupted. commands.json has the overrides that began it, and curves.json what
that command logged when unbroken. The sweep has pruned two trials, and was stopped in the third.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.harness import ROOT, curve, isotrain, summary

STORED = Path(__file__).parent / "stored"
COMMANDS = json.loads((STORED / "commands.json").read_text())
CURVES = json.loads((STORED / "curves.json").read_text())
RUNS = ["dropout", "batch_norm", "chat", "own", "branch"]


@pytest.fixture
def home(tmp_path):
    return shutil.copytree(STORED, tmp_path / "home")


def assert_released_curve(folder, name=None):
    for metric, values in CURVES[name or folder.name].items():
        assert list(curve(folder, metric).values()) == pytest.approx(values, rel=1e-5), metric


def original_command(name):
    start = ["branch", "dropout"] if name == "branch" else [ROOT / "train.py"]
    return [*start, *COMMANDS[name], f"run_dir={name}"]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_by_resume_on_another_layout(name, home):
    was_sharded = summary(home / name)["num_processes"] > 1
    layout = ["sharding=ddp", "num_processes=1"] if was_sharded else ["sharding=zero"]
    assert "resuming after update" in isotrain("resume", name, *layout, cwd=home)
    assert_released_curve(home / name)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_run_goes_on_by_its_original_command(name, home):
    assert "resuming after update" in isotrain(*original_command(name), cwd=home)
    assert_released_curve(home / name)
    # Its config is now in today's format, and still has the release's defaults.
    assert "is finished" in isotrain(*original_command(name), cwd=home)


def test_a_branch_without_a_change_repeats_the_stored_run(home):
    isotrain("branch", "batch_norm", "run_dir=again", cwd=home)
    assert_released_curve(home / "again", "batch_norm")


def test_a_pruned_sweep_goes_on_by_its_original_command(home):
    isotrain(ROOT / "sweep.py", *COMMANDS["sweep"], "sweep.dir=sweep", cwd=home)
    trials = sorted(home.glob("sweep/trial-*"))
    assert [summary(trial)["status"] for trial in trials] == ["pruned", "finished", "pruned"]
    for trial in trials:
        assert_released_curve(trial)


@pytest.mark.slow
def test_a_trial_of_the_sweep_goes_on_by_resume(home):
    isotrain("resume", home / "sweep/trial-001")
    assert_released_curve(home / "sweep/trial-001")


def test_a_fork_with_the_released_train_py_and_conf(home):
    shutil.copytree(STORED / "sweep/conf", home / "conf")
    isotrain(home / "train.py", *COMMANDS["dropout"], "run_dir=new", cwd=home)
    assert_released_curve(home / "new", "dropout")
