import os
import signal
import subprocess
import sys

import pytest

from tests.checkpoint.lives import TRAIN, layout, paused_before, saved_steps
from tests.harness import ROOT, Command, isotrain, summary
from tests.toys import TINY

pytestmark = pytest.mark.slow


def test_a_finished_result_outlasts_a_failed_extension(tmp_path):
    train = [*TRAIN, "checkpoint.keep=1", "checkpoint.mode=max", f"run_dir={tmp_path}"]
    isotrain(*train, "trainer.max_steps=4")
    result, weights = summary(tmp_path), (tmp_path / "model.safetensors").read_bytes()
    isotrain(*train, "trainer.max_steps=8", env={"AT_UPDATE_7": "raise"}, code=1)
    now = summary(tmp_path)
    assert now.pop("extension")["step"] == 6 and now == result
    assert (tmp_path / "model.safetensors").read_bytes() == weights and 4 in saved_steps(tmp_path)
    assert "is finished" in isotrain(*train, "trainer.max_steps=4")
    assert '"step": 4' in isotrain("eval", tmp_path)
    assert "resuming after update 6" in isotrain("resume", tmp_path)
    assert summary(tmp_path)["step"] == 8
    assert not summary(tmp_path).keys() & {"extension", "earlier_result"}


@pytest.mark.parametrize("command", ["train", pytest.param("sweep", marks=pytest.mark.slow)])
def test_a_closed_pipe_ends_nothing(command, tmp_path):
    where = f"run_dir={tmp_path}/trial-001" if command == "train" else f"sweep.dir={tmp_path}"
    arguments = [*TINY, *layout("zero2", 2), where, "seed=0" if command == "train" else "seed=0,1"]
    env = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    reader, writer = os.pipe()
    os.close(reader)
    python = [sys.executable, ROOT / f"{command}.py"]
    subprocess.run(
        [*python, *arguments], stdout=writer, stderr=writer, env=env, check=True, timeout=120
    )
    assert summary(tmp_path / "trial-001")["status"] == "finished"


def test_a_hang_up_saves_unless_it_is_ignored(tmp_path):
    train = [*TRAIN, *layout("zero2", 2), "checkpoint.every=100", f"run_dir={tmp_path}/run"]
    running = paused_before(2, pause := tmp_path / "pause", *train)
    os.killpg(running.pid, signal.SIGHUP)
    pause.unlink()
    assert running.wait().code == 128 + signal.SIGHUP and saved_steps(tmp_path / "run") == [2]

    nohup = tmp_path / "nohup.py"
    nohup.write_text(
        "import signal\nsignal.signal(1, signal.SIG_IGN)\nfrom isotrain.cli import main\nmain()"
    )
    running = paused_before(4, pause, nohup, *train)
    os.killpg(running.pid, signal.SIGHUP)
    pause.unlink()
    assert running.wait().code == 0 and summary(tmp_path / "run")["status"] == "finished"


def test_deep_nesting_is_refused_at_once(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/deep.yaml").write_text("a: " + "[" * 5000 + "]" * 5000)
    for arguments in (
        ["model=deep", f"--config-dir={tmp_path}"],
        ["+a=" + "[" * 5000 + "]" * 5000],
    ):
        result = Command("train", *arguments).wait(30)
        assert result.code == 1 and "nested" in result.output and "Traceback" not in result.output
