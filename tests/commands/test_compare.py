"""`isotrain compare`."""

import pytest

from isotrain.commands import compare
from isotrain.errors import UserError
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


def compared(capsys, tmp_path, *arguments):
    compare.main([*map(str, arguments), "-o", str(tmp_path / "plot.png")])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    return capsys.readouterr().out


def test_the_experiment_is_shown_apart_from_the_layout(runs, capsys, tmp_path):
    output = compared(capsys, tmp_path, runs / "a", runs / "layout", runs / "decay")
    experiment, rest = output.split("The layout")
    layout, results = rest.split("Results")
    assert "scheduler.decay_steps" in experiment and "micro_batch_size" not in experiment
    assert "trainer.micro_batch_size" in layout and "decay_steps" not in layout
    assert f"{summary(runs / 'decay')['val/loss']:.5g}" in results
    assert f"{summary(runs / 'decay')['best']:.5g} at " in results
    assert "layout and a: the curves a" in results  # they agree, or are the same
    assert "decay and a: the curves part at update 3" in results


def test_a_stored_sweep_stands_for_its_trials(capsys, tmp_path):
    output = compared(capsys, tmp_path, ROOT / "tests/release/stored/sweep")
    assert "trial-001 and trial-000: the curves part" in output


def test_mistakes(runs, capsys, tmp_path):
    with pytest.raises(UserError, match="Did you mean 'val/loss'"):
        compared(capsys, tmp_path, runs / "a", "--metric", "val/los")
    with pytest.raises(UserError, match=r"config\.yaml"):
        compared(capsys, tmp_path, runs / "a", tmp_path)
