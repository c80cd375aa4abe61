import shutil

import pytest

from tests.checkpoint.lives import TRAIN, layout, stop_after
from tests.harness import isotrain


@pytest.fixture(scope="package")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    command = [*TRAIN, *layout("zero2", 2)]
    isotrain(*command, f"run_dir={root / 'unbroken'}")
    stop_after(3, *command, f"run_dir={root / 'stopped'}")
    return root


@pytest.fixture
def unbroken(runs, tmp_path):
    """A copy of a finished run of six updates."""
    return shutil.copytree(runs / "unbroken", tmp_path / "unbroken")


@pytest.fixture
def stopped(runs, tmp_path):
    """A copy of the same run, interrupted with checkpoints of updates 2 and 3."""
    return shutil.copytree(runs / "stopped", tmp_path / "stopped")
