"""`isotrain compare`, on real runs and on folders that are written by hand."""

import copy
import csv
import functools
import json
import random
import statistics

import pytest
from scipy import stats

from isotrain.commands import compare
from isotrain.commands.compare.run import Run
from isotrain.commands.compare.verdict import difference
from isotrain.config.compose import compose
from isotrain.errors import UserError
from isotrain.runs.folder import RunFolder
from tests.harness import ROOT, isotrain, summary
from tests.toys import toy


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    base = [*toy(), "scheduler=wsd", "scheduler.warmup_steps=0", "scheduler.decay_steps=1"]
    changes = {"a": "seed=0", "layout": "trainer.micro_batch_size=4"}
    for name, change in (changes | {"decay": "scheduler.decay_steps=4"}).items():
        isotrain("train", *base, change, f"run_dir={folder / name}")
    return folder


@pytest.fixture
def compared(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        compare.main(list(map(str, arguments)))
        return capsys.readouterr().out

    return run


@functools.cache
def base_config():
    return compose(toy())


def written(path, loss, seed=0, lr=0.1, batch=11, micro=3, **facts):
    """A finished run of four updates."""
    config, folder = copy.deepcopy(base_config()), RunFolder(path)
    config.seed, config.optimizer["lr"], config.run_dir = seed, lr, str(path)
    config.trainer.batch_size, config.trainer.micro_batch_size = batch, micro
    folder.write_config(config)
    rows = [{"step": n, "samples": n * batch, "train/loss": loss + 1 / n} for n in (2, 4)]
    rows = [row | {"samples_per_second": batch * row["step"]} for row in rows]
    rows += [{"step": n, "samples": n * batch, "val/loss": loss + 4 - n} for n in (3, 4)]
    rows.sort(key=lambda row: row["step"])
    folder.write("metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    usual = {"status": "finished", "step": 4, "parameters": 45, "tokens": 640, "code": {}}
    folder.write_json("summary.json", usual | facts)
    return path


def table(file):
    with open(file, newline="") as lines:
        return list(csv.DictReader(lines))


def test_the_experiment_is_shown_apart_from_the_layout(runs, compared, tmp_path):
    output = compared(runs / "a", runs / "layout", runs / "decay", "--x", "time")
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")
    experiment, rest = output.split("The layout")
    layout, results = rest.split("Results")
    assert "scheduler.decay_steps" in experiment and "micro_batch_size" not in experiment
    assert "trainer.micro_batch_size" in layout and "decay_steps" not in layout
    assert f"{summary(runs / 'decay')['val/loss']:.5g}" in results
    assert f"{summary(runs / 'decay')['best']:.5g} at " in results
    assert "layout and a: the curves a" in results  # they agree, or are the same
    assert "decay and a: the curves part at update 3" in results
    assert "only one run" in results


def test_seeds_are_one_setting_with_a_mean_a_spread_and_a_paired_interval(compared, tmp_path):
    losses = {0.1: [1.0, 2.0, 4.0], 0.2: [0.9, 1.88, 3.91], 0.3: [1.5, 1.4, 4.2]}
    for lr, values in losses.items():
        for seed in (2, 0, 1) if lr == 0.2 else range(3):
            written(tmp_path / f"s/{lr}-{seed}", values[seed], seed, lr)
    written(tmp_path / "s/0.3-3", 99.0, 3, 0.3, status="failed")
    output = compared("s", "--table", "t.csv", "-o", "f.pdf")
    rows = table("t.csv")
    assert [(row["optimizer.lr"], row["runs"]) for row in rows] == [(str(x), "3") for x in losses]
    for row, values in zip(rows, losses.values(), strict=True):
        assert float(row["val/loss"]) == pytest.approx(statistics.fmean(values))
        assert float(row["val/loss_std"]) == pytest.approx(statistics.stdev(values))
        assert (row["parameters"], row["tokens"]) == ("45", "640")
    interval = stats.ttest_rel(losses[0.2], losses[0.1]).confidence_interval()
    assert [float(rows[1][f"val/loss_diff_{end}"]) for end in ("low", "high")] == pytest.approx(
        interval
    )
    clear, unclear = (line for line in output.splitlines() if " minus lr=0.1" in line)
    assert "excludes zero" in clear and "includes zero" in unclear
    assert "0.3-3 is left out" in output
    assert all(
        (tmp_path / name).read_bytes().startswith(b"%PDF") for name in ("f.pdf", "f-keys.pdf")
    )


@pytest.mark.parametrize("paired", [True, False])
def test_equal_settings_are_called_different_one_time_in_twenty(paired):
    rng, called = random.Random(0), 0
    for _ in range(1000):
        shared = [rng.gauss(0, 3) * paired for _ in range(4)]
        ours = {seed: x + rng.gauss(0, 1) for seed, x in enumerate(shared)}
        base = {seed + 9 * (not paired): x + rng.gauss(0, 1) for seed, x in enumerate(shared)}
        called += difference(ours, base).is_clear
    assert 30 <= called <= 70  # 50, give or take three standard deviations


def test_code_libraries_and_a_micro_batch_that_matters(compared, tmp_path):
    noisy = {"micro_batch_matters": True}
    a = written(tmp_path / "a", 1, code={"net": "aaa", "same": "s"}, versions={"torch": "1"})
    b = written(tmp_path / "b", 2, 1, code={"net": "bbb", "same": "s"}, versions={"torch": "2"})
    c = written(tmp_path / "c", 3, 2, micro=5, code={"net": "bbb"}, **noisy)
    output = compared(a, b, c, "--table", "t.csv")
    experiment, rest = output.split("The layout")
    assert "code.net" in experiment and "trainer.micro_batch_size" in experiment
    assert "code.same" not in output and "version of torch" in rest
    assert [row["runs"] for row in table("t.csv")] == ["1"] * 3


@pytest.mark.parametrize(("files", "runs"), [("aa", ["2"]), ("ab", ["1", "1"])])
def test_samples_may_follow_the_seed_but_files_may_not(compared, tmp_path, files, runs):
    for seed, digest in enumerate(files):
        data = {"fingerprint": str(seed), "files": {"x.csv": digest}}
        RunFolder(written(tmp_path / f"s/{seed}", 1, seed)).write_json("data.json", data)
    compared("s", "--table", "t.csv")
    assert [row["runs"] for row in table("t.csv")] == runs


def test_two_runs_of_one_seed_are_not_two_draws(compared, tmp_path):
    compared(written(tmp_path / "a", 1), written(tmp_path / "a|b", 1), "--table", "t.md")
    _, _, first, second = (tmp_path / "t.md").read_text().splitlines()
    assert first.startswith("| a | 1 |") and second.startswith(r"| a\|b | 1 |")


def test_kept_test_results_are_those_of_the_final_weights(compared, tmp_path):
    run = RunFolder(written(tmp_path / "a", 1, final_step=3))
    for step in (3, 4):
        record = {"split": "test", "step": step, "changes": {}, "metrics": {"test/loss": step}}
        run.write_json(f"evaluations/test-step-{step}/metrics.json", record)
    compared(run.path, "--table", "t.csv")
    assert [(row["test/loss"], row["val/loss"]) for row in table("t.csv")] == [("3.0", "2.0")]


def test_the_axes(tmp_path):
    run = Run(RunFolder(written(tmp_path, 1)), "a")
    assert run.curve("val/loss", "samples") == {33: 2, 44: 1}
    assert run.curve("val/loss", "time") == {1.25: 2, 1.5: 1}
    with pytest.raises(UserError, match="do not count tokens"):
        run.curve("val/loss", "tokens")


def test_a_grid_of_two_keys_gets_a_line_for_each_value(compared, tmp_path, monkeypatch):
    for lr in (1, 2, 4):
        for batch in (8, 16):
            written(tmp_path / f"s/{lr}-{batch}", 1 + abs(lr - batch / 4), 0, lr, batch)
    drawn = []
    monkeypatch.setattr("isotrain.tracking.figures._save", lambda figure, _: drawn.append(figure))
    compared("s")
    (axes,) = drawn[1].axes
    assert (axes.get_xlabel(), len(axes.containers)) == ("optimizer.lr", 2)
    stars = [line.get_xydata().tolist() for line in axes.lines if line.get_marker() == "*"]
    assert stars == [[[2, 1]], [[4, 1]]]


def test_a_stored_sweep_stands_for_its_trials(compared):
    output = compared(ROOT / "tests/release/stored/sweep", "-o", "plot.svg")
    assert "trial-001 and trial-000: the curves part" in output


def test_mistakes_and_files_that_exist(compared, tmp_path):
    run = written(tmp_path / "a", 1)
    with pytest.raises(UserError, match="Did you mean 'val/loss'"):
        compared(run, "--metric", "val/los")
    with pytest.raises(UserError, match=r"config\.yaml"):
        compared(run, tmp_path / "none")
    (tmp_path / "compare.png").write_text("mine")
    assert "compare-2.png" in compared(run)
    with pytest.raises(UserError, match="--force"):
        compared(run, "-o", "compare.png")
    assert (tmp_path / "compare.png").read_text() == "mine"
