"""What the rows count across updates."""

import statistics

import pytest

from tests.harness import curve, isotrain
from tests.toys import toy


def test_a_row_holds_the_mean_and_the_largest_since_the_last_also_across_a_resume(tmp_path):
    each, sparse = tmp_path / "each", tmp_path / "sparse"
    isotrain("train", *toy(), f"run_dir={each}")
    isotrain("train", *toy(), "trainer.log_every=3", "trainer.pause_at=2", f"run_dir={sparse}")
    isotrain("resume", sparse)
    for own, name in (("train/loss", "loss"), ("grad_norm", "grad_norm")):
        values = list(curve(each, own).values())
        parts = {3: values[:3], 6: values[3:]}
        means = {step: statistics.fmean(part) for step, part in parts.items()}
        assert curve(sparse, f"{name}_mean") == pytest.approx(means, rel=1e-12)
        assert curve(sparse, f"{name}_max") == {step: max(part) for step, part in parts.items()}
    for name in ("samples", "epoch"):
        assert curve(sparse, name) == {step: curve(each, name)[step] for step in (3, 6)}
