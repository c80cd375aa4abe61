"""Follows docs/your-own.md on a copy of its folder, with the commands taken from the page."""

import csv
import json
import os
import re
import shutil
import signal

import pytest

from tests.harness import ROOT, Command, commands_on, curve, isotrain, summary

PAGE = (ROOT / "docs/your-own.md").read_text()
EXAMPLE = ROOT / "examples/regression"
QUICK = ["logger=none", "device=cpu", "trainer.epochs=10"]


def snippets(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def documented(name):
    """The arguments of each `isotrain NAME` on the page."""
    return [command[1:] for command in commands_on(PAGE) if command[1] == name]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tutorial") / "mine"
    shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns("outputs"))
    isotrain(*documented("train")[0], *QUICK, cwd=folder)
    return folder


def test_the_page_shows_the_real_files():
    files = [EXAMPLE / "conf/data/table.yaml", EXAMPLE / "conf/model/mlp.yaml"]
    assert snippets("yaml") == [file.read_text() for file in files]


def test_it_learns_and_its_weights_predict(project):
    assert curve(project / "outputs/first", "val/r2")[100] > 0.9
    script = project / "predict.py"
    script.write_text("import sys; sys.path.insert(0, '')\n" + snippets("python")[0])
    assert (price := float(isotrain(script, cwd=project))) == pytest.approx(226, rel=0.15)
    isotrain(*documented("predict")[0], cwd=project)
    same_house, _ = csv.DictReader((project / "outputs/prices.csv").read_text().splitlines())
    assert float(same_house["prediction"]) == pytest.approx(price, rel=1e-4)


def test_a_sharded_run_that_is_stopped_and_resumed_gives_the_same_curve(project):
    run = project / "outputs/sharded"
    running = Command(*documented("train")[1], *QUICK, cwd=project)
    log = run / "metrics.jsonl"
    running.until(lambda: log.exists() and log.stat().st_size)
    os.kill(running.pid, signal.SIGINT)
    running.wait()
    assert summary(run)["status"] == "interrupted"
    isotrain(*documented("resume")[0], cwd=project)
    for name in ("train/loss", "val/loss", "val/r2"):
        assert curve(run, name) == pytest.approx(curve(project / "outputs/first", name), rel=1e-5)


def test_verify(project):
    assert "does not change" in isotrain(*documented("verify")[0], "device=cpu", cwd=project)


def test_plan(project):
    plan = json.loads(isotrain(*documented("plan")[0], "--json", "device=cpu", cwd=project))
    assert plan["parameters"] == 5 * 64 + 2 * 65 * 64 + 65
    assert all(layout["fits"] and layout["activations"] for layout in plan["layouts"].values())


def test_sweep(project):
    isotrain(*documented("sweep")[0], *QUICK, "trainer.epochs=2", cwd=project)
    trials = sorted((project / "outputs/rates").glob("*/metrics.jsonl"))
    slow, fast = (curve(file.parent, "val/r2")[20] for file in trials)
    assert slow < fast
