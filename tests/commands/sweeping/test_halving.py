"""Successive halving: its decisions without training, and whole sweeps."""

import math
import random
import signal

import pytest

from isotrain.commands.sweeping.space import read
from isotrain.commands.sweeping.sweep import Sweep
from isotrain.config.compose import CONF
from isotrain.errors import UserError
from tests.commands.sweeping.test_sweeps import leaderboard, table
from tests.harness import Command, curve, isotrain, summary
from tests.toys import toy

HALVING = ["sweep.pruner=halving", "sweep.min_steps=2"]
NINE = "optimizer.lr=" + ",".join(str(0.001 * 2**n) for n in range(9))
SEARCH = ["optimizer.lr=tag(log,interval(1e-5,1e-1))", "sweep.trials=14"]


def near_a_thousandth(trial, step):
    return abs(math.log10(float(trial.point["optimizer.lr"])) + 3) + 1 / step


def played(folder, *overrides, loss=near_a_thousandth, chaos=None):
    """Each trial's point, status and last update, of 18. `chaos` shuffles and kills."""
    command = read([*overrides, *HALVING], CONF)
    folder.mkdir(exist_ok=True)

    def opened():
        sweep = Sweep(folder, *command, CONF)
        assert not sweep.differences()
        if not sweep.space.intervals:
            sweep.fill_grid()
        return sweep, []

    sweep, running = opened()
    while True:
        while len(running) < sweep.settings.parallel and (trial := sweep.next_trial()):
            trial.status = "running"
            running.append(trial)
        if not running:
            sweep.save()
            return [(t.point, t.status, t.step) for t in sweep.trials]
        trial = running.pop(chaos.randrange(len(running)) if chaos else 0)
        step = min(sweep.next_rung(trial), 18)
        result = {"status": "paused" if step < 18 else "finished", "step": step}
        trial.folder.path.mkdir(exist_ok=True)
        trial.folder.write_json("summary.json", result | {"val/loss": loss(trial, step)})
        if not chaos or chaos.random() < 0.8:  # else the kill comes before the sweep has noticed
            sweep.refresh(trial)
            sweep.save()
        if trial.status == "running" or (chaos and chaos.random() < 0.2):
            sweep, running = opened()


def steps(results):
    return [step for _, _, step in results]


@pytest.mark.parametrize("space", [[NINE], SEARCH], ids=["grid", "search"])
def test_kills_and_timing_change_no_decision(tmp_path, space):
    calm = played(tmp_path / "calm", *space, "sweep.parallel=3")
    assert {status for _, status, _ in calm} == {"finished", "pruned"}
    for seed in range(3):
        chaos = random.Random(seed)
        assert played(tmp_path / str(seed), *space, "sweep.parallel=3", chaos=chaos) == calm


def test_a_search_learns_from_the_first_rung_alone(tmp_path):
    def later_reversed(trial, step):
        return near_a_thousandth(trial, step) * (1 if step == 2 else -1)

    one, other = (
        played(tmp_path / "a", *SEARCH),
        played(tmp_path / "b", *SEARCH, loss=later_reversed),
    )
    assert [point for point, *_ in one] == [point for point, *_ in other]
    assert steps(one) != steps(other)


def test_a_trial_without_a_score_never_goes_on(tmp_path):
    results = played(tmp_path / "one", NINE, loss=lambda t, _: 1.0 if t.number == 4 else None)
    assert steps(results) == [*[2] * 4, 18, *[2] * 4]
    with pytest.raises(UserError, match="No setting has a score"):
        played(tmp_path / "none", NINE, loss=lambda *_: None)


def test_ties_go_by_trial_number(tmp_path):
    assert steps(played(tmp_path, NINE, loss=lambda *_: 1.0)) == [18, 6, 6, *[2] * 6]


@pytest.mark.parametrize("key", ["seed", "data.fold"])
def test_a_points_seeds_and_folds_stop_together(tmp_path, key):
    def one_lucky(trial, step):
        return [1, 1, 0, 3, 2, 2][trial.number]

    results = played(tmp_path, "optimizer.lr=1,2,3", f"{key}=0,1", loss=one_lucky)
    assert steps(results) == [18, 18, 2, 2, 2, 2]


def test_a_grid_that_grows_takes_up_a_trial_that_was_pruned(tmp_path):
    assert steps(played(tmp_path, "optimizer.lr=1e-3,2e-3,1")) == [18, 2, 2]
    assert steps(played(tmp_path, "optimizer.lr=1e-3,2e-3,1,2")) == [18, 6, 2, 2]


@pytest.mark.slow
def test_nine_rates_find_the_grids_winner_in_under_half_of_its_updates(tmp_path):
    grid = ["sweep", *toy(dropout=0.1), NINE, "trainer.max_steps=27", "sweep.parallel=2"]
    grid += ["trainer.eval_every=9", "scheduler.warmup_steps=0"]
    # Five samples validate. Halving can find the winner only where it leads at the first rung.
    grid.append("+data.split_method=shuffled")
    isotrain(*grid, f"sweep.dir={tmp_path}/full", timeout=300)
    pruned = [*grid, "sweep.pruner=halving", "sweep.min_steps=4", f"sweep.dir={tmp_path}/pruned"]
    killed = Command(*pruned)
    killed.until(lambda: killed.output.count(" paused at update") >= 5, timeout=300)
    killed.kill()
    assert killed.wait().code == -signal.SIGKILL
    isotrain(*pruned, timeout=300)

    full, rows = leaderboard(tmp_path / "full"), leaderboard(tmp_path / "pruned")
    assert [int(row["step"]) for row in rows] == [27, 12, 12, *[4] * 6]  # 75 updates of 243
    assert [summary(row["folder"])["status"] for row in rows] == ["finished", *["pruned"] * 8]
    assert rows[0]["trial"] == full[0]["trial"]
    for name in ("train/loss", "lr", "val/loss"):
        assert curve(rows[0]["folder"], name) == curve(full[0]["folder"], name)


@pytest.mark.parametrize("cluster", ["none", pytest.param("local", marks=pytest.mark.slow)])
def test_trials_pause_and_the_best_goes_on(tmp_path, cluster):
    sweep = ["sweep", *toy(), "optimizer.lr=1e-4,5e-2", *HALVING, f"sweep.dir={tmp_path}"]
    output = isotrain(*sweep, f"cluster={cluster}", timeout=300)
    rows = [(row["trial"], row["status"], row["step"]) for row in leaderboard(tmp_path)]
    assert rows == [("1", "finished", "6"), ("0", "pruned", "2")]
    assert "Best: trial 1" in output and (tmp_path / "curves.png").exists()


@pytest.mark.slow
def test_a_sweep_over_folds_reports_their_mean_and_spread(tmp_path):
    isotrain("sweep", *toy(), "+data.folds=3", "+data.fold=0,1,2", f"sweep.dir={tmp_path}")
    losses = [float(row["val/loss"]) for row in leaderboard(tmp_path)]
    (row,) = table(tmp_path / "seeds.csv")
    assert len(set(losses)) == int(row["folds"]) == 3
    assert float(row["mean"]) == pytest.approx(sum(losses) / 3) and float(row["std"]) > 0
