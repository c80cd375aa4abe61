"""Whole sweeps, through the command line."""

import csv
import json
import os
import shlex
import shutil
import signal
import statistics
import sys
import time

import psutil
import pytest
import yaml

from isotrain.commands.sweeping import snapshot
from tests.gate import Gate
from tests.harness import ROOT, Command, curve, isotrain, summary
from tests.toys import TINY, toy

pytestmark = pytest.mark.slow


def table(file):
    with open(file, newline="") as lines:
        return list(csv.DictReader(lines))


def leaderboard(folder):
    return table(folder / "leaderboard.csv")


def starts(trial):
    return (trial / "train.log").read_text().count("Training ")


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_grid_is_ranked_averaged_drawn_rerun_and_extended(tmp_path):
    sweep = [ROOT / "sweep.py", *toy(), "optimizer.lr=1e-3,5e-2", "sweep.parallel=2"]
    isotrain(*sweep, cwd=tmp_path)
    (folder,) = (tmp_path / "sweeps").iterdir()
    output = isotrain(*sweep, "seed=1,0", f"sweep.dir={folder}", cwd=tmp_path)

    rows = leaderboard(folder)
    points = {int(row["trial"]): (row["optimizer.lr"], row["seed"]) for row in rows}
    assert points == {0: ("0.001", "0"), 1: ("0.05", "0"), 2: ("0.001", "1"), 3: ("0.05", "1")}
    assert [starts(trial) for trial in folder.glob("trial-*")] == [1] * 4
    losses = [float(row["val/loss"]) for row in rows]
    assert losses == sorted(losses) == [summary(row["folder"])["best"] for row in rows]
    assert len(table(folder / "seeds.csv")) == 2
    for mean in table(folder / "seeds.csv"):
        same = [float(r["val/loss"]) for r in rows if r["optimizer.lr"] == mean["optimizer.lr"]]
        assert float(mean["mean"]) == statistics.fmean(same)
        assert float(mean["std"]) == statistics.stdev(same)
    for plot in ("curves.png", "keys.png"):
        assert (folder / plot).read_bytes().startswith(b"\x89PNG")

    best = yaml.safe_load((folder / "best.yaml").read_text())
    rate = table(folder / "seeds.csv")[0]["optimizer.lr"]
    assert (best["optimizer"]["lr"], best["logger"]["group"]) == (float(rate), folder.name)
    command = (folder / "best.sh").read_text()
    assert command in output
    isotrain(*shlex.split(command)[1:], f"run_dir={tmp_path}/again")
    assert summary(tmp_path / "again")["best"] == summary(best["run_dir"])["best"]

    before = (folder / "sweep.json").read_bytes()
    output = isotrain(*sweep, "seed=0,1", "trainer.max_steps=7", f"sweep.dir={folder}", code=1)
    assert "trainer.max_steps: 6 -> 7" in output
    assert (folder / "sweep.json").read_bytes() == before


def test_failures_are_recorded_with_their_causes_and_the_sweep_goes_on(tmp_path):
    faults = toy("Faulty", fault="diverge,'=1+1',allocate,kill,raise")
    faults.append("max_restarts=0")
    isotrain("sweep", *faults, f"sweep.dir={tmp_path}")
    rows = {row["model.fault"]: row for row in leaderboard(tmp_path)}
    assert all(row["status"] == summary(row["folder"])["status"] for row in rows.values())
    assert rows.pop("'=1+1")["status"] == "finished"
    causes = {
        "diverge": "is nan",
        "allocate": "out of memory",
        "kill": "SIGKILL",
        "raise": "KeyError",
    }
    for fault, cause in causes.items():
        assert rows[fault]["status"] == "failed" and cause in rows[fault]["error"]
    isotrain("sweep", *faults, f"sweep.dir={tmp_path}")
    assert [starts(trial) for trial in tmp_path.glob("trial-*")] == [1] * 5


def test_a_trial_whose_own_process_is_killed_fails_and_can_be_retried(tmp_path):
    gate, folder = Gate(tmp_path), tmp_path / "sweep"
    sweep = ["sweep", *gate.overrides, "+model.at=4,0", f"sweep.dir={folder}"]
    command = Command(*sweep)
    command.until(gate.waiting)
    psutil.Process(gate.waiting()[0]).parent().kill()
    assert command.wait().code == 0
    assert "killed by SIGKILL" in leaderboard(folder)[1]["error"]
    assert summary(folder / "trial-000")["status"] == "failed"
    gate.open()
    isotrain(*sweep, "sweep.retry=true")
    assert [row["status"] for row in leaderboard(folder)] == ["finished"] * 2
    assert "resuming after update 3" in (folder / "trial-000/train.log").read_text()


def test_a_sweep_whose_first_trials_all_fail_stops_and_tries_them_again_later(tmp_path):
    sweep = ["sweep", *toy("Faulty", fault="raise"), "seed=range(4)", f"sweep.dir={tmp_path}"]
    output = isotrain(*sweep, "sweep.give_up_after=2", code=1)
    assert "none finished" in output and "Traceback" in output and "a bug of the user's" in output
    assert len(leaderboard(tmp_path)) == 2
    isotrain(*sweep, "sweep.give_up_after=1", code=1)
    assert starts(tmp_path / "trial-000") == 2


@pytest.mark.parametrize(("how", "saved"), [("kill -9", 3), ("Ctrl-C", 4)])
def test_the_same_command_finishes_a_sweep_that_was_stopped(tmp_path, how, saved):
    gate, recipe = Gate(tmp_path), tmp_path / "more/experiment/mine.yaml"
    recipe.parent.mkdir(parents=True)
    recipe.write_text("# @package _global_\nseed: 5\n")
    sweep = ["sweep", *gate.overrides, "+model.at=0,4,-1", "experiment=mine", "-cd", "more"]
    command = Command(*sweep, cwd=tmp_path)
    command.until(gate.waiting)
    (folder,) = (tmp_path / "sweeps").iterdir()
    assert [row["status"] for row in leaderboard(folder)] == ["finished", "running"]
    assert "is in use" in isotrain(*sweep, cwd=tmp_path, code=1)
    processes = psutil.Process(command.pid).children(recursive=True)
    if how == "kill -9":
        os.kill(command.pid, signal.SIGKILL)
    else:
        os.killpg(command.pid, signal.SIGINT)
        assert command.wait().code == 130
        assert [row["status"] for row in leaderboard(folder)] == ["finished", "interrupted"]
    deadline = time.monotonic() + 30
    while not all(is_gone(process.pid) for process in processes):
        assert time.monotonic() < deadline, "a trial outlived its sweep"
        time.sleep(0.02)

    gate.open()
    recipe.write_text("# @package _global_\nseed: 6\n")
    assert "own copy of experiment/mine.yaml" in isotrain(*sweep, cwd=tmp_path)
    trials = sorted(folder.glob("trial-*"))
    assert [starts(trial) for trial in trials] == [1, 2, 1]
    assert f"resuming after update {saved}" in (trials[1] / "train.log").read_text()
    assert all(curve(trial, "train/loss") == curve(trials[0], "train/loss") for trial in trials)


@pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")
def test_parallel_trials_run_at_once_on_their_own_cores(tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    gate = Gate(tmp_path)
    command = Command("sweep", *gate.overrides, "sharding=ddp,zero", "sweep.parallel=2")
    command.until(lambda: len(gate.waiting()) == 3)
    first, second = {frozenset(os.sched_getaffinity(pid)) for pid in gate.waiting()}
    gate.open()
    assert command.wait().code == 0
    assert not first & second


def test_a_search_from_a_file_outlives_a_misspelt_metric_and_grows(tmp_path):
    file, folder = tmp_path / "more/sweep/mine.yaml", tmp_path / "sweep"
    file.parent.mkdir(parents=True)
    swept = ["optimizer.lr=tag(log,interval(1e-3,1e-1))", "scheduler=cosine,wsd"]
    file.write_text(yaml.safe_dump({"trials": 2, "overrides": [*toy(), *swept]}))
    sweep = ["sweep", "sweep=mine", "-cd", tmp_path / "more", f"sweep.dir={folder}"]
    sweep.append("sweep.direction=maximize")
    assert "Did you mean 'train/loss'?" in isotrain(*sweep, "sweep.metric=tain/loss", code=1)
    isotrain(*sweep, "sweep.metric=train/loss", "sweep.trials=3")
    rows = leaderboard(folder)
    assert [starts(trial) for trial in folder.glob("trial-*")] == [1] * 3
    assert float(rows[0]["train/loss"]) == max(summary(r["folder"])["train/loss"] for r in rows)
    for row in rows:
        config = yaml.safe_load((folder / row["folder"] / "config.yaml").read_text())
        assert config["optimizer"]["lr"] == float(row["optimizer.lr"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer=sgd,adamv", "With optimizer=adamv: There is no optimizer option 'adamv'"),
        ("optimizer.lr=0.1,-1", "With optimizer.lr=-1: "),
        ("model.layers=interval(1,4)", "model.layers must be a whole number"),
    ],
)
def test_a_mistake_anywhere_is_found_before_the_first_trial(tmp_path, override, message):
    assert message in isotrain("sweep", *TINY, override, cwd=tmp_path, code=1)
    assert not list(tmp_path.iterdir())


def test_other_data_and_other_folders_are_refused(tmp_path):
    (text := tmp_path / "a.txt").write_text("Some words. " * 4000)
    sweep = ["sweep", *TINY, f"data.path={text}"]
    assert "is not a sweep" in isotrain(*sweep, f"sweep.dir={tmp_path}", code=1)
    isotrain(*sweep, f"sweep.dir={tmp_path}/sweep")
    text.write_text("Other words. " * 4000)
    output = isotrain(*sweep, "seed=0,1", f"sweep.dir={tmp_path}/sweep", code=1)
    assert "the data has changed" in output


def test_a_folder_of_format_1_goes_on_and_a_newer_one_is_refused(tmp_path):
    folder = shutil.copytree(ROOT / "tests/commands/sweeping/format_1", tmp_path / "sweep")
    record = json.loads((folder / "sweep.json").read_text())
    sweep = ["sweep", *toy(), "optimizer.lr=interval(0.01,0.1)", "sweep.trials=3"]
    isotrain(*sweep, f"sweep.dir={folder}")
    rows = sorted(leaderboard(folder), key=lambda row: row["trial"])
    assert [row["status"] for row in rows] == ["failed", "finished", "finished"]
    assert [row["optimizer.lr"] for row in rows[:2]] == ["0.09", "0.02"]
    assert "train.yaml" in snapshot.read(folder / "conf")
    (folder / "sweep.json").write_text(json.dumps(record | {"format": 2}))
    assert "has sweep format 2" in isotrain(*sweep, f"sweep.dir={folder}", code=1)


def test_with_no_sweep_dir_more_values_extend_a_sweep_and_another_change_begins_one(tmp_path):
    for overrides in (["seed=range(1)"], ["seed=0,1"], ["seed=range(5,6)"]):
        isotrain("sweep", *toy(), *overrides, cwd=tmp_path)
    seeds = {f.name: {row["seed"] for row in leaderboard(f)} for f in tmp_path.glob("sweeps/*")}
    assert seeds == {"seed-1": {"0", "1"}, "seed-2": {"5"}}


def test_cool_downs_from_one_checkpoint_are_branches_ranked_by_their_own_scores(tmp_path):
    trunk = ["scheduler=wsd", "scheduler.warmup_steps=0", "scheduler.decay_steps=1"]
    isotrain("train", *toy(), *trunk, "checkpoint.keep_every=3", "run_dir=trunk", cwd=tmp_path)
    sweep = ["sweep", "sweep.branch=trunk", "sweep.checkpoint=3", "scheduler.decay_steps=1,3"]
    sweep += ["sweep.pruner=halving", "sweep.min_steps=2", "sweep.dir=s"]
    isotrain(*sweep, cwd=tmp_path)
    best, pruned = leaderboard(tmp_path / "s")
    assert (best["step"], pruned["step"], summary(best["folder"])["parent"]["step"]) == (
        "6",
        "5",
        3,
    )
    assert float(best["val/loss"]) == curve(best["folder"], "val/loss")[6]
    same, parent = (curve(tmp_path / run, "train/loss") for run in ("s/trial-000", "trunk"))
    assert same.items() <= parent.items()
    assert curve(tmp_path / "s/trial-001", "lr")[5] < curve(tmp_path / "trunk", "lr")[5]
    isotrain(*shlex.split((tmp_path / "s/best.sh").read_text())[1:], "run_dir=again", cwd=tmp_path)
    assert curve(tmp_path / "again", "val/loss") == curve(best["folder"], "val/loss")
    assert "sweep.checkpoint: 3 -> 6" in isotrain(
        *sweep, "sweep.checkpoint=6", cwd=tmp_path, code=1
    )


def test_an_edit_of_the_code_stops_a_sweep_and_a_password_is_not_stored(tmp_path):
    gate, code = Gate(tmp_path), tmp_path / "mine.py"
    source = "from tests.gate import Gated\nclass Mine(Gated):\n    scale = 1\n"
    source += "    def __init__(self, gate, at, url): super().__init__(gate, at)\n"
    code.write_text(source)
    sweep = ["sweep", *gate.overrides, "+model._target_=mine.Mine", "seed=0,1", "sweep.dir=s"]
    sweep.append("+model.url='https://me:hunter2@example.org/a'")
    command = Command(*sweep, cwd=tmp_path)
    command.until(gate.waiting)
    code.write_text(source.replace("= 1", "= 22"))
    gate.open()
    assert "changed during the sweep" in command.wait().output
    assert "edited since the trials ran" in isotrain(*sweep, cwd=tmp_path, code=1)
    assert len(leaderboard(tmp_path / "s")) == 1
    code.write_text(f"{source}# Only a comment.\n")
    isotrain(*sweep, cwd=tmp_path)
    assert [row["status"] for row in leaderboard(tmp_path / "s")] == ["finished"] * 2
    files = (file for file in (tmp_path / "s").rglob("*") if file.is_file())
    assert not [file for file in files if b"hunter2" in file.read_bytes()]
