"""Time out, pre-empt and cancel real SLURM jobs, then run a sweep as jobs.

benchmarks/slurm_node.sh python benchmarks/slurm_drill.py
"""

import csv
import json
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.gate import Gate
from tests.toys import toy

JOB = ["cluster=slurm", "sharding=zero", "cluster.cpus_per_task=1"]


def call(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True).strip()


def isotrain(*arguments: object) -> str:
    return call(sys.executable, "-m", "isotrain", *arguments)


def until(condition) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, call("squeue")
        time.sleep(1)


def losses(run_dir: Path) -> list[float]:
    rows = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [row["train/loss"] for row in rows if "train/loss" in row]


def drill(event: str, folder: Path, reference: Path) -> None:
    folder.mkdir()
    gate, run_dir = Gate(folder), folder / "it's a run; $(true)"
    limit = ["cluster.time=2", "checkpoint.grace_period=60"] if event == "time-out" else []
    isotrain("train", *gate.overrides, *JOB, *limit, f"run_dir={run_dir}")
    job = json.loads((run_dir / "cluster/job.json").read_text())["id"]
    until(lambda: len(gate.waiting()) == 2)
    if event == "pre-emption":
        call("sbatch", "--partition=high", "--ntasks=2", "--output=/dev/null", "--wrap=true")
    elif event == "scancel":
        call("scancel", job)
    until(lambda: not call("squeue", "--noheader"))
    if event == "scancel":
        assert json.loads((run_dir / "summary.json").read_text())["status"] == "interrupted"
        isotrain("resume", run_dir, "cluster.wait=true")
    else:
        assert "Restarts=1" in call("scontrol", "show", "job", job)
    assert "resuming after update 4" in (run_dir / "train.log").read_text()
    assert losses(run_dir) == losses(reference)
    print(f"{event}: saved at update 4, went on, and equals the run that never stopped", flush=True)


def srun(folder: Path) -> None:
    """The three ways in which a user's own batch script starts a run."""
    train = [Path(__file__).resolve().parents[1] / "train.py", *toy(), "sharding=zero"]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    for name, start in {
        "srun": ["srun", sys.executable],
        "plain": [sys.executable],
        "torchrun": ["srun", "--ntasks=1", sys.executable, *torchrun],
    }.items():
        command = shlex.join(map(str, [*start, *train, f"run_dir={folder / name}"]))
        log = folder / f"{name}.log"
        batch = ["sbatch", "--wait", "--ntasks=2", f"--output={log}", f"--wrap={command}"]
        assert subprocess.run(batch, capture_output=True).returncode == 0, log.read_text()
        assert log.read_text().count("on 2 cpu processes") == 1
        assert losses(folder / name) == losses(folder / "reference")
    print("batch scripts: srun, plain python and srun torchrun each give one run on two ranks")


def main(folder: Path) -> None:
    isotrain("train", *toy(), "sharding=zero", f"run_dir={folder}/reference")
    for event in ("time-out", "pre-emption", "scancel"):
        drill(event, folder / event, folder / "reference")
    srun(folder)
    grid = ["optimizer.lr=0.05,1e20", "sweep.parallel=2", f"sweep.dir={folder}/sweep"]
    isotrain("sweep", *toy(), *JOB, *grid)
    good, bad = csv.DictReader((folder / "sweep/leaderboard.csv").read_text().splitlines())
    assert losses(Path(good["folder"])) == losses(folder / "reference")
    assert bad["status"] == "failed" and "The loss is" in bad["error"], bad
    print("sweep: one job per trial, and the one that diverged is recorded with its cause")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
