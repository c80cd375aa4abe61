"""The grammar, the search and the rules for going on, without training."""

import csv
import math
import random

import pytest

from isotrain.commands.sweeping.processes import gpu_share
from isotrain.commands.sweeping.report import Report, to_csv
from isotrain.commands.sweeping.runner import _config
from isotrain.commands.sweeping.space import read
from isotrain.commands.sweeping.sweep import Sweep
from isotrain.config.compose import CONF, compose
from isotrain.errors import UserError

RATE = "optimizer.lr=tag(log,interval(1e-5,1e-1))"


def sweep_in(folder, *overrides):
    folder.mkdir(exist_ok=True)
    return Sweep(folder, *read(overrides, CONF), CONF)


def end(sweep, trial):
    """As if it had run: the best rate is 1e-3, and those above 0.03 diverge."""
    rate = float(trial.point.get("optimizer.lr", 1e-3))
    result = {"status": "finished", "val/loss": abs(math.log10(rate) + 3)}
    trial.folder.path.mkdir()
    trial.folder.write_json("summary.json", result if rate < 0.03 else {"status": "failed"})
    sweep.refresh(trial)


def searched(folder, *overrides, chaos=None):
    """A search's points. With `chaos`, trials end in any order, and the sweep is often killed."""
    command = read(overrides, CONF)
    folder.mkdir()
    sweep, running = Sweep(folder, *command, CONF), []
    while True:
        while len(running) < sweep.settings.parallel and (trial := sweep.next_trial()):
            trial.status = "running"
            running.append(trial)
        if not running:
            return [trial.point for trial in sweep.trials]
        end(sweep, running.pop(chaos.randrange(len(running)) if chaos else 0))
        if chaos and chaos.random() < 0.3:
            sweep, running = Sweep(folder, *command, CONF), []


def test_hydras_grammar():
    overrides = ["seed=range(2)", "optimizer.lr=1e-3,0.001,1", "sharding=glob(*,exclude=[f*,a*])"]
    overrides += ["logger.tags=[a,b]", "data.path=é.txt,b.txt", "model.layers=int(interval(1,8))"]
    _, space = read(overrides, CONF)
    assert space.fixed == ["logger.tags=[a,b]"]
    assert space.lists == {
        "seed": ["0", "1"],
        "optimizer.lr": ["0.001", "1"],
        "sharding": ["ddp", "zero"],
        "data.path": ["'é.txt'", "'b.txt'"],
    }
    assert space.size == 2**4 * 8


@pytest.mark.parametrize("file", sorted((CONF / "sweep").iterdir()), ids=lambda file: file.stem)
def test_the_example_sweeps_compose_and_the_command_line_wins(file):
    settings, space = read([f"sweep={file.stem}", "seed=7", "sweep.trials=3"], CONF)
    assert settings.trials == 3 and space.size > 1
    assert {compose(space.overrides(point)).seed for point in space.probes()} == {7}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sweep.trails=3", "Did you mean 'sweep.trials'"),
        ("sweep.trials=0", "1 or more"),
        ("sweep=optimisers", "Did you mean 'optimizers'"),
        ("run_dir=here", "Use sweep.dir"),
        ("seed=range(0)", "has no values"),
        ("optimizer.lr=interval(1,0)", "lower number to a higher"),
        ("optimizer.lr=tag(log,interval(0,1))", "above 0"),
        ("optimizer.lr=tag(lg,interval(1,2))", "only tag is log"),
        ("sweep.trials=3", "Say what to sweep"),
        ("seed=range(1,1000000000)", "seed.* over 100,000 values"),
        ("sweep.pruner=halving", "go together"),
    ],
)
def test_mistakes(override, message):
    with pytest.raises(UserError, match=message):
        read([override], CONF)


@pytest.mark.parametrize(
    ("overrides", "metric", "direction"),
    [
        ([], "val/loss", "minimize"),
        (["checkpoint.monitor=val/accuracy"], "val/accuracy", "maximize"),
        (["checkpoint.monitor=val/wibble", "checkpoint.mode=max"], "val/wibble", "maximize"),
        (["checkpoint.monitor=val/r2", "sweep.metric=best"], "best", "maximize"),
        (["sweep.metric=val/bleu"], "val/bleu", "maximize"),
    ],
)
def test_the_monitor_or_the_name_gives_the_direction(tmp_path, overrides, metric, direction):
    chosen = sweep_in(tmp_path, "seed=0", *overrides).objective
    assert (chosen.metric, chosen.direction) == (metric, direction)


def test_an_unknown_name_is_asked_about(tmp_path):
    with pytest.raises(UserError, match=r"sweep\.direction=minimize or"):
        sweep_in(tmp_path, "seed=0", "sweep.metric=val/neg_loss")


def finished(folder, overrides, summaries):
    sweep = sweep_in(folder, *overrides)
    sweep.fill_grid()
    for trial, summary in zip(sweep.trials, summaries, strict=True):
        trial.folder.write_json("summary.json", {"status": "finished"} | summary)
        sweep.refresh(trial)
    sweep.save()
    return sweep


def test_the_best_value_ranks_and_a_stored_sweep_keeps_the_last(tmp_path):
    command = ["optimizer.lr=1,2", "checkpoint.monitor=val/accuracy"]
    results = [{"best": 0.7, "val/accuracy": 0.7, "val/loss": 1}]
    results += [{"best": 0.9, "val/accuracy": 0.6, "val/loss": 2}]
    sweep = finished(tmp_path, command, results)
    assert [trial.score for trial in sweep.ranked()] == [0.9, 0.7]
    stored = sweep.folder.read_json("sweep.json")
    del stored["settings"]["rank_by"], stored["monitor"]
    stored["settings"] |= {"metric": "val/loss", "direction": "minimize"}
    sweep.folder.write_json("sweep.json", stored)
    for _ in range(2):
        sweep = sweep_in(tmp_path, *command)
        assert not sweep.differences() and [trial.score for trial in sweep.ranked()] == [1, 2]
        sweep.save()


def test_the_best_setting_has_the_best_mean_over_whole_sets_of_seeds(tmp_path):
    losses = [1, 9, 4, 3, 0, None]
    results = [{"val/loss": loss} for loss in losses]
    sweep = finished(tmp_path, ["optimizer.lr=1,2,3", "seed=0,1"], results)
    for trial in sweep.trials:
        trial.folder.write("config.yaml", f"trial: {trial.number}")
    with Report(sweep):
        assert (tmp_path / "best.yaml").read_text() == "trial: 3"


def test_a_trial_of_other_code_is_not_ranked(tmp_path):
    codes = [{"mine": "a"}, {"mine": "b"}, {"mine": "a", "more": "c"}]
    results = [{"val/loss": 3 - n, "code": code} for n, code in enumerate(codes)]
    sweep = finished(tmp_path, ["seed=0,1,2"], results)
    assert [trial.score for trial in sweep.trials] == [3, None, 1]
    assert "another version of mine" in sweep.trials[1].other_code


def test_a_stored_sweep_that_minimized_r2_goes_on_and_is_corrected(tmp_path):
    command = "optimizer.lr=1e-3,1e-2", "sweep.metric=val/r2"
    sweep = sweep_in(tmp_path, *command)
    sweep.fill_grid()
    for trial, r2 in zip(sweep.trials, (0.1, 0.9), strict=True):
        trial.folder.path.mkdir()
        trial.folder.write_json("summary.json", {"status": "finished", "val/r2": r2})
    sweep.save()
    stored = sweep.folder.read_json("sweep.json")
    del stored["settings"]["pruner"], stored["settings"]["min_steps"]
    stored["settings"]["direction"] = "minimize"
    sweep.folder.write_json("sweep.json", stored)
    sweep = sweep_in(tmp_path, *command)
    assert not sweep.differences()
    assert sweep.ranked()[0].score == 0.9


@pytest.mark.parametrize("parallel", [1, 3])
def test_kills_and_timing_do_not_change_a_search(tmp_path, parallel):
    search = [RATE, "scheduler=cosine,wsd", f"sweep.parallel={parallel}", "sweep.trials=18"]
    points = searched(tmp_path / "calm", *search)
    assert len({point["optimizer.lr"] for point in points}) == 18
    assert searched(tmp_path / "killed", *search, chaos=random.Random(0)) == points
    assert searched(tmp_path / "other", *search, "sweep.seed=1", "sweep.trials=2") != points[:2]


def test_tpe_closes_in_on_the_best_rate_and_random_does_not(tmp_path):
    def late_distance(sampler):
        points = searched(tmp_path / sampler, RATE, "sweep.trials=40", f"sweep.sampler={sampler}")
        return sum(abs(math.log10(float(p["optimizer.lr"])) + 3) for p in points[20:]) / 20

    assert late_distance("tpe") < 0.7 < late_distance("random")  # which expects 1


def test_a_search_among_whole_numbers_draws_each_point_once_and_ends(tmp_path):
    points = searched(tmp_path / "s", "model.layers=int(interval(1,7))", "seed=0,1")
    assert len(points) == len({tuple(point.values()) for point in points}) == 14


@pytest.mark.parametrize(
    ("change", "differences"),
    [
        (["seed=2,1,0", "sweep.parallel=2"], []),
        (["sharding=zero", "trainer.micro_batch_size=4"], []),
        (["optimizer=sgd,adamw"], []),
        (["seed=0,2"], ["seed: 0,1 -> 0,2"]),
        (["seed=0"], ["seed: 0,1 -> not swept"]),
        (["model.layers=9"], ["model.layers: 3 -> 9"]),
        (["model.layers=1,2"], ["model.layers: 3 -> 1"]),
        (["sweep.metric=train/loss"], ["sweep.metric: val/loss -> train/loss"]),
        (["sweep.trials=1"], ["sweep.trials: 2 -> 1"]),
        ([RATE], ["optimizer.lr: not swept -> tag(log,interval(1e-05,0.1))"]),
    ],
)
def test_what_extends_a_grid_and_what_is_refused(tmp_path, change, differences):
    sweep = sweep_in(tmp_path, "model.layers=3", "seed=0,1")
    sweep.fill_grid()
    end(sweep, sweep.trials[0])
    sweep.save()
    assert sweep_in(tmp_path, "model.layers=3", "seed=0,1", *change).differences() == differences


def test_a_search_keeps_its_interval_sampler_and_seed(tmp_path):
    sweep_in(tmp_path, RATE).next_trial()
    assert not sweep_in(tmp_path, RATE, "sweep.trials=50").differences()
    changes = ["optimizer.lr=interval(1e-5,1e-1)", "sweep.seed=1", "sweep.sampler=random"]
    assert len(sweep_in(tmp_path, *changes).differences()) == 3


def test_text_never_becomes_a_formula_and_numbers_stay_exact():
    values = ["=1+1", "+a", "-a", "@a", "\ta", " =a", "a,\n=b", "-1", -0.1 - 0.2]
    rows = list(csv.reader(to_csv(["=key"], [{"=key": v} for v in values]).splitlines(True)))
    guarded = [f"'{text}" for text in ["=key", *values[:6]]]
    assert [row[0] for row in rows] == [*guarded, "a,\n=b", "-1", "-0.30000000000000004"]


def test_each_trial_has_a_mirror_of_its_own(tmp_path):
    sweep = sweep_in(tmp_path, "seed=0,1", "checkpoint.mirror='s3://bucket/a/'")
    sweep.fill_grid()
    mirrors = [_config(sweep, trial).checkpoint.mirror for trial in sweep.trials * 2]
    assert mirrors == ["s3://bucket/a/trial-000", "s3://bucket/a/trial-001"] * 2


def test_slots_get_gpus_of_their_own():
    assert [gpu_share(list("45679"), slot, 2) for slot in (0, 1)] == ["4,5", "6,7"]
    with pytest.raises(UserError, match="needs a GPU each"):
        gpu_share(["0"], 0, 2)
