"""Hydra's habits, through the real commands and launchers."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.gate import Gate
from tests.harness import ROOT, Command, assert_same_curves, isotrain, summary
from tests.toys import TINY, toy

pytestmark = pytest.mark.slow

TRAIN = ROOT / "train.py"
WRITES = toy("Writes", folders="[${run_dir},${hydra:runtime.output_dir}]")
ON_PATH = {"PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.getenv("PYTHONPATH")])])}


def written(folder):
    return [(folder / f"written-{number}").read_text() for number in (0, 1)]


def test_the_chosen_run_folder_has_both_names_and_may_move(tmp_path):
    isotrain(TRAIN, *WRITES, cwd=tmp_path)
    (run,) = (tmp_path / "outputs").iterdir()
    assert written(run) == [str(run)] * 2
    for step, command in ((7, ["resume", "7"]), (8, ["train", *WRITES, "run_dir=8"])):
        run = run.rename(tmp_path / str(step))
        isotrain(*command, f"trainer.max_steps={step}", cwd=tmp_path)
        assert (summary(run)["step"], written(run)) == (step, [str(run)] * 2)


def test_checks_have_a_run_folder_too_and_leave_none(tmp_path):
    isotrain("verify", *WRITES, "--updates=1", cwd=tmp_path)
    isotrain("plan", *WRITES, cwd=tmp_path)
    assert os.listdir(tmp_path) == []
    isotrain("plan", *WRITES, f"run_dir={tmp_path}")
    assert os.listdir(tmp_path) == []


def test_hydras_own_run_folder_with_chdir_and_its_log(tmp_path):
    own = ["hydra.run.dir=a/b", "hydra.job.chdir=true", "hydra/job_logging=default"]
    isotrain(TRAIN, *WRITES, *own, cwd=tmp_path)
    assert written(tmp_path / "a/b") == [str(tmp_path / "a/b")] * 2


@pytest.mark.parametrize(
    ("command", "second"),
    [(["train", "-m", "hydra.sweep.dir=all"], "1"), (["sweep", "sweep.dir=all"], "trial-001")],
)
def test_each_job_of_a_sweep_has_its_own(command, second, tmp_path):
    isotrain(*command, *WRITES, "seed=0,1", cwd=tmp_path)
    assert written(tmp_path / "all" / second) == [str(tmp_path / "all" / second)] * 2


def test_a_run_says_what_the_data_filled_in_and_which_keys_are_idle():
    output = isotrain("train", *TINY, "+width=16", "model.width=${width}", "+lr=0.1")
    assert "From the data: model.vocab_size=256" in output
    assert "Warning: lr: recorded only" in output


def test_a_sweeper_gets_the_optimized_metric(tmp_path):
    (script := tmp_path / "mine.py").write_text(
        "import hydra\nfrom isotrain.commands import hydra_app\n"
        f"@hydra.main({str(ROOT / 'conf')!r}, 'train', '1.3')\n"
        "def main(config): print('returned', hydra_app.train(config))\n"
        "hydra_app.run(main)\n"
    )
    command = [script, *toy(), f"run_dir={tmp_path / 'run'}"]
    for name, chosen in (("val/loss", []), ("train/loss", ["optimized_metric=train/loss"])):
        output = isotrain(*command, *chosen)
        assert f"returned {summary(tmp_path / 'run')[name]}" in output
    assert "Did you mean 'val/loss'" in isotrain(*command, "optimized_metric=val/los", code=1)


def test_attributes_with_the_names_of_hooks_are_no_hooks(tmp_path):
    isotrain("train", *toy(), f"run_dir={tmp_path / 'plain'}")
    layout = ["sharding=zero", "sharding.stage=3", "memory_limit=1GiB"]
    isotrain("train", *toy("Namesakes"), *layout, f"run_dir={tmp_path / 'run'}")
    assert_same_curves(tmp_path / "run", tmp_path / "plain")
    isotrain("export", tmp_path / "run")


def test_a_factorys_model_starts_empty_and_exports_itself(tmp_path):
    stage_3 = ["sharding=zero", "sharding.stage=3"]
    output = isotrain("train", *toy("exports"), *stage_3, f"run_dir={tmp_path / 'run'}")
    assert "on the meta device" in output and "built whole" not in output
    isotrain("train", *toy("Exports"), f"run_dir={tmp_path / 'whole'}")
    assert_same_curves(tmp_path / "run", tmp_path / "whole")
    isotrain("export", run := tmp_path / "run")
    exported = torch.load(run / "export/weights.pt")
    torch.testing.assert_close(exported, load_file(run / "model.safetensors"))
    isotrain("train", *toy("reads_its_weights"), *stage_3)


def test_the_joblib_launcher_with_spawned_workers(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    spawning = [*toy(), "data._target_=tests.toys.PointsAfterBackward", "num_processes=2"]
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", f"hydra.sweep.dir={tmp_path}"]
    # Not through the harness, whose process would wait for joblib's idle workers.
    command = [sys.executable, TRAIN, "-m", *spawning, "device=cpu", "seed=0,1", *launcher]
    subprocess.run(command, env=os.environ | ON_PATH, check=True, timeout=200)
    assert [summary(tmp_path / job)["status"] for job in "01"] == ["finished"] * 2


def test_the_submitit_launcher_requeues_after_the_save(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    gate, run = Gate(tmp_path), tmp_path / "all/0"
    launcher = ["hydra/launcher=submitit_local", f"hydra.sweep.dir={run.parent}"]
    command = Command(TRAIN, "-m", *gate.overrides, *launcher, env=ON_PATH)
    command.until(gate.waiting)
    psutil.Process(gate.waiting()[0]).parent().send_signal(signal.SIGUSR2)
    result = command.wait()
    assert result.code == 0, result.output
    assert "resuming after update 4" in (run / "train.log").read_text()
    isotrain("train", *toy(), f"run_dir={tmp_path / 'unbroken'}")
    assert_same_curves(run, tmp_path / "unbroken", rel=0)
