"""submitit's local executor stands in for SLURM. benchmarks/slurm_drill.py uses a real one."""

import csv
import json
import os
import shlex
import signal

import psutil
import pytest

from tests.gate import Gate
from tests.harness import Command, assert_same_curves, isotrain, summary
from tests.toys import toy

pytest.importorskip("submitit")


@pytest.mark.slow
def test_a_job_saves_and_requeues_at_its_time_out_and_is_submitted_once(tmp_path):
    gate, run_dir = Gate(tmp_path), tmp_path / "it's a $(run)"
    job = ["train", *gate.overrides, "cluster=local", "sharding=zero", f"run_dir={run_dir}"]
    assert "Submitted job" in isotrain(*job, cwd=tmp_path)
    controller = psutil.Process(int(json.loads((run_dir / "cluster/job.json").read_text())["id"]))
    try:
        waiter = Command(*job, "cluster.wait=true")
        waiter.until(lambda: len(gate.waiting()) == 2 and "has this run already" in waiter.output)
        for task in gate.waiting():
            os.kill(task, signal.SIGUSR2)
        result = waiter.wait()
    finally:
        gate.open()
        if controller.is_running():
            controller.terminate()
    assert result.code == 0, result.output
    assert "resuming after update 4" in (run_dir / "train.log").read_text()
    assert summary(run_dir)["num_processes"] == 2
    assert len(list(run_dir.glob("cluster/*_submitted.pkl"))) == 1
    isotrain("train", *toy(), f"run_dir={tmp_path}/alone")
    assert_same_curves(run_dir, tmp_path / "alone")
    assert "is finished" in isotrain(*job)


@pytest.mark.slow
def test_a_sweep_records_why_its_job_failed(tmp_path):
    overrides = [*toy("Faulty", fault="diverge"), "cluster=local", f"sweep.dir={tmp_path}"]
    isotrain("sweep", *overrides, code=1)
    (row,) = csv.DictReader((tmp_path / "leaderboard.csv").read_text().splitlines())
    assert row["status"] == "failed" and row["error"].startswith("The loss is nan at update 3.")
    assert (tmp_path / "trial-000/cluster/job.json").exists()


def test_the_script_holds_the_config_with_values_quoted(tmp_path):
    for name, text in {"srun": "exit 1", "sbatch": "echo Submitted batch job 7"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    run_dir, text = tmp_path / "a run; $(x)", "it's `odd`; $(y)"
    isotrain(
        *("train", *toy(), f"run_dir={run_dir}", "cluster=slurm", "cluster.nodes=2"),
        *(
            "cluster.gpus_per_node=4",
            "cluster.time=90",
            "device=cuda",
            f'cluster.partition="{text}"',
        ),
        "+cluster.options.mem=64G",
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
    )
    lines = (run_dir / "cluster/7_submission.sh").read_text().splitlines()
    flags = dict(
        shlex.split(line[8:])[0].partition("=")[::2] for line in lines if "#SBATCH" in line
    )
    expected = {"--nodes": "2", "--gpus-per-node": "4", "--ntasks-per-node": "4", "--time": "90"}
    expected |= {"--partition": text, "--mem": "64G", "--signal": "USR2@120", "--requeue": ""}
    assert expected.items() <= flags.items()
    assert "--kill-on-bad-exit=1" in lines[-1]
    assert lines[-1].endswith(shlex.quote(f"{run_dir}/cluster"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cluster.partition='a\nb'"], "cannot be an sbatch option"),
        (["+cluster.options.comment='a\nb'"], "cannot be an sbatch option"),
        (["run_dir=50%j"], "SLURM cannot log"),
        (["cluster.time=2"], "leaves nothing of cluster.time"),
        (["cluster.nodes=2"], "has one node"),
        (["cluster.gpus_per_node=8", "num_processes=4"], "does not match"),
        (["device=cuda"], "needs cluster.gpus_per_node"),
        (["+optimizer.rate=1"], "no such argument"),
    ],
)
def test_mistakes_are_found_before_the_queue(tmp_path, overrides, message):
    assert message in isotrain("train", *toy(), "cluster=local", *overrides, cwd=tmp_path, code=1)
    assert not list(tmp_path.iterdir())
