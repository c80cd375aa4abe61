"""`make gpu-check`, at its toy size, so that it works on the first GPU that it meets."""

import os
import re
import subprocess
import sys

import pytest

from benchmarks import gpu_check
from tests.harness import ROOT


def verdicts(report):
    return dict(re.findall(r"^\| (\w+) \| (ok|skipped|FAILED) ", report.read_text(), re.M))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spawn", "checks"), [("1", ["offload"]), ("", ["recovery", "eight_bit", "qlora"])]
)
def test_some_checks_pass_on_a_cpu(tmp_path, spawn, checks):
    """All of them, with their compilation, take too long: `make gpu-check DEVICE=cpu`."""
    report = tmp_path / "report.md"
    command = ["make", "gpu-check", "DEVICE=cpu", f"PYTHON={sys.executable}"]
    command.append(f"ARGS=--report={report} {' '.join(checks)}")
    environment = os.environ | {"ISOTRAIN_SPAWN": spawn}
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=1800)
    assert list(verdicts(report)) == checks


@pytest.mark.slow
def test_it_goes_on_after_a_hang_and_a_crash(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "LIMITS", {"offload": (0.01, 0), "unknown": (30, 1)})
    monkeypatch.setattr(gpu_check.os, "environ", dict(gpu_check.os.environ))
    assert not gpu_check.check_all(["offload", "unknown"], "cpu", report := tmp_path / "report.md")
    assert verdicts(report) == {"offload": "FAILED", "unknown": "FAILED"}
    assert "still running" in report.read_text() and "the checks are" in report.read_text()


def test_it_reports_the_version_that_an_import_finds(tmp_path, monkeypatch):
    (shadow := tmp_path / "torch-0.1.dist-info").mkdir()
    (shadow / "METADATA").write_text("Name: torch\nVersion: 0.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert gpu_check.installed_version("torch") == "0.1"
