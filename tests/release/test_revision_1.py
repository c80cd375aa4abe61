"""What format 1's first revision wrote goes on, on its own curve. Never write revision_1/ again.

It holds a run that was interrupted after update 3 of 6; a sweep with a finished, an interrupted and
a pending trial, and its copy of conf/; and the curves of both when unbroken.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.harness import ROOT, curve, isotrain, summary

STORED = Path(__file__).parent / "revision_1"
COMMANDS = json.loads((STORED / "commands.json").read_text())
CURVES = json.loads((STORED / "curves.json").read_text())


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED / "run", tmp_path / "run")


def assert_released_curve(folder, name="run"):
    assert summary(folder)["status"] == "finished"
    for metric, values in CURVES[name].items():
        assert list(curve(folder, metric).values()) == pytest.approx(values, rel=1e-5), metric


def test_a_run_goes_on_by_resume_on_another_layout(run):
    assert "resuming after update 3" in isotrain("resume", run, "sharding=ddp", "num_processes=1")
    assert_released_curve(run)


def test_a_run_goes_on_by_its_original_command(run):
    output = isotrain(ROOT / "train.py", *COMMANDS["run"], f"run_dir={run}")
    assert "resuming after update 3" in output
    assert_released_curve(run)


def test_a_run_is_evaluated_exported_and_sampled(run):
    row = json.loads(isotrain("eval", run).splitlines()[-1])
    assert row == {"step": 3, "val/loss": pytest.approx(CURVES["run"]["val/loss"][0], rel=1e-5)}
    isotrain("export", run)
    assert (run / "model.safetensors").exists()
    assert isotrain("sample", run, "--prompt=The", "--tokens=3").startswith("The")


@pytest.mark.slow
def test_a_sweep_goes_on_by_its_original_command(tmp_path):
    folder = shutil.copytree(STORED / "sweep", tmp_path / "sweeps/optimizer.lr-1")
    isotrain(ROOT / "sweep.py", *COMMANDS["sweep"], cwd=tmp_path)
    assert "resuming after update 3" in (folder / "trial-001/train.log").read_text()
    for trial in ("trial-000", "trial-001", "trial-002"):
        assert_released_curve(folder / trial, trial)


@pytest.mark.slow
def test_an_upgrade_of_conf_does_not_start_a_finished_sweep_again(tmp_path):
    folder = shutil.copytree(STORED / "sweep", tmp_path / "sweeps/optimizer.lr-1")
    for _ in range(2):
        isotrain("sweep", *COMMANDS["sweep"], cwd=tmp_path)
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.slow
def test_a_new_argument_in_the_yaml_does_not_block_the_original_command(run):
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("  min_vocab_size: 0\n", ""))
    command = ["train", *COMMANDS["run"], f"run_dir={run}"]
    assert "0 (the default) -> 64" in isotrain(*command, "model.min_vocab_size=64", code=1)
    isotrain(*command)
    assert_released_curve(run)
